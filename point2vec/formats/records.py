"""Reads as many records as a header has announced, in text or in binary."""

import os
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats.arrays import coordinates

_BLOCK_BYTES = 1 << 22


def content_lines(lines: Iterable[str]) -> Iterator[str]:
    """The lines without # comments, and without those that are then blank."""
    return filter(None, (line.partition("#")[0].strip() for line in lines))


def take(lines: Iterator[str], count: int, what: str) -> Iterator[str]:
    for found in range(count):
        if (line := next(lines, None)) is None:
            raise UserError(f"is truncated: it ends after {found} of {count} {what}")
        yield line


def text_table(lines: Iterator[str], count: int, width: int | None = None) -> np.ndarray:
    """Rows of numbers as float64, which keeps every digit whatever type is declared."""
    require(count, "holds no points")
    table = np.loadtxt(take(lines, count, "points"), ndmin=2)
    found = table.shape[1]
    require(width in (None, found), f"is damaged: its points have {found} values, not {width}")
    return table


def text_faces(lines: Iterator[str], count: int, start: int = 0) -> tuple[list[int], list[int]]:
    """The corners and sizes of faces that are written `size corner ...` from word `start` on."""
    corners: list[int] = []
    sizes = []
    for line in take(lines, count, "faces"):
        size, *words = line.split()[start:]
        sizes.append(int(size))
        if not 0 <= sizes[-1] <= len(words):
            raise UserError(f"is truncated or damaged in the face {line!r:.60}")
        corners.extend(map(int, words[: sizes[-1]]))
    return corners, sizes


def check_no_more_lines(lines: Iterator[str]) -> None:
    require(next(lines, None) is None, "is damaged: it has more lines than its header announces")


def check_bytes_left(file: BinaryIO, needed: int) -> None:
    left = os.fstat(file.fileno()).st_size - file.tell()
    require(needed <= left, f"is truncated: its header announces {needed} bytes, but {left} follow")


def binary_points(file: BinaryIO, count: int, record: np.dtype) -> np.ndarray:
    """The fields x, y and z as float64 (count, 3). Other fields never pile up in memory."""
    check_bytes_left(file, count * record.itemsize)
    points = np.empty((count, 3))
    step = max(1, _BLOCK_BYTES // record.itemsize)
    for start in range(0, count, step):
        block = points[start : start + step]
        block[:] = coordinates(np.frombuffer(file.read(len(block) * record.itemsize), record))
    return points
