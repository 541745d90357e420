"""OBJ. trimesh counts negative indices from the file's last vertex, not from the latest one."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_line_count
from point2vec.formats.polygons import triangulate
from point2vec.formats.records import content_lines, parse_words


def read(path: Path, request: Request) -> Geometry:
    check_line_count(path)
    values, corners, sizes = array("d"), array("q"), array("q")
    colors, normals = array("f"), []
    with open_text(path) as file, parsing("OBJ"):
        for keyword, *words in _statements(content_lines(file)):
            if keyword in ("v", "f") and len(words) < 3:
                raise UserError("is truncated or damaged: a vertex or face lacks values")
            if keyword == "v":
                values.extend(parse_words(words[:3]))
                if request.attributes and len(words) >= 6:
                    colors.extend(parse_words(words[3:6]))
            elif keyword == "f":
                for word in words:  # vertex/texture/normal, counted from 1, or back from -1
                    index = int(word.partition("/")[0])
                    corners.append(index - 1 if index >= 0 else len(values) // 3 + index)
                sizes.append(len(words))
            elif keyword == "vn" and request.attributes and not sizes:
                normals.append(" ".join(words[:3]))
            elif keyword == "surf":
                require(sizes, "has curved surfaces (NURBS). Export it as a polygon mesh.")
        vertices, fields = np.array(values).reshape(-1, 3), {}
        if colors and len(colors) == len(values):
            fields["color"] = np.array(colors).reshape(-1, 3)
        if not sizes and normals and len(normals) == len(vertices):  # faces have their own order
            fields["normal"] = np.array([parse_words(line.split()) for line in normals])
    return Geometry(vertices, triangulate(vertices, corners, sizes), fields)


def _statements(lines: Iterator[str]) -> Iterator[list[str]]:
    """The words of each statement. A backslash continues a vertex or face on the next line."""
    for line in lines:
        words = line.split()
        while words[0] in ("v", "f") and words[-1].endswith("\\"):
            words[-1:] = f"{words[-1][:-1]} {next(lines, '')}".split()
        yield words
