"""NPY, NPZ and HDF5."""

import h5py
import numpy as np
import pytest

from point2vec.formats import arrays, base, read_cloud, read_points
from point2vec.utils.errors import Point2VecWarning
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
        np.rec.fromarrays(POINTS.T[:, None]),
        np.rec.fromarrays([np.arange(30), POINTS], [("id", "i4"), ("position", "f8", 3)]),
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


def test_a_damaged_hdf5_chunk_is_blamed_on_the_file(tmp_path):
    path = write_example(tmp_path, "plain.h5")
    with h5py.File(path) as file:
        offset = file["scan/points"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(20))
    assert "damaged or not HDF5" in refusal(path)


def test_hdf5_gives_any_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 100)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = POINTS
    with arrays.open_hdf5(tmp_path / "a.h5") as stored:
        for columns in ([], [1, 2], [2, 0]):
            part = stored["data"].load_part(columns, slice(7, 99))
            np.testing.assert_array_equal(part, POINTS[7:, columns or slice(None)])


def depth_image():
    rows, columns = np.mgrid[:24, :320] / 100
    return np.dstack([columns, rows, 2 + np.sin(columns + rows)])


@pytest.mark.parametrize("as_records", [False, True])
def test_an_organised_cloud_is_read_row_by_row(tmp_path, as_records):
    image = depth_image()
    image[:5] = np.nan
    colors = np.random.default_rng(0).integers(0, 256, image.shape, np.uint8)
    stored = np.rec.fromarrays(image.transpose(2, 0, 1), names="x,y,z") if as_records else image
    np.savez(tmp_path / "a.npz", xyz=stored, rgb=colors)
    with pytest.warns(Point2VecWarning, match="dropped 1600 of 7680") as caught:
        cloud = read_cloud(tmp_path / "a.npz")
    assert len(caught) == 1
    np.testing.assert_array_equal(cloud.points, image[5:].reshape(-1, 3))
    np.testing.assert_allclose(
        cloud.attributes["color"] * 255, colors[5:].reshape(-1, 3), atol=1e-4
    )


@pytest.mark.parametrize("shape", [(8, 1024), (300, 512), (100, 128)])
def test_a_batch_is_not_taken_for_an_organised_cloud(tmp_path, shape):
    generator = np.random.default_rng(0)
    frames = generator.random((shape[1], 3)) + 0.01 * generator.random((*shape, 3))
    for batch in (frames, generator.random((*shape, 3))):
        np.save(tmp_path / "a.npy", batch)
        assert "several clouds" in refusal(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (90_000_000, 3), "chunks": (10_000, 3)}, "the limit is 512 MiB"),
        ({"shape": (9, 3), "maxshape": (None, 3), "chunks": (90_000_000, 3)}, "limit is 512 MiB"),
        ({"shape": (1_000_000, 3), "chunks": (1, 1)}, "never written"),
    ],
)
def test_a_small_hdf5_file_cannot_ask_for_gigabytes(tmp_path, options, cause):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("points", dtype="f4", **options)
    assert cause in refusal(tmp_path / "a.h5")


@pytest.mark.parametrize(
    "name", ["compressed.npz", "plain.laz", "plain.e57", "binary_compressed.pcd"]
)
def test_every_compressed_form_keeps_the_limit(tmp_path, monkeypatch, name):
    monkeypatch.setattr(base, "MAX_UNPACKED_BYTES", 100)
    monkeypatch.setattr(base, "MAX_EXPANSION", 0)
    assert "would unpack to" in refusal(write_example(tmp_path, name))
