"""The header of a PLY file: its elements, such as vertices and faces, and their properties."""

import re
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.base import AXES
from point2vec.utils.errors import UserError, require

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    "char": "i1", "int8": "i1", "uchar": "u1", "uint8": "u1", "bool": "u1", "byte": "u1",
    "short": "i2", "int16": "i2", "ushort": "u2", "uint16": "u2",
    "int": "i4", "int32": "i4", "uint": "u4", "uint32": "u4", "int64": "i8", "uint64": "u8",
    "half": "f2", "float16": "f2", "float": "f4", "float32": "f4", "double": "f8", "float64": "f8",
}  # fmt: skip
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*ply[ \t]*(\r*\n|\r)", re.IGNORECASE)
_TOP_BYTES = 1 << 14  # enough for most headers


@dataclass(frozen=True, eq=False)  # two may have the same name
class Property:
    name: str
    value_type: np.dtype
    length_type: np.dtype | None = None  # only a list has one

    @property
    def is_list(self) -> bool:
        return self.length_type is not None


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
        matches = [prop for prop in named if prop.is_list == is_list]
        count = len(matches)
        if count != 1:
            raise UserError(f"needs one {self.name} property {names[0]}, but has {count}")
        return matches[0]


def read_header(file: BinaryIO) -> tuple[bool, list[Element]]:
    """Whether the file is binary, and its elements that are not empty. The data comes next."""
    order = None
    elements: list[Element] = []
    for raw_line in _header_lines(file):
        line = raw_line.decode("latin-1")
        match line.lower().split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count]:
                what = "points" if name == "vertex" else f"{name} records"
                elements.append(Element(name, records.parse_count(count, what)))
            case ["property", "list", length, value, name] if order and elements:
                # Without a sign, a negative length runs off the end, and not backwards.
                length_bytes = _type(length, order).itemsize
                length_type = np.dtype(f"{order}u{length_bytes}")
                prop = Property(name, _type(value, order), length_type)
                elements[-1].properties.append(prop)
            case ["property", value, *words] if order and elements and words and value != "list":
                prop = Property("_".join(words), _type(value, order))
                elements[-1].properties.append(prop)
            case ["format" | "element" | "property", *_]:
                raise UserError(f"is damaged at the header line {line!r:.60}")
            # Anything else is a comment, which some programs write without that word.
    elements = [element for element in elements if element.count]
    _check_elements(elements)
    is_binary = order != _BYTE_ORDERS["ascii"]
    return is_binary, elements


def _header_lines(file: BinaryIO) -> list[bytes]:
    top = file.read(_TOP_BYTES)
    first = _FIRST_LINE.match(top)
    if not first:
        raise UserError('is not PLY: its first line is not "ply"')
    # Binary data may start with a line feed, so the last line must end as the first one does.
    newline = rb"\r" if first[1] == b"\r" else rb"(?:\r*\n|\Z)"
    last_line = re.compile(rb"[\r\n][ \t]*end_header[ \t]*" + newline, re.IGNORECASE)
    end = last_line.search(top)
    if not end or end.end() == len(top):
        top += file.read(base.MAX_HEADER_BYTES - len(top))
        end = last_line.search(top)
    if not end:
        raise UserError(
            f"is truncated: its header does not end within {base.MAX_HEADER_BYTES >> 20} MiB"
        )
    file.seek(end.end())
    return top[first.end() : end.start()].splitlines()


def _type(name: str, order: str) -> np.dtype:
    if name not in _TYPES:
        raise UserError(f"has the unknown type {name!r:.40}. Export it as standard PLY.")
    return np.dtype(order + _TYPES[name])


def _check_elements(elements: list[Element]) -> None:
    by_name = {element.name: element for element in elements}
    require("vertex" in by_name, "holds no points")
    require(len(by_name) == len(elements), "is damaged: its header repeats an element")
    limit = base.MAX_COLUMNS
    for element in elements:
        require(
            0 < len(element.properties) <= limit,
            f"has an element with no properties, or with more than the limit of {limit:,}",
        )
    vertex = by_name["vertex"]
    if any(prop.name == "packed_position" for prop in vertex.properties):
        raise UserError("holds compressed Gaussian splats. Export them as an uncompressed PLY.")
    vertex.needed()  # raises unless it has x, y and z
