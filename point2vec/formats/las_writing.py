"""Copies a LAS or LAZ file with new classes.

It is copied byte by byte, since laspy would recompute the header and rewrite the
records that it knows. Field positions are those of the LAS 1.4 specification, revision 15.
"""

import struct
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from point2vec.formats.las import LONG_RECORD, Blocks
from point2vec.utils.errors import import_extra, require

_RECORD = struct.Struct("<H16sHH32s")  # the head of a variable-length record
_LASZIP, _EXTRA_BYTES = (b"laszip encoded", 22204), (b"LASF_Spec", 4)
_COPC = b"copc"  # its index points into the compressed data, which we write anew
_LAYOUT_AT, _LAYOUT = 94, struct.Struct("<HIIBH")  # sizes and counts of header, records and points
_OLD_COUNT_AT, _WAVEFORM_AT, _LONG_RECORDS_AT, _COUNT_AT = 107, 227, 235, 247
_COMPRESSED = 0x80
_DESCRIPTOR = struct.Struct("<2xBB32s124x32s")  # of an extra field: type, options, name, meaning
_UNDOCUMENTED, _FLOAT = 0, 9
_MOST_UNDOCUMENTED = 7  # bytes in one field; laspy takes the bits of a larger size for flags
_TYPE_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 4, 8)
# lazrs calls it version 2, which LASzip refuses. The bytes are those of version 1.
_WAVE_PACKET_VERSIONS = struct.pack("<3H", 9, 29, 2), struct.pack("<3H", 9, 29, 1)


class VariableRecord(NamedTuple):
    reserved: int
    owner: bytes
    number: int
    description: bytes
    data: bytes

    @property
    def key(self) -> tuple[bytes, int]:
        return self.owner.split(b"\0")[0], self.number

    def packed(self) -> bytes:
        require(len(self.data) < 2**16, "has too many extra fields to take another.")
        return _RECORD.pack(*self[:3], len(self.data), self.description) + self.data


def require_copyable(blocks: Blocks, target: Path) -> None:
    if blocks.header.point_format.id >= 9 and target.suffix.lower() == ".laz":
        channels = {one for block in blocks.records() for one in np.unique(block.scanner_channel)}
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
    with source.open("rb") as file, source.open("rb") as of_points, target.open("w+b") as copy:
        blocks = Blocks(of_points, source, in_threads=in_threads)
        point_format = blocks.header.point_format
        header, records, padding = _read_start(file)
        extra_bytes = point_format.num_extra_bytes
        records = [one for one in records if one.key != _LASZIP and one.key[0] != _COPC]
        if confidence is not None:
            records = _with_confidence(records, extra_bytes)
            extra_bytes += 4
        laszip = None
        if (suffix or target.suffix).lower() == ".laz":
            lazrs = import_extra("lazrs", "las", "writing LAZ")
            laszip = lazrs.LazVlr.new_for_compression(point_format.id, extra_bytes)
            settings = laszip.record_data().replace(*_WAVE_PACKET_VERSIONS)
            records.append(VariableRecord(0, *_LASZIP, b"lazrs", settings))

        start = header + b"".join(record.packed() for record in records) + padding
        format_byte = point_format.id | (0 if laszip is None else _COMPRESSED)
        size = point_format.num_standard_bytes + extra_bytes
        layout = len(header), len(start), len(records), format_byte, size
        _LAYOUT.pack_into(start, _LAYOUT_AT, *layout)
        if not blocks.is_finished:  # its writer did not get to count the points
            if point_format.id < 6:
                struct.pack_into("<I", start, _OLD_COUNT_AT, blocks.count)
            if blocks.header.version.minor >= 4:
                struct.pack_into("<Q", start, _COUNT_AT, blocks.count)
        copy.write(start)
        points = _classified_points(blocks, codes, confidence)
        if laszip is None:
            copy.writelines(points)
        else:
            kind = lazrs.ParLasZipCompressor if in_threads else lazrs.LasZipCompressor
            compressor = kind(copy, laszip)
            for block in points:
                compressor.compress_many(block)
            compressor.done()
            copy.seek(0, 2)
        _copy_long_records(file, copy, blocks.header, start)
        copy.seek(0)
        copy.write(start)


