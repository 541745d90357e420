"""What is special to PLY, PCD, LAS and LAZ."""

import errno
import io
import os
import re
import struct
from functools import partial

import laspy
import lzf
import numpy as np
import pytest

from point2vec.formats import las, read_points, records
from point2vec.utils.errors import Point2VecWarning
from tests.formats.forms import (
    MESH_FORMS,
    POINT_FORMS,
    as_text,
    random_points,
    refusal,
    write_example,
)

POINTS = random_points()


def patch(path, offset, layout, value):
    data = bytearray(path.read_bytes())
    struct.pack_into(layout, data, offset, value)
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["binary_big_endian.ply", "binary.pcd", "plain.las", "plain.laz"])
def test_blocks_join_in_order(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "_BLOCK_BYTES", 250)
    monkeypatch.setattr(las, "_BLOCK_BYTES", 250)
    np.testing.assert_array_equal(read_points(write_example(tmp_path, name)), POINTS)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("ascii.ply", b"vertex 30", b"vertex 29", "more lines"),
        ("binary_big_endian.ply", b"vertex 30", b"vertex 29", "more data"),
        ("ascii.ply", b"double z", b"double w", "property z"),
        ("ascii.ply", b"property uchar red\n", b"", "4 values"),
        ("ascii.ply", b"uchar red", b"list uchar uchar red", "lacks values"),
        ("ascii.ply", b"face 0", b"tristrips 1", "0 of 1 faces"),
        ("ascii.ply", b"uchar red", b"colour red", "unknown type 'colour'"),
        ("ascii.pcd", b"WIDTH 30", b"WIDTH 29", "WIDTH times HEIGHT"),
        ("ascii.pcd", b" 30\n", b" 29\n", "more lines"),
        ("binary.pcd", b"SIZE 2 ", b"SIZE ", "do not fit"),
        ("binary_compressed.pcd", b" 30\n", b" 29\n", "sizes disagree"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(tmp_path, name, old, new, cause):
    path = write_example(tmp_path, name)
    path.write_bytes(path.read_bytes().replace(old, new))
    assert cause in refusal(path)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd"])
def test_text_forms_survive_a_windows_editor(tmp_path, name):
    path = write_example(tmp_path, name)
    path.write_text(path.read_text() + "\n", "utf-8-sig", newline="\r\n")
    np.testing.assert_array_equal(read_points(path), POINTS)


@pytest.mark.parametrize(
    "header",
    [
        "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH 30\nHEIGHT 1\nPOINTS 30\n",
        "# .PCD v.4\nCOLUMNS x y z\nPOINTS 30\n",
    ],
)
def test_old_pcd_headers(tmp_path, header):
    points = POINTS + 5_648_000  # more digits than the declared float32 holds
    (tmp_path / "a.pcd").write_text(f"{header}DATA ascii\n{as_text(points)}")
    np.testing.assert_array_equal(read_points(tmp_path / "a.pcd"), points)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_organised_pcd_with_repeated_and_padding_fields(tmp_path, encoding):
    fields = [np.ones((30, 2)), POINTS[:, :1], POINTS[:, 1:2], np.ones((30, 1)), POINTS[:, 2:]]
    by_field = b"".join(field.astype("<f4").tobytes() for field in fields)
    packed = lzf.compress(by_field)
    body = {
        "ascii": as_text(np.hstack(fields)).encode(),
        "binary": np.hstack(fields).astype("<f4").tobytes() + bytes(99),  # PCL pads its files
        "binary_compressed": struct.pack("<II", len(packed), len(by_field)) + packed,
    }[encoding]
    header = (
        "FIELDS _ x y _ z\nSIZE 4 4 4 4 4\nTYPE F F F F F\nCOUNT 2 1 1 1 1\n"
        f"WIDTH 6\nHEIGHT 5\nDATA {encoding}\n"
    )
    (tmp_path / "a.pcd").write_bytes(header.encode() + body)
    np.testing.assert_array_equal(read_points(tmp_path / "a.pcd"), POINTS)


@pytest.mark.parametrize(("offset", "cause"), [(100, "too many records"), (107, "the limit")])
def test_las_counts_in_the_billions_are_refused(tmp_path, offset, cause):
    path = write_example(tmp_path, "plain.las")
    patch(path, offset, "<I", 4_000_000_000)
    assert cause in refusal(path)


def test_a_laz_chunk_count_in_the_billions_is_refused(tmp_path):
    path = write_example(tmp_path, "plain.laz")
    (data_start,) = struct.unpack_from("<I", path.read_bytes(), 96)
    (table_start,) = struct.unpack_from("<q", path.read_bytes(), data_start)
    patch(path, table_start + 4, "<I", 4_000_000_000)
    assert "too many chunks" in refusal(path)


def test_a_panic_of_the_laz_decoder_becomes_our_error(tmp_path):
    path = write_example(tmp_path, "layered.laz")
    (data_start,) = struct.unpack_from("<I", path.read_bytes(), 96)
    patch(path, data_start - 8, "<H", 0)  # how many items a compressed point has
    assert "damaged" in refusal(path)


def test_las_points_outside_the_declared_bounds_warn(tmp_path):
    path = write_example(tmp_path, "plain.las")
    patch(path, 179, "<d", 0.0)  # the largest x
    with pytest.warns(Point2VecWarning, match=r"plain\.las: has points outside"):
        read_points(path)


@pytest.mark.filterwarnings("error")
def test_las_that_was_never_finished_is_counted_by_its_size(tmp_path):
    path = write_example(tmp_path, "plain.las")
    patch(path, 107, "<I", 0)
    patch(path, 179, "<d", 0.0)
    np.testing.assert_array_equal(read_points(path), POINTS)
    path.write_bytes(path.read_bytes()[:-1])
    assert "the last one is cut off" in refusal(path)


def save_many(path, point_format, count):
    data = laspy.LasData(laspy.LasHeader(point_format=point_format))
    data.x, data.y, data.z = np.random.default_rng(0).random((3, count)) * 100
    data.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path


@pytest.mark.parametrize(("stored", "counted"), [(30, 20), (50_030, 50_020), (50_030, 50_000)])
@pytest.mark.parametrize("point_format", [3, 6])
@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_las_that_counts_too_few_points_is_refused(tmp_path, name, point_format, stored, counted):
    path = save_many(tmp_path / name, point_format, stored)
    assert len(read_points(path)) == stored
    patch(path, 107 if point_format < 6 else 247, "<I", counted)
    assert f"more points than the {counted:,}" in refusal(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("spare", [bytes(340), b"written by a scanner " * 3])
def test_las_may_have_spare_bytes(tmp_path, spare):
    path = save_many(tmp_path / "a.las", 3, 30)
    path.write_bytes(path.read_bytes() + spare)
    assert len(read_points(path)) == 30


@pytest.mark.parametrize("bad_byte", [50_000, -1])  # among the points, and in the chunk table
def test_a_disk_that_fails_within_laz_is_not_called_damage(tmp_path, monkeypatch, bad_byte):
    path = save_many(tmp_path / "a.laz", 6, 20_000)
    bad_byte %= path.stat().st_size

    class Failing(io.BufferedReader):
        def readinto(self, buffer):
            if self.tell() <= bad_byte < self.tell() + len(buffer):
                raise OSError(errno.EIO, "")
            return super().readinto(buffer)

    monkeypatch.setattr("io.open", lambda name, *_: Failing(io.FileIO(name)))
    assert refusal(path) == f"cannot be read ({os.strerror(errno.EIO)})"


def test_laz_whose_points_wander_off_is_refused(tmp_path):
    path = save_many(tmp_path / "a.laz", 6, 3000)
    patch(path, 3000, "<I", 0)
    assert "damaged" in refusal(path)


@pytest.mark.parametrize("name", ["ascii.ply", "ascii.pcd", "plain.obj", "plain.off", "plain.ptx"])
@pytest.mark.parametrize("word", ["1.#QNAN0", "-1.#IND", "1,#INF00", "-nan(ind)", "1.#J"])
def test_visual_cs_nan_is_not_one(tmp_path, name, word):
    points = POINTS.copy()
    points[3, 2] = 7777.25
    write = POINT_FORMS.get(name) or partial(MESH_FORMS[name], faces=[])
    write(tmp_path / name, points)
    (tmp_path / name).write_text(re.sub(r"7777\.250*", word, (tmp_path / name).read_text()))
    with pytest.warns(Point2VecWarning, match="dropped 1 of 30"):
        np.testing.assert_array_equal(read_points(tmp_path / name), np.delete(POINTS, 3, axis=0))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_binary_ply_may_start_with_a_line_feed(tmp_path, newline):
    header = [b"ply", b"format binary_little_endian 1.0", b"comment " + b"long " * 9999]
    header += [b"element vertex 2", *(b"property uchar " + axis for axis in (b"x", b"y", b"z"))]
    data = newline.join([*header, b"end_header", bytes([10, 13, 10, 4, 5, 6])])
    (tmp_path / "a.ply").write_bytes(data)
    assert read_points(tmp_path / "a.ply").tolist() == [[10, 13, 10], [4, 5, 6]]
