"""Copies a LAS or LAZ file with new classes.

It is copied byte by byte, since laspy would recompute the header and rewrite the
records that it knows. Field positions are those of the LAS 1.4 specification, revision 15.
"""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from point2vec.formats.las import LONG_RECORD, Blocks
from point2vec.utils.errors import import_extra, require

_RECORD = struct.Struct("<H16sHH32s")  # the head of a variable-length record
_LASZIP = (b"laszip encoded", 22204)  # the owner and number of a record
_EXTRA_BYTES = (b"LASF_Spec", 4)
_COPC = b"copc"  # its index points into the compressed data, which we write anew
_LAYOUT = struct.Struct("<HIIBH")  # sizes and counts of header, records and points

# Offsets within the header.
_LAYOUT_AT = 94
_OLD_COUNT_AT = 107
_WAVEFORM_AT = 227
_LONG_RECORDS_AT = 235
_COUNT_AT = 247

_COPY_BYTES = 1 << 24
_COMPRESSED = 0x80
_DESCRIPTOR = struct.Struct("<2xBB32s124x32s")  # of an extra field: type, options, name, meaning
_UNDOCUMENTED = 0  # the types of extra fields
_FLOAT = 9
_MOST_UNDOCUMENTED = 7  # bytes in one field; laspy takes the bits of a larger size for flags
_TYPE_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 4, 8)
# lazrs labels its compressed wave packets as version 2, which LASzip refuses.
# The bytes are those of version 1.
_WAVE_PACKET_VERSION_2 = struct.pack("<3H", 9, 29, 2)
_WAVE_PACKET_VERSION_1 = struct.pack("<3H", 9, 29, 1)


class VariableRecord(NamedTuple):
    reserved: int
    owner: bytes
    number: int
    description: bytes
    data: bytes

    @property
    def key(self) -> tuple[bytes, int]:
        return _without_padding(self.owner), self.number

    def packed(self) -> bytes:
        length = len(self.data)
        require(length < 2**16, "has too many extra fields to take another.")
        head = _RECORD.pack(self.reserved, self.owner, self.number, length, self.description)
        return head + self.data


def _without_padding(name: bytes) -> bytes:
    return name.split(b"\0")[0]


class _OutputFile(io.FileIO):
    """It remembers why a write has failed."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = error
            raise


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """A file for lazrs to write to, whose own error would hide the cause, such as a full disk."""
    raw_file = _OutputFile(path, "w+")
    try:
        with io.BufferedRandom(raw_file) as file:
            yield file
    except Exception:
        if raw_file.failure is not None:
            raise raw_file.failure from None
        raise


def require_copyable(blocks: Blocks, target: Path) -> None:
    has_waveform_channels = blocks.header.point_format.id >= 9
    if not has_waveform_channels or target.suffix.lower() != ".laz":
        return
    channels: set[int] = set()
    for block in blocks.records():
        channels.update(np.unique(block.scanner_channel))
    require(
        channels <= {0},
        "has waveforms of several scanner channels, which lazrs cannot compress without "
        "loss. Write a .las file.",
    )


def write_classified(
    source: Path,
    target: Path,
    codes: np.ndarray,
    confidence: np.ndarray | None,
    suffix: str = "",
    in_threads: bool = False,
) -> None:
    """The suffix, by default `target`'s, says whether to compress. `confidence` is a new field."""
    is_compressed = (suffix or target.suffix).lower() == ".laz"
    with source.open("rb") as file, source.open("rb") as point_file, open_output(target) as copy:
        blocks = Blocks(point_file, source, in_threads=in_threads)
        start, laszip = _new_start(file, blocks, confidence is not None, is_compressed)
        copy.write(start)
        points = _classified_points(blocks, codes, confidence)
        if is_compressed:
            _write_compressed(copy, points, laszip, in_threads)
        else:
            copy.writelines(points)
        _copy_long_records(file, copy, blocks.header, start)
        copy.seek(0)
        copy.write(start)


def _new_start(
    file: BinaryIO, blocks: Blocks, has_confidence: bool, is_compressed: bool
) -> tuple[bytearray, Any]:
    """All that comes before the points in the copy, and lazrs's settings if it is compressed."""
    point_format = blocks.header.point_format
    header, stored_records, padding = _read_start(file)
    records = []
    for record in stored_records:
        owner, _ = record.key
        if record.key != _LASZIP and owner != _COPC:
            records.append(record)
    extra_bytes = point_format.num_extra_bytes
    if has_confidence:
        records = _with_confidence(records, extra_bytes)
        extra_bytes += 4

    format_byte = point_format.id
    laszip = None
    if is_compressed:
        lazrs = import_extra("lazrs", "las", "writing LAZ")
        laszip = lazrs.LazVlr.new_for_compression(point_format.id, extra_bytes)
        settings = laszip.record_data().replace(_WAVE_PACKET_VERSION_2, _WAVE_PACKET_VERSION_1)
        records.append(VariableRecord(0, *_LASZIP, b"lazrs", settings))
        format_byte |= _COMPRESSED

    packed_records = b"".join(record.packed() for record in records)
    start = header + packed_records + padding
    point_bytes = point_format.num_standard_bytes + extra_bytes
    _LAYOUT.pack_into(
        start, _LAYOUT_AT, len(header), len(start), len(records), format_byte, point_bytes
    )
    if not blocks.is_finished:  # its writer did not get to count the points
        if point_format.id < 6:
            struct.pack_into("<I", start, _OLD_COUNT_AT, blocks.count)
        if blocks.header.version.minor >= 4:
            struct.pack_into("<Q", start, _COUNT_AT, blocks.count)
    return start, laszip


