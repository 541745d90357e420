"""Reads LAS and LAZ through laspy, and the units of their coordinate systems through pyproj."""

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Self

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
from point2vec.utils.errors import UserError, import_extra, require, warn

SUFFIXES = (".las", ".laz")
LONG_RECORD = struct.Struct("<H16sHQ32s")  # the head of a record after the points
_BLOCK_BYTES = 1 << 24
_EMPTY_CHUNK_TABLE_BYTES = 32  # at most, with the offset to it
_SPARE_CHUNK_BYTES = 8  # more than any encoder adds after the last point
_UNCHUNKED = b"\1\0"  # at the start of LASzip's settings
_VLR_HEADER_BYTES = 54
_WKT_RECORD = 2112
_DEGREES_A_STEP = 0.006  # of the scan angle, from point format 6 on
_UNDERCOUNTED = (
    "has more points than the {:,} that its header counts. Export it again, or correct the count."
)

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


class _Watched:
    """A file for lazrs, which makes an I/O error look like the end of the data."""

    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = file
        self._failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def readinto(self, buffer: bytearray) -> int:
        try:
            return self._file.readinto(buffer)
        except OSError as error:
            self._failure = error
            raise

    @contextmanager
    def parsing(self) -> Iterator[Self]:
        try:
            with base.parsing("LAS or LAZ"):
                yield self
        finally:
            if self._failure:
                raise self._failure


class Blocks:
    """A file's points, a few megabytes at a time. With `is_limited`, at most MAX_POINTS."""

    def __init__(self, file: BinaryIO, path: Path, is_limited: bool = False) -> None:
        laspy = import_extra("laspy", "las", "reading LAS and LAZ")
        _check_record_count(file)
        backend = laspy.LazBackend.Lazrs  # the parallel one's threads would not survive a fork
        with _Watched(file).parsing() as self._file:
            self._reader = laspy.LasReader(self._file, laz_backend=backend, read_evlrs=False)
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
            with self._file.parsing():
                block = self._reader.read_points(step)
            yield block

    def read(self, attributes: bool) -> Iterator[Geometry]:
        header, has_strays, has_inliers = self.header, False, False
        size = float(np.max(header.maxs - header.mins))
        for block in self.records():
            points = np.stack([block.x, block.y, block.z], axis=1)
            has_inliers = has_inliers or not _beyond(points[0], header).any()
            if self.is_finished and _beyond(points, header).any():
                has_strays = True
                # LAZ has no checksum, and after a changed byte its points wander off.
                require(
                    not (header.are_points_compressed and has_inliers and size > 0)
                    or not _beyond(points, header, size).any(),
                    "is damaged: it has points far outside the bounds in its header. Copy it "
                    "again, or if they are real, correct the bounds.",
                )
            yield Geometry(points, fields=_fields(block) if attributes else {}, units=self.units)
        if has_strays:
            warn(f"{self._path}: has points outside the bounds in its header. They are kept.")


def _count_points(file: BinaryIO, header: Any, path: Path) -> int:
    count, point_bytes = header.point_count, header.point_format.size
    if header.are_points_compressed:
        rest = (header.start_of_first_evlr or path.stat().st_size) - file.tell()
        if not count and rest <= _EMPTY_CHUNK_TABLE_BYTES:
            return 0
        require(count, "holds no points, or its header does not count them. Export it again.")
        lazrs, start = import_extra("lazrs", "las", "reading LAZ"), file.tell()
        base.check_unpacked_size(count * base.POINT_BYTES, path)
        _check_chunk_count(file)
        require(not _has_more_points(file, header, lazrs), _UNDERCOUNTED.format(count))
        file.seek(start)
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
    if stored > count:
        start = file.tell()
        file.seek(count * point_bytes, os.SEEK_CUR)
        spare = np.array(read_struct(file, "<3i"))
        file.seek(start)
        is_point = not rest or not _beyond(spare * header.scales + header.offsets, header).any()
        require(not (spare.any() and is_point), _UNDERCOUNTED.format(count))  # zeros are padding
    return count


def _beyond(points: np.ndarray, header: Any, margin: float = 0) -> np.ndarray:
    """Which coordinates are outside the header's bounds, by more than a step and the margin."""
    reach = np.abs(header.scales) + margin
    return (points < header.mins - reach) | (points > header.maxs + reach)


def _has_more_points(file: BinaryIO, header: Any, lazrs: ModuleType) -> bool:
    """Whether the chunks of a LAZ file hold more than its header counts."""
    point_bytes, found = header.point_format.size, header.vlrs.get("LasZipVlr")
    require(found, "is damaged: it does not say how it is compressed")
    settings = found[0].record_data
    if settings.startswith(_UNCHUNKED):
        return False
    with _Watched(file).parsing() as watched:
        laszip = lazrs.LazVlr(settings)
        chunks = lazrs.read_chunk_table(watched, laszip)
    chunks = [(points, size) for points, size in chunks if size > point_bytes]
    left = header.point_count - sum(points for points, _ in chunks[:-1])
    if not chunks or left <= 0 or left >= chunks[-1][0] or laszip.uses_variable_size_chunks():
        return header.point_count < sum(points for points, _ in chunks)
    check_bytes_left(file, sum(size for _, size in chunks))
    file.seek(sum(size for _, size in chunks[:-1]), os.SEEK_CUR)
    if header.point_format.id >= 6:  # a chunk counts its points after the first one
        return left < read_struct(file, f"<{point_bytes}xI")[0]
    # An older chunk does not, but its last point needs its last bytes.
    shortened = file.read(max(0, chunks[-1][1] - _SPARE_CHUNK_BYTES))
    with suppress(UserError), base.parsing("LAS or LAZ"):
        decompressor = lazrs.LasZipDecompressor(io.BytesIO(shortened), _UNCHUNKED + settings[2:])
        decompressor.decompress_many(bytearray(left * point_bytes))
        return True
    return False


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
