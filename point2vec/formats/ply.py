"""PLY. trimesh cannot read binary files that mix triangles and quads, and rounds ASCII ones."""

import io
import struct
from array import array
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from point2vec.errors import require
from point2vec.formats import records
from point2vec.formats.attributes import named_fields
from point2vec.formats.axes import AXES
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Fields, Geometry, Request
from point2vec.formats.ply_header import Element, Property, read_header
from point2vec.formats.polygons import (
    check_corners,
    face_of_each_triangle,
    strip_triangles,
    triangulate,
)
from point2vec.formats.text_rows import TextRows

_SURFACES = ("face", "tristrips")


class _Column(NamedTuple):
    """One property of all records."""

    values: np.ndarray
    sizes: np.ndarray | None = None  # of each record's list


def read(path: Path, request: Request) -> Geometry:
    with path.open("rb") as file, parsing("PLY"):
        is_binary, elements = read_header(file)
        if is_binary:
            vertices, fields, surfaces = _read_binary(file, elements, request)
        else:
            vertices, fields, surfaces = _read_ascii(file, elements, request)
        triangles, triangle_fields = [], {}
        for element, columns in surfaces:
            corners, sizes = columns.pop(element.properties.index(_corners(element)))
            assert sizes is not None
            if element.name == "tristrips":
                triangles.append(_from_strips(corners, sizes, len(vertices)))
                continue
            triangles.append(triangulate(vertices, corners, sizes))
            if request.attributes and len(surfaces) == 1:
                face = face_of_each_triangle(sizes)
                triangle_fields = {n: v[face] for n, v in _fields(element, columns).items()}
        return Geometry(
            vertices, np.concatenate(triangles) if triangles else None, fields, triangle_fields
        )


_Columns = dict[int, _Column]  # by the position of their property
_Content = tuple[np.ndarray, Fields, list[tuple[Element, _Columns]]]


def _corners(element: Element) -> Property:
    return element.find("vertex_indices", "vertex_index", is_list=True)


def _from_strips(corners: np.ndarray, sizes: np.ndarray, vertex_count: int) -> np.ndarray:
    """Within a list, -1 starts another strip."""
    is_break = corners == -1
    strip = np.repeat(np.arange(len(sizes)), sizes) + np.cumsum(is_break)
    kept = check_corners(corners[~is_break], vertex_count)
    return strip_triangles(kept, np.bincount(strip[~is_break]))


def _fields(element: Element, columns: _Columns) -> Fields:
    """Lists make a field only if all are equally long."""
    pairs = []
    for index, (values, sizes) in columns.items():
        if sizes is None:
            pairs.append((element.properties[index].name, values))
        elif sizes[0] and (sizes == sizes[0]).all():
            pairs.append((element.properties[index].name, values.reshape(len(sizes), -1)))
    return named_fields(pairs)


def _vertices(element: Element, columns: _Columns, request: Request) -> tuple[np.ndarray, Fields]:
    axes = [columns.pop(element.properties.index(element.find(axis))).values for axis in AXES]
    points = np.stack(axes, axis=1, dtype=np.float64)
    return points, _fields(element, columns) if request.attributes else {}


def _read_ascii(file: BinaryIO, elements: list[Element], request: Request) -> _Content:
    surfaces = []
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        for element in elements:
            if element.name == "vertex":
                vertices, fields = _vertices(
                    element, _text_columns(lines, element, request), request
                )
            elif element.name in _SURFACES:
                surfaces.append((element, _text_columns(lines, element, request)))
            else:
                deque(records.take(lines, element.count, f"{element.name} records"), maxlen=0)
        records.check_no_more_lines(lines)
    return vertices, fields, surfaces


def _text_columns(lines: Iterator[str], element: Element, request: Request) -> _Columns:
    is_vertex = element.name == "vertex"
    needed = [element.find(axis) for axis in AXES] if is_vertex else [_corners(element)]
    blocks: dict[int, list[_Column]] = {}
    for block in records.take(lines, element.count, "points" if is_vertex else "faces"):
        rows, has_corners = TextRows(block), False
        widths = rows.left
        for index, prop in enumerate(element.properties):
            if has_corners and not rows.left.all():  # programs announce more than their faces have
                blocks = {i: found for i, found in blocks.items() if i < index}
                break
            is_list = prop.length_type is not None
            column = _Column(*rows.next_lists()) if is_list else _Column(rows.next_values())
            has_corners |= not is_vertex and prop in needed
            if request.attributes or prop in needed:
                blocks.setdefault(index, []).append(column)
        require(
            not (is_vertex and rows.left.any()),
            f"is damaged: a point has {widths[rows.left.argmax()]} values, "
            "which is more than its header announces",
        )

    columns = {}
    for index, found in blocks.items():
        prop, values = element.properties[index], np.concatenate([c.values for c in found])
        sizes = None if prop.length_type is None else np.hstack([c.sizes for c in found])  # type: ignore[misc]
        if len(values if sizes is None else sizes) == element.count:
            typed = values if prop in needed else records.as_declared(values, prop.value_type)
            columns[index] = _Column(typed, sizes)
    return columns


