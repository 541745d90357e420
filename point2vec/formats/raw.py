"""Raw binary: records as KITTI, nuScenes and ScanObjectNN keep them, and COLMAP's points3D.bin."""

import struct
from pathlib import Path

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.base import Geometry, Naming, ReadOptions, parse_columns
from point2vec.utils.errors import UserError, require

_SAMPLE_BYTES = 1 << 18
_SAMPLE_POINTS = 10_000
_COUNT_BYTES = 4  # some files begin with their number of points
_FLOAT_BYTES = 4
_SCANOBJECTNN_POINT_BYTES = 44
_SWEEP_WIDTHS = {"kitti": 4, "nuscenes": 5}
_MIN_SWEEP_POINTS = 12
_REMEDY = (
    "Name every value of a point with --columns, as in --columns x,y,z,intensity. "
    "Values are float32, unless a name has a type, as in x:float64."
)
_COLMAP_POINT = np.dtype(
    [("point3d_id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")]
)


def read(path: Path, options: ReadOptions) -> Geometry:
    """Nothing in such a file says what a point holds, so the user or the content must."""
    if path.stem == "points3D" and not options.naming:
        return _read_colmap(path, options)
    size = path.stat().st_size
    with path.open("rb") as file:
        top = file.read(_SAMPLE_BYTES)
        recognised = _recognise(top, size, path.name)
        record = _record_type(options.naming, recognised)
        start = 0
        if _starts_with_count(top, size, record.itemsize):
            start = _COUNT_BYTES
        count, spare_bytes = divmod(size - start, record.itemsize)
        require(
            not spare_bytes,
            f"is truncated, or its points do not have {record.itemsize} bytes each. {_REMEDY}",
        )
        base.check_count(count)
        file.seek(start)
        points, fields = records.binary_table(file, count, record, options.attributes)
    require(
        _are_coordinates(points[:_SAMPLE_POINTS]),
        f"is damaged, or its values are of another type: its coordinates are absurd. {_REMEDY}",
    )
    return Geometry(points, fields=fields)


def _record_type(user_naming: Naming | None, recognised: Naming | None) -> np.dtype:
    naming = user_naming or recognised
    if naming is None:
        raise UserError(f"is ambiguous: raw binary does not say how long a point is. {_REMEDY}")
    require(naming.layout, f"is raw binary, so columns cannot be picked from it. {_REMEDY}")
    types = [np.dtype(name) for name in naming.types]
    record = records.record_type(naming.layout, types)
    if recognised:
        width = len(recognised.layout)
        require(
            record.itemsize % (_FLOAT_BYTES * width) == 0,
            f"seems to have {width} float32 values a point, but --columns "
            f"names {record.itemsize} bytes. {_REMEDY}",
        )
    return record


def _starts_with_count(top: bytes, size: int, point_bytes: int) -> bool:
    count, spare_bytes = divmod(size - _COUNT_BYTES, point_bytes)
    if count <= 0 or spare_bytes:
        return False
    as_float = struct.pack("<f", count)
    as_integer = struct.pack("<I", count)
    return top.startswith((as_float, as_integer))


def _recognise(top: bytes, size: int, file_name: str) -> Naming | None:
    """The known layout that fits the content, if exactly one does."""
    if _starts_with_count(top, size, _SCANOBJECTNN_POINT_BYTES):
        return parse_columns("scanobjectnn")
    values = np.frombuffer(top, "<f4", len(top) // _FLOAT_BYTES)
    fitting = []
    for layout, width in _SWEEP_WIDTHS.items():
        if size % (_FLOAT_BYTES * width):
            continue
        row_count = len(values) // width
        whole_rows = values[: row_count * width]
        table = whole_rows.reshape(-1, width)
        if _is_sweep(table):
            fitting.append(layout)
    if not fitting and file_name.lower().endswith(".pcd.bin"):
        return parse_columns("nuscenes")
    if len(fitting) == 1:
        return parse_columns(fitting[0])
    return None


def _is_sweep(table: np.ndarray) -> bool:
    """Whether the rows have three coordinates, an intensity, and perhaps a ring."""
    table = table.astype(np.float64)
    is_finite = np.isfinite(table).all(axis=1)
    table = table[is_finite]
    points = table[:, :3]
    if len(points) < _MIN_SWEEP_POINTS or not _are_coordinates(points):
        return False

    # Each of these has a value for each column.
    is_non_negative = table.min(axis=0) >= 0
    largest = table.max(axis=0)
    is_whole = (table % 1 == 0).all(axis=0)
    is_byte = is_non_negative & is_whole & (largest <= 255)
    is_fraction = is_non_negative & (largest <= 1)
    could_be_intensity = is_byte | is_fraction
    if could_be_intensity[:3].all() or not could_be_intensity[3]:
        return False
    if not is_byte[4:].all():
        return False

    # If a point were two or three such rows, those rows would differ in their spread.
    least_spread = _spread(points) / 2
    for step in (2, 3):
        for first in range(step):
            if _spread(points[first::step]) <= least_spread:
                return False
    return True


def _spread(points: np.ndarray) -> float:
    return points.std(axis=0).sum()


def _are_coordinates(points: np.ndarray) -> bool:
    """Bytes of another type give numbers of every magnitude."""
    has_magnitude = np.isfinite(points) & (points != 0)
    magnitudes = np.abs(points[has_magnitude])
    if not len(magnitudes):
        return True
    is_absurd = (magnitudes > 1e12) | (magnitudes < 1e-30)
    return bool(is_absurd.mean() < 0.01)


def _read_colmap(path: Path, options: ReadOptions) -> Geometry:
    """COLMAP's points3D.bin. Its points3D.txt is read as text."""
    data = path.read_bytes()
    count = int.from_bytes(data[:8], "little")
    base.check_count(count)
    base.require_points(count)
    starts: list[int] = []
    offset = 8
    while len(starts) < count and offset < len(data):
        starts.append(offset)
        offset += _COLMAP_POINT.itemsize
        # Each point is followed by the list of images that show it, with 8 bytes for each.
        count_bytes = data[offset : offset + 8]
        image_count = int.from_bytes(count_bytes, "little")
        offset += 8 + 8 * image_count
    is_complete = len(starts) == count and offset == len(data)
    require(is_complete, "is truncated or damaged: its size does not fit its points")
    table = records.gather(data, np.array(starts), _COLMAP_POINT)
    fields = {}
    if options.attributes:
        for name in ("point3d_id", "rgb", "error"):
            fields[name] = table[name]
    points = table["xyz"].astype(np.float64)
    return Geometry(points, fields=fields)
