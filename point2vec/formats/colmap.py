"""COLMAP's points3D.bin. Its points3D.txt is read as text."""

import struct
from pathlib import Path

import numpy as np

from point2vec.errors import require
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_count, require_points
from point2vec.formats.records import gather

_POINT = np.dtype([("point3d_id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")])
_COUNT = struct.Struct("<Q")
_SIGHTING_BYTES = 8


def read(path: Path, request: Request) -> Geometry:
    data = path.read_bytes()
    with parsing("COLMAP's points3D.bin"):
        (count,) = _COUNT.unpack_from(data)
        check_count(count)
        require_points(count)
        starts, offset = [], _COUNT.size
        for _ in range(count):  # each point is followed by the list of images that show it
            starts.append(offset)
            (sightings,) = _COUNT.unpack_from(data, offset + _POINT.itemsize)
            offset += _POINT.itemsize + _COUNT.size + sightings * _SIGHTING_BYTES
        require(offset == len(data), "is truncated or damaged: its size does not fit its points")
        table = gather(data, np.array(starts), _POINT)
    names = ("point3d_id", "rgb", "error") if request.attributes else ()
    return Geometry(table["xyz"].astype(np.float64), fields={name: table[name] for name in names})
