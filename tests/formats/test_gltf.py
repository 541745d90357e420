import numpy as np
import pytest
import trimesh

from point2vec.formats import is_companion, read_cloud, read_points
from point2vec.formats.gltf_asset import linked_files
from tests.formats.attribute_forms import data_uri, save_gltf
from tests.formats.forms import random_points, refusal

SQUARE = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]], np.float32)


@pytest.mark.parametrize(("mode", "order"), [(5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
def test_strips_and_fans_cover_their_square_face_up(tmp_path, mode, order):
    save_gltf(tmp_path / "a.glb", {"POSITION": SQUARE[order]}, {"mode": mode})
    cloud = read_cloud(tmp_path / "a.glb")
    np.testing.assert_allclose(cloud.points.mean(axis=0), [0.5, 0.5, 0], atol=0.01)
    assert (cloud.attributes["normal"] == [0, 0, 1]).all()


def test_quantised_and_sparse_positions(tmp_path):
    def edit(description):
        description["nodes"][0]["scale"] = [0.5] * 3
        description["buffers"].append({"byteLength": 4, "uri": data_uri(bytes([2, 8, 8, 8]))})
        description["bufferViews"].append({"buffer": 1, "byteLength": 4})
        description["accessors"][0]["sparse"] = {
            "count": 1,
            "indices": {"bufferView": 1, "componentType": 5121},
            "values": {"bufferView": 1, "byteOffset": 1},
        }

    save_gltf(tmp_path / "a.glb", {"POSITION": SQUARE.astype(np.uint8)}, {"mode": 0}, edit)
    assert read_points(tmp_path / "a.glb").tolist() == [
        [0, 0, 0],
        [0.5, 0, 0],
        [4, 4, 4],
        [0, 0.5, 0],
    ]


@pytest.mark.parametrize("stores_normals", [False, True])
def test_normals_follow_a_stretch_and_a_mirror(tmp_path, stores_normals):
    arrays = {"POSITION": np.eye(3, dtype=np.float32)}
    if stores_normals:
        arrays["NORMAL"] = np.full((3, 3), 3**-0.5, np.float32)
    save_gltf(tmp_path / "a.glb", arrays, {}, lambda d: d["nodes"][0].update(scale=[-2, 1, 1]))
    normals = read_cloud(tmp_path / "a.glb").attributes["normal"]
    np.testing.assert_allclose(normals, [[-1 / 3, 2 / 3, 2 / 3]] * len(normals), rtol=1e-6)


def test_transforms_agree_with_trimesh(tmp_path):
    scene, parent = trimesh.Scene(), "world"
    for seed in range(3):
        matrix = trimesh.transformations.euler_matrix(seed, 0.5, 1)
        matrix[:3, 3] = seed + 1
        part = trimesh.PointCloud(random_points(5, seed))
        parent = scene.add_geometry(part, f"node{seed}", parent_node_name=parent, transform=matrix)
    scene.export(tmp_path / "a.glb")
    expected = np.vstack([part.vertices for part in scene.dump()])
    found = read_points(tmp_path / "a.glb")
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(expected, axis=0), atol=1e-9)


@pytest.mark.parametrize(("count", "size"), [(3, 0.01), (300, 1)])
def test_points_beside_meshes_are_refused(tmp_path, count, size):
    points = trimesh.PointCloud(np.random.default_rng(0).random((count, 3)))
    trimesh.Scene([points, trimesh.creation.box([size] * 3)]).export(tmp_path / "a.glb")
    assert "both points and meshes. Export" in refusal(tmp_path / "a.glb")


@pytest.mark.parametrize("name", ["a.gltf", "a.GLB"])
def test_buffers_are_linked_files_even_when_missing(tmp_path, name):
    path, buffer = tmp_path / name, tmp_path / "data/a b.bin"
    buffers = [{"uri": uri} for uri in ("data/a%20b.bin", "../far.bin", data_uri(b"1"))]
    save_gltf(path, {"POSITION": SQUARE}, {}, lambda d: d.update(buffers=buffers))
    assert linked_files(path) == [buffer]


@pytest.mark.parametrize("content", [b"", b"[1]", b"glTF", b'{"buffers": [{"uri": 1}]}'])
def test_a_damaged_file_has_no_linked_files(tmp_path, content):
    (tmp_path / "a.gltf").write_bytes(content)
    assert linked_files(tmp_path / "a.gltf") == linked_files(tmp_path / "absent.glb") == []


def test_a_buffer_beside_the_file_is_no_cloud_and_must_be_whole(tmp_path):
    save_gltf(tmp_path / "a.gltf", {"POSITION": SQUARE}, {"mode": 0})
    buffer = tmp_path / "the data.bin"
    assert is_companion(buffer)
    assert not is_companion(tmp_path / "sweep.bin")
    buffer.write_bytes(buffer.read_bytes()[:-1])
    assert "truncated buffer" in refusal(tmp_path / "a.gltf")
    buffer.unlink()
    assert "cannot be read: it keeps data in another file, the" in refusal(tmp_path / "a.gltf")


@pytest.mark.parametrize(
    "uri", ["../data.bin", "%2E%2E/data.bin", "{}/data.bin", "file://{}/data.bin"]
)
def test_a_buffer_outside_the_folder_is_not_opened(tmp_path, uri):
    (tmp_path / "data.bin").write_bytes(SQUARE.tobytes())
    (tmp_path / "model").mkdir()
    path, buffer = tmp_path / "model/a.gltf", {"uri": uri.format(tmp_path)}
    save_gltf(path, {"POSITION": SQUARE}, {"mode": 0}, lambda d: d["buffers"][0].update(buffer))
    assert "outside its folder" in refusal(path)


def test_a_scene_that_contains_itself_is_refused(tmp_path):
    save_gltf(
        tmp_path / "a.glb", {"POSITION": SQUARE}, {}, lambda d: d["nodes"][0].update(children=[0])
    )
    assert "node 0 more than once" in refusal(tmp_path / "a.glb")


def test_instances_count_towards_the_limits(tmp_path):
    def edit(description):
        description.update(nodes=[{"mesh": 0}] * 3000, scenes=[{"nodes": list(range(3000))}])

    positions = random_points(10_000).astype(np.float32)
    save_gltf(tmp_path / "a.glb", {"POSITION": positions}, {"mode": 0}, edit)
    assert "would unpack to 686 MiB" in refusal(tmp_path / "a.glb")
