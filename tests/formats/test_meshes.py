import json
import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from point2vec.formats import read_cloud, read_points
from point2vec.formats.surfaces import triangulate
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import (
    MESH_FORMS,
    POLYGON_FORMS,
    as_text,
    random_points,
    refusal,
    seeded,
    write_example,
    write_off,
)

TRIANGLE = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0]])
UP = np.array([0, 0, 1])


def edit_glb(path, edit):
    data = path.read_bytes()
    end = 20 + int.from_bytes(data[12:16], "little")
    description = json.loads(data[20:end])
    edit(description)
    text = json.dumps(description).encode()
    text += b" " * (-len(text) % 4)
    body = struct.pack("<I4s", len(text), b"JSON") + text + data[end:]
    path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body)


def test_samples_are_uniform_by_area_and_repeat(tmp_path):
    path = tmp_path / "a.off"
    write_off(path, np.vstack([TRIANGLE, 3 * TRIANGLE + UP]), [[0, 1, 2], [3, 4, 5]])
    points = read_points(path)
    assert points.shape == (8192, 3)
    large = points[points[:, 2] == 1]
    assert len(large) / len(points) == pytest.approx(0.9, abs=0.01)
    assert large[:, :2].sum(axis=1).max() <= 3
    np.testing.assert_allclose(large.mean(axis=0), 1, atol=0.03)
    np.testing.assert_array_equal(read_points(path), points)


@pytest.mark.parametrize("name", POLYGON_FORMS)
def test_mixed_and_concave_faces(tmp_path, name):
    letter_l = [[2, 0, 0], [2, 1, 0], [1, 1, 0], [1, 2, 0], [0, 2, 0], [0, 0, 0]]
    vertices = np.vstack([2 * TRIANGLE + UP, letter_l])
    POLYGON_FORMS[name](tmp_path / name, vertices, [[0, 1, 2], [3, 4, 5, 6, 7, 8]])
    points = read_points(tmp_path / name)
    assert points[:, 2].mean() == pytest.approx(2 / 5, abs=0.02)
    assert not (points[:, :2] > 1).all(axis=1).any()


@seeded(max_examples=50)
@given(seed=st.integers(0, 999), size=st.integers(4, 30))
def test_triangles_have_the_area_of_their_polygon(seed, size):
    generator = np.random.default_rng(seed)
    star = generator.uniform(0.1, 1, size) * np.exp(2j * np.pi * np.arange(size) / size)
    rotation, _ = np.linalg.qr(generator.normal(size=(3, 3)))
    vertices = np.column_stack([star.real, star.imag, np.zeros(size)]) @ rotation
    triangles = triangulate(vertices, np.arange(size), [size])
    area = (star.conj() * np.roll(star, -1)).imag.sum() / 2
    assert trimesh.triangles.area(vertices[triangles]).sum() == pytest.approx(area)
    a, b, c = vertices[triangles.T]
    assert (np.cross(b - a, c - a) @ np.cross(rotation[0], rotation[1]) >= 0).all()


@pytest.mark.parametrize("name", POLYGON_FORMS)
def test_a_mesh_without_faces_is_its_vertices(tmp_path, name):
    POLYGON_FORMS[name](tmp_path / name, TRIANGLE, [])
    cloud = read_cloud(tmp_path / name)
    assert (cloud.kind, cloud.points.tolist()) == ("points", TRIANGLE.tolist())


@pytest.mark.parametrize("corner", [3, -1])
@pytest.mark.parametrize("name", POLYGON_FORMS)
def test_a_face_needs_its_vertices(tmp_path, name, corner):
    POLYGON_FORMS[name](tmp_path / name, TRIANGLE, [[0, 1, corner]])
    assert "uses a vertex" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", MESH_FORMS)
def test_a_mesh_without_area_is_refused(tmp_path, name):
    MESH_FORMS[name](tmp_path / name, TRIANGLE * [1, 0, 0], [[0, 1, 2]])
    assert "no area" in refusal(tmp_path / name)


