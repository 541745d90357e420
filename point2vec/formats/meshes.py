"""The mesh formats OBJ, OFF and STL.

trimesh counts OBJ's negative indices from the file's last vertex, not from the latest one. It
accepts an OFF file that ends within its faces. In STL it skips a last solid that is cut off, and
refuses a count that was left at 0.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.decoding import open_text
from point2vec.formats.records import TextRows
from point2vec.formats.surfaces import triangulate
from point2vec.utils.errors import UserError, require

# The prefixes announce further values for each vertex. ModelNet glues the counts on: "OFF490 518".
_OFF_FIRST_LINE = re.compile(r"(?:ST)?(?P<color>C?)(?P<normal>N?)OFF\s*(?P<counts>.*)", re.I)
_STL_HEADER_BYTES = 84
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
_UNCOUNTED = (0, 0xFFFFFFFF)  # a program that writes to a pipe cannot go back to the header
_STL_COUNT_OFFSET = 80


def read_obj(path: Path, options: ReadOptions) -> Geometry:
    base.check_line_count(path)
    coordinates = array("d")
    colors = array("f")
    normal_lines = []
    corners = array("q")
    sizes = array("q")  # each face's number of corners
    with open_text(path) as file:
        lines = records.content_lines(file)
        for keyword, *words in _obj_statements(lines):
            if keyword in ("v", "f") and len(words) < 3:
                raise UserError("is truncated or damaged: a vertex or face lacks values")
            if keyword == "v":
                coordinates.extend(records.parse_words(words[:3]))
                if options.attributes and len(words) >= 6:
                    colors.extend(records.parse_words(words[3:6]))
            elif keyword == "f":
                try:
                    for word in words:  # vertex/texture/normal, counted from 1, or back from -1
                        index = int(word.partition("/")[0])
                        if index >= 0:
                            corners.append(index - 1)
                        else:
                            corners.append(len(coordinates) // 3 + index)
                except (ValueError, OverflowError):
                    raise UserError(f"is damaged: a face has the corner {word!r:.40}") from None
                sizes.append(len(words))
            elif keyword == "vn":
                if options.attributes and not sizes and len(words) >= 3:
                    normal_lines.append(" ".join(words[:3]))
            elif keyword == "surf":
                require(sizes, "has curved surfaces (NURBS). Export it as a polygon mesh.")

    vertices = np.array(coordinates).reshape(-1, 3)
    fields = {}
    if colors and len(colors) == len(coordinates):
        fields["color"] = np.array(colors).reshape(-1, 3)
    # Faces refer to normals in an order of their own, so only bare points keep them.
    if not sizes and normal_lines and len(normal_lines) == len(vertices):
        fields["normal"] = TextRows(normal_lines).table()
    triangles = triangulate(vertices, corners, sizes)
    return Geometry(vertices, triangles, fields)


def _obj_statements(lines: Iterator[str]) -> Iterator[list[str]]:
    """The words of each statement. A backslash continues a vertex or face on the next line."""
    for line in lines:
        words = line.split()
        while words[0] in ("v", "f") and words[-1].endswith("\\"):
            last_word = words.pop().removesuffix("\\")
            next_line = next(lines, "")
            words += f"{last_word} {next_line}".split()
        yield words


def read_off(path: Path, options: ReadOptions) -> Geometry:
    with open_text(path) as file:
        lines = records.content_lines(file)
        header = _OFF_FIRST_LINE.fullmatch(next(lines, ""))
        if header is None:
            raise UserError('is not OFF: it does not start with "OFF"')
        vertex_count, face_count = _off_counts(header, lines)

        # The first vertex shows how many values each has.
        first_vertex = list(islice(lines, 1))
        width = len("".join(first_vertex).split())
        record = _off_record(header, width)
        vertex_lines = chain(first_vertex, lines)
        vertices, fields = records.text_table(
            vertex_lines, vertex_count, record, options.attributes
        )
        corners, sizes = _off_faces(lines, face_count)
        records.check_no_more_lines(lines)

    if not face_count:
        return Geometry(vertices, fields=fields)
    triangles = triangulate(vertices, corners, sizes)
    return Geometry(vertices, triangles, fields)


def _off_faces(lines: Iterator[str], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The corners of all faces in a row, and each face's number of corners."""
    corner_blocks = [np.empty(0)]
    size_blocks = [np.empty(0, np.int64)]
    for block in records.take(lines, count, "faces"):
        corners, sizes = TextRows(block).next_lists()
        corner_blocks.append(corners)
        size_blocks.append(sizes)
    return np.concatenate(corner_blocks), np.concatenate(size_blocks)


