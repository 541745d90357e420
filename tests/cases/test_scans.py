"""Scans in the forms that surveyors report."""

from pathlib import Path

import laspy
import numpy as np
import pytest

import point2vec
from point2vec import Point2VecWarning
from point2vec.formats import ReadOptions, read_scan
from tests.scenes.test_las_output import assert_same_but_classes
from tests.support import scenes
from tests.support.runs import cli, refused

pytestmark = pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
SCANS = Path(__file__).parent / "scans"
CLASSES = "--data.classes", "{ground: [2], vegetation: [5], building: [6]}"


@pytest.fixture
def predict(scene_model, workdir):
    def classified(source):
        cli("predict", scene_model, SCANS / source, "-o", "out.laz", "--overwrite")
        return laspy.read("out.laz", laz_backend=laspy.LazBackend.Laszip)

    return classified


def test_withheld_low_noise(predict, workdir):
    scan = laspy.read(SCANS / "withheld_low_noise.laz")
    scan[:12000].write("clean.laz")
    found = np.array(predict("withheld_low_noise.laz").classification)
    assert np.array_equal(found[:12000], predict(workdir / "clean.laz").classification)
    assert np.array_equal(found[12000:], scan.classification[12000:])


def test_codes_to_keep(predict):
    given = np.array(laspy.read(SCANS / "codes_to_keep.laz").classification[:40])
    assert set(given) == {7, 18}
    assert np.array_equal(predict("codes_to_keep.laz").classification[:40], given)


@pytest.mark.parametrize("name", ["waveform_old_format.las", "unchunked.laz"])
def test_laszip_reads_the_same_points(predict, name):
    assert_same_but_classes(laspy.read(SCANS / name), after := predict(name), after.classification)


def test_returns_invalid(tmp_path):
    with pytest.warns(Point2VecWarning, match="returns that cannot be true"):
        tile = scenes.tile_of(SCANS / "returns_invalid.laz", tmp_path / "tile", "returns")
    is_zero = np.array(laspy.read(SCANS / "returns_invalid.laz").return_number) == 0
    is_missing = np.isnan(tile.attributes(slice(None))["returns"]).all(1)
    assert np.array_equal(is_missing, is_zero[tile.array("rows")])


@pytest.mark.parametrize(
    ("file", "column", "unlabelled"),
    [
        ("labels_nan/tile.txt", "Label", 593),
        ("label_name/tile.ply", "scalar_Label", 0),
        ("several_extra_lists/tile.las", "truth", 0),
    ],
)
def test_labels(workdir, file, column, unlabelled):
    (piece,) = read_scan(SCANS / file, ReadOptions(label_column=column))
    assert (~np.isin(piece.parts, [1, 2, 5, 6])).sum() == unlabelled
    flags = *CLASSES, "--data.label_column", column
    assert scenes.fit(workdir, "segment_scenes", (SCANS / file).parent, *flags).last.exists()


def test_no_data(workdir):
    flags = *CLASSES, "--data.channels", "[deviation]"
    run = scenes.fit(workdir, "segment_scenes", SCANS / "no_data", *flags)
    (channel,) = point2vec.load(run.last).manifest.preprocessing.channels
    assert 1 < channel.centre[0] < 40
    assert channel.spread[0] < 40


def test_standard_fields(predict):
    scan = predict("standard_fields.csv")
    assert (scan.gps_time[0], set(scan.point_source_id), min(scan.return_number)) == (3e8, {12}, 1)
    assert not [*scan.point_format.extra_dimension_names]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("zero_rows.xyz", "3 row(s) at 0 0 0"), ("waveform_several_channels.las", "Write a .las")],
)
def test_refusals(scene_model, workdir, capsys, name, cause):
    assert cause in refused(capsys, "predict", scene_model, SCANS / name, "-o", "out.laz")
