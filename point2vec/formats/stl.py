"""STL, through trimesh."""

import io
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats.cloud import Geometry
from point2vec.formats.damage import parsing
from point2vec.formats.encoding import open_text
from point2vec.formats.limits import check_count

_HEADER_BYTES = 84
_FACE_BYTES = 50


def read(path: Path) -> Geometry:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    with path.open("rb") as file, parsing("STL"):
        # Binary files may start with "solid" too, so only the size tells the two forms apart.
        faces = int.from_bytes(file.read(_HEADER_BYTES)[80:], "little")
        if path.stat().st_size == _HEADER_BYTES + faces * _FACE_BYTES:
            check_count(faces, "faces")
            file.seek(0)
            loaded = load_stl_binary(file)
        else:
            loaded = load_stl_ascii(io.StringIO(_complete_text(path)))
        solids = loaded["geometry"].values() if "geometry" in loaded else [loaded]
        require(solids, "holds no faces")
        vertices = np.concatenate([solid["vertices"] for solid in solids], dtype=np.float64)
    return Geometry(vertices, np.arange(len(vertices)).reshape(-1, 3))


def _complete_text(path: Path) -> str:
    """trimesh would skip a last solid that does not end."""
    problem = "is truncated or not STL: it neither has its announced size nor ends with endsolid"
    with open_text(path) as file:
        start = file.read(1024)
        require(start.lstrip().lower().startswith("solid"), problem)
        text = (start + file.read()).rstrip()
    require(text.rpartition("\n")[2].lstrip().lower().startswith("endsolid"), problem)
    return text
