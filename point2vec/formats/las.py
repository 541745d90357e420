"""Reads LAS and LAZ through laspy."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, Self

import numpy as np

from point2vec.formats import base
from point2vec.formats.base import Fields, Geometry, ReadOptions, check_bytes_left, read_struct
from point2vec.formats.las_units import stated_units
from point2vec.utils.errors import UserError, import_extra, require, warn

SUFFIXES = (".las", ".laz")
LONG_RECORD = struct.Struct("<H16sHQ32s")  # the head of a record after the points
_BLOCK_BYTES = 1 << 24
_EMPTY_CHUNK_TABLE_BYTES = 32  # at most, with the offset to it
_SPARE_CHUNK_BYTES = 8  # more than any encoder adds after the last point
_UNCHUNKED = b"\1\0"  # at the start of LASzip's settings
_ITEMS_AT, _NEWEST_COMPRESSION = 34, 3
_CHUNK = 50_000  # points, as LASzip has it by default
_VLR_HEADER_BYTES = 54
_WKT_RECORD = 2112
DEGREES_A_STEP = 0.006  # of the scan angle, from point format 6 on
_UNDERCOUNTED = (
    "has more points than the {:,} that its header counts. Export it again, or correct the count."
)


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

    def __init__(
        self, file: BinaryIO, path: Path, is_limited: bool = False, in_threads: bool = False
    ) -> None:
        laspy = import_extra("laspy", "las", "reading LAS and LAZ")
        _check_record_count(file)
        backend = laspy.LazBackend.Lazrs
        with _Watched(file).parsing() as self._file:
            self._reader = laspy.LasReader(self._file, laz_backend=backend, read_evlrs=False)
        self._path, self.header = path, self._reader.header
        self.is_finished = self.header.point_count > 0  # a writer fills in the header last
        if is_limited:
            base.check_count(self.header.point_count or _count_points(file, self.header, path))
        self.count = self.header.point_count = _count_points(file, self.header, path)
        if in_threads and self.header.are_points_compressed and self.count:
            settings = _compression(self.header)  # each thread holds a whole chunk
            if settings[:2] != _UNCHUNKED and struct.unpack_from("<12xI", settings)[0] <= _CHUNK:
                self._reader.laz_backend = laspy.LazBackend.LazrsParallel
        start = file.tell()
        self.units = stated_units(_find_wkt(file, self.header), self.header)
        file.seek(start)
        self._no_data = _describe_extra_fields(self.header)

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
            fields = _fields(block, self._no_data) if attributes else {}
            yield Geometry(points, fields=fields, units=self.units)
        if has_strays:
            warn(f"{self._path}: has points outside the bounds in its header. They are kept.")


def _count_points(file: BinaryIO, header: Any, path: Path) -> int:
    count, point_bytes = header.point_count, header.point_format.size
    start, size = file.tell(), path.stat().st_size
    if header.are_points_compressed:
        if not count and (header.start_of_first_evlr or size) - start <= _EMPTY_CHUNK_TABLE_BYTES:
            return 0
        require(count, "holds no points, or its header does not count them. Export it again.")
        lazrs = import_extra("lazrs", "las", "reading LAZ")
        base.check_unpacked_size(count * base.POINT_BYTES, path)
        if not (settings := _compression(header)).startswith(_UNCHUNKED):
            _check_chunk_count(file)
            has_more = _has_more_points(file, header, lazrs, settings)
            require(not has_more, _UNDERCOUNTED.format(count))
        file.seek(start)
        return count
    check_bytes_left(file, count * point_bytes)
    ends = size, header.start_of_first_evlr, header.start_of_waveform_data_packet_record
    stored, rest = divmod(min(end for end in ends if end >= start) - start, point_bytes)
    if not count:
        require(not rest, "is truncated: its header counts no points, and the last one is cut off")
        return stored
    if stored > count:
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


def _compression(header: Any) -> bytes:
    """LASzip's settings, which end with the kind, size and version of each part of a point."""
    found = header.vlrs.get("LasZipVlr")
    require(found, "is damaged: it does not say how it is compressed")
    settings = found[0].record_data
    version = max(settings[_ITEMS_AT + 4 :: 6], default=0)
    require(
        version <= _NEWEST_COMPRESSION,
        f"has version {version} of LAZ compression, and lazrs reads up to {_NEWEST_COMPRESSION}. "
        "Convert it with `laszip -i FILE.laz -o FILE.las`.",
    )
    return settings


def _has_more_points(file: BinaryIO, header: Any, lazrs: ModuleType, settings: bytes) -> bool:
    """Whether the chunks of a LAZ file hold more than its header counts."""
    point_bytes = header.point_format.size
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


def _describe_extra_fields(header: Any) -> Fields:
    """Add those beyond the first list, which laspy leaves out. Returns their values for no data."""
    lists, dimensions = header.vlrs.get("ExtraBytesVlr"), header.point_format.dimensions
    with base.parsing("LAS or LAZ"):
        further = [one for record in lists[1:] for one in record.type_of_extra_dims()]
        size = sum(one.type.itemsize for one in further)
        if dimensions[-1].name == "ExtraBytes" and dimensions[-1].num_elements == size:
            dimensions.pop()
            for one in further:
                header.point_format.add_extra_dimension(one)
        fields = [one for record in lists for one in record.extra_bytes_structs if one.data_type]
        return {one.format_name(): one.no_data for one in fields if one.no_data is not None}


def _fields(block: Any, no_data: Fields) -> Fields:
    with base.parsing("LAS or LAZ"):
        names = [*block.point_format.dimension_names][3:]
        fields = {name: np.asarray(block[name]) for name in names}
    for name in no_data.keys() & fields.keys():
        fields[name] = np.where(block.array[name] == no_data[name], np.nan, fields[name])
    if block.point_format.id < 6:
        fields["scan_angle"] = fields.pop("scan_angle_rank").astype(np.float32)
    else:
        fields["scan_angle"] = fields["scan_angle"] * np.float32(DEGREES_A_STEP)
    return fields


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
