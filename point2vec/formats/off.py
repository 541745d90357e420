"""OFF. trimesh accepts a file that ends within its faces."""

import re
from pathlib import Path

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats import records
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_count
from point2vec.formats.polygons import triangulate
from point2vec.formats.text_rows import TextRows

# The prefixes announce further values for each vertex. ModelNet glues the counts on: "OFF490 518".
_FIRST_LINE = re.compile(r"(?:ST)?(?P<color>C?)(?P<normal>N?)OFF\s*(?P<counts>.*)", re.IGNORECASE)


def read(path: Path, request: Request) -> Geometry:
    with open_text(path) as file, parsing("OFF"):
        lines = records.content_lines(file)
        if not (first := _FIRST_LINE.fullmatch(next(lines, ""))):
            raise UserError('is not OFF: it does not start with "OFF"')
        require("binary" not in first["counts"].lower(), "is binary OFF. Export it as text.")
        vertex_count, face_count = map(int, (first["counts"] or next(lines, "")).split()[:2])
        check_count(vertex_count)
        check_count(face_count, "faces")
        table = records.text_table(lines, vertex_count, None, slice(9 if request.attributes else 3))
        faces = [TextRows(block).next_lists() for block in records.take(lines, face_count, "faces")]
        records.check_no_more_lines(lines)

        vertices, rest, fields = table[:, [0, 1, 2]], table[:, 3:], {}
        for name in ("normal", "color"):
            if first[name] and rest.shape[1] >= 3:
                fields[name], rest = rest[:, :3], rest[:, 3:]
        if not faces:
            return Geometry(vertices, fields=fields)
        corners, sizes = map(np.concatenate, zip(*faces, strict=True))
        return Geometry(vertices, triangulate(vertices, corners, sizes), fields)
