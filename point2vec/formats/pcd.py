"""PCD. pypcd4 refuses old headers, rounds ASCII files and accepts truncated ones."""

import io
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.attributes import bare
from point2vec.formats.base import AXES, Geometry, ReadOptions
from point2vec.utils.errors import UserError, import_extra, require

_TYPES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")


class _Field(NamedTuple):
    """One entry of FIELDS, with its TYPE, SIZE and COUNT."""

    name: str
    kind: str
    size: int
    repeats: int

    @property
    def type_code(self) -> str:
        return f"{self.kind}{self.size}"

    @property
    def is_number(self) -> bool:
        return self.type_code in _TYPES and self.repeats > 0


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        entries = _read_entries(file)
        record, text_record = _record_types(_declared_fields(entries))
        count = _count_points(entries)
        match entries["data"][0]:
            case "binary":
                points, fields = records.binary_table(file, count, record, options.attributes)
            case "ascii":
                points, fields = _read_ascii(file, count, text_record, options.attributes)
                for name, values in fields.items():
                    fields[name] = records.as_declared(values, record[name].base)
            case "binary_compressed":
                base.check_unpacked_size(count * record.itemsize, path)
                points, fields = _read_compressed(file, count, record)
            case encoding:
                raise UserError(f"has the unknown encoding {encoding!r:.40}")
    if not options.attributes:
        return Geometry(points)
    return Geometry(points, fields=fields)


def _read_entries(file: BinaryIO) -> dict[str, list[str]]:
    """The header's lines, by their first word. The file is left at the start of the data."""
    entries = {}
    lines = (line.decode("utf-8-sig", "replace") for line in file)
    for line in records.content_lines(lines):
        key, *values = line.lower().split()
        if key == "columns":  # the oldest name
            key = "fields"
        entries[key] = values or [""]
        if key == "data":
            return entries
    raise UserError("is truncated or not PCD: it has no DATA line")


def _declared_fields(entries: dict[str, list[str]]) -> list[_Field]:
    """Old headers lack TYPE, SIZE or COUNT, and get the defaults of PCL."""
    names = entries.get("fields", [])
    bare_names = [bare(name) for name in names]
    for axis in AXES:
        has_axis = axis in names and bare_names.count(axis) == 1
        require(has_axis, f"needs fields x, y, z, but has {names}")
    field_count = len(names)
    kinds = entries.get("type", ["f"] * field_count)
    size_words = entries.get("size", ["4"] * field_count)
    repeat_words = entries.get("count", ["1"] * field_count)
    sizes = [records.parse_count(word, "bytes") for word in size_words]
    repeats = [records.parse_count(word, "values") for word in repeat_words]

    misfit = "is damaged: SIZE, TYPE and COUNT do not fit FIELDS"
    for entry in (kinds, sizes, repeats):
        require(len(entry) == field_count, misfit)
    fields = list(map(_Field, names, kinds, sizes, repeats))
    for field in fields:
        require(field.size <= base.MAX_COLUMNS, misfit)
        if field.name in AXES:
            require(field.is_number and field.repeats == 1, misfit)
    width = sum(repeats)
    if width > base.MAX_COLUMNS:
        raise UserError(f"has {width:,} values a point, and the limit is {base.MAX_COLUMNS:,}")
    return fields


def _record_types(fields: list[_Field]) -> tuple[np.dtype, np.dtype]:
    """The type of a point in binary, and the type of a line of text that is parsed as float64."""
    names = []
    binary_types = []
    text_types = []
    for field in fields:
        shape = () if field.repeats == 1 else (field.repeats,)
        text_types.append(np.dtype((np.float64, shape)))
        if field.is_number:
            names.append(field.name)
            value_type = f"<{field.type_code}"
            binary_types.append(np.dtype((value_type, shape)))
        else:
            names.append("_")
            padding_bytes = field.size * field.repeats
            binary_types.append(np.dtype(f"V{padding_bytes}"))
    binary_record = records.record_type(names, binary_types)
    text_record = records.record_type(names, text_types)
    return binary_record, text_record


def _count_points(entries: dict[str, list[str]]) -> int:
    stated = {}
    for key in ("points", "width", "height"):
        if key in entries:
            word = entries[key][0]
            stated[key] = records.parse_count(word, "points")
    counts = []
    if "points" in stated:
        counts.append(stated["points"])
    if "width" in stated:
        height = stated.get("height", 1)
        counts.append(stated["width"] * height)
    require(counts, "is damaged: it has neither POINTS nor WIDTH")
    base.check_count(max(counts))
    require(min(counts) == max(counts), "is damaged: POINTS is not WIDTH times HEIGHT")
    base.require_points(counts[0])
    return counts[0]


def _read_ascii(file: BinaryIO, count: int, record: np.dtype, attributes: bool) -> records.Table:
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        table = records.text_table(lines, count, record, attributes)
        records.check_no_more_lines(lines)
    return table


def _read_compressed(file: BinaryIO, count: int, record: np.dtype) -> records.Table:
    lzf = import_extra("lzf", "pcd", "reading compressed PCD")
    packed_size, size = base.read_struct(file, "<II")
    base.check_bytes_left(file, packed_size)
    require(size == count * record.itemsize, "is damaged: its sizes disagree")
    with base.parsing("PCD"):
        data = lzf.decompress(file.read(packed_size), size)
    if data is None or len(data) != size:
        raise UserError("is damaged: it does not decompress")

    # Here the data is stored field by field: every x, then every y, and so on.
    assert record.fields is not None
    fields = {}
    for name, (dtype, offset, *_) in record.fields.items():
        field_start = offset * count
        fields[name] = np.frombuffer(data, dtype, count, field_start)
    coordinates = [fields.pop(axis) for axis in AXES]
    points = np.stack(coordinates, axis=1, dtype=np.float64)
    return points, fields
