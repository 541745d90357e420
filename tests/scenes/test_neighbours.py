"""The tiles of a delivery are each other's context."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import laspy
import numpy as np
import pytest

import point2vec
from point2vec.scenes import covering, neighbours, spool
from tests.scenes.test_units_and_noise import PARIS, write
from tests.support import scenes
from tests.support.runs import cli

MODEL = "point2vec-airborne"


@pytest.fixture(scope="module")
def survey():
    scan = scenes.scene(side=60, density=3)
    return replace(scan, parts=0 * scan.parts)


def cut_in_four(scan, folder="tiles", overlap=0):
    """Each file's rows in the scan."""
    x, y, _ = scan.points.T
    rows = {}
    for column, in_column in enumerate([x < 27 + overlap, x >= 27 - overlap]):
        for row, in_row in enumerate([y < 33 + overlap, y >= 33 - overlap]):
            name = f"{column}_{row}.laz"
            rows[name] = np.flatnonzero(in_column & in_row)
            scenes.write(Path(folder, name), scan.take(rows[name]))
    return rows


def codes_in(folder):
    return {
        path.name: np.array(laspy.read(path).classification) for path in Path(folder).glob("*z")
    }


def predict(source, *flags, model=MODEL):
    """The status of each tile."""
    cli("predict", model, source, *flags, "--json", "report.json")
    report = json.loads(Path("report.json").read_text())
    Path("report.json").unlink()
    return [record["status"] for record in report]


@pytest.mark.parametrize("overlap", [0, 3])
@pytest.mark.parametrize("has_wide_view", [True, False])
def test_a_scan_cut_in_four_gets_the_classes_of_the_whole(
    survey, scene_model, workdir, has_wide_view, overlap
):
    model = MODEL if has_wide_view else scene_model
    rows = cut_in_four(survey, overlap=overlap)
    whole = point2vec.load(model).segment(scenes.write(workdir / "whole.laz", survey))
    predict("tiles", "-o", "out", model=model)
    for name, codes in codes_in("out").items():
        assert (codes == whole[rows[name]]).mean() > 0.99


def test_crops_lie_alike_wherever_a_large_scan_ends(survey, tmp_path, monkeypatch):
    monkeypatch.setattr(covering, "SQUARE_CELLS", 8)  # of 2 m
    part = survey.take(survey.points[:, 0] > 7)
    tiles = scenes.tile_of(survey, tmp_path / "whole"), scenes.tile_of(part, tmp_path / "part")
    whole, cut = (
        {(*spot.centre,) for spot in covering.cover(tile, 256, True) if spot.centre[0] > 16}
        for tile in tiles
    )
    assert whole == cut
    assert len(whole) > 20


def test_shards_and_resumed_runs_give_the_same_files(survey, workdir, monkeypatch):
    cut_in_four(survey)
    predict("tiles", "-o", "whole")
    monkeypatch.setattr(neighbours, "_CACHED_POINTS", 1)
    monkeypatch.setattr(spool, "POINTS_AT_ONCE", 1000)
    predict("tiles", "-o", "parts", "--shard", "1/2")
    shutil.move("tiles", "moved")
    assert predict("moved", "-o", "parts", "--resume") == ["skipped", "classified"] * 2
    np.testing.assert_equal(codes_in("parts"), codes_in("whole"))


def test_resuming_redoes_a_tile_whose_neighbour_has_arrived_but_not_a_corrected_one(
    survey, workdir
):
    cut_in_four(survey)
    shutil.move("tiles/1_1.laz", "late.laz")
    predict("tiles", "-o", "out")
    corrected = laspy.read("out/0_0.laz")
    corrected.classification[:] = 9
    corrected.write("out/0_0.laz")
    shutil.move("late.laz", "tiles/1_1.laz")
    with pytest.warns(point2vec.Point2VecWarning, match="has been corrected"):
        assert predict("tiles", "-o", "out", "--resume") == ["skipped"] + ["classified"] * 3
    assert set(codes_in("out")["0_0.laz"]) == {9}
    assert predict("tiles/1_1.laz", "-o", "out", "--resume") == ["skipped"]


def test_scans_of_the_same_place_or_of_far_places_are_no_context(survey, workdir):
    corner = survey.take((survey.points[:, :2] < 30).all(1))
    scenes.write(workdir / "tiles/a.laz", corner)
    scenes.write(workdir / "tiles/same_place.laz", survey)
    scenes.write(
        workdir / "tiles/far.laz", replace(corner, points=corner.points + np.r_[200, 0, 0])
    )
    predict("tiles", "-o", "out")
    assert json.loads(next(Path("out/.point2vec").glob("a.*")).read_text())["context"] == []
    assert np.array_equal(codes_in("out")["a.laz"], point2vec.load(MODEL).segment("tiles/a.laz"))


def test_a_damaged_neighbour_stops_no_other_tile_and_counts_once_it_is_mended(survey, workdir):
    cut_in_four(survey)
    damaged = Path("tiles/1_1.laz")
    content = damaged.read_bytes()
    damaged.write_bytes(content[:2000] + bytes(len(content) - 2100) + content[-100:])
    with pytest.warns(point2vec.Point2VecWarning, match="less context"), pytest.raises(SystemExit):
        predict("tiles", "-o", "out")
    assert len(codes_in("out")) == 3
    damaged.write_bytes(content)
    Path("report.json").unlink()
    assert predict("tiles", "-o", "out", "--resume") == ["classified"] * 4


def test_a_tile_with_a_false_unit_is_refused_among_others_and_lends_them_nothing(survey, workdir):
    feet = (survey.points + PARIS) / 0.3048
    is_left = survey.points[:, 0] < 50
    feet[np.flatnonzero(~is_left)[::10], 2] += 100
    Path("tiles").mkdir()
    write("tiles/true.las", feet[is_left], "EPSG:2263")
    write("tiles/false.las", feet[~is_left], "EPSG:2263+5703")
    with pytest.warns(point2vec.Point2VecWarning), pytest.raises(SystemExit):
        predict("tiles", "-o", "out")
    (receipt,) = Path("out/.point2vec").glob("*.las*")
    assert json.loads(receipt.read_text())["context"] == []
