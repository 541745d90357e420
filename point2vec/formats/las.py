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
_ITEMS_OFFSET = 34  # within those settings
_NEWEST_COMPRESSION = 3
_DEFAULT_CHUNK_POINTS = 50_000  # LASzip's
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
        points = np.empty((blocks.count, 3))
        fields: Fields = {}
        start = 0
        for block in blocks.read(options.attributes):
            end = start + len(block.vertices)
            points[start:end] = block.vertices
            for name, values in block.fields.items():
                if name not in fields:
                    shape = (blocks.count, *values.shape[1:])
                    fields[name] = np.empty(shape, values.dtype)
                fields[name][start:end] = values
            start = end
    return Geometry(points, fields=fields, units=blocks.units)


class _Watched:
    """A file that remembers an I/O error, which lazrs would take for the end of the data."""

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
        header = self._reader.header
        self._path = path
        self.header = header
        self.is_finished = header.point_count > 0  # a writer fills in the header last
        if is_limited:
            base.check_count(header.point_count or _count_points(file, header, path))
        self.count = _count_points(file, header, path)
        header.point_count = self.count
        if in_threads and self.count and _has_small_chunks(header):
            self._reader.laz_backend = laspy.LazBackend.LazrsParallel

        points_start = file.tell()
        wkt = _find_wkt(file, header)
        file.seek(points_start)
        self.units = stated_units(wkt, header)
        _add_further_extra_fields(header)
        self._no_data = _no_data_values(header)

    def records(self) -> Iterator[Any]:
        """The blocks as laspy's point records."""
        step = max(1, _BLOCK_BYTES // self.header.point_format.size)
        for _ in range(0, self.count, step):
            with self._file.parsing():
                block = self._reader.read_points(step)
            yield block

    def read(self, attributes: bool) -> Iterator[Geometry]:
        header = self.header
        has_strays = False
        has_inliers = False
        for block in self.records():
            points = np.stack([block.x, block.y, block.z], axis=1)
            if not _is_out_of_bounds(points[0], header):
                has_inliers = True
            if self.is_finished and _is_out_of_bounds(points, header):
                has_strays = True
                if header.are_points_compressed and has_inliers:
                    _check_strays_are_near(points, header)
            fields = {}
            if attributes:
                fields = _fields(block, self._no_data)
            yield Geometry(points, fields=fields, units=self.units)
        if has_strays:
            warn(f"{self._path}: has points outside the bounds in its header. They are kept.")


def _check_strays_are_near(points: np.ndarray, header: Any) -> None:
    """LAZ has no checksum, and after a changed byte its points wander off."""
    extent = float(np.max(header.maxs - header.mins))
    if extent > 0 and _is_out_of_bounds(points, header, margin=extent):
        raise UserError(
            "is damaged: it has points far outside the bounds in its header. Copy it "
            "again, or if they are real, correct the bounds."
        )


def _count_points(file: BinaryIO, header: Any, path: Path) -> int:
    """The number of points, checked against the data. The file stays at their start."""
    start = file.tell()
    if header.are_points_compressed:
        count = _count_compressed_points(file, header, path)
    else:
        count = _count_uncompressed_points(file, header, path)
    file.seek(start)
    return count


def _count_compressed_points(file: BinaryIO, header: Any, path: Path) -> int:
    count = header.point_count
    end = header.start_of_first_evlr or path.stat().st_size
    if not count and end - file.tell() <= _EMPTY_CHUNK_TABLE_BYTES:
        return 0
    require(count, "holds no points, or its header does not count them. Export it again.")
    lazrs = import_extra("lazrs", "las", "reading LAZ")
    base.check_unpacked_size(count * base.POINT_BYTES, path)
    settings = _compression(header)
    if not settings.startswith(_UNCHUNKED):
        _check_chunk_count(file)
        if _has_more_points(file, header, lazrs, settings):
            raise UserError(_UNDERCOUNTED.format(count))
    return count


def _count_uncompressed_points(file: BinaryIO, header: Any, path: Path) -> int:
    count = header.point_count
    point_bytes = header.point_format.size
    check_bytes_left(file, count * point_bytes)

    # The points end with the file, or where the records after them begin.
    start = file.tell()
    end = path.stat().st_size
    for records_start in (header.start_of_first_evlr, header.start_of_waveform_data_packet_record):
        if start <= records_start < end:
            end = records_start
    capacity, spare_bytes = divmod(end - start, point_bytes)
    if not count:
        require(
            not spare_bytes,
            "is truncated: its header counts no points, and the last one is cut off",
        )
        return capacity

    if capacity > count:
        file.seek(count * point_bytes, os.SEEK_CUR)
        next_record = np.array(read_struct(file, "<3i"))
        position = next_record * header.scales + header.offsets
        could_be_point = not spare_bytes or not _is_out_of_bounds(position, header)
        if could_be_point and next_record.any():  # zeros are padding
            raise UserError(_UNDERCOUNTED.format(count))
    return count


def _is_out_of_bounds(points: np.ndarray, header: Any, margin: float = 0) -> bool:
    """Whether a coordinate is outside the header's bounds, by more than a step and the margin."""
    tolerance = np.abs(header.scales) + margin
    is_below = points < header.mins - tolerance
    is_above = points > header.maxs + tolerance
    return bool(is_below.any() or is_above.any())


def _has_small_chunks(header: Any) -> bool:
    """Whether a file suits decompression in threads, each of which holds a whole chunk."""
    if not header.are_points_compressed:
        return False
    settings = _compression(header)
    if settings.startswith(_UNCHUNKED):
        return False
    (chunk_points,) = struct.unpack_from("<12xI", settings)
    return chunk_points <= _DEFAULT_CHUNK_POINTS


def _compression(header: Any) -> bytes:
    """LASzip's settings, which end with the kind, size and version of each part of a point."""
    laszip_records = header.vlrs.get("LasZipVlr")
    require(laszip_records, "is damaged: it does not say how it is compressed")
    settings = laszip_records[0].record_data
    item_versions = settings[_ITEMS_OFFSET + 4 :: 6]
    version = max(item_versions, default=0)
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
        chunk_table = lazrs.read_chunk_table(watched, laszip)
    counts = []
    sizes = []
    for count, size in chunk_table:
        if size > point_bytes:
            counts.append(count)
            sizes.append(size)

    # With chunks of a fixed size, the table gives the last one as full even if it is not.
    last_count = header.point_count - sum(counts[:-1])
    is_last_partial = bool(counts) and 0 < last_count < counts[-1]
    if not is_last_partial or laszip.uses_variable_size_chunks():
        return header.point_count < sum(counts)
    check_bytes_left(file, sum(sizes))
    earlier_bytes = sum(sizes[:-1])
    file.seek(earlier_bytes, os.SEEK_CUR)
    if header.point_format.id >= 6:  # a chunk counts its points after the first one
        (stored_count,) = read_struct(file, f"<{point_bytes}xI")
        return last_count < stored_count

    # An older chunk does not, but its last point needs its last bytes. If all the counted points
    # decompress without those bytes, more points follow.
    shortened_size = max(0, sizes[-1] - _SPARE_CHUNK_BYTES)
    shortened = io.BytesIO(file.read(shortened_size))
    with suppress(UserError), base.parsing("LAS or LAZ"):
        decompressor = lazrs.LasZipDecompressor(shortened, _UNCHUNKED + settings[2:])
        decompressor.decompress_many(bytearray(last_count * point_bytes))
        return True
    return False


def _add_further_extra_fields(header: Any) -> None:
    """laspy reads the first list of extra fields, and lumps those of further lists together."""
    field_lists = header.vlrs.get("ExtraBytesVlr")
    dimensions = header.point_format.dimensions
    with base.parsing("LAS or LAZ"):
        further_fields = []
        for field_list in field_lists[1:]:
            further_fields.extend(field_list.type_of_extra_dims())
        size = sum(field.type.itemsize for field in further_fields)
        last = dimensions[-1]
        if last.name == "ExtraBytes" and last.num_elements == size:
            dimensions.pop()
            for field in further_fields:
                header.point_format.add_extra_dimension(field)


def _no_data_values(header: Any) -> Fields:
    """The value that stands for "no data" in each extra field that has one."""
    no_data = {}
    with base.parsing("LAS or LAZ"):
        for field_list in header.vlrs.get("ExtraBytesVlr"):
            for field in field_list.extra_bytes_structs:
                if field.data_type and field.no_data is not None:
                    no_data[field.format_name()] = field.no_data
    return no_data


def _fields(block: Any, no_data: Fields) -> Fields:
    with base.parsing("LAS or LAZ"):
        names = list(block.point_format.dimension_names)
        fields = {}
        for name in names[3:]:  # after X, Y and Z
            fields[name] = np.asarray(block[name])
    for name in no_data.keys() & fields.keys():
        is_missing = block.array[name] == no_data[name]
        fields[name] = np.where(is_missing, np.nan, fields[name])
    if block.point_format.id < 6:
        fields["scan_angle"] = fields.pop("scan_angle_rank").astype(np.float32)
    else:
        fields["scan_angle"] = fields["scan_angle"] * np.float32(DEGREES_A_STEP)
    return fields


def _find_wkt(file: BinaryIO, header: Any) -> str | None:
    """The coordinate system as well-known text, from a record before or after the points.

    laspy would load every record after the points, even gigabytes of waveforms.
    """
    wkt_records = header.vlrs.get("WktCoordinateSystemVlr")
    if wkt_records:
        return wkt_records[0].string
    start = header.start_of_first_evlr
    size = base.file_size(file)
    for _ in range(header.number_of_evlrs):
        if start + LONG_RECORD.size > size:
            break
        file.seek(start)
        head = file.read(LONG_RECORD.size)
        _, owner, record_id, length, _ = LONG_RECORD.unpack(head)
        if owner.startswith(b"LASF_Projection") and record_id == _WKT_RECORD:
            data = file.read(min(length, base.MAX_HEADER_BYTES))
            return data.rstrip(b"\0").decode("latin-1")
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
    data_start = file.tell()
    size = base.file_size(file)
    (table_start,) = read_struct(file, "<q")
    if table_start == -1:  # a writer that could not seek put it at the end
        file.seek(-8, os.SEEK_END)
        (table_start,) = read_struct(file, "<q")
    require(data_start < table_start <= size - 8, "is truncated: its chunk table is missing")
    file.seek(table_start)
    _, chunks = read_struct(file, "<II")
    require(chunks <= table_start - data_start, "is damaged: it has too many chunks for its size")
    file.seek(data_start)
