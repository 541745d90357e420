"""Reads LAS and LAZ through laspy, and the units of their coordinate systems through pyproj."""

import math
import os
import struct
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from point2vec.formats import base
from point2vec.formats.base import (
    Fields,
    Geometry,
    ReadOptions,
    Unit,
    Units,
    check_bytes_left,
    read_struct,
)
from point2vec.utils.errors import import_extra, require, warn

SUFFIXES = (".las", ".laz")
LONG_RECORD = struct.Struct("<H16sHQ32s")  # the head of a record after the points
_BLOCK_BYTES = 1 << 24
_EMPTY_CHUNK_TABLE_BYTES = 32  # at most, with the offset to it
_VLR_HEADER_BYTES = 54
_WKT_RECORD = 2112
_DEGREES_A_STEP = 0.006  # of the scan angle, from point format 6 on

# GeoTIFF's keys, and its codes for units.
_MODEL, _PROJECTED, _PROJECTED_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_UNIT_CODES = {9001: base.METRES, 9002: base.FEET, 9003: base.FEET}
_LAST_EPSG_CODE = 32766


def read(path: Path, options: ReadOptions) -> Geometry:
    with path.open("rb") as file:
        blocks = Blocks(file, path, is_limited=True)
        base.require_points(blocks.count)
        points, start = np.empty((blocks.count, 3)), 0
        fields: Fields = {}
        for block in blocks.read(options.attributes):
            rows = slice(start, start := start + len(block.vertices))
            points[rows] = block.vertices
            for name, values in block.fields.items():
                if name not in fields:
                    fields[name] = np.empty((blocks.count, *values.shape[1:]), values.dtype)
                fields[name][rows] = values
    return Geometry(points, fields=fields, units=blocks.units)


