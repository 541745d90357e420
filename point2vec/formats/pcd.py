"""PCD. pypcd4 refuses old headers, rounds ASCII files and accepts truncated ones."""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.errors import UserError, import_extra, require
from point2vec.formats import records
from point2vec.formats.arrays import AXES
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count


@dataclass(frozen=True)
class _Header:
    encoding: str
    count: int
    record: np.dtype  # has only the fields x, y and z, at their offsets in a whole record
    columns: list[int]  # where x, y and z stand in a line of text
    width: int  # the values in a line of text


def read(path: Path) -> Geometry:
    with path.open("rb") as file, parsing("PCD"):
        header = _interpret(_read_entries(file))
        match header.encoding:
            case "ascii":
                return Geometry(_read_ascii(file, header))
            case "binary":
                return Geometry(records.binary_points(file, header.count, header.record))
            case "binary_compressed":
                return Geometry(_read_compressed(file, header))
        raise UserError(f"has the unknown encoding {header.encoding!r:.40}")


def _read_entries(file: BinaryIO) -> dict[str, list[str]]:
    entries = {}
    for line in records.content_lines(raw.decode("utf-8-sig", "replace") for raw in file):
        key, *values = line.lower().split()
        entries["fields" if key == "columns" else key] = values  # the oldest name
        if key == "data":
            return entries
    raise UserError("is truncated or not PCD: it has no DATA line")


def _interpret(entries: dict[str, list[str]]) -> _Header:
    """Old headers leave entries out. The defaults are those of PCL."""
    names = entries.get("fields", [])
    require(all(names.count(axis) == 1 for axis in AXES), f"needs fields x, y, z, but has {names}")
    kinds = entries.get("type", ["f"] * len(names))
    sizes = np.array(entries.get("size", [4] * len(names)), np.int64)
    repeats = np.array(entries.get("count", [1] * len(names)), np.int64)
    axes = [names.index(axis) for axis in AXES]
    require(
        len(kinds) == len(sizes) == len(repeats) == len(names)
        and min(*sizes, *repeats) >= 0
        and all(repeats[i] == 1 and kinds[i] in ("f", "i", "u") for i in axes),
        "is damaged: SIZE, TYPE and COUNT do not fit FIELDS",
    )
    record = np.dtype(
        {
            "names": AXES,
            "formats": [f"<{kinds[i]}{sizes[i]}" for i in axes],
            "offsets": [int(sizes[:i] @ repeats[:i]) for i in axes],
            "itemsize": int(sizes @ repeats),
        }
    )

    counts = [int(entries["points"][0])] if "points" in entries else []
    if "width" in entries:
        counts.append(int(entries["width"][0]) * int(entries.get("height", ["1"])[0]))
    require(counts, "is damaged: it has neither POINTS nor WIDTH")
    check_count(max(counts))
    require(min(counts) == max(counts), "is damaged: POINTS is not WIDTH times HEIGHT")
    require(counts[0], "holds no points")
    columns = [int(repeats[:i].sum()) for i in axes]
    return _Header(entries["data"][0], counts[0], record, columns, int(repeats.sum()))


def _read_ascii(file: BinaryIO, header: _Header) -> np.ndarray:
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        points = records.text_table(lines, header.count, header.width)[:, header.columns]
        records.check_no_more_lines(lines)
    return points


def _read_compressed(file: BinaryIO, header: _Header) -> np.ndarray:
    lzf = import_extra("lzf", "pcd", "reading compressed PCD")
    packed_size, size = struct.unpack("<II", file.read(8))
    records.check_bytes_left(file, packed_size)
    require(size == header.count * header.record.itemsize, "is damaged: its sizes disagree")
    data = lzf.decompress(file.read(packed_size), size)
    require(data is not None and len(data) == size, "is damaged: it does not decompress")

    # Here the data is stored field by field: every x, then every y, and so on.
    assert header.record.fields
    columns = [
        np.frombuffer(data, dtype, header.count, offset * header.count)
        for dtype, offset, *_ in header.record.fields.values()
    ]
    return np.stack(columns, axis=1, dtype=np.float64)
