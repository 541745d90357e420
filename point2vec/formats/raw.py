"""Raw binary records, as KITTI, nuScenes and ScanObjectNN keep them. Nothing in them says so."""

import struct
from pathlib import Path

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats import colmap, records
from point2vec.formats.columns import Columns, parse_columns
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_count

_SAMPLE_BYTES = 1 << 18
_REMEDY = (
    "Name every value of a point with --columns, as in --columns x,y,z,intensity. "
    "Values are float32, unless a name has a type, as in x:float64."
)


def read(path: Path, request: Request) -> Geometry:
    if path.stem == "points3D" and not request.columns:
        return colmap.read(path, request)
    size = path.stat().st_size
    with path.open("rb") as file:
        top = file.read(_SAMPLE_BYTES)
        recognised = _recognise(top, size, path.name)
        columns = request.columns or recognised
        if columns is None:
            raise UserError(f"is ambiguous: raw binary does not say how long a point is. {_REMEDY}")
        require(columns.layout, f"is raw binary, so columns cannot be picked from it. {_REMEDY}")
        record = _record(columns)
        if recognised and record.itemsize % _record(recognised).itemsize:
            raise UserError(
                f"seems to have {len(recognised.layout)} float32 values a point, but --columns "
                f"names {record.itemsize} bytes. {_REMEDY}"
            )
        start = 4 if _starts_with_count(top, size, record.itemsize) else 0
        count, rest = divmod(size - start, record.itemsize)
        require(
            not rest,
            f"is truncated, or its points do not have {record.itemsize} bytes each. {_REMEDY}",
        )
        check_count(count)
        file.seek(start)
        points, fields = records.binary_table(file, count, record, request.attributes)
    require(
        _are_coordinates(points[:10_000]),
        f"is damaged, or its values are of another type: its coordinates are absurd. {_REMEDY}",
    )
    return Geometry(points, fields=fields)


def _record(columns: Columns) -> np.dtype:
    return records.record_type(columns.layout, [np.dtype(name) for name in columns.types])


def _starts_with_count(top: bytes, size: int, point_bytes: int) -> bool:
    count, rest = divmod(size - 4, point_bytes)
    return (
        count > 0 and not rest and top[:4] in (struct.pack("<f", count), struct.pack("<I", count))
    )


def _recognise(top: bytes, size: int, name: str) -> Columns | None:
    """The one known layout that the content bears out."""
    if _starts_with_count(top, size, 44):
        return parse_columns("scanobjectnn")
    values = np.frombuffer(top, "<f4", len(top) // 4)
    fitting = [
        layout
        for layout, width in (("kitti", 4), ("nuscenes", 5))
        if not size % (4 * width) and _is_sweep(values[: len(values) // width * width], width)
    ]
    if not fitting and name.lower().endswith(".pcd.bin"):
        fitting = ["nuscenes"]
    return parse_columns(fitting[0]) if len(fitting) == 1 else None


def _is_sweep(values: np.ndarray, width: int) -> bool:
    """Whether rows of this width have three coordinates, an intensity, and perhaps a ring."""
    table = values.reshape(-1, width).astype(np.float64)
    table = table[np.isfinite(table).all(axis=1)]
    if len(table) < 12 or not _are_coordinates(table[:, :3]):
        return False
    is_byte = ((table >= 0) & (table <= 255) & (table % 1 == 0)).all(axis=0)
    is_share = ((table >= 0) & (table <= 1)).all(axis=0)
    could_be_intensity = is_byte | is_share
    if could_be_intensity[:3].all() or not could_be_intensity[3] or not is_byte[4:].all():
        return False
    # If a point were two or three such rows, those rows would differ in their spread.
    spread = table[:, :3].std(axis=0).sum()
    return all(
        table[first::step, :3].std(axis=0).sum() > spread / 2
        for step in (2, 3)
        for first in range(step)
    )


def _are_coordinates(points: np.ndarray) -> bool:
    """Bytes of another type give numbers of every magnitude."""
    sizes = np.abs(points[np.isfinite(points) & (points != 0)])
    return not len(sizes) or bool(np.mean((sizes > 1e12) | (sizes < 1e-30)) < 0.01)
