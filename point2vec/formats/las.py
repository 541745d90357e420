"""LAS and LAZ, through laspy."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from point2vec.errors import import_extra, require, warn
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count
from point2vec.formats.records import check_bytes_left

_BLOCK_BYTES = 1 << 24
_VLR_HEADER_BYTES = 54


def read(path: Path) -> Geometry:
    laspy = import_extra("laspy", "las", "reading LAS and LAZ")
    with path.open("rb") as file, parsing("LAS or LAZ"):
        _check_record_count(file)
        # The parallel decoder's threads would not survive the fork of a data loader.
        reader = laspy.LasReader(file, laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False)
        header = reader.header
        check_count(header.point_count)
        require(header.point_count, "holds no points")
        if header.are_points_compressed:
            import_extra("lazrs", "las", "reading LAZ")
            _check_chunk_count(file)
        else:
            check_bytes_left(file, header.point_count * header.point_format.size)

        points = np.empty((header.point_count, 3))
        step = _BLOCK_BYTES // header.point_format.size
        for start in range(0, len(points), step):
            block = reader.read_points(step)
            points[start : start + step] = np.stack([block.x, block.y, block.z], axis=1)

    # LAZ has no checksum, so stray points are the only sign of damage within the data.
    margin = np.abs(header.scales)
    if ((points < header.mins - margin) | (points > header.maxs + margin)).any():
        warn(f"{path}: has points outside the bounds in its header. It may be damaged.")
    return Geometry(points)


def _check_record_count(file: BinaryIO) -> None:
    """laspy builds as many variable-length records as the header claims, even billions."""
    signature, data_start, count = struct.unpack("<4s92xII", file.read(104))
    require(signature == b"LASF", 'is not LAS or LAZ: it does not start with "LASF"')
    file.seek(0)
    check_bytes_left(file, data_start)
    require(count * _VLR_HEADER_BYTES <= data_start, "is damaged: its header has too many records")


def _check_chunk_count(file: BinaryIO) -> None:
    """lazrs aborts the process if it cannot allocate the chunk table that a file claims."""
    data_start, size = file.tell(), os.fstat(file.fileno()).st_size
    (table_start,) = struct.unpack("<q", file.read(8))
    if table_start == -1:  # a writer that could not seek put it at the end
        file.seek(-8, os.SEEK_END)
        (table_start,) = struct.unpack("<q", file.read(8))
    require(data_start < table_start <= size - 8, "is truncated: its chunk table is missing")
    file.seek(table_start)
    _, chunks = struct.unpack("<II", file.read(8))
    require(chunks <= table_start - data_start, "is damaged: it has too many chunks for its size")
    file.seek(data_start)