class Blocks:
    """A file's points, a few megabytes at a time. With `is_limited`, at most MAX_POINTS."""

    def __init__(self, file: BinaryIO, path: Path, is_limited: bool = False) -> None:
        laspy = import_extra("laspy", "las", "reading LAS and LAZ")
        _check_record_count(file)
        backend = laspy.LazBackend.Lazrs  # the parallel one's threads would not survive a fork
        with base.parsing("LAS or LAZ"):
            self._reader = laspy.LasReader(file, laz_backend=backend, read_evlrs=False)
        self._path, self.header = path, self._reader.header
        self.is_finished = self.header.point_count > 0  # a writer fills in the header last
        if is_limited:
            base.check_count(self.header.point_count or _count_points(file, self.header, path))
        self.count = self.header.point_count = _count_points(file, self.header, path)
        start = file.tell()
        self.units = _stated_units(_find_wkt(file, self.header), _geo_keys(self.header))
        file.seek(start)

    def records(self) -> Iterator[Any]:
        """As laspy has them."""
        step = max(1, _BLOCK_BYTES // self.header.point_format.size)
        for _ in range(0, self.count, step):
            with base.parsing("LAS or LAZ"):
                block = self._reader.read_points(step)
            yield block

    def read(self, attributes: bool) -> Iterator[Geometry]:
        margin, has_strays = np.abs(self.header.scales), False
        low, high = self.header.mins - margin, self.header.maxs + margin
        for block in self.records():
            points = np.stack([block.x, block.y, block.z], axis=1)
            has_strays = has_strays or bool(((points < low) | (points > high)).any())
            yield Geometry(points, fields=_fields(block) if attributes else {}, units=self.units)
        # LAZ has no checksum, so stray points are the only sign of damage within the data.
        if has_strays and self.is_finished:
            warn(f"{self._path}: has points outside the bounds in its header. It may be damaged.")


def _count_points(file: BinaryIO, header: Any, path: Path) -> int:
    count, point_bytes = header.point_count, header.point_format.size
    if header.are_points_compressed:
        rest = (header.start_of_first_evlr or path.stat().st_size) - file.tell()
        if not count and rest <= _EMPTY_CHUNK_TABLE_BYTES:
            return 0
        require(count, "holds no points, or its header does not count them. Export it again.")
        import_extra("lazrs", "las", "reading LAZ")
        base.check_unpacked_size(count * base.POINT_BYTES, path)
        _check_chunk_count(file)
        return count
    check_bytes_left(file, count * point_bytes)
    ends = [
        path.stat().st_size,
        header.start_of_first_evlr,
        header.start_of_waveform_data_packet_record,
    ]
    stored, rest = divmod(min(e for e in ends if e >= file.tell()) - file.tell(), point_bytes)
    if not count:
        require(not rest, "is truncated: its header counts no points, and the last one is cut off")
        return stored
    if stored > count and not rest:
        warn(f"{path}: has room for {stored} points, but only the {count} in its header are read.")
    return count


def _fields(block: Any) -> Fields:
    with base.parsing("LAS or LAZ"):
        names = [*block.point_format.dimension_names][3:]
        fields = {name: np.asarray(block[name]) for name in names}
    if block.point_format.id < 6:
        fields["scan_angle"] = fields.pop("scan_angle_rank").astype(np.float32)
    else:
        fields["scan_angle"] = fields["scan_angle"] * np.float32(_DEGREES_A_STEP)
    return fields


def _geo_keys(header: Any) -> dict[int, int]:
    directories = header.vlrs.get("GeoKeyDirectoryVlr")
    keys = [key for directory in directories for key in directory.geo_keys]
    return {key.id: key.value_offset for key in keys if not key.tiff_tag_location}


def _find_wkt(file: BinaryIO, header: Any) -> str | None:
    """laspy would load every record after the points, even gigabytes of waveforms."""
    for record in header.vlrs.get("WktCoordinateSystemVlr"):
        return record.string
    start, size = header.start_of_first_evlr, os.fstat(file.fileno()).st_size
    for _ in range(header.number_of_evlrs):
        if start + LONG_RECORD.size > size:
            break
        file.seek(start)
        _, owner, record, length, _ = LONG_RECORD.unpack(file.read(LONG_RECORD.size))
        if owner.startswith(b"LASF_Projection") and record == _WKT_RECORD:
            return file.read(min(length, base.MAX_HEADER_BYTES)).rstrip(b"\0").decode("latin-1")
        start += LONG_RECORD.size + length
    return None


def _check_record_count(file: BinaryIO) -> None:
    """laspy builds as many variable-length records as the header claims, even billions."""
    signature, data_start, count = read_struct(file, "<4s92xII")
    require(signature == b"LASF", 'is not LAS or LAZ: it does not start with "LASF"')
    file.seek(0)
    check_bytes_left(file, data_start)
    require(count * _VLR_HEADER_BYTES <= data_start, "is damaged: its header has too many records")


def _check_chunk_count(file: BinaryIO) -> None:
    """lazrs aborts the process if it cannot allocate the chunk table that a file claims."""
    data_start, size = file.tell(), os.fstat(file.fileno()).st_size
    (table_start,) = read_struct(file, "<q")
    if table_start == -1:  # a writer that could not seek put it at the end
        file.seek(-8, os.SEEK_END)
        (table_start,) = read_struct(file, "<q")
    require(data_start < table_start <= size - 8, "is truncated: its chunk table is missing")
    file.seek(table_start)
    _, chunks = read_struct(file, "<II")
    require(chunks <= table_start - data_start, "is damaged: it has too many chunks for its size")
    file.seek(data_start)


def _stated_units(wkt: str | None, geo_keys: dict[int, int]) -> Units:
    across, up = _units(wkt) if wkt else (None, None)
    if across is None and geo_keys.get(_MODEL) == _GEOGRAPHIC_MODEL:
        across = base.DEGREES
    across = across or _of_keys(geo_keys, _PROJECTED_UNIT, _PROJECTED)
    return Units.stated(across, up or _of_keys(geo_keys, _VERTICAL_UNIT, _VERTICAL))


def _of_keys(geo_keys: dict[int, int], unit_key: int, system_key: int) -> Unit | None:
    if unit := _UNIT_CODES.get(geo_keys.get(unit_key, 0)):
        return unit
    code = geo_keys.get(system_key, 0)
    return _units(f"EPSG:{code}")[0] if 0 < code <= _LAST_EPSG_CODE else None


@lru_cache(maxsize=64)  # the tiles of a survey share one system
def _units(system: str) -> tuple[Unit | None, Unit | None]:
    """Those of the first axis and of any third."""
    pyproj = import_extra("pyproj", "las", "reading the coordinate system of LAS and LAZ")
    try:
        crs = pyproj.CRS.from_user_input(system)
    except pyproj.exceptions.CRSError:
        return None, None  # many programs write a broken one, which says as much as none
    units = [*map(_of_axis, crs.axis_info), None, None, None]
    return base.DEGREES if crs.is_geographic else units[0], units[2]


def _of_axis(axis: Any) -> Unit:
    metres = axis.unit_conversion_factor
    for unit in (base.METRES, base.FEET):  # surveyors' feet differ by millionths
        if unit.metres and math.isclose(metres, unit.metres, rel_tol=0.01):
            return unit
    return Unit(axis.unit_name, metres)
