"""A trained model of scenes, from Python and from the command line."""

import json
from dataclasses import replace

import laspy
import numpy as np
import pytest
from matplotlib.image import imread
from pyproj import CRS
from write_scenes import as_las

import point2vec
from point2vec import Cloud, Point2VecWarning, UserError
from tests.support import folders, scenes
from tests.support.runs import cli, refused


@pytest.fixture(scope="module")
def model(scene_model):
    return point2vec.load(scene_model)


@pytest.fixture(scope="module")
def cloud():
    return scenes.scene(9)


@pytest.fixture(scope="module")
def codes(model, cloud):
    return model.segment(cloud)


@pytest.fixture
def tile(workdir, cloud):
    return scenes.write(workdir / "tiles/a.laz", cloud)


def test_neither_origin_nor_order_nor_sensor_nor_labels_matter(model, cloud, codes):
    assert (codes == cloud.parts).mean() > 0.9
    order = np.random.default_rng(0).permutation(len(codes))
    assert np.array_equal(model.segment(cloud.take(order)), codes[order])
    assert np.array_equal(model.segment(replace(cloud, parts=0 * cloud.parts)), codes)
    brighter = cloud.attributes | {"intensity": 100.0 * cloud.attributes["intensity"]}
    assert (model.segment(replace(cloud, attributes=brighter)) == codes).mean() > 0.999
    far = replace(cloud, points=cloud.points + np.array([9e6, -7e6, 4000]))
    assert (model.segment(far) == codes).mean() > 0.999


def test_noise_gets_a_class_and_changes_little(model, cloud, codes):
    noisy = model.segment(scenes.with_noise(cloud))
    assert len(noisy) == len(codes) + 40
    assert (noisy[:-40] == codes).mean() > 0.99


def test_a_missing_channel_warns_and_works(model, cloud):
    with pytest.warns(Point2VecWarning, match="has no intensity or returns"):
        assert (model.segment(cloud.points) == cloud.parts).mean() > 0.85


def test_another_up_axis(scene_model, cloud, codes):
    lying = replace(cloud, points=cloud.points[:, [1, 2, 0]])
    assert np.array_equal(point2vec.load(scene_model, up_axis="y").segment(lying), codes)


def test_features(scene_encoder, tile, cloud):
    features = point2vec.load(scene_encoder).embed_points(tile)
    assert features.shape == (len(cloud.points), 16)
    assert features.std(0).min() > 0
    cli("embed", scene_encoder, tile, "--per", "point", "-o", "a.npy")
    assert np.array_equal(np.load("a.npy"), features)


def test_predict_writes_the_users_codes(scene_model, model, tile):
    before = tile.read_bytes()
    cli("predict", scene_model, tile, "-o", "out.laz", "--confidence", "--json", "out.json")
    found = laspy.read("out.laz")
    assert np.array_equal(found.classification, model.segment(tile))
    assert {2, 5} <= set(found.classification) <= {1, 2, 5, 6}
    assert 0.25 <= found.confidence.min() < found.confidence.max() <= 1
    assert tile.read_bytes() == before
    with open("out.json") as file:  # noqa: PTH123
        assert json.load(file)[0]["points"]["ground"] == (found.classification == 2).sum()


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.slow
def test_predict_a_folder(scene_model, workdir, tile, cloud, capsys):
    laspy.create(point_format=1).write("tiles/empty.laz")
    scenes.write(workdir / "tiles/east/one_point.las", cloud.take([0]), point_format=1)
    rows = np.c_[cloud.points, cloud.attributes["intensity"], np.arange(len(cloud.points))]
    np.savetxt("tiles/text.csv", rows, "%.3f", ",", header="x,y,z,intensity,id", comments="")
    for _ in range(2):  # the second time, the outputs lie among the inputs
        cli("predict", scene_model, "tiles", "-o", "tiles/out", "--overwrite")
    written = {path.name: laspy.read(path) for path in workdir.glob("tiles/out/**/*.la?")}
    counts = {name: len(scan) for name, scan in written.items()}
    assert counts == {
        "a.laz": len(rows),
        "empty.laz": 0,
        "one_point.las": 1,
        "text.csv.laz": len(rows),
    }
    converted = written["text.csv.laz"]
    np.testing.assert_allclose(
        np.c_[converted.xyz, converted.intensity, converted.id], rows, atol=1e-4
    )
    assert (converted.classification == cloud.parts).mean() > 0.85

    (workdir / "tiles/0.laz").write_bytes(tile.read_bytes()[:900])
    assert "0.laz: is truncated" in refused(
        capsys, "predict", scene_model, "tiles/0.laz", tile, "-o", "new"
    )
    assert [path.name for path in workdir.glob("new/*.la?")] == ["a.laz"]


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
def test_text_output_lines_up_with_the_rows(scene_model, model, workdir, cloud):
    points = cloud.points.copy()
    points[[0, 5, 6]] = np.nan
    np.save("a.npy", points)
    cli("predict", scene_model, "a.npy", "-o", "a.txt", "--confidence")
    codes, confidence = np.loadtxt("a.txt").T
    assert (
        np.flatnonzero(codes == -1).tolist()
        == np.flatnonzero(confidence == 0).tolist()
        == [0, 5, 6]
    )
    assert np.array_equal(codes[codes >= 0], model.segment("a.npy"))


