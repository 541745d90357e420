"""Tables that do not say where their coordinates are, and the option that does."""

import h5py
import numpy as np
import pytest

from point2vec.formats import read_cloud, read_points
from point2vec.utils.errors import Point2VecWarning, UserError
from tests.formats.forms import as_text, random_points, refusal, write_example

pytestmark = pytest.mark.filterwarnings("error")

POINTS = random_points(60) / 1024
STEPS = np.random.default_rng(0).random(60)


def save_hdf5(path, table):
    with h5py.File(path, "w") as file:
        file.create_dataset("points", data=table, chunks=(7, 2))


TABLES = {
    "a.txt": lambda path, table: path.write_text(as_text(table.tolist())),
    "a.npy": np.save,
    "records.npy": lambda path, table: np.save(path, np.rec.fromarrays(table.T)),
    "a.npz": np.savez,
    "a.h5": save_hdf5,
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    ("first", "cause"),
    [
        (np.arange(60), "number the rows"),
        (1001 + np.cumsum(1 + STEPS // 0.3), "number the rows"),
        (np.argsort(STEPS), "number the rows"),
        (np.arange(60) / 10, "hold times"),
        (np.cumsum(STEPS), "hold times"),
        (1.6e9 + STEPS, "hold times"),
        (np.full(60, 1.6e18), "hold times"),
    ],
)
def test_a_first_column_that_is_not_x_is_refused_until_it_is_named(tmp_path, name, first, cause):
    TABLES[name](tmp_path / name, np.column_stack([first, POINTS]))
    message = refusal(tmp_path / name)
    assert cause in message
    assert "--columns id,x,y,z" in message
    cloud = read_cloud(tmp_path / name, columns="id,x,y,z")
    np.testing.assert_array_equal(cloud.points, POINTS)
    np.testing.assert_array_equal(cloud.attributes["id"], first)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "points",
    [
        np.unique(POINTS, axis=0),
        np.column_stack([np.arange(60) % 10, np.arange(60) // 10, STEPS]),
        np.column_stack([np.arange(60) // 10, np.arange(60) % 10, STEPS]),
        POINTS + np.array([32_500_000, 5_600_000, 0]),
    ],
    ids=["sorted", "rows of a grid", "columns of a grid", "zone in front"],
)
def test_clouds_in_order_are_not_taken_for_numbered_rows(tmp_path, name, points):
    TABLES[name](tmp_path / name, np.column_stack([points, STEPS]))
    np.testing.assert_array_equal(read_points(tmp_path / name), points)


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(
    "columns",
    [
        "_,y,x,z,intensity",
        " _, Y, X, Z, Intensity",
        "x=2,y=1,z=3,intensity=-1",
        [2, 1, 3, "intensity=4"],
    ],
)
def test_columns_in_order_or_picked(tmp_path, name, columns):
    TABLES[name](tmp_path / name, np.column_stack([STEPS, POINTS[:, [1, 0, 2]], STEPS]))
    cloud = read_cloud(tmp_path / name, columns=columns)
    np.testing.assert_array_equal(cloud.points, POINTS)
    np.testing.assert_array_equal(cloud.attributes["intensity"], STEPS.astype(np.float32))


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("id,a,b,c", "a,b,c"),
        ("# id,A (m),B (m),C (m)", "x=a,y=b,z=c"),
        ("id,a,b,c", "_,x,y,z"),
        ("id,x,y,z", "x,y,z"),
        ("x,y,z,t", "1,2,3"),
    ],
)
def test_columns_with_a_header(tmp_path, header, columns):
    (tmp_path / "a.csv").write_text(f"{header}\n7,1.5,2,3\n9,4,5,6\n")
    assert read_points(tmp_path / "a.csv", columns=columns).tolist() == [[1.5, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("x,y", "does not give x, y and z"),
        ("x,y,z,x", "repeats a name"),
        ("x=0,y=1,z=2,x=3", "gives x twice"),
        ("0,1,1", "picks twice"),
        ("0,1,4", "picks column 4"),
        ("x,y,z,a,b", "has 4 columns, but --columns names 5"),
        ("a,b,c", "exactly one called 'a'"),
        ("id,x,y,z", "other places than --columns"),
        ("x:float64,y,z", "types are for raw binary"),
    ],
)
def test_columns_that_do_not_fit(tmp_path, columns, cause):
    (tmp_path / "a.csv").write_text("x,y,z,t\n7,1.5,2,3\n9,4,5,6\n")
    with pytest.raises(UserError, match=cause):
        read_points(tmp_path / "a.csv", columns=columns)


def test_columns_are_not_ignored_in_silence(tmp_path):
    with pytest.warns(Point2VecWarning, match=r"does not apply to \.ply"):
        read_points(write_example(tmp_path, "ascii.ply"), columns="y,x,z")


@pytest.mark.parametrize("width", [3, 6, 7, 8, 9, 12])
def test_raw_binary_of_an_unknown_layout_needs_columns(tmp_path, width):
    table = np.column_stack([50 * POINTS, *[STEPS] * (width - 3)]).astype("<f4")
    table.tofile(tmp_path / "a.bin")
    assert "ambiguous" in refusal(tmp_path / "a.bin")
    found = read_points(tmp_path / "a.bin", columns="x,y,z" + ",_" * (width - 3))
    np.testing.assert_array_equal(found, table[:, :3])


def test_raw_binary_with_types(tmp_path):
    far = POINTS / 3 + 5_000_000
    np.rec.fromarrays([*far.T, np.arange(60)], "<f8,<f8,<f8,<i8").tofile(tmp_path / "a.bin")
    cloud = read_cloud(tmp_path / "a.bin", columns="x:float64,y:float64,z:float64,ring:int64")
    np.testing.assert_array_equal(cloud.points, far)
    assert cloud.attributes["ring"].tolist() == list(range(60))
    assert "ambiguous" in refusal(tmp_path / "a.bin")
    assert "another type" in refusal(tmp_path / "a.bin", columns="kitti")


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("x,y,z", "seems to have 4 float32 values"),
        ("nuscenes", "seems to have 4 float32 values"),
        ("0,1,2", "cannot be picked"),
    ],
)
def test_raw_binary_refuses_columns_that_would_shift_its_values(tmp_path, columns, cause):
    np.column_stack([POINTS, STEPS]).astype("<f4").tofile(tmp_path / "a.bin")
    assert cause in refusal(tmp_path / "a.bin", columns=columns)
