"""Reads a scan in pieces and in metres, for scenes. Only LAS and LAZ are never whole in memory."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import NoPoints, UserError, require
from point2vec.formats import las
from point2vec.formats.attributes import standardize
from point2vec.formats.columns import Columns
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.pitfalls import looks_geographic
from point2vec.formats.reading import (
    TEXT_SUFFIXES,
    blaming,
    checked_cloud,
    read_geometry,
    warn_of_unused_columns,
)
from point2vec.formats.units import Units

LAS_SUFFIXES = (".las", ".laz")
_COLORS = ("red", "green", "blue")


def read_scan(path: Path, columns: Columns | None, labels: int | str | None) -> Iterator[Cloud]:
    """`parts` are the field or the text column `labels`, and by default the classification."""
    is_text = path.suffix.lower() in TEXT_SUFFIXES
    request = Request(columns, labels if is_text else None)
    try:
        with blaming(path):
            for piece in _pieces(path, request):
                yield piece if piece.parts is not None else _with_labels(piece, labels)
    except NoPoints:
        return


def _pieces(path: Path, request: Request) -> Iterator[Cloud]:
    if path.suffix.lower() not in LAS_SUFFIXES:
        cloud = checked_cloud(_in_metres(read_geometry(path, request)), path, attributes=True)
        require(cloud.kind == "points", "is a mesh, such as an object. A scene is a scan's points.")
        yield cloud
        return
    warn_of_unused_columns(path.suffix.lower(), request)
    with path.open("rb") as file, parsing("LAS or LAZ"):
        for block in las.Blocks(file, path).read(attributes=True):
            # Whether 16 bits hold 8-bit colours shows only in the whole file; see `file_scaling`.
            colors = {name: block.fields[name] / 65535 for name in _COLORS if name in block.fields}
            yield Cloud(_in_metres(block).vertices, attributes=standardize(block.fields | colors))


def _in_metres(geometry: Geometry) -> Geometry:
    across, up = (unit.metres for unit in geometry.units)
    if across is None or up is None or looks_geographic(geometry.vertices):
        raise UserError(
            "has x and y in degrees, and a scene is cut up by the metre. Project it first, as "
            "with `pdal translate` and its reprojection filter."
        )
    points = geometry.vertices if across == up == 1 else geometry.vertices * [across, across, up]
    return replace(geometry, vertices=points, units=Units())


def _with_labels(cloud: Cloud, field: int | str | None) -> Cloud:
    name = "classification" if field is None else str(field).lower()
    codes = cloud.attributes.get(name)
    is_whole = codes is not None and codes.ndim == 1 and (np.nan_to_num(codes) % 1 == 0).all()
    if codes is None or not is_whole:
        require(
            field is None,
            f"has no field {field} of whole numbers for data.label_column. Its fields: "
            f"{', '.join(cloud.attributes) or 'none'}.",
        )
        return cloud
    return replace(cloud, parts=np.nan_to_num(codes.astype(np.float64), nan=-1).astype(np.int64))
