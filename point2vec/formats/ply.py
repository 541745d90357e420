"""PLY. trimesh cannot read binary files that mix triangles and quads, and rounds ASCII ones."""

import io
import re
import struct
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from point2vec.formats import base, meshes, records
from point2vec.formats.attributes import named_fields
from point2vec.formats.base import AXES, Fields, Geometry, ReadOptions
from point2vec.formats.records import TextRows
from point2vec.utils.errors import UserError, require

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    "char": "i1", "int8": "i1", "uchar": "u1", "uint8": "u1", "bool": "u1", "byte": "u1",
    "short": "i2", "int16": "i2", "ushort": "u2", "uint16": "u2",
    "int": "i4", "int32": "i4", "uint": "u4", "uint32": "u4", "int64": "i8", "uint64": "u8",
    "half": "f2", "float16": "f2", "float": "f4", "float32": "f4", "double": "f8", "float64": "f8",
}  # fmt: skip
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*ply[ \t]*(\r*\n|\r)", re.IGNORECASE)
_SURFACES = ("face", "tristrips")


@dataclass(frozen=True, eq=False)  # two may have the same name
class Property:
    name: str
    value_type: np.dtype
    length_type: np.dtype | None = None  # only a list has one


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    def needed(self) -> list[Property]:
        """x, y and z of the vertices, or the corners of a surface."""
        if self.name == "vertex":
            return [self._find(axis) for axis in AXES]
        return [self._find("vertex_indices", "vertex_index", is_list=True)]

    def _find(self, *names: str, is_list: bool = False) -> Property:
        named = [prop for prop in self.properties if prop.name in names]
        found = [prop for prop in named if (prop.length_type is not None) == is_list]
        require(len(found) == 1, f"needs one {self.name} property {names[0]}, but has {len(found)}")
        return found[0]


class _Column(NamedTuple):
    """One property of all records."""

    values: np.ndarray
    sizes: np.ndarray = np.empty(0, np.int64)  # of each record's list, if it is one


_Columns = dict[Property, _Column]
_Content = tuple[records.Table, dict[Element, _Columns]]  # the vertices, and other elements


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        is_binary, elements = _read_header(file)
        read_data = _read_binary if is_binary else _read_ascii
        (vertices, fields), others = read_data(file, elements, options.attributes)
    surfaces = [element for element in elements if element.name in _SURFACES]
    triangles, of_triangles = [], {}
    for element in surfaces:
        columns = others[element]
        corners, sizes = columns.pop(element.needed()[0])
        if element.name == "tristrips":
            triangles.append(_from_strips(corners, sizes, len(vertices)))
            continue
        triangles.append(meshes.triangulate(vertices, corners, sizes))
        if options.attributes and len(surfaces) == 1 and (of_faces := _fields(columns)):
            face = meshes.face_of_each_triangle(sizes)
            of_triangles = {name: values[face] for name, values in of_faces.items()}
    joined = np.concatenate(triangles) if triangles else None
    return Geometry(vertices, joined, fields, of_triangles)


def _read_header(file: BinaryIO) -> tuple[bool, list[Element]]:
    """Whether the file is binary, and the elements that it has any of. The data comes next."""
    order = None
    elements: list[Element] = []
    for line in _header_lines(file):
        match line.decode("latin-1").lower().split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count]:
                what = "points" if name == "vertex" else f"{name} records"
                elements.append(Element(name, records.parse_count(count, what)))
            case ["property", "list", length, value, name] if order and elements:
                # Without a sign, a negative length runs off the end, and not backwards.
                unsigned = np.dtype(f"{order}u{_type(length, order).itemsize}")
                elements[-1].properties.append(Property(name, _type(value, order), unsigned))
            case ["property", value, *words] if order and elements and words and value != "list":
                elements[-1].properties.append(Property("_".join(words), _type(value, order)))
            case ["format" | "element" | "property", *_]:
                raise UserError(f"is damaged at the header line {line.decode('latin-1')!r:.60}")
            # Anything else is a comment, which some programs write without that word.
    return order != "=", _checked([element for element in elements if element.count])


