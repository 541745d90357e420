"""Generated files in the forms that real programs write, against their known points."""

import json
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from point2vec.formats import read_cloud, read_points
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import refusal

pytestmark = pytest.mark.filterwarnings("error")

FILES = Path(__file__).parent / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text())
REFUSALS = {
    "one_row_more_than_header.ply": "more lines than its header announces (1 more). Correct",
    "splat_compressed.ply": "compressed Gaussian splats. Export",
    "survey_ids.csv": "seems to number the rows. Say what the columns are with --columns",
}
WARNINGS = {
    "depth_zeros.pcd": "dropped 401 of 1200 points at 0 0 0",
    "empty_first_row.csv": "dropped 1 of 100 points",
    "image_h_w_3.npy": "one cloud of 10 by 20 points",
    "msvc_qnan_in_z.xyz": "dropped 2 of 202 points",
    "points_with_camera_markers.glb": "taken for markers",
}


def assert_as_expected(points, expected):
    bounds = [points.min(axis=0), points.max(axis=0)]
    np.testing.assert_allclose(bounds, [expected["min"], expected["max"]], rtol=1e-7)
    assert len(points) == expected.get("points", 8192)


@pytest.mark.parametrize("name", [name for name in EXPECTED if name not in REFUSALS])
def test_case_reads(name):
    warning = WARNINGS.get(name)
    with pytest.warns(Point2VecWarning, match=warning) if warning else nullcontext():
        cloud = read_cloud(FILES / name)
    assert cloud.kind == EXPECTED[name]["kind"]
    assert_as_expected(cloud.points, EXPECTED[name])


@pytest.mark.parametrize("name", REFUSALS)
def test_case_is_refused_with_cause_and_remedy(name):
    assert REFUSALS[name] in refusal(FILES / name)


def test_the_remedy_for_point_numbers_works():
    points = read_points(FILES / "survey_ids.csv", columns="id,x,y,z")
    assert_as_expected(points, EXPECTED["survey_ids.csv"])


def test_an_empty_first_row_keeps_its_place():
    with pytest.warns(Point2VecWarning):
        assert read_cloud(FILES / "empty_first_row.csv").finite.tolist() == [False] + [True] * 99


def test_a_face_of_2000_corners_is_filled_and_no_more():
    path = FILES / "costly/flower_2000.obj"
    outline = np.loadtxt(path, usecols=(1, 2), max_rows=2000) @ [1, 1j]
    samples = read_points(path)[:, :2] @ [1, 1j]
    reach = np.interp(np.angle(samples), np.angle(outline), abs(outline), period=2 * np.pi)
    share = abs(samples) / reach
    assert share.max() < 1.001
    assert np.mean(share**2) == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("name", ["crossing_500.obj", "chain_3000.glb"])
def test_tangled_meshes_read(name):
    assert read_points(FILES / "costly" / name).shape == (8192, 3)


def test_hdf5_takes_memory_for_the_wanted_columns_only():
    tracemalloc.start()
    try:
        with pytest.warns(Point2VecWarning, match="at 0 0 0"):
            points = read_points(FILES / "costly/sparse_10Mx64.h5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(points, np.eye(3))
    assert peak < 1.5 * 10_000_000 * points[0].nbytes