def test_faces_at_a_non_finite_vertex_are_dropped(tmp_path):
    write_off(tmp_path / "a.off", np.vstack([TRIANGLE, [np.nan, 0, 5]]), [[0, 1, 2], [0, 1, 3]])
    with pytest.warns(Point2VecWarning, match="dropped 1 of 4 vertices"):
        cloud = read_cloud(tmp_path / "a.off")
    assert cloud.finite is None
    assert not cloud.points[:, 2].any()


def test_obj_counts_negative_indices_from_the_latest_vertex(tmp_path):
    part = "v 0 0 {0}\nv 1 0 {0}\nv 0 1 {0} # a comment\nf -3 -2 \\\n -1\n"
    (tmp_path / "a.obj").write_text(part.format(0) + part.format(1))
    assert set(read_points(tmp_path / "a.obj")[:, 2]) == {0, 1}


def test_obj_does_not_open_its_materials(tmp_path):
    path = write_example(tmp_path, "plain.obj")
    path.write_text("mtllib wood.mtl\nusemtl wood\n" + path.read_text())
    (tmp_path / "wood.mtl").write_text("newmtl wood\n")
    with pytest.MonkeyPatch.context() as patch:
        opened, real_open = [], open

        def recording_open(file, *args, **kwargs):
            opened.append(str(file))
            return real_open(file, *args, **kwargs)

        patch.setattr("io.open", recording_open)
        patch.setattr("builtins.open", recording_open)
        read_points(path)
    assert set(opened) == {str(path)}


def test_binary_stl_may_start_with_solid(tmp_path):
    path = write_example(tmp_path, "binary.stl")
    expected = read_points(path)
    path.write_bytes(b"solid" + path.read_bytes()[5:])
    np.testing.assert_array_equal(read_points(path), expected)


@pytest.mark.parametrize("spare", [bytes(50), bytes(428), b" " * 100, b"endsolid part\n" * 9])
def test_binary_stl_may_have_spare_bytes(tmp_path, spare):
    path = write_example(tmp_path, "binary.stl")
    expected = read_points(path)
    path.write_bytes(path.read_bytes() + spare)
    np.testing.assert_array_equal(read_points(path), expected)


def test_spare_bytes_of_an_stl_are_neither_faces_nor_a_shift(tmp_path):
    path = tmp_path / "a.stl"
    MESH_FORMS["binary.stl"](path, random_points(), np.arange(30).reshape(-1, 3))
    data = path.read_bytes()
    path.write_bytes(data + data[-50:])
    assert "more faces than the 10" in refusal(path)
    path.write_bytes(data[:99] + b"\r" + data[99:])
    assert "damaged" in refusal(path)


def test_ascii_stl_with_several_solids(tmp_path):
    path, solids = tmp_path / "a.stl", []
    for height in (0, 1):
        MESH_FORMS["ascii.stl"](path, TRIANGLE + height * UP, [[0, 1, 2]])
        solids.append(path.read_text())
    path.write_text("\n".join(solids))
    assert set(read_points(path)[:, 2]) == {0, 1}
    path.write_text("\n".join(solids)[:-30])
    assert "truncated" in refusal(path)


def test_ascii_stl_ignores_unreadable_normals(tmp_path, caplog):
    facet = "facet normal -1.#IND 0 0\nouter loop\n{}endloop\nendfacet\n"
    corners = "vertex 0 0 0\nvertex 1 0 0\nvertex 0 1 0\n"
    (tmp_path / "a.stl").write_text(f"solid vertex test\n{facet.format(corners)}endsolid\n")
    assert read_points(tmp_path / "a.stl")[:, :2].sum(axis=1).max() <= 1
    assert not caplog.records


