"""PCD. pypcd4 refuses old headers, rounds ASCII files and accepts truncated ones."""

import io
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.attributes import bare
from point2vec.formats.base import AXES, Fields, Geometry, ReadOptions
from point2vec.utils.errors import UserError, import_extra, require

_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        entries = _read_entries(file)
        (record, as_text), count = _record_types(entries), _count_points(entries)
        match entries["data"][0]:
            case "binary":
                points, fields = records.binary_table(file, count, record, options.attributes)
            case "ascii":
                with io.TextIOWrapper(file, "latin-1") as text:
                    lines = records.content_lines(text)
                    points, fields = records.text_table(lines, count, as_text, options.attributes)
                    records.check_no_more_lines(lines)
                fields = {n: records.as_declared(v, record[n].base) for n, v in fields.items()}
            case "binary_compressed":
                base.check_unpacked_size(count * record.itemsize, path)
                fields = _read_compressed(file, count, record)
                points = np.stack([fields.pop(axis) for axis in AXES], axis=1, dtype=np.float64)
            case encoding:
                raise UserError(f"has the unknown encoding {encoding!r:.40}")
    return Geometry(points, fields=fields if options.attributes else {})


def _read_entries(file: BinaryIO) -> dict[str, list[str]]:
    entries = {}
    for line in records.content_lines(raw.decode("utf-8-sig", "replace") for raw in file):
        key, *values = line.lower().split()
        entries["fields" if key == "columns" else key] = values or [""]  # the oldest name
        if key == "data":
            return entries
    raise UserError("is truncated or not PCD: it has no DATA line")


def _record_types(entries: dict[str, list[str]]) -> tuple[np.dtype, np.dtype]:
    """A point in binary, and as the float64 of a line. Old headers get the defaults of PCL."""
    names = entries.get("fields", [])
    has_axes = all(axis in names and [*map(bare, names)].count(axis) == 1 for axis in AXES)
    require(has_axes, f"needs fields x, y, z, but has {names}")
    kinds = entries.get("type", ["f"] * len(names))
    sizes = [records.parse_count(n, "bytes") for n in entries.get("size", ["4"] * len(names))]
    repeats = [records.parse_count(n, "values") for n in entries.get("count", ["1"] * len(names))]
    axes = [names.index(axis) for axis in AXES]
    require(
        len(kinds) == len(sizes) == len(repeats) == len(names)
        and max(sizes) <= base.MAX_COLUMNS
        and all(repeats[i] == 1 and f"{kinds[i]}{sizes[i]}" in _TYPES for i in axes),
        "is damaged: SIZE, TYPE and COUNT do not fit FIELDS",
    )
    if (width := sum(repeats)) > base.MAX_COLUMNS:
        raise UserError(f"has {width:,} values a point, and the limit is {base.MAX_COLUMNS:,}")
    stored, as_text = [], []
    for i, (kind, size, repeat) in enumerate(zip(kinds, sizes, repeats, strict=True)):
        is_number = f"{kind}{size}" in _TYPES and repeat > 0
        names[i], shape = names[i] if is_number else "_", () if repeat == 1 else (repeat,)
        stored.append(np.dtype((f"<{kind}{size}", shape) if is_number else f"V{size * repeat}"))
        as_text.append(np.dtype((np.float64, shape)))
    return records.record_type(names, stored), records.record_type(names, as_text)


def _count_points(entries: dict[str, list[str]]) -> int:
    keys = entries.keys() & {"points", "width", "height"}
    stated = {key: records.parse_count(entries[key][0], "points") for key in keys}
    counts = [stated["points"]] if "points" in stated else []
    if "width" in stated:
        counts.append(stated["width"] * stated.get("height", 1))
    require(counts, "is damaged: it has neither POINTS nor WIDTH")
    base.check_count(max(counts))
    require(min(counts) == max(counts), "is damaged: POINTS is not WIDTH times HEIGHT")
    base.require_points(counts[0])
    return counts[0]


def _read_compressed(file: BinaryIO, count: int, record: np.dtype) -> Fields:
    lzf = import_extra("lzf", "pcd", "reading compressed PCD")
    packed_size, size = base.read_struct(file, "<II")
    base.check_bytes_left(file, packed_size)
    require(size == count * record.itemsize, "is damaged: its sizes disagree")
    with base.parsing("PCD"):
        data = lzf.decompress(file.read(packed_size), size)
    require(data is not None and len(data) == size, "is damaged: it does not decompress")

    # Here the data is stored field by field: every x, then every y, and so on.
    return {
        name: np.frombuffer(data, dtype, count, offset * count)
        for name, (dtype, offset, *_) in (record.fields or {}).items()
    }
