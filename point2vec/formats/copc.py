"""Knows the NAME.copc.laz that QGIS writes beside each LAS or LAZ file that it shows."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from point2vec.formats.las import SUFFIXES

_ENDING = ".copc.laz"
# The minor version, the count before LAS 1.4, the scales, each axis's bounds, and the later count.
_HEADER = struct.Struct("<25xB81xI20x3d24x6d20xQ")


def is_copc(path: Path) -> bool:
    return path.name.lower().endswith(_ENDING)


def indexed_copies(paths: Sequence[Path]) -> dict[Path, Path]:
    """Each COPC file that repeats its namesake among `paths`, with that original.

    The headers must agree in the count and the bounds. No points are read, since a delivery is
    listed before its first tile is done, and by every shard.
    """
    indexes = {}
    for path in paths:
        if is_copc(path):
            indexes[path.parent, path.name[: -len(_ENDING)]] = path
    if not indexes:
        return {}
    copies = {}
    for path in paths:
        index = indexes.get((path.parent, path.stem))
        if index and path.suffix.lower() in SUFFIXES and _headers_agree(index, path):
            copies[index] = path
    return copies


def _headers_agree(first: Path, second: Path) -> bool:
    try:
        first_count, first_step, first_bounds = _count_step_and_bounds(first)
        second_count, second_step, second_bounds = _count_step_and_bounds(second)
    except (OSError, struct.error):
        return False  # reading the file reports the cause
    step = max(first_step, second_step)
    return first_count == second_count and np.allclose(first_bounds, second_bounds, 0, 2 * step)


def _count_step_and_bounds(path: Path) -> tuple[int, float, list[float]]:
    with path.open("rb") as file:
        minor_version, count, *numbers, long_count = _HEADER.unpack(file.read(_HEADER.size))
    if minor_version >= 4:
        count = long_count
    return count, max(numbers[:3]), numbers[3:]