def _header_lines(file: BinaryIO) -> list[bytes]:
    top = file.read(1 << 14)
    if not (first := _FIRST_LINE.match(top)):
        raise UserError('is not PLY: its first line is not "ply"')
    # Binary data may start with a line feed, so the last line must end as the first one does.
    newline = rb"\r" if first[1] == b"\r" else rb"(?:\r*\n|\Z)"
    last_line = re.compile(rb"[\r\n][ \t]*end_header[ \t]*" + newline, re.IGNORECASE)
    if not (end := last_line.search(top)) or end.end() == len(top):
        top += file.read(base.MAX_HEADER_BYTES - len(top))
        end = last_line.search(top)
    if not end:
        raise UserError(
            f"is truncated: its header does not end within {base.MAX_HEADER_BYTES >> 20} MiB"
        )
    file.seek(end.end())
    return top[first.end() : end.start()].splitlines()


def _type(name: str, order: str) -> np.dtype:
    require(name in _TYPES, f"has the unknown type {name!r:.40}. Export it as standard PLY.")
    return np.dtype(order + _TYPES[name])


def _checked(elements: list[Element]) -> list[Element]:
    names = [element.name for element in elements]
    require("vertex" in names, "holds no points")
    require(len(set(names)) == len(names), "is damaged: its header repeats an element")
    require(
        all(0 < len(element.properties) <= base.MAX_COLUMNS for element in elements),
        f"has an element with no properties, or with more than the limit of {base.MAX_COLUMNS:,}",
    )
    vertex = elements[names.index("vertex")]
    if any(prop.name == "packed_position" for prop in vertex.properties):
        raise UserError("holds compressed Gaussian splats. Export them as an uncompressed PLY.")
    vertex.needed()
    return elements


def _from_strips(corners: np.ndarray, sizes: np.ndarray, vertex_count: int) -> np.ndarray:
    """Within a list, -1 starts another strip."""
    is_break = corners == -1
    strip = np.repeat(np.arange(len(sizes)), sizes) + np.cumsum(is_break)
    kept = meshes.check_corners(corners[~is_break], vertex_count)
    return meshes.strip_triangles(kept, np.bincount(strip[~is_break]))


def _fields(columns: _Columns) -> Fields:
    """Lists make a field only if all are equally long."""
    return named_fields(
        (prop.name, values.reshape(len(sizes), -1) if len(sizes) else values)
        for prop, (values, sizes) in columns.items()
        if len(values) and (sizes == sizes[:1]).all()
    )


def _vertices(element: Element, columns: _Columns, attributes: bool) -> records.Table:
    axes = [columns.pop(prop).values for prop in element.needed()]
    return np.stack(axes, axis=1, dtype=np.float64), _fields(columns) if attributes else {}


def _read_ascii(file: BinaryIO, elements: list[Element], attributes: bool) -> _Content:
    others = {}
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        for element in elements:
            if element.name == "vertex":
                vertices = _vertices(element, _text_columns(lines, element, attributes), attributes)
            elif element.name in _SURFACES:
                others[element] = _text_columns(lines, element, attributes)
            else:
                deque(records.take(lines, element.count, f"{element.name} records"), maxlen=0)
        records.check_no_more_lines(lines)
    return vertices, others


def _text_columns(lines: Iterator[str], element: Element, attributes: bool) -> _Columns:
    is_vertex, needed = element.name == "vertex", element.needed()
    parts: dict[Property, list[_Column]] = defaultdict(list)  # one from each block of lines
    for block in records.take(lines, element.count, "points" if is_vertex else "faces"):
        rows, has_corners = TextRows(block), False
        widths = rows.left
        for prop in element.properties:
            if has_corners and not rows.left.all():  # programs announce more than their faces have
                break
            is_list = prop.length_type is not None
            column = _Column(*rows.next_lists()) if is_list else _Column(rows.next_values())
            has_corners |= not is_vertex and prop in needed
            if prop in needed:
                parts[prop].append(column)
            elif attributes:
                typed = records.as_declared(column.values, prop.value_type)
                parts[prop].append(_Column(typed, column.sizes))
        require(
            not (is_vertex and rows.left.any()),
            f"is damaged: a point has {widths[rows.left.argmax()]} values, "
            "which is more than its header announces",
        )
    return {
        prop: _Column(*map(np.concatenate, zip(*found, strict=True)))
        for prop, found in parts.items()
        if len(found) == len(parts[needed[0]])
    }


