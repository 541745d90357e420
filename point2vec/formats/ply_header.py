"""The header of a PLY file."""

import re
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats.axes import AXES
from point2vec.formats.limits import MAX_COLUMNS, MAX_HEADER_BYTES, check_count

_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    "char": "i1", "int8": "i1", "uchar": "u1", "uint8": "u1", "bool": "u1", "byte": "u1",
    "short": "i2", "int16": "i2", "ushort": "u2", "uint16": "u2",
    "int": "i4", "int32": "i4", "uint": "u4", "uint32": "u4", "int64": "i8", "uint64": "u8",
    "half": "f2", "float16": "f2", "float": "f4", "float32": "f4", "double": "f8", "float64": "f8",
}  # fmt: skip
_FIRST_LINE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t]*ply[ \t]*(\r*\n|\r)", re.IGNORECASE)


@dataclass(frozen=True)
class Property:
    name: str
    value_type: np.dtype
    length_type: np.dtype | None = None  # only a list has one


@dataclass(frozen=True)
class Element:
    name: str
    count: int
    properties: list[Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(prop.length_type is not None for prop in self.properties)

    def find(self, *names: str, is_list: bool = False) -> Property:
        """The one property that has one of these names."""
        found = [
            prop
            for prop in self.properties
            if prop.name in names and (prop.length_type is not None) == is_list
        ]
        require(len(found) == 1, f"needs one {self.name} property {names[0]}, but has {len(found)}")
        return found[0]


def read_header(file: BinaryIO) -> tuple[bool, list[Element]]:
    """Whether the file is binary, and the elements that it has any of. The data comes next."""
    order = None
    elements: list[Element] = []
    for line in _header_lines(file):
        match line.decode("latin-1").lower().split():
            case ["format", encoding, *_] if encoding in _BYTE_ORDERS:
                order = _BYTE_ORDERS[encoding]
            case ["element", name, count]:
                check_count(int(count), "points" if name == "vertex" else f"{name} records")
                elements.append(Element(name, int(count)))
            case ["property", "list", length, value, name] if order and elements:
                prop = Property(name, _type(value, order), _type(length, order))
                elements[-1].properties.append(prop)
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
        top += file.read(MAX_HEADER_BYTES - len(top))
        end = last_line.search(top)
    if not end:
        raise UserError(
            f"is truncated: its header does not end within {MAX_HEADER_BYTES >> 20} MiB"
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
        all(0 < len(element.properties) <= MAX_COLUMNS for element in elements),
        f"has an element with no properties, or with more than the limit of {MAX_COLUMNS:,}",
    )
    vertex = elements[names.index("vertex")]
    require(
        all(prop.name != "packed_position" for prop in vertex.properties),
        "holds compressed Gaussian splats. Export them as an uncompressed PLY.",
    )
    for axis in AXES:
        vertex.find(axis)
    return elements
