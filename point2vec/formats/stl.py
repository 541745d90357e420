"""STL. trimesh skips a last solid that is cut off, and refuses a count that was left at 0."""

from array import array
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_count, check_line_count
from point2vec.formats.records import content_lines, parse_words

_HEADER_BYTES = 84
_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
_UNCOUNTED = (0, 0xFFFFFFFF)  # a program that writes to a pipe cannot go back to the header


def read(path: Path, request: Request) -> Geometry:
    with path.open("rb") as file:
        announced = int.from_bytes(file.read(_HEADER_BYTES)[80:], "little")
    # Binary files may start with "solid" too, so only the size tells the two forms apart.
    faces, padding = divmod(path.stat().st_size - _HEADER_BYTES, _FACE.itemsize)
    if announced == faces or (announced in _UNCOUNTED and not padding):
        check_count(3 * faces, "corners")
        require(faces, "holds no faces")
        stored = np.fromfile(path, _FACE, faces, offset=_HEADER_BYTES)["corners"]
        corners = stored.astype(np.float64).reshape(-1, 3)
    else:
        corners = _read_ascii(path)
    return Geometry(corners, np.arange(len(corners)).reshape(-1, 3))


def _read_ascii(path: Path) -> np.ndarray:
    check_line_count(path)
    values, faces, keyword = array("d"), 0, ""
    with open_text(path) as file, parsing("STL"):
        for line in content_lines(file):
            keyword, *words = line.lower().split()
            if keyword == "vertex":
                x, y, z = parse_words(words)
                values.extend((x, y, z))
            elif keyword == "endloop":
                faces += 1
                require(len(values) == 9 * faces, "is damaged: a face is not a triangle")
    require(
        keyword.startswith("endsolid") and len(values) == 9 * faces,
        "is truncated or not STL: it has neither the size in its header nor endsolid at its end",
    )
    return np.array(values).reshape(-1, 3)
