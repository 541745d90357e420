"""Scans in other units, with unmarked noise, or with very few points."""

from dataclasses import replace

import laspy
import numpy as np
import pytest
from pyproj import CRS, Transformer

import point2vec
from point2vec import Cloud, UserError
from point2vec.formats import ReadOptions, read_scan
from point2vec.scenes.covering import cover
from tests.support import scenes
from tests.support.runs import cli, refused

pytestmark = pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
PARIS = np.array([650_000.0, 6_860_000.0, 100.0])


def write(name, points, system=None):
    header = laspy.LasHeader(point_format=6)
    header.offsets, header.scales = points[0].round(), np.ptp(points, axis=0) / 1e7
    if system:
        header.add_crs(CRS(system))
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = points.T
    scan.write(name)
    return name


@pytest.mark.parametrize(
    ("unit", "metres", "origin"), [("ft", 0.3048, PARIS), ("cm", 0.01, 0), ("mm", 0.001, 0)]
)
def test_what_cannot_be_metres_needs_its_unit(scene_model, workdir, capsys, unit, metres, origin):
    points = scenes.scene(side=40, density=4).points + origin
    write("a.las", points / metres)
    assert "Give --unit" in refused(capsys, "predict", scene_model, "a.las")
    cli("predict", scene_model, "a.las", "-o", "a.txt", "--unit", unit)
    model = point2vec.load(scene_model)
    assert (np.loadtxt("a.txt") == model.segment(points)).mean() > 0.99
    assert (np.loadtxt("a.txt") == model.segment(points / metres, unit=unit)).mean() > 0.99
    capsys.readouterr()
    cli("inspect", "a.las", "--scenes")
    assert "not metres?" in capsys.readouterr().out
    cli("inspect", "a.las", "--scenes", "--unit", unit)
    assert 3.5 < float(capsys.readouterr().out.splitlines()[1].split()[8]) < 5.5


def test_heights_in_feet_under_a_header_that_says_metres(scene_model, workdir, capsys):
    points = scenes.scene(side=30, density=4).points
    points[::5, 2] += 30  # crowns, which would be 100 m up
    feet = (points + PARIS) / 0.3048
    write("true.las", feet, "EPSG:2263")
    write("false.las", feet, "EPSG:2263+5703")
    write("mixed.las", feet * [1, 1, 0.3048], "EPSG:2263+5703")
    assert "give --unit ft" in refused(capsys, "predict", scene_model, "false.las")
    write("z_in_feet.las", feet * [0.3048, 0.3048, 1], "EPSG:26918+6360")
    assert "z is in feet" in refused(capsys, "predict", scene_model, "z_in_feet.las", "--unit", "m")
    model = point2vec.load(scene_model)
    expected = model.segment("true.las")
    with pytest.warns(point2vec.Point2VecWarning, match="z is taken to be in feet"):
        cli("predict", scene_model, "false.las", "--unit", "ft", "-o", "a.txt")
    assert np.array_equal(np.loadtxt("a.txt"), expected)
    with pytest.warns(point2vec.Point2VecWarning, match="That is assumed"):
        assert np.array_equal(model.segment("false.las"), expected)
    assert (model.segment("mixed.las") == expected).mean() > 0.99


def test_fit_refuses_degrees_and_takes_a_unit(workdir, capsys):
    (workdir / "tiles").mkdir()
    cloud = scenes.scene(side=40, density=4)
    write("tiles/a.las", cloud.points * [1e-3, 1e-3, 0.1] + [2.3, 48.8, 0])
    arguments = scenes.arguments(workdir, "pretrain_scenes", "tiles")
    assert "in degrees" in refused(capsys, *arguments)
    write("tiles/a.las", cloud.points * 1000)
    assert "--data.unit" in refused(capsys, *arguments)
    cli(*arguments, "--data.unit", "mm")


def test_a_unit_cannot_contradict_the_file(scene_model, workdir, capsys):
    write("a.las", scenes.scene().points + PARIS, "EPSG:2154")
    assert "is in metres" in refused(capsys, "predict", scene_model, "a.las", "--unit", "ft")


@pytest.mark.parametrize("system", ["EPSG:3857", "EPSG:3395", "EPSG:4978", "EPSG:4087"])
def test_a_system_of_the_whole_world_is_converted_or_refused(workdir, system):
    points = scenes.scene().points + PARIS
    moved = Transformer.from_crs(CRS(2154).to_3d(), system, always_xy=True).transform(*points.T)
    pieces = read_scan(workdir / write("a.las", np.transpose(moved), system), ReadOptions())
    if system in ("EPSG:4978", "EPSG:4087"):
        with pytest.raises(UserError, match="does not follow the ground"):
            next(pieces)
    else:
        lengths = [np.linalg.norm(of - of[0], axis=1) for of in (next(pieces).points, points)]
        np.testing.assert_allclose(*lengths, rtol=0.005, atol=0.001)


def test_a_newer_compression_is_named(scene_model, workdir, capsys):
    path = scenes.write(workdir / "a.laz", scenes.scene())
    path.write_bytes(path.read_bytes().replace(b"\n\0\x1e\0\3\0", b"\n\0\x1e\0\4\0", 1))
    assert "version 4 of LAZ compression" in refused(capsys, "predict", scene_model, path)


def test_noise_under_the_ground_changes_little(scene_model):
    cloud, model = scenes.scene(9, side=30, density=20), point2vec.load(scene_model)
    count, random = len(cloud.points), np.random.default_rng(0)
    echoes = random.choice(np.flatnonzero(cloud.parts == 2), count // 200)
    noisy = cloud.take(np.r_[:count, echoes])
    noisy.points[count:, 2] -= random.uniform(3, 30, len(echoes))
    assert (model.segment(noisy)[:count] == model.segment(cloud)).mean() > 0.995


def test_the_sparse_floor_of_a_forest_is_no_noise(tmp_path):
    random = np.random.default_rng(0)
    floor, crowns = random.uniform(0, [60, 60, 0.1], (700, 3)), random.uniform(0, 60, (70_000, 3))
    points = np.r_[floor, crowns * [1, 1, 0.1] + [0, 0, 15]]
    points[:, 2] += 0.2 * points[:, 0]
    tile = scenes.tile_of(Cloud(points), tmp_path / "tile")
    with_floor = len(np.unique(floor[:, :2] // 2, axis=0))
    heights = tile.array("cell_lows") - 0.4 * (tile.array("cell_keys") % 2**30)
    assert (heights < 2).sum() > 0.9 * with_floor


def test_a_few_points_over_kilometres_make_few_crops(tmp_path):
    points = np.random.default_rng(0).uniform(0, [3400, 4600, 60], (1065, 3))
    tile = scenes.tile_of(replace(Cloud(points), unit="metres"), tmp_path / "tile")
    assert len(cover(tile, 2048)) < 10
