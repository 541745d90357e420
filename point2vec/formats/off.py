"""OFF. trimesh accepts a file that ends within its faces."""

import re
from pathlib import Path

from point2vec.errors import UserError
from point2vec.formats import records
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count
from point2vec.formats.polygons import triangulate

# The prefixes announce further values for each vertex. ModelNet glues the counts on: "OFF490 518".
_FIRST_LINE = re.compile(r"(?:ST)?C?N?OFF\s*(.*)", re.IGNORECASE)


def read(path: Path) -> Geometry:
    with open_text(path) as file, parsing("OFF"):
        lines = records.content_lines(file)
        if not (first := _FIRST_LINE.fullmatch(next(lines, ""))):
            raise UserError('is not OFF: it does not start with "OFF"')
        vertex_count, face_count = map(int, (first[1] or next(lines, "")).split()[:2])
        check_count(vertex_count)
        check_count(face_count, "faces")
        vertices = records.text_table(lines, vertex_count)[:, [0, 1, 2]]
        faces = records.text_faces(lines, face_count)
        records.check_no_more_lines(lines)
        return Geometry(vertices, triangulate(vertices, *faces))