def _read_start(file: BinaryIO) -> tuple[bytearray, list[VariableRecord], bytes]:
    """The header, the records, and whatever lies between them and the points."""
    header = bytearray(file.read(_LAYOUT_AT + _LAYOUT.size))
    size, points_start, record_count, _, _ = _LAYOUT.unpack_from(header, _LAYOUT_AT)
    header += file.read(size - len(header))
    records = []
    for _ in range(record_count):
        reserved, owner, number, length, description = _RECORD.unpack(file.read(_RECORD.size))
        records.append(VariableRecord(reserved, owner, number, description, file.read(length)))
    return header, records, file.read(max(points_start - file.tell(), 0))


def _classified_points(
    blocks: Blocks, codes: np.ndarray, confidence: np.ndarray | None
) -> Iterator[bytes]:
    first = 0
    for block in blocks.records():
        rows = slice(first, first := first + len(block))
        raw = block.array.view(np.uint8).reshape(len(block), -1).copy()
        if block.point_format.id < 6:
            raw[:, 15] = raw[:, 15] & 0b1110_0000 | codes[rows]
        else:
            raw[:, 16] = codes[rows]
        if confidence is not None:
            raw = np.c_[raw, confidence[rows].astype("<f4")[:, None].view(np.uint8)]
        yield raw.tobytes()


def _with_confidence(records: list[VariableRecord], extra_bytes: int) -> list[VariableRecord]:
    """Readers go by the first list of extra fields, so that one must account for all the bytes."""
    lists = [record for record in records if record.key == _EXTRA_BYTES]
    data = b"".join(record.data for record in lists)
    fields = list(_DESCRIPTOR.iter_unpack(data))
    rest = extra_bytes - sum(_field_size(kind, options) for kind, options, _, _ in fields)
    require(rest >= 0, "describes its extra fields wrongly, so that none can be added.")
    taken = {name.split(b"\0")[0].lower() for _, _, name, _ in fields}
    names = _free_names(b"ExtraBytes", taken)
    for first in range(0, rest, _MOST_UNDOCUMENTED):
        size = min(rest - first, _MOST_UNDOCUMENTED)
        data += _DESCRIPTOR.pack(_UNDOCUMENTED, size, next(names), b"")
    name = next(_free_names(b"confidence", taken))
    data += _DESCRIPTOR.pack(_FLOAT, 0, name, b"Probability of the class")
    others = [record for record in records if record.key != _EXTRA_BYTES]
    return [*others, VariableRecord(0, *_EXTRA_BYTES, b"Extra fields", data)]


def _free_names(stem: bytes, taken: set[bytes]) -> Iterator[bytes]:
    names = (b"%s_%d" % (stem, number) if number > 1 else stem for number in count(1))
    return (name for name in names if name.lower() not in taken)


def _field_size(kind: int, options: int) -> int:
    more_values, of_value = divmod(kind - 1, len(_TYPE_SIZES))
    return options if kind == _UNDOCUMENTED else _TYPE_SIZES[of_value] * (1 + more_values)


def _copy_long_records(file: BinaryIO, copy: BinaryIO, header: Any, start: bytearray) -> None:
    """Append those that follow the points, and enter their new places in `start`."""
    waveform_place = header.start_of_waveform_data_packet_record
    place, record_count = header.start_of_first_evlr, header.number_of_evlrs
    if waveform_place and not record_count:  # LAS 1.3 has this one only
        place, record_count = waveform_place, 1
    places = []
    for _ in range(record_count):
        file.seek(place)
        head = file.read(LONG_RECORD.size)
        _, owner, _, left, _ = LONG_RECORD.unpack(head)
        if place == waveform_place:
            struct.pack_into("<Q", start, _WAVEFORM_AT, copy.tell())
        place += len(head) + left
        if owner.split(b"\0")[0] != _COPC:
            places.append(copy.tell())
            copy.write(head)
            while left:
                left -= (written := copy.write(file.read(min(left, 1 << 24))))
                require(written, "is truncated: a record after its points is cut off.")
    if header.number_of_evlrs:
        struct.pack_into("<QI", start, _LONG_RECORDS_AT, places[0] if places else 0, len(places))
