"""From a scan to a tile on disk, and from a tile to crops."""

import doctest
from dataclasses import replace
from functools import partial

import laspy
import numpy as np
import pytest
import torch
from laspy.vlrs.known import WktCoordinateSystemVlr
from pyproj import CRS

from point2vec import Cloud, UserError
from point2vec.formats import ReadOptions, las, read_scan
from point2vec.scenes import blending, crops, extent, sorting, spool
from point2vec.scenes import tile as tiles
from point2vec.scenes.covering import cover
from point2vec.scenes.ground import ground_of
from tests.support import scenes


def test_docstring_examples():
    assert tuple(doctest.testmod(tiles)) == (0, 1)


def test_a_tile_holds_every_point_and_each_voxel_begins_with_its_lowest(tmp_path):
    cloud = scenes.scene()
    cloud = replace(cloud, points=cloud.points - 10)  # across the origin
    tile = scenes.tile_of(cloud, tmp_path / "tile", "returns")
    rows, starts = tile.array("rows"), tile.array("voxel_starts")
    assert sorted(rows) == list(range(len(cloud.points)))
    assert np.array_equal(tile.array("points"), cloud.points[rows])
    assert np.array_equal(tile.array("codes"), cloud.parts[rows])
    assert np.array_equal(
        tile.attributes(slice(None))["returns"], cloud.attributes["returns"][rows]
    )
    assert tile.voxel_count == len(np.unique(np.floor(cloud.points / 0.5), axis=0))
    heights = tile.array("points")[:, 2]
    assert np.array_equal(heights[starts[:-1]], np.minimum.reduceat(heights, starts[:-1]))


def test_a_tile_is_the_same_in_any_pieces_and_any_order(tmp_path, monkeypatch):
    cloud = scenes.scene()
    monkeypatch.setattr(extent, "_SAMPLE", 200)
    whole = scenes.tile_of(cloud, tmp_path / "whole", "intensity")
    monkeypatch.setattr(sorting, "POINTS_AT_ONCE", 300)
    monkeypatch.setattr(spool, "POINTS_AT_ONCE", 300)
    sizes, sort = [], sorting.voxel_order
    monkeypatch.setattr(
        sorting, "voxel_order", lambda band, size: sizes.append(len(band)) or sort(band, size)
    )
    shuffled = cloud.take(np.random.default_rng(0).permutation(len(cloud.points)))
    pieces = scenes.tile_of(shuffled, tmp_path / "pieces", "intensity")
    for name in ("points", "codes", "voxel_starts", "cell_starts", "cell_keys", "cell_lows"):
        assert np.array_equal(whole.array(name), pieces.array(name)), name
    assert whole.channels == pieces.channels
    assert max(sizes) < 600 < len(cloud.points) / 4


@pytest.mark.parametrize(
    ("system", "metres"),
    [
        ("EPSG:2263+5703", [0.3048, 0.3048, 1]),
        ("EPSG:2263", [0.3048] * 3),
        ("EPSG:26918+6360", [1, 1, 0.3048]),
        ("EPSG:2154", [1, 1, 1]),
        (None, [1, 1, 1]),
    ],
)
def test_each_axis_is_converted_by_its_own_unit(tmp_path, system, metres):
    scan = scenes.as_las(scenes.scene())
    wkt = 'PROJCS["of our own"]' if system is None else CRS(system).to_wkt()
    scan.vlrs.append(WktCoordinateSystemVlr(wkt))
    scan.write(tmp_path / "a.laz")
    (piece,) = read_scan(tmp_path / "a.laz", ReadOptions())
    np.testing.assert_allclose(piece.points, scan.xyz * metres)


def test_text_gives_units_and_codes_by_its_header(tmp_path):
    (tmp_path / "a.csv").write_text("X (ft);Y (ft);Z (m);Kind\n10;0;1;2\n0;20;3;6\n5;5;5;2\n")
    (piece,) = read_scan(tmp_path / "a.csv", ReadOptions(label_column="kind"))
    np.testing.assert_allclose(piece.points[:2], [[3.048, 0, 1], [0, 6.096, 3]])
    assert piece.parts.tolist() == [2, 6, 2]


def test_degrees_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("lon,lat,alt\n8.001,47,1\n8,47.002,3\n8.003,47.001,5\n")
    with pytest.raises(UserError, match=r"a\.csv: has x and y in degrees.*Project it"):
        list(read_scan(tmp_path / "a.csv", ReadOptions()))


def test_eight_bit_colours_are_recognised_in_the_file_as_a_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(las, "_BLOCK_BYTES", 36 * 500)
    found = []
    for step in (1, 257):
        scan = scenes.as_las(scenes.scene(), point_format=7)
        levels = np.where(np.arange(len(scan)) < 500, 0.6, 200)  # the first block is nearly black
        scan.red = scan.green = scan.blue = levels * step
        scan.write(path := tmp_path / f"{step}.las")
        tile = scenes.tile_of(path, tmp_path / str(step), "color")
        found.append(tile.attributes(slice(None))["color"])
    np.testing.assert_allclose(*found, atol=0.003)
    assert found[0].max() == pytest.approx(200 / 255)


