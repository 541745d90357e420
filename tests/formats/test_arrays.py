"""NPY, NPZ and HDF5."""

import h5py
import numpy as np
import pytest

from point2vec.errors import UserError
from point2vec.formats import read_points
from point2vec.formats.hdf5 import open_hdf5
from tests.formats.forms import random_points, refusal, write_example

POINTS = random_points()


@pytest.mark.parametrize(
    "array",
    [
        POINTS.astype(">f4"),
        np.asfortranarray(POINTS),
        np.hstack([POINTS, -POINTS]),
        POINTS[None],
        np.rec.fromarrays(POINTS.T[::-1], names="Z,Y,X"),
    ],
)
def test_arrays_that_are_one_cloud(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_points(tmp_path / "a.npy"), POINTS, strict=True)


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.stack([POINTS, POINTS]), "several clouds"),
        (POINTS.T, "transposed"),
        (POINTS[:, :2], "(30, 2)"),
        (POINTS.ravel(), "(90,)"),
        (POINTS * 1j, "complex"),
        (POINTS.astype(object), "Python objects"),
        (np.rec.fromarrays(POINTS.T, names="a,b,c"), "a, b, c"),
    ],
)
@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_other_arrays_are_refused(tmp_path, name, save, array, cause):
    save(tmp_path / name, array)
    assert cause in refusal(tmp_path / name)


def test_an_archive_needs_one_array_named_like_a_cloud(tmp_path):
    np.savez(tmp_path / "a.npz", normals=-POINTS, XYZ=POINTS)
    np.testing.assert_array_equal(read_points(tmp_path / "a.npz"), POINTS)
    np.savez(tmp_path / "a.npz", before=POINTS, after=-POINTS)
    assert "before, after" in refusal(tmp_path / "a.npz")


def test_hdf5_does_not_read_other_files(tmp_path):
    other = write_example(tmp_path, "plain.h5")
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["points"] = h5py.ExternalLink(other, "scan/points")
    assert "no arrays" in refusal(tmp_path / "link.h5")
    with h5py.File(tmp_path / "raw.h5", "w") as file:
        file.create_dataset("points", (30, 3), "f4", external=[(other, 0, 360)])
    assert "other files" in refusal(tmp_path / "raw.h5")


def test_open_hdf5_names_a_truncated_file(tmp_path):
    path = write_example(tmp_path, "plain.h5")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"plain\.h5: is truncated"), open_hdf5(path):
        pass


@pytest.mark.parametrize("key", ["scan/points", "missing"])
def test_open_hdf5_names_the_file_when_a_read_fails(tmp_path, key):
    path = write_example(tmp_path, "plain.h5")
    with open_hdf5(path) as file:
        offset = file["scan/points"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(20))
    with pytest.raises(UserError, match=r"plain\.h5: "), open_hdf5(path) as file:
        file[key][()]


@pytest.mark.parametrize("error", [KeyError("a bug"), OSError("disk full"), UserError("mine")])
def test_open_hdf5_leaves_the_callers_errors_alone(tmp_path, error):
    with pytest.raises(type(error)) as caught, open_hdf5(write_example(tmp_path, "plain.h5")):
        raise error
    assert caught.value is error