def test_nothing_is_overwritten(scene_model, workdir, tile, capsys):
    for output in (tile, "tiles"):
        assert "is an input" in refused(
            capsys, "predict", scene_model, "tiles", "-o", output, "--overwrite"
        )
    scenes.write(workdir / "checked.laz", scenes.scene())
    assert "add --overwrite" in refused(capsys, "predict", scene_model, tile, "-o", "checked.laz")


def test_a_code_above_31_is_refused_before_the_work(
    scene_model, workdir, cloud, capsys, monkeypatch
):
    model = point2vec.load(scene_model)
    model.manifest = replace(model.manifest, parts=((64,), (2,), (5,), (6,)))
    model.save("m.safetensors")
    scenes.write(workdir / "tiles/a.las", cloud, point_format=6)
    scenes.write(workdir / "tiles/b.las", cloud, point_format=3)
    message = refused(capsys, "predict", "m.safetensors", "tiles", "-o", "out")
    assert "b.las: the class other is written as 64, but LAS point format 3" in message
    assert not (workdir / "out").exists()


def test_pictures(scene_model, scene_encoder, workdir, cloud):
    tile = scenes.write(workdir / "a.laz", scenes.with_noise(cloud))
    cli("visualize", scene_model, tile, "-o", "classes.png")
    pixels = imread("classes.png")[..., :3].reshape(-1, 3)
    assert ((pixels[:, 1] > 0.4) & (pixels[:, 0] < 0.3)).mean() > 0.01  # trees
    cli("visualize", scene_model, tile, "-o", "errors.ply", "--show", "errors")
    drawn = point2vec.read_cloud("errors.ply")
    is_wrong = point2vec.load(scene_model).segment(tile) != laspy.read(tile).classification
    assert (drawn.attributes["color"][:, 1] < 0.2).sum() == pytest.approx(
        is_wrong[:-40].sum(), abs=2
    )
    assert np.ptp(drawn.points[:, 2]) < 70
    cli("visualize", scene_encoder, tile, "-o", "features.html")
    assert "a.laz" in (workdir / "features.html").read_text()


def test_inspect_counts_the_codes(tile, cloud, capsys):
    cli("inspect", "tiles", "--scenes")
    row = capsys.readouterr().out.splitlines()[1]
    assert "intensity returns" in row
    assert f"2: {(cloud.parts == 2).sum():,}" in row


@pytest.mark.parametrize(
    "arguments",
    [
        "embed tiles -o a.npz",
        "probe tiles",
        "export -o a.onnx",
        "visualize tiles --show map -o a.png",
    ],
)
def test_a_model_of_scenes_refuses_the_jobs_of_objects(scene_model, tile, capsys, arguments):
    command, *rest = arguments.split()
    assert "this is a model of scenes" in refused(capsys, command, scene_model, *rest)


def test_an_object_given_to_a_model_of_scenes(model, workdir):
    with pytest.raises(UserError, match="If it is a single object"):
        model.segment(folders.cloud(1, 0, 500))
    assert len(model.segment(folders.cloud(1, 0, 500) + np.array([4e5, 5e6, 0]))) == 500
    (workdir / "a.obj").write_text("v 0 0 0\nv 9 0 0\nv 0 9 0\nf 1 2 3\n")
    with pytest.raises(UserError, match="is a mesh"):
        model.segment("a.obj")


def test_a_scene_given_to_a_model_of_objects(classifier, workdir, capsys):
    large = scenes.write(workdir / "a.las", scenes.scene(side=60, density=10))
    assert "a.las: is a whole scan" in refused(capsys, "predict", classifier, large)
    with pytest.raises(UserError, match="is a whole scan"):
        point2vec.load(classifier).embed(laspy.read(large).xyz % 60 + [4e5, 5e6, 0])
    small = folders.write_cloud(workdir / "chair.xyz", folders.cloud(1, 0))
    with pytest.warns(Point2VecWarning, match="is a whole scan"):
        cli("predict", classifier, large, small, "--skip_bad_files")
    assert "chair.xyz: " in capsys.readouterr().out
    assert "is a model of single objects" in refused(
        capsys, "predict", classifier, large, "-o", "b.laz"
    )
    assert point2vec.load(classifier).logits(Cloud(laspy.read(large).xyz % 60)).shape[0] == 1


def test_a_cloud_that_was_read_from_a_file_in_feet_is_converted_too(model, cloud, workdir):
    scan = as_las(replace(cloud, points=cloud.points / 0.3048), 6)
    scan.header.add_crs(CRS("EPSG:2222"))
    scan.write("feet.laz")
    read = point2vec.read_cloud("feet.laz")
    assert read.metres == (0.3048, 0.3048)
    assert np.array_equal(model.segment(read), model.segment("feet.laz"))


def test_inspect_shows_the_good_tiles_beside_a_bad_one(tile, capsys):
    (tile.parent / "bad.laz").write_bytes(b"LASF")
    with pytest.raises(SystemExit):
        cli("inspect", tile.parent, "--scenes")
    printed = capsys.readouterr()
    assert tile.name in printed.out
    assert "bad.laz" in printed.err


def test_columns_warn_for_las(scene_model, tile):
    with pytest.warns(Point2VecWarning, match="--columns does not apply"):
        cli("predict", scene_model, tile, "--columns", "x,y,z", "-o", "out.laz")