def flat(side, step=0.25):
    x, y = np.mgrid[0.1:side:step, 0.1:side:step].reshape(2, -1)
    return np.c_[x, y, np.full(len(x), 0.2)]


def test_a_crop_is_the_nearest_voxels_whatever_the_density(tmp_path):
    radii = []
    for step in (0.5, 0.1):
        tile = scenes.tile_of(Cloud(flat(30, step)), tmp_path / str(step))
        crop = crops.cut(tile, np.array([15.0, 15.0]), 400)
        points = tile.array("points")
        assert len(set(crop.input_rows)) == 400
        rows, anchors, _ = crop.queries()
        assert np.array_equal(points[rows] // 0.5, points[crop.input_rows[anchors]] // 0.5)
        radii.append(np.hypot(*(points[crop.input_rows, :2] - 15).T).max())
    assert radii == pytest.approx([(400 * 0.25 / np.pi) ** 0.5] * 2, abs=0.1)


def test_noise_is_asked_about_but_not_shown(tmp_path):
    tile = scenes.tile_of(scenes.with_noise(scenes.scene()), tmp_path / "tile")
    crop = crops.cut(tile, np.array([12.0, 12.0]), 8192)
    assert tile.array("points")[crop.input_rows, 2].max() < 30
    assert crop.size == tile.point_count


def test_a_wire_is_no_noise(tmp_path):
    wire = np.c_[np.arange(0, 20, 0.5), np.full(40, 10), np.full(40, 35)]
    tile = scenes.tile_of(Cloud(np.r_[flat(20), wire]), tmp_path / "tile")
    shown = np.unique(crops.cut(tile, np.array([10.0, 10.0]), 4096).input_rows)
    assert (tile.array("points")[shown, 2] == 35).sum() == 40


def test_a_roof_wider_than_the_crop_is_still_above_the_hillside(tmp_path):
    points = flat(90, 0.5)
    points[:, 2] = 0.2 * points[:, 0]
    points[(np.abs(points[:, :2] - 45) < 12).all(1), 2] = 9 + 10
    points[0, :] = 15.1, 45.1, -8  # an echo from underground
    tile = scenes.tile_of(Cloud(points), tmp_path / "tile")
    roof, hill = (
        10 * ground_of(tile, crops.cut(tile, np.array([x, 45.0]), 100), "narrow").heights.numpy()
        for x in (45, 15)
    )
    assert np.abs(roof[:, 0]).max() < 0.1
    assert 7 < roof[:, -1].min() < roof[:, -1].max() < 11
    assert np.abs(hill).max() < 0.7


def blended(tile, count, answer):
    def look(spots):
        cut = [crops.cut(tile, spot.centre, count, spot.covering) for spot in spots]
        return [(crop, partial(answer, crop)) for crop in cut]

    with blending.Averages(tile.point_count, 1) as averages:
        blending.blend(cover(tile, count), look, averages.add, "tile", 3)
        return np.concatenate([values[:, 0] for _, values in averages.runs()])


@pytest.mark.parametrize("shape", ["scene", "corridor", "islands", "tower", "speck"])
def test_blending_gives_every_point_its_value_once(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(blending, "POINTS_AT_ONCE", 200)
    random = np.random.default_rng(0)
    points = {
        "scene": scenes.with_noise(scenes.scene(side=50, density=2)).points,
        "corridor": random.uniform(0, [2, 400, 1], (3000, 3)),
        "islands": np.r_[
            flat(6), flat(3) + np.array([4e6, 4e6, 0]), random.uniform(0, 900, (30, 3))
        ],
        "tower": random.uniform(0, [1.9, 1.9, 60], (3000, 3)),
        "speck": np.array([[1.0, 2, 3]]),
    }[shape]
    tile, threads = scenes.tile_of(Cloud(points), tmp_path / "tile"), torch.get_num_threads()
    sizes = []
    found = blended(
        tile, 128, lambda _, asked: sizes.append(len(asked.rows)) or asked.rows[:, None]
    )
    np.testing.assert_allclose(found, np.arange(len(points)), rtol=1e-5)
    assert torch.get_num_threads() == threads
    assert max(sizes) <= 200


def test_crops_that_disagree_leave_no_seam(tmp_path):
    tile = scenes.tile_of(Cloud(flat(40, 0.5)), tmp_path / "tile")

    def opinion(crop, asked):
        return np.full((len(asked.rows), 1), (crop.centre // 7).sum() % 2)

    image = np.zeros((80, 80))
    image[*(tile.array("points")[:, :2] // 0.5).astype(int).T] = blended(tile, 512, opinion)
    assert np.ptp(image) > 0.9
    assert max(np.abs(np.diff(image, axis=axis)).max() for axis in (0, 1)) < 0.3
    assert 2 < len(cover(tile, 512)) * 512 / tile.voxel_count < 3.5


def test_the_las_limit_on_objects_does_not_hold_for_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr("point2vec.formats.base.MAX_POINTS", 10)
    path = scenes.write(tmp_path / "a.laz", scenes.scene())
    assert sum(len(piece.points) for piece in read_scan(path, ReadOptions())) == len(
        laspy.read(path)
    )
