"""PCD. pypcd4 refuses old headers, rounds ASCII files and accepts truncated ones."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.attributes import bare, named_fields
from point2vec.formats.base import AXES, Fields, Geometry, ReadOptions
from point2vec.utils.errors import UserError, import_extra, require

_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


@dataclass(frozen=True)
class _Header:
    encoding: str
    count: int
    record: np.dtype
    columns: dict[str, np.ndarray]  # where each field's values stand in a line of text
    width: int  # the values in a line of text


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        header = _interpret(_read_entries(file))
        names = [*AXES, *(n for n in header.columns if options.attributes and n not in AXES)]
        match header.encoding:
            case "binary":
                points, fields = records.binary_table(
                    file, header.count, header.record, options.attributes
                )
                return Geometry(points, fields=fields)
            case "ascii":
                fields = _read_ascii(file, header, names)
            case "binary_compressed":
                base.check_unpacked_size(header.count * header.record.itemsize, path)
                fields = _read_compressed(file, header, names)
            case _:
                raise UserError(f"has the unknown encoding {header.encoding!r:.40}")
        points = np.stack([fields.pop(axis) for axis in AXES], axis=1, dtype=np.float64)
        return Geometry(points, fields=fields)


def _read_entries(file: BinaryIO) -> dict[str, list[str]]:
    entries = {}
    for line in records.content_lines(raw.decode("utf-8-sig", "replace") for raw in file):
        key, *values = line.lower().split()
        entries["fields" if key == "columns" else key] = values or [""]  # the oldest name
        if key == "data":
            return entries
    raise UserError("is truncated or not PCD: it has no DATA line")


def _interpret(entries: dict[str, list[str]]) -> _Header:
    """Old headers leave entries out. The defaults are those of PCL."""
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
    width = sum(repeats)
    require(
        width <= base.MAX_COLUMNS,
        f"has {width:,} values a point, and the limit is {base.MAX_COLUMNS:,}",
    )
    types = []
    for i, (kind, size, repeat) in enumerate(zip(kinds, sizes, repeats, strict=True)):
        is_number = f"{kind}{size}" in _TYPES and repeat > 0
        names[i] = names[i] if is_number else "_"
        code = f"{repeat if repeat > 1 else ''}<{kind}{size}"
        types.append(np.dtype(code if names[i] != "_" else f"V{size * repeat}"))
    positions = np.split(np.arange(width), np.cumsum(repeats)[:-1])
    columns = named_fields(zip(names, positions, strict=True))

    keys = entries.keys() & {"points", "width", "height"}
    stated = {key: records.parse_count(entries[key][0], "points") for key in keys}
    counts = [stated["points"]] if "points" in stated else []
    if "width" in stated:
        counts.append(stated["width"] * stated.get("height", 1))
    require(counts, "is damaged: it has neither POINTS nor WIDTH")
    base.check_count(max(counts))
    require(min(counts) == max(counts), "is damaged: POINTS is not WIDTH times HEIGHT")
    base.require_points(counts[0])
    return _Header(entries["data"][0], counts[0], records.record_type(names, types), columns, width)


def _read_ascii(file: BinaryIO, header: _Header, names: list[str]) -> Fields:
    wanted = np.concatenate([header.columns[name] for name in names]).tolist()
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        table = records.text_table(lines, header.count, header.width, wanted)
        records.check_no_more_lines(lines)
    fields = {}
    for name in names:
        dtype, width = header.record[name], len(header.columns[name])
        values, table = table[:, :width].reshape(-1, *dtype.shape), table[:, width:]
        fields[name] = values if name in AXES else records.as_declared(values, dtype.base)
    return fields


def _read_compressed(file: BinaryIO, header: _Header, names: list[str]) -> Fields:
    lzf = import_extra("lzf", "pcd", "reading compressed PCD")
    packed_size, size = base.read_struct(file, "<II")
    base.check_bytes_left(file, packed_size)
    require(size == header.count * header.record.itemsize, "is damaged: its sizes disagree")
    with base.parsing("PCD"):
        data = lzf.decompress(file.read(packed_size), size)
    require(data is not None and len(data) == size, "is damaged: it does not decompress")

    # Here the data is stored field by field: every x, then every y, and so on.
    assert header.record.fields
    places = {name: header.record.fields[name][:2] for name in names}
    return {
        name: np.frombuffer(data, dtype, header.count, offset * header.count)
        for name, (dtype, offset) in places.items()
    }