def _read_binary(file: BinaryIO, elements: list[Element], request: Request) -> _Content:
    surfaces = []
    for element in elements:
        if element.name == "vertex" and not element.has_lists:
            names = [prop.name for prop in element.properties]
            record = records.record_type(names, [prop.value_type for prop in element.properties])
            vertices, fields = records.binary_table(file, element.count, record, request.attributes)
        elif element.name == "vertex":
            vertices, fields = _vertices(element, _binary_columns(file, element), request)
        elif element.name in _SURFACES:
            surfaces.append((element, _binary_columns(file, element)))
        elif element.has_lists:
            _binary_columns(file, element)
        else:
            size = element.count * sum(prop.value_type.itemsize for prop in element.properties)
            records.check_bytes_left(file, size)
            file.seek(size, io.SEEK_CUR)
    # A transfer in text mode adds bytes, and shifts every number after them.
    require(not file.read().strip(), "is damaged: it has more data than its header announces")
    return vertices, fields, surfaces


def _binary_columns(file: BinaryIO, element: Element) -> _Columns:
    start, data = file.tell(), file.read()
    # Usually all records are as long as the first, and their starts need no search.
    size = _record_starts(data, element, 1)[1]
    columns = None
    if size * element.count <= len(data):
        columns = _uniform_columns(data, element)
    if columns is not None:
        file.seek(start + int(size) * element.count)
        return columns

    starts = _record_starts(data, element, element.count)
    file.seek(start + int(starts[-1]))
    offsets, columns = starts[:-1], {}
    for index, prop in enumerate(element.properties):
        step = prop.value_type.itemsize
        if prop.length_type is None:
            columns[index] = _Column(records.gather(data, offsets, prop.value_type))
            offsets = offsets + step
            continue
        sizes = records.gather(data, offsets, prop.length_type).astype(np.int64)
        offsets = offsets + prop.length_type.itemsize
        values = records.gather(data, records.runs(offsets, sizes, step), prop.value_type)
        columns[index] = _Column(values, sizes)
        offsets = offsets + sizes * step
    return columns


def _uniform_columns(data: bytes, element: Element) -> _Columns | None:
    """The columns, if every list is as long as in the first record."""
    size = int(_record_starts(data, element, 1)[1])
    columns, offset = {}, 0
    for index, prop in enumerate(element.properties):
        length, sizes = 1, None
        if prop.length_type is not None:
            sizes = np.ndarray(element.count, prop.length_type, data, offset, (size,)).astype(
                np.int64
            )
            length, offset = int(sizes[0]), offset + prop.length_type.itemsize
            if (sizes != length).any():
                return None
        step = prop.value_type.itemsize
        values = np.ndarray((element.count, length), prop.value_type, data, offset, (size, step))
        columns[index] = _Column(values.ravel(), sizes)
        offset += length * step
    return columns


def _record_starts(data: bytes, element: Element, count: int) -> np.ndarray:
    """Where each of the first `count` records starts, and where the last one ends."""
    lists, gap = [], 0  # `gap` is the size of the plain values since the last list
    for prop in element.properties:
        if prop.length_type is None:
            gap += prop.value_type.itemsize
            continue
        # Read without a sign, so that a negative length runs off the end, and not backwards.
        code = {1: "B", 2: "H", 4: "I", 8: "Q"}[prop.length_type.itemsize]
        length = struct.Struct(prop.length_type.str[0].replace("|", "<") + code)
        lists.append((gap, length.unpack_from, length.size, prop.value_type.itemsize))
        gap = 0
    starts, offset = array("q", [0]), 0
    for _ in range(count):
        for before, unpack, length_bytes, step in lists:
            offset += before + length_bytes + step * unpack(data, offset + before)[0]
        offset += gap
        starts.append(offset)
    require(offset <= len(data), f"is truncated: it ends within its {element.name} records")
    return np.array(starts)