def _write_compressed(
    copy: BinaryIO, points: Iterator[bytes], laszip: Any, in_threads: bool
) -> None:
    import lazrs

    compressor_class = lazrs.ParLasZipCompressor if in_threads else lazrs.LasZipCompressor
    compressor = compressor_class(copy, laszip)
    for block in points:
        compressor.compress_many(block)
    compressor.done()
    copy.seek(0, os.SEEK_END)


def _read_start(file: BinaryIO) -> tuple[bytearray, list[VariableRecord], bytes]:
    """The header, the records, and whatever lies between them and the points."""
    header = bytearray(file.read(_LAYOUT_AT + _LAYOUT.size))
    size, points_start, record_count, _, _ = _LAYOUT.unpack_from(header, _LAYOUT_AT)
    header += file.read(size - len(header))
    records = []
    for _ in range(record_count):
        head = file.read(_RECORD.size)
        reserved, owner, number, length, description = _RECORD.unpack(head)
        data = file.read(length)
        records.append(VariableRecord(reserved, owner, number, description, data))
    padding_size = max(points_start - file.tell(), 0)
    padding = file.read(padding_size)
    return header, records, padding


def _classified_points(
    blocks: Blocks, codes: np.ndarray, confidence: np.ndarray | None
) -> Iterator[bytes]:
    """The bytes of each block of points, with the new codes and any confidence."""
    start = 0
    for block in blocks.records():
        end = start + len(block)
        raw = block.array.view(np.uint8)
        raw = raw.reshape(len(block), -1).copy()  # (points, bytes)
        if block.point_format.id < 6:
            flags = raw[:, 15] & 0b1110_0000  # they share their byte with the class
            raw[:, 15] = flags | codes[start:end]
        else:
            raw[:, 16] = codes[start:end]
        if confidence is not None:
            column = confidence[start:end, None].astype("<f4")
            raw = np.hstack([raw, column.view(np.uint8)])
        yield raw.tobytes()
        start = end


def _with_confidence(records: list[VariableRecord], extra_bytes: int) -> list[VariableRecord]:
    """Readers go by the first list of extra fields, so that one must account for all the bytes."""
    descriptors = b""
    other_records = []
    for record in records:
        if record.key == _EXTRA_BYTES:
            descriptors += record.data
        else:
            other_records.append(record)

    undocumented_bytes = extra_bytes
    taken_names = set()
    for data_type, options, name, _ in _DESCRIPTOR.iter_unpack(descriptors):
        undocumented_bytes -= _field_size(data_type, options)
        taken_names.add(_without_padding(name).lower())
    require(
        undocumented_bytes >= 0, "describes its extra fields wrongly, so that none can be added."
    )
    filler_names = _free_names(b"ExtraBytes", taken_names)
    while undocumented_bytes:
        size = min(undocumented_bytes, _MOST_UNDOCUMENTED)
        descriptors += _DESCRIPTOR.pack(_UNDOCUMENTED, size, next(filler_names), b"")
        undocumented_bytes -= size

    name = next(_free_names(b"confidence", taken_names))
    descriptors += _DESCRIPTOR.pack(_FLOAT, 0, name, b"Probability of the class")
    field_list = VariableRecord(0, *_EXTRA_BYTES, b"Extra fields", descriptors)
    return [*other_records, field_list]


def _free_names(stem: bytes, taken: set[bytes]) -> Iterator[bytes]:
    """The names stem, stem_2, stem_3 and so on, as far as they are not taken."""
    for number in count(1):
        name = stem
        if number > 1:
            name += b"_%d" % number
        if name.lower() not in taken:
            yield name


def _field_size(data_type: int, options: int) -> int:
    if data_type == _UNDOCUMENTED:
        return options
    # Types 1 to 10 are single values, 11 to 20 are pairs of them, and 21 to 30 are triples.
    further_values, type_index = divmod(data_type - 1, len(_TYPE_SIZES))
    return _TYPE_SIZES[type_index] * (1 + further_values)


def _copy_long_records(file: BinaryIO, copy: BinaryIO, header: Any, start: bytearray) -> None:
    """Append the records that follow the points, and enter their new offsets in `start`."""
    waveform_offset = header.start_of_waveform_data_packet_record
    offset = header.start_of_first_evlr
    record_count = header.number_of_evlrs
    if waveform_offset and not record_count:  # LAS 1.3 has this record only
        offset = waveform_offset
        record_count = 1
    new_offsets = []
    for _ in range(record_count):
        file.seek(offset)
        head = file.read(LONG_RECORD.size)
        _, owner, _, length, _ = LONG_RECORD.unpack(head)
        if offset == waveform_offset:
            struct.pack_into("<Q", start, _WAVEFORM_AT, copy.tell())
        offset += len(head) + length
        if _without_padding(owner) != _COPC:
            new_offsets.append(copy.tell())
            copy.write(head)
            _copy_bytes(file, copy, length)
    if header.number_of_evlrs:
        first_offset = new_offsets[0] if new_offsets else 0
        struct.pack_into("<QI", start, _LONG_RECORDS_AT, first_offset, len(new_offsets))


def _copy_bytes(file: BinaryIO, copy: BinaryIO, length: int) -> None:
    while length:
        written = copy.write(file.read(min(length, _COPY_BYTES)))
        require(written, "is truncated: a record after its points is cut off.")
        length -= written
