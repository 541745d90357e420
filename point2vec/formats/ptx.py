"""Leica's PTX: scans as grids of text, each below the matrix that places it."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats import records
from point2vec.formats.damage import parsing
from point2vec.formats.decoding import open_text
from point2vec.formats.geometry import Geometry, Request, join
from point2vec.formats.limits import check_count, require_points
from point2vec.formats.text_rows import TextRows

_FIELDS = ("intensity", "red", "green", "blue", "nx", "ny", "nz")


def read(path: Path, request: Request) -> Geometry:
    scans: list[Geometry] = []
    total = 0
    with open_text(path) as file, parsing("PTX"):
        lines = records.content_lines(file)
        for first in lines:
            (header,) = records.take(chain([first], lines), 10, "lines of a scan's header")
            columns, rows = int(header[0]), int(header[1])
            check_count(min(columns, rows))
            check_count(total := total + columns * rows)
            matrix = records.parse_lines(header[6:])
            require(
                matrix.shape == (4, 4) and np.allclose(matrix[:, 3], [0, 0, 0, 1], atol=1e-4),
                "is damaged: lines 7 to 10 of a scan are not a matrix that ends in a position",
            )
            scans += _read_scan(lines, columns * rows, matrix, request)
    require_points(scans)
    filled = [scan for scan in scans if scan.placeholders < len(scan.vertices)]
    for scan in scans:  # a block of empty cells must not cost the others their fields
        if filled and scan.placeholders == len(scan.vertices):
            scan.fields.update({name: np.zeros(scan.placeholders) for name in filled[0].fields})
    return join(scans)


def _read_scan(
    lines: Iterator[str], count: int, matrix: np.ndarray, request: Request
) -> Iterator[Geometry]:
    """One part for each block of lines."""
    rotation, position = matrix[:3, :3], matrix[3, :3]
    for block in records.take(lines, count, "points"):
        rows = TextRows(block)
        local = np.column_stack([rows.next_values() for _ in range(3)])
        is_empty = ~local.any(axis=1)  # the beam did not return
        widths = np.unique(rows.left[~is_empty])  # some programs write less for an empty cell
        require(len(widths) <= 1, "is truncated or damaged: its points differ in length")
        names = _FIELDS[: widths.max(initial=0)] if request.attributes else ()
        fields = {name: rows.next_values(may_lack=True) for name in names}
        if "nz" in fields:
            normals = np.column_stack([fields[name] for name in _FIELDS[4:]]) @ rotation
            fields.update(zip(_FIELDS[4:], normals.T, strict=True))
        local[is_empty] = np.nan
        yield Geometry(local @ rotation + position, fields=fields, placeholders=int(is_empty.sum()))