def _read_binary(file: BinaryIO, elements: list[Element], attributes: bool) -> _Content:
    others = {}
    for element in elements:
        types = [prop.value_type for prop in element.properties]
        has_lists = any(prop.length_type is not None for prop in element.properties)
        if element.name == "vertex" and has_lists:
            vertices = _vertices(element, _binary_columns(file, element), attributes)
        elif element.name == "vertex":
            record = records.record_type([prop.name for prop in element.properties], types)
            vertices = records.binary_table(file, element.count, record, attributes)
        elif has_lists or element.name in _SURFACES:
            others[element] = _binary_columns(file, element)
        else:
            base.check_bytes_left(file, size := element.count * sum(t.itemsize for t in types))
            file.seek(size, io.SEEK_CUR)
    # A transfer in text mode adds bytes, and shifts every number after them.
    require(not file.read().strip(), "is damaged: it has more data than its header announces")
    return vertices, others


def _binary_columns(file: BinaryIO, element: Element) -> _Columns:
    start, data = file.tell(), file.read()
    # Usually all records are as long as the first, and their starts need no search.
    size = int(_record_starts(data, element, 1)[1])
    if size * element.count <= len(data) and (columns := _uniform_columns(data, element, size)):
        file.seek(start + size * element.count)
        return columns

    starts = _record_starts(data, element, element.count)
    file.seek(start + int(starts[-1]))
    offsets, columns = starts[:-1], {}
    for prop in element.properties:
        step = prop.value_type.itemsize
        if prop.length_type is None:
            columns[prop] = _Column(records.gather(data, offsets, prop.value_type))
            offsets = offsets + step
            continue
        sizes = records.gather(data, offsets, prop.length_type).astype(np.int64)
        offsets = offsets + prop.length_type.itemsize
        values = records.gather(data, records.runs(offsets, sizes, step), prop.value_type)
        columns[prop] = _Column(values, sizes)
        offsets = offsets + sizes * step
    return columns


def _uniform_columns(data: bytes, element: Element, size: int) -> _Columns | None:
    """The columns, if every list is as long as in the first record, which has `size` bytes."""
    columns, offset = {}, 0
    for prop in element.properties:
        length, sizes = 1, np.empty(0, np.int64)
        if prop.length_type is not None:
            stored = np.ndarray(element.count, prop.length_type, data, offset, (size,))
            sizes = stored.astype(np.int64)
            length, offset = int(sizes[0]), offset + prop.length_type.itemsize
            if (sizes != length).any():
                return None
        step = prop.value_type.itemsize
        values = np.ndarray((element.count, length), prop.value_type, data, offset, (size, step))
        columns[prop] = _Column(values.ravel(), sizes)
        offset += length * step
    return columns


def _record_starts(data: bytes, element: Element, count: int) -> np.ndarray:
    """Where each of the first `count` records starts, and where the last one ends."""
    lists, gap = [], 0  # `gap` is the size of the plain values since the last list
    for prop in element.properties:
        if prop.length_type is None:
            gap += prop.value_type.itemsize
            continue
        code = {1: "B", 2: "H", 4: "I", 8: "Q"}[prop.length_type.itemsize]
        length = struct.Struct(prop.length_type.str[0].replace("|", "<") + code)
        lists.append((gap, length.unpack_from, length.size, prop.value_type.itemsize))
        gap = 0
    starts, offset = array("q", [0]), 0
    with suppress(struct.error, OverflowError):  # from a length beyond the data
        for _ in range(count):
            for before, unpack, length_bytes, step in lists:
                offset += before + length_bytes + step * unpack(data, offset + before)[0]
            offset += gap
            starts.append(offset)
    is_whole = len(starts) > count and offset <= len(data)
    require(is_whole, f"is truncated: it ends within its {element.name} records")
    return np.array(starts)