def test_glb_applies_nested_transforms_to_each_instance(tmp_path):
    path = tmp_path / "a.glb"
    MESH_FORMS["plain.glb"](path, TRIANGLE, [[0, 1, 2]])
    quarter_turn_about_x = [0.5**0.5, 0, 0, 0.5**0.5]
    nodes = [
        {"translation": [5_000_000, 0, 0], "children": [1, 2]},
        {"mesh": 0, "scale": [3, 3, 3], "rotation": quarter_turn_about_x},
        {"mesh": 0, "translation": [0, 7, 0]},
    ]
    edit_glb(path, lambda glb: glb.update(nodes=nodes, scenes=[{"nodes": [0]}]))
    points = read_points(path) - [5_000_000, 0, 0]
    np.testing.assert_allclose(points.min(axis=0), [0, 0, 0], atol=0.01)
    np.testing.assert_allclose(points.max(axis=0), [3, 8, 3], atol=0.1)
    assert (points[:, 1] >= 7).mean() == pytest.approx(0.1, abs=0.01)


def test_glb_may_hold_points(tmp_path):
    trimesh.Scene(trimesh.PointCloud(random_points())).export(tmp_path / "a.glb")
    np.testing.assert_array_equal(read_points(tmp_path / "a.glb"), random_points(), strict=True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda glb: glb["buffers"][0].update(uri="other.bin"), "another file"),
        (lambda glb: glb.update(extensionsUsed=["KHR_draco_mesh_compression"]), "draco"),
        (lambda glb: glb["accessors"][1].pop("bufferView"), "no data"),
        (lambda glb: glb["accessors"][1].update(count=5), "uses a vertex"),
        (lambda glb: glb.update(scenes=[{}]), "no faces"),
    ],
)
def test_glb_that_would_be_misread_is_refused(tmp_path, edit, cause):
    path = write_example(tmp_path, "plain.glb")
    edit_glb(path, edit)
    assert cause in refusal(path)


@pytest.mark.parametrize(("count", "padding"), [(0, b""), (2**32 - 1, b""), (4, b"\r\n")])
def test_binary_stl_without_a_count_or_with_padding(tmp_path, count, padding):
    path = write_example(tmp_path, "binary.stl")
    expected, data = read_points(path), path.read_bytes()
    path.write_bytes(data[:80] + struct.pack("<I", count) + data[84:] + padding)
    np.testing.assert_array_equal(read_points(path), expected)


@pytest.mark.parametrize("name", ["plain.obj", "plain.off", "ascii.stl"])
def test_meshes_with_decimal_commas(tmp_path, name):
    path = write_example(tmp_path, name)
    expected = read_points(path)
    path.write_text(path.read_text().replace(".", ","))
    np.testing.assert_array_equal(read_points(path), expected)


def test_ply_strips_restart_at_minus_one_and_keep_their_side(tmp_path):
    squares = [[x, y, z] for z in (0, 1) for y in (0, 1) for x in (0, 1)]
    (tmp_path / "a.ply").write_text(
        "ply\nformat ascii 1.0\nelement vertex 8\nproperty float x\nproperty float y\n"
        "property float z\nelement tristrips 1\nproperty list int int vertex_indices\n"
        f"end_header\n{as_text(squares)}9 0 1 2 3 -1 4 5 6 7\n"
    )
    cloud = read_cloud(tmp_path / "a.ply")
    assert set(cloud.points[:, 2]) == {0, 1}
    np.testing.assert_allclose(cloud.points.mean(axis=0), 0.5, atol=0.02)
    assert (cloud.attributes["normal"] == UP).all()


@pytest.mark.parametrize("name", [name for name in POLYGON_FORMS if not name.endswith(".off")])
def test_a_cloud_with_a_few_faces_is_not_lost_in_silence(tmp_path, name):
    POLYGON_FORMS[name](tmp_path / name, random_points(), [[0, 1, 2]])
    assert "27 of its 30 vertices belong to no face" in refusal(tmp_path / name)


def test_a_concave_face_has_a_limit(tmp_path):
    vertices = np.random.default_rng(0).random((10_001, 3))
    write_off(tmp_path / "a.off", vertices, [range(len(vertices))])
    assert "10,001 corners, and the limit is 10,000" in refusal(tmp_path / "a.off")
