"""PLY. trimesh cannot read binary files that mix triangles and quads, and rounds ASCII ones."""

import io
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from point2vec.formats import base, records, surfaces
from point2vec.formats.attributes import named_fields
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.formats.ply_header import Element, Property, read_header
from point2vec.formats.records import TextRows
from point2vec.utils.errors import UserError, require

_SURFACES = ("face", "tristrips")
_LENGTH_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}  # for `struct`, by the number of bytes


class _Column(NamedTuple):
    """One property of all records."""

    values: np.ndarray
    sizes: np.ndarray = np.empty(0, np.int64)  # of each record's list, if it is one


_Columns = dict[Property, _Column]
_Content = tuple[records.Table, dict[Element, _Columns]]  # the vertices, and other elements


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        is_binary, elements = read_header(file)
        read_data = _read_binary if is_binary else _read_ascii
        vertex_table, columns_by_element = read_data(file, elements, options.attributes)
    vertices, fields = vertex_table
    surface_elements = [element for element in elements if element.name in _SURFACES]
    if not surface_elements:
        return Geometry(vertices, fields=fields)

    triangle_blocks = []
    triangle_fields = {}
    for element in surface_elements:
        columns = columns_by_element[element]
        (corner_property,) = element.needed()
        corners, sizes = columns.pop(corner_property)
        if element.name == "tristrips":
            triangle_blocks.append(_from_strips(corners, sizes, len(vertices)))
            continue
        triangle_blocks.append(surfaces.triangulate(vertices, corners, sizes))
        if options.attributes and len(surface_elements) == 1:
            triangle_fields = _by_triangle(_fields(columns), sizes)
    triangles = np.concatenate(triangle_blocks)
    return Geometry(vertices, triangles, fields, triangle_fields)


def _by_triangle(face_fields: Fields, sizes: np.ndarray) -> Fields:
    """Repeat the values of each face for each of its triangles."""
    if not face_fields:
        return {}
    faces = surfaces.face_of_each_triangle(sizes)
    return {name: values[faces] for name, values in face_fields.items()}


def _from_strips(corners: np.ndarray, sizes: np.ndarray, vertex_count: int) -> np.ndarray:
    """Within a list, -1 starts another strip."""
    is_break = corners == -1
    strip_ids = np.repeat(np.arange(len(sizes)), sizes)
    strip_ids += np.cumsum(is_break)
    corners = surfaces.check_corners(corners[~is_break], vertex_count)
    strip_sizes = np.bincount(strip_ids[~is_break])
    return surfaces.strip_triangles(corners, strip_sizes)


def _fields(columns: _Columns) -> Fields:
    """Lists make a field only if all are equally long."""
    fields = []
    for prop, (values, sizes) in columns.items():
        if not len(values):
            continue
        if prop.is_list:
            if (sizes != sizes[0]).any():
                continue
            values = values.reshape(len(sizes), -1)
        fields.append((prop.name, values))
    return named_fields(fields)


def _vertices(element: Element, columns: _Columns, attributes: bool) -> records.Table:
    axes = [columns.pop(prop).values for prop in element.needed()]
    points = np.stack(axes, axis=1, dtype=np.float64)
    if not attributes:
        return points, {}
    return points, _fields(columns)


def _read_ascii(file: BinaryIO, elements: list[Element], attributes: bool) -> _Content:
    columns_by_element = {}
    with io.TextIOWrapper(file, "latin-1") as text:
        lines = records.content_lines(text)
        for element in elements:
            if element.name == "vertex":
                vertices = _vertices(element, _text_columns(lines, element, attributes), attributes)
            elif element.name in _SURFACES:
                columns_by_element[element] = _text_columns(lines, element, attributes)
            else:
                what = f"{element.name} records"
                for _ in records.take(lines, element.count, what):
                    pass  # the lines of other elements are only counted
        records.check_no_more_lines(lines)
    return vertices, columns_by_element


def _text_columns(lines: Iterator[str], element: Element, attributes: bool) -> _Columns:
    needed = element.needed()
    what = "points" if element.name == "vertex" else "faces"
    parts: dict[Property, list[_Column]] = defaultdict(list)  # one from each block of lines
    block_count = 0
    for block in records.take(lines, element.count, what):
        block_count += 1
        for prop, column in _parse_block(block, element, needed):
            if prop in needed:
                parts[prop].append(column)
            elif attributes:
                typed = records.as_declared(column.values, prop.value_type)
                parts[prop].append(_Column(typed, column.sizes))

    columns = {}
    for prop, blocks in parts.items():
        if len(blocks) == block_count:
            values = np.concatenate([block.values for block in blocks])
            sizes = np.concatenate([block.sizes for block in blocks])
            columns[prop] = _Column(values, sizes)
    return columns


