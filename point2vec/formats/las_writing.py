"""Writes a scan with its classes as LAS or LAZ.

A LAS or LAZ file is copied byte by byte, since laspy would recompute the header and rewrite the
records that it knows. Field positions are those of the LAS 1.4 specification, revision 15.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from point2vec.cloud import Cloud
from point2vec.formats.las import LONG_RECORD, SUFFIXES, Blocks
from point2vec.utils.errors import UserError, import_extra, require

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
_NEAREST_TYPES = {"bool": "u1", "float16": "f4"}  # for those that LAS lacks
_FINEST_STEP = 1e-4
_WITH_COLOR, _WITHOUT_COLOR = 7, 6  # point formats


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


class CodeRoom(NamedTuple):
    point_format: int
    largest_code: int


def room_for_codes(source: Path) -> CodeRoom:
    """Which codes fit into the LAS or LAZ file that is written for a scan of any format."""
    point_format = _WITHOUT_COLOR
    if source.suffix.lower() in SUFFIXES:
        with suppress(UserError, OSError), source.open("rb") as file:  # reading it reports these
            point_format = Blocks(file, source).header.point_format.id
    # The older formats keep three flags in the same byte.
    return CodeRoom(point_format, 31 if point_format < 6 else 255)


def write_classified(
    source: Path, target: Path, codes: np.ndarray, confidence: np.ndarray | None
) -> None:
    """`target`'s suffix decides whether it is compressed. `confidence` becomes an extra field."""
    with source.open("rb") as file, source.open("rb") as of_points, target.open("w+b") as copy:
        blocks = Blocks(of_points, source)
        point_format = blocks.header.point_format
        header, records, padding = _read_start(file)
        extra_bytes = point_format.num_extra_bytes
        records = [one for one in records if one.key != _LASZIP and one.key[0] != _COPC]
        if confidence is not None:
            records = _with_confidence(records, extra_bytes)
            extra_bytes += 4
        laszip = None
        if target.suffix.lower() == ".laz":
            lazrs = import_extra("lazrs", "las", "writing LAZ")
            laszip = lazrs.LazVlr.new_for_compression(point_format.id, extra_bytes)
            records.append(VariableRecord(0, *_LASZIP, b"lazrs", laszip.record_data()))

        start = header + b"".join(record.packed() for record in records) + padding
        format_byte = point_format.id | (0 if laszip is None else _COMPRESSED)
        size = point_format.num_standard_bytes + extra_bytes
        _LAYOUT.pack_into(
            start, _LAYOUT_AT, len(header), len(start), len(records), format_byte, size
        )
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
            compressor = lazrs.LasZipCompressor(copy, laszip)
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


def write_as_las(
    cloud: Cloud, target: Path, codes: np.ndarray, confidence: np.ndarray | None
) -> None:
    """For a scan of another format. Attributes that LAS has no place for become extra fields."""
    laspy = import_extra("laspy", "las", "writing LAS and LAZ")
    rest = {name: of for name, of in cloud.attributes.items() if of.dtype.kind in "biuf"}
    point_format = _WITH_COLOR if "color" in rest else _WITHOUT_COLOR
    header = laspy.LasHeader(version="1.4", point_format=point_format)
    low, high = cloud.points.min(0), cloud.points.max(0)
    header.offsets = ((low + high) / 2).round()
    header.scales = np.maximum(10 ** np.ceil(np.log10((high - low + 2) / 2**32)), _FINEST_STEP)
    scan = laspy.LasData(header)
    scan.x, scan.y, scan.z = cloud.points.T
    scan.classification = codes
    rest.pop("classification", None)
    if "color" in rest:
        scan.red, scan.green, scan.blue = _16_bits(rest.pop("color")).T
    if "intensity" in rest:
        scan.intensity = _16_bits(rest.pop("intensity"))
    if "returns" in rest:
        scan.return_number, scan.number_of_returns = rest.pop("returns").clip(max=15).T

    fields = {} if confidence is None else {"confidence": confidence.astype(np.float32)}
    for name, values in rest.items():
        columns = values.reshape(len(values), -1).T
        for index, column in enumerate(columns):
            own = name if len(columns) == 1 else f"{name}_{index}"
            is_taken = own in fields or own in scan.point_format.dimension_names
            fields[f"raw_{own}" if is_taken else own] = column
    for name, values in fields.items():
        require(len(name.encode()) <= 32, f"has the field {name}, whose name is too long for LAS.")
        kind = _NEAREST_TYPES.get(values.dtype.name, values.dtype)
        scan.add_extra_dim(laspy.ExtraBytesParams(name, kind))
        scan[name] = values.astype(kind)
    scan.write(target)


def _16_bits(shares: np.ndarray) -> np.ndarray:
    return (np.nan_to_num(shares) * 65535).round().astype(np.uint16)
