"""PLY. trimesh cannot read binary files that mix triangles and quads, and rounds ASCII ones."""

import io
import struct
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats import records
from point2vec.formats.arrays import AXES
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count
from point2vec.formats.polygons import triangulate

_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
# These letters mean the same to `struct` and to NumPy.
_TYPES = {
    "char": "b", "int8": "b", "uchar": "B", "uint8": "B",
    "short": "h", "int16": "h", "ushort": "H", "uint16": "H",
    "int": "i", "int32": "i", "uint": "I", "uint32": "I", "int64": "q", "uint64": "Q",
    "float": "f", "float32": "f", "double": "d", "float64": "d",
}  # fmt: skip


@dataclass(frozen=True)
class _Property:
    name: str
    value_type: str  # with its byte order, as in "<f"
    length_type: str | None = None  # only a list has one


@dataclass(frozen=True)
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)

    def index(self, *names: str) -> int:
        """The position of the property that has one of these names."""
        found = [i for i, prop in enumerate(self.properties) if prop.name in names]
        require(len(found) == 1, f"needs one {self.name} property {names[0]}, but has {len(found)}")
        return found[0]

    def corners_index(self) -> int:
        return self.index("vertex_indices", "vertex_index")


def read(path: Path) -> Geometry:
    with path.open("rb") as file, parsing("PLY"):
        is_binary, elements = _read_header(file)
        return (_read_binary if is_binary else _read_ascii)(file, elements)


def _read_header(file: BinaryIO) -> tuple[bool, list[_Element]]:
    """Whether the file is binary, and the elements that it has any of."""
    first_line = file.readline(80).decode("utf-8-sig", "replace")
    require(first_line.strip().lower() == "ply", 'is not PLY: its first line is not "ply"')
    order = None
    elements: list[_Element] = []
    for line in file:
        match line.decode("latin-1").lower().split():
            case ["format", encoding, _]:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count]:
                check_count(int(count), "points" if name == "vertex" else f"{name} records")
                elements.append(_Element(name, int(count)))
            case ["property", "list", length, value, name] if order is not None:
                prop = _Property(name, order + _TYPES[value], order + _TYPES[length])
                elements[-1].properties.append(prop)
            case ["property", value, name] if order is not None:
                elements[-1].properties.append(_Property(name, order + _TYPES[value]))
            case ["end_header"]:
                return bool(order), _checked([element for element in elements if element.count])
            case [] | ["comment" | "obj_info", *_]:
                pass
            case _:
                raise UserError(f"is truncated or damaged at the header line {line!r:.60}")
    raise UserError("is truncated: its header does not end")


def _checked(elements: list[_Element]) -> list[_Element]:
    names = [element.name for element in elements]
    require("vertex" in names, "holds no points")
    require(len(set(names)) == len(names), "is damaged: its header repeats an element")
    require("tristrips" not in names, "has triangle strips. Save it with plain faces.")
    vertex = elements[names.index("vertex")]
    require(
        not any(prop.length_type for prop in vertex.properties),
        "has a list for each vertex. Save it without.",
    )
    for axis in AXES:
        vertex.index(axis)
    return elements


def _read_ascii(file: BinaryIO, elements: list[_Element]) -> Geometry:
    faces = None
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        for element in elements:
            if element.name == "vertex":
                table = records.text_table(lines, element.count, len(element.properties))
                vertices = table[:, [element.index(axis) for axis in AXES]]
            elif element.name == "face":
                start = element.corners_index()
                require(
                    not any(prop.length_type for prop in element.properties[:start]),
                    "has another list before each face's vertices. Save it as binary PLY.",
                )
                faces = records.text_faces(lines, element.count, start)
            else:
                deque(records.take(lines, element.count, f"{element.name} records"), maxlen=0)
        records.check_no_more_lines(lines)
    return Geometry(vertices, triangulate(vertices, *faces) if faces else None)


def _read_binary(file: BinaryIO, elements: list[_Element]) -> Geometry:
    faces = None
    for element in elements:
        if element.name == "vertex":
            record = np.dtype([(prop.name, prop.value_type) for prop in element.properties])
            vertices = records.binary_points(file, element.count, record)
        elif element.name == "face":
            faces = _read_property(file, element, element.corners_index())
        else:
            _read_property(file, element, 0)
    # A transfer in text mode adds bytes, and shifts every number after them.
    require(not file.read().strip(), "is damaged: it has more data than its header announces")
    return Geometry(vertices, triangulate(vertices, *faces) if faces else None)


def _read_property(file: BinaryIO, element: _Element, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Pass over a binary element. Return one property's values, and how many each record has."""
    start, data = file.tell(), file.read()
    first, size = _unpack_record(data, 0, element)

    # Usually all records are laid out like the first, and NumPy can take them at once.
    if size * element.count <= len(data):
        fields: list[tuple] = []
        for i, prop in enumerate(element.properties):
            if prop.length_type:
                fields.append((f"length{i}", prop.length_type))
            fields.append((f"values{i}", prop.value_type, (len(first[i]),)))
        table = np.frombuffer(data, fields, element.count)
        lengths = [table[name] for name, *_ in fields if name.startswith("length")]
        if all((length == length[0]).all() for length in lengths):
            file.seek(start + table.nbytes)
            return table[f"values{index}"].ravel(), np.full(element.count, len(first[index]))

    values: list[int] = []
    sizes, offset = [], 0
    for _ in range(element.count):
        record, offset = _unpack_record(data, offset, element)
        values += record[index]
        sizes.append(len(record[index]))
    file.seek(start + offset)
    return np.array(values), np.array(sizes)


def _unpack_record(data: bytes, offset: int, element: _Element) -> tuple[list[tuple], int]:
    """The values of each property, and the offset of the next record."""
    record = []
    for prop in element.properties:
        length = 1
        if prop.length_type:
            (length,) = struct.unpack_from(prop.length_type, data, offset)
            offset += struct.calcsize(prop.length_type)
        layout = f"{prop.value_type[0]}{length}{prop.value_type[1]}"  # as in "<3i"
        record.append(struct.unpack_from(layout, data, offset))
        offset += struct.calcsize(layout)
    return record, offset