def _off_counts(header: re.Match[str], lines: Iterator[str]) -> tuple[int, int]:
    """The numbers of vertices and of faces, from the rest of the first line or from the next."""
    require("binary" not in header["counts"].lower(), "is binary OFF. Export it as text.")
    line = header["counts"] or next(lines, "")
    words = line.split()
    require(len(words) >= 2, "is truncated or damaged: it does not count its points and faces")
    vertex_count = records.parse_count(words[0], "points")
    face_count = records.parse_count(words[1], "faces")
    base.require_points(vertex_count)
    return vertex_count, face_count


def _off_record(header: re.Match[str], width: int) -> np.dtype:
    """The type of a vertex of `width` values. Any that the header does not announce are skipped."""
    names = list(base.AXES)
    if header["normal"] and width >= len(names) + 3:
        names += ["nx", "ny", "nz"]
    if header["color"] and width >= len(names) + 3:
        names += ["red", "green", "blue"]
    names += ["_"] * (width - len(names))
    types = [np.dtype(np.float64)] * len(names)
    return records.record_type(names, types)


def read_stl(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        face_count = _count_binary_faces(file, path.stat().st_size)
        if face_count is None:
            corners = _read_ascii_stl(path)
        else:
            base.check_count(3 * face_count, "corners")
            require(face_count, "holds no faces")
            file.seek(_STL_HEADER_BYTES)
            corners = _read_stl_corners(file, face_count)
    indices = np.arange(len(corners))
    triangles = indices.reshape(-1, 3)
    return Geometry(corners, triangles)


def _count_binary_faces(file: BinaryIO, size: int) -> int | None:
    """The number of faces of a binary STL file, or None if the file is not binary.

    Binary files may start with "solid" too, so only the size tells the two forms apart.
    """
    header = file.read(_STL_HEADER_BYTES)
    stated = int.from_bytes(header[_STL_COUNT_OFFSET:], "little")
    capacity, spare_bytes = divmod(size - _STL_HEADER_BYTES, _STL_FACE.itemsize)
    if not spare_bytes and (stated == capacity or stated in _UNCOUNTED):
        return capacity
    if not 0 < stated <= capacity:
        return None

    # Spare bytes are harmless, unless they are faces or have shifted the numbers.
    file.seek(_STL_HEADER_BYTES + (stated - 1) * _STL_FACE.itemsize)
    last_face = _read_stl_corners(file, 1)
    if not _is_plausible(last_face):
        return None
    if stated < capacity:
        next_face = _read_stl_corners(file, 1)
        has_distinct_corners = (next_face != next_face[0]).any()
        require(
            not (_is_plausible(next_face) and has_distinct_corners),
            f"has more faces than the {stated} that its header counts. Export it again.",
        )
    return stated


def _read_stl_corners(file: BinaryIO, face_count: int) -> np.ndarray:
    data = file.read(face_count * _STL_FACE.itemsize)
    faces = np.frombuffer(data, _STL_FACE)
    corners = faces["corners"].astype(np.float64)
    return corners.reshape(-1, 3)


def _is_plausible(corners: np.ndarray) -> bool:
    """Bytes that were not written as these numbers give any power of ten."""
    magnitudes = np.abs(corners[corners != 0])
    is_absurd = (magnitudes < 1e-30) | (magnitudes > 1e12)
    return not is_absurd.any()


def _read_ascii_stl(path: Path) -> np.ndarray:
    base.check_line_count(path)
    values = array("d")
    faces = 0
    keyword = ""
    with open_text(path) as file:
        for line in records.content_lines(file):
            keyword, *words = line.lower().split()
            if keyword == "vertex":
                require(len(words) == 3, "is truncated or damaged: a vertex is not three values")
                values.extend(records.parse_words(words))
            elif keyword == "endloop":
                faces += 1
                require(len(values) == 9 * faces, "is damaged: a face is not a triangle")
    require(
        keyword.startswith("endsolid") and len(values) == 9 * faces,
        "is truncated, damaged or not STL: it has neither the size in its header nor endsolid",
    )
    return np.array(values).reshape(-1, 3)
