"""STL. trimesh reads the binary form; in text it skips a last solid that is cut off."""

from array import array
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count, check_line_count
from point2vec.formats.records import content_lines

_HEADER_BYTES = 84
_FACE_BYTES = 50


def read(path: Path) -> Geometry:
    with path.open("rb") as file:
        faces = int.from_bytes(file.read(_HEADER_BYTES)[80:], "little")
    # Binary files may start with "solid" too, so only the size tells the two forms apart.
    is_binary = path.stat().st_size == _HEADER_BYTES + faces * _FACE_BYTES
    corners = _read_binary(path, faces) if is_binary else _read_ascii(path)  # (3 * faces, 3)
    return Geometry(corners, np.arange(len(corners)).reshape(-1, 3))


def _read_binary(path: Path, faces: int) -> np.ndarray:
    from trimesh.exchange.stl import load_stl_binary

    check_count(3 * faces, "corners")
    require(faces, "holds no faces")
    with path.open("rb") as file, parsing("STL"):
        return load_stl_binary(file)["vertices"].astype(np.float64)


def _read_ascii(path: Path) -> np.ndarray:
    check_line_count(path)
    values, faces, keyword = array("d"), 0, ""
    with open_text(path) as file, parsing("STL"):
        for line in content_lines(file):
            keyword, *words = line.lower().split()
            if keyword == "vertex":
                x, y, z = map(float, words)
                values.extend((x, y, z))
            elif keyword == "endloop":
                faces += 1
                require(len(values) == 9 * faces, "is damaged: a face is not a triangle")
    require(
        keyword.startswith("endsolid") and len(values) == 9 * faces,
        "is truncated or not STL: it has neither the size in its header nor endsolid at its end",
    )
    return np.array(values).reshape(-1, 3)