def _parse_block(
    lines: list[str], element: Element, needed: list[Property]
) -> Iterator[tuple[Property, _Column]]:
    is_vertex = element.name == "vertex"
    rows = TextRows(lines)
    widths = rows.left
    has_corners = False
    for prop in element.properties:
        if has_corners and not rows.left.all():  # programs announce more than their faces have
            break
        if prop.is_list:
            values, sizes = rows.next_lists()
            yield prop, _Column(values, sizes)
        else:
            yield prop, _Column(rows.next_values())
        if not is_vertex and prop in needed:
            has_corners = True
    if is_vertex and rows.left.any():
        width = widths[rows.left.argmax()]
        raise UserError(
            f"is damaged: a point has {width} values, which is more than its header announces"
        )


def _read_binary(file: BinaryIO, elements: list[Element], attributes: bool) -> _Content:
    columns_by_element = {}
    for element in elements:
        types = [prop.value_type for prop in element.properties]
        has_lists = any(prop.is_list for prop in element.properties)
        if element.name == "vertex" and has_lists:
            vertices = _vertices(element, _binary_columns(file, element), attributes)
        elif element.name == "vertex":
            names = [prop.name for prop in element.properties]
            record = records.record_type(names, types)
            vertices = records.binary_table(file, element.count, record, attributes)
        elif has_lists or element.name in _SURFACES:
            columns_by_element[element] = _binary_columns(file, element)
        else:
            record_bytes = sum(dtype.itemsize for dtype in types)
            size = element.count * record_bytes
            base.check_bytes_left(file, size)
            file.seek(size, io.SEEK_CUR)
    # A transfer in text mode adds bytes, and shifts every number after them.
    spare_bytes = file.read().strip()
    require(not spare_bytes, "is damaged: it has more data than its header announces")
    return vertices, columns_by_element


def _binary_columns(file: BinaryIO, element: Element) -> _Columns:
    start = file.tell()
    data = file.read()
    # Usually all records are as long as the first, and their starts need no search.
    record_bytes = int(_record_starts(data, element, 1)[1])
    uniform_size = record_bytes * element.count
    if uniform_size <= len(data):
        columns = _uniform_columns(data, element, record_bytes)
        if columns:
            file.seek(start + uniform_size)
            return columns

    starts = _record_starts(data, element, element.count)
    file.seek(start + int(starts[-1]))
    return _ragged_columns(data, element, starts[:-1])


def _ragged_columns(data: bytes, element: Element, offsets: np.ndarray) -> _Columns:
    """The columns of the records that start at `offsets`."""
    columns = {}
    for prop in element.properties:
        value_bytes = prop.value_type.itemsize
        if prop.length_type is None:
            values = records.gather(data, offsets, prop.value_type)
            columns[prop] = _Column(values)
            offsets = offsets + value_bytes
        else:
            sizes = records.gather(data, offsets, prop.length_type)
            sizes = sizes.astype(np.int64)
            offsets = offsets + prop.length_type.itemsize
            values = records.gather(
                data, records.runs(offsets, sizes, value_bytes), prop.value_type
            )
            columns[prop] = _Column(values, sizes)
            offsets = offsets + sizes * value_bytes
    return columns


def _uniform_columns(data: bytes, element: Element, record_bytes: int) -> _Columns | None:
    """The columns, if every list is as long as in the first record."""
    columns = {}
    offset = 0
    for prop in element.properties:
        length = 1
        sizes = np.empty(0, np.int64)
        if prop.length_type is not None:
            stored = np.ndarray(element.count, prop.length_type, data, offset, (record_bytes,))
            sizes = stored.astype(np.int64)
            length = int(sizes[0])
            if (sizes != length).any():
                return None
            offset += prop.length_type.itemsize
        value_bytes = prop.value_type.itemsize
        shape = (element.count, length)
        strides = (record_bytes, value_bytes)
        values = np.ndarray(shape, prop.value_type, data, offset, strides)
        columns[prop] = _Column(values.ravel(), sizes)
        offset += length * value_bytes
    return columns


def _record_starts(data: bytes, element: Element, count: int) -> np.ndarray:
    """Where each of the first `count` records starts, and where the last one ends."""
    lists = []
    plain_bytes = 0  # of the single values since the last list
    for prop in element.properties:
        value_bytes = prop.value_type.itemsize
        if prop.length_type is None:
            plain_bytes += value_bytes
        else:
            length = _length_format(prop.length_type)
            lists.append((plain_bytes, length.unpack_from, length.size, value_bytes))
            plain_bytes = 0

    starts = array("q", [0])
    offset = 0
    with suppress(struct.error, OverflowError):  # from a length beyond the data
        for _ in range(count):
            for bytes_before, unpack_length, length_bytes, value_bytes in lists:
                offset += bytes_before
                (list_length,) = unpack_length(data, offset)
                offset += length_bytes + value_bytes * list_length
            offset += plain_bytes
            starts.append(offset)
    is_complete = len(starts) > count and offset <= len(data)
    require(is_complete, f"is truncated: it ends within its {element.name} records")
    return np.array(starts)


def _length_format(length_type: np.dtype) -> struct.Struct:
    byte_order = ">" if length_type.str.startswith(">") else "<"
    return struct.Struct(byte_order + _LENGTH_CODES[length_type.itemsize])
