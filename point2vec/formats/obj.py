"""OBJ. trimesh counts negative indices from the file's last vertex, not from the latest one."""

from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_line_count
from point2vec.formats.polygons import triangulate
from point2vec.formats.records import content_lines


def read(path: Path) -> Geometry:
    check_line_count(path)
    values, corners, sizes = array("d"), array("q"), array("q")
    with open_text(path) as file, parsing("OBJ"):
        for keyword, *words in _statements(content_lines(file)):
            if keyword not in ("v", "f"):
                continue
            require(len(words) >= 3, "is truncated or damaged: a vertex or face lacks values")
            if keyword == "v":
                values.extend(map(float, words[:3]))
                continue
            for word in words:  # vertex/texture/normal, counted from 1, or back from -1
                index = int(word.partition("/")[0])
                corners.append(index - 1 if index >= 0 else len(values) // 3 + index)
            sizes.append(len(words))
    vertices = np.array(values).reshape(-1, 3)
    return Geometry(vertices, triangulate(vertices, corners, sizes))


def _statements(lines: Iterator[str]) -> Iterator[list[str]]:
    """The words of each statement. A backslash continues a vertex or face on the next line."""
    for line in lines:
        words = line.split()
        while words[0] in ("v", "f") and words[-1].endswith("\\"):
            words[-1:] = f"{words[-1][:-1]} {next(lines, '')}".split()
        yield words
