"""Leica's PTX: several terrestrial scans as text, each with its grid and its pose."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.decoding import open_text
from point2vec.utils.errors import require

_HEADER_LINES = 10
_NORMALS = ("nx", "ny", "nz")
_FIELDS = ("intensity", "red", "green", "blue", *_NORMALS)


def read(path: Path, options: ReadOptions) -> Geometry:
    parts: list[Geometry] = []
    total = 0
    with open_text(path) as file:
        lines = records.content_lines(file)
        for first_line in lines:
            scan_lines = chain([first_line], lines)
            (header,) = records.take(scan_lines, _HEADER_LINES, "lines of a scan's header")
            columns = records.parse_count(header[0], "points")
            rows = records.parse_count(header[1], "points")
            count = columns * rows
            total += count
            base.check_count(total)
            pose = _read_pose(header[6:])
            parts.extend(_read_scan(lines, count, pose, options))
    base.require_points(parts)
    _fill_empty_parts(parts)
    return base.join(parts)


def _read_pose(lines: list[str]) -> np.ndarray:
    """The matrix (4, 4) that places a scan, for row vectors."""
    pose = records.TextRows(lines).table()
    problem = "is damaged: lines 7 to 10 of a scan are not a matrix that ends in a position"
    require(pose.shape == (4, 4), problem)
    last_column = pose[:, 3]
    is_affine = np.allclose(last_column, [0, 0, 0, 1], atol=1e-4)
    require(is_affine, problem)
    return pose


def _read_scan(
    lines: Iterator[str], count: int, pose: np.ndarray, options: ReadOptions
) -> Iterator[Geometry]:
    """One part for each block of lines."""
    rotation = pose[:3, :3]
    position = pose[3, :3]
    for block in records.take(lines, count, "points"):
        rows = records.TextRows(block)
        points = np.column_stack([rows.next_values() for _ in base.AXES])
        is_empty = ~points.any(axis=1)  # the beam did not return
        field_counts = np.unique(rows.left[~is_empty])  # some programs write less for an empty cell
        require(len(field_counts) <= 1, "is truncated or damaged: its points differ in length")

        fields = {}
        if options.attributes:
            field_count = field_counts.max(initial=0)
            for name in _FIELDS[:field_count]:
                fields[name] = rows.next_values(may_lack=True)
        if "nz" in fields:
            normals = np.column_stack([fields[name] for name in _NORMALS])
            normals = normals @ rotation
            fields.update(zip(_NORMALS, normals.T, strict=True))
        points[is_empty] = np.nan
        points = points @ rotation + position
        yield Geometry(points, fields=fields, placeholders=int(is_empty.sum()))


def _fill_empty_parts(parts: list[Geometry]) -> None:
    """Only fields that all parts have are joined, so a part of empty cells gets them as zeros."""
    filled_parts = [part for part in parts if not _is_empty(part)]
    if not filled_parts:
        return
    for part in filter(_is_empty, parts):
        for name in filled_parts[0].fields:
            part.fields[name] = np.zeros(part.placeholders)


def _is_empty(part: Geometry) -> bool:
    return part.placeholders == len(part.vertices)
