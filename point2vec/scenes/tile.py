"""A scan on disk, sorted so that any crop of it can be read without the rest.

It is sorted by a grid of square cells on the ground, each over columns of voxels.
"""

import json
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from point2vec.cloud import Attributes

DESCRIPTION = "tile.json"
# One file each. Points are sorted by cell, then by voxel, and within a voxel from the lowest up,
# to a fraction of a millimetre.
POINT_ARRAYS: dict[str, Any] = {
    "points": np.dtype((np.float64, 3)),  # metres, z up
    "codes": np.dtype(np.int32),  # the file's classes
    "rows": np.dtype(np.int64),  # the index among the file's points, hidden ones too, or CONTEXT
}
_ARRAYS: dict[str, Any] = POINT_ARRAYS | {
    "voxel_starts": np.dtype(np.int64),  # each voxel's first point, and then the number of points
    "cell_starts": np.dtype(np.int64),  # each cell's first voxel, and then the number of voxels
    "cell_keys": np.dtype(np.int64),
    "cell_highs": np.dtype(np.float32),
    "cell_lows": np.dtype(np.float32),  # the height of each cell's lowest point that is no noise
}
CONTEXT = -1  # the row of a point that is lent by a neighbouring scan
VOXELS_A_CELL = 4  # along a side
SAMPLES_A_VOXEL = 6  # points from which a head with a far view judges what a voxel holds
MOST_CELLS = 2**30  # from the origin, along an axis
POINTS_AT_ONCE = 500_000  # so few that the allocator reuses the memory of their records
Channel = tuple[str, list[float], list[float]]  # its file, and its values' centre and spread


@dataclass(frozen=True)
class Tile:
    folder: Path
    name: str
    voxel_size: float
    point_count: int
    row_count: int  # with the points that are withheld or marked as noise
    voxel_count: int
    fingerprint: int
    code_counts: dict[int, int]
    channels: dict[str, Channel]
    unit: str | None
    files: dict[str, Any] | None = field(default=None, compare=False, repr=False)  # in memory
    # The ground that it shares with training tiles, as footprints.py finds it, is not scored.
    trained_cells: np.ndarray | None = field(default=None, compare=False, repr=False)
    trained_point_count: int = field(default=0, compare=False)
    # If it has context: the least and the greatest x and y (2, 2) of its own points.
    own_box: np.ndarray | None = field(default=None, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        values = json.loads((folder / DESCRIPTION).read_text())
        values["code_counts"] = dict(values["code_counts"])
        return cls(folder, **values)

    @property
    def cell_size(self) -> float:
        return self.voxel_size * VOXELS_A_CELL

    def in_memory(self) -> Self:
        """A copy that outlasts the folder."""
        files = {}
        for path in self.folder.iterdir():
            files[path.name] = path.read_bytes()
        return replace(self, files=files)

    @contextmanager
    def mapped(self) -> Iterator[Self]:
        """A copy for a short job that reads many pieces. Its files stay mapped while it lives."""
        if self.files is not None:
            yield self
            return
        names = [*_ARRAYS, *(file for file, _, _ in self.channels.values())]
        files = {name: _mapping(self.folder / name) for name in names}
        try:
            yield replace(self, files=files)
        except BaseException:
            files.clear()  # the traceback holds the copy, and Windows cannot delete a mapped file
            raise

    def array(self, name: str) -> np.ndarray:
        return self._map(name, _ARRAYS[name])

    def _map(self, name: str, dtype: Any) -> np.ndarray:
        """Map the file anew, so that no open files or read pages pile up. np.memmap is slower."""
        if self.files is not None:
            return np.frombuffer(self.files[name], dtype)
        return np.frombuffer(_mapping(self.folder / name), dtype)

    def finite(self) -> np.ndarray | None:
        """As for a `Cloud`: which of the file's rows became points. `rows` counts only those."""
        path = self.folder / "finite"
        if not path.exists():
            return None
        return np.fromfile(path, bool)

    def file_codes(self) -> np.ndarray:
        """The classification of all `row_count` points in the file's order, or -1."""
        return np.fromfile(self.folder / "file_codes", np.int32)

    def voxels_of(self, points: np.ndarray) -> np.ndarray:
        starts = self.array("voxel_starts")
        return starts.searchsorted(points, side="right") - 1

    def cells_of(self, voxels: np.ndarray) -> np.ndarray:
        starts = self.array("cell_starts")
        return starts.searchsorted(voxels, side="right") - 1

    def pieces(self) -> Iterator[slice]:
        """The rows of all points, in pieces that fit into memory."""
        for start in range(0, self.point_count, POINTS_AT_ONCE):
            end = min(start + POINTS_AT_ONCE, self.point_count)
            yield slice(start, end)

    def points_at(self, rows: np.ndarray) -> np.ndarray:
        return self.array("points").take(rows, 0)  # several times as fast as indexing

    def attributes(self, rows: np.ndarray | slice) -> Attributes:
        attributes = {}
        for name, (file, centre, spread) in self.channels.items():
            values = self._map(file, np.float32)
            values = values.reshape(self.point_count, -1)
            values = values[rows] if isinstance(rows, slice) else values.take(rows, 0)
            values = (values - centre) / spread
            attributes[name] = values.astype(np.float32)
        return attributes


def _mapping(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def cell_of(xy: np.ndarray, voxel_size: float) -> np.ndarray:
    """The column and row (..., 2) of the cell that holds each position (..., 2)."""
    return voxel_of(xy, voxel_size) // VOXELS_A_CELL


def voxel_of(positions: np.ndarray, voxel_size: float) -> np.ndarray:
    return np.floor(positions / voxel_size).astype(np.int64)


def key_of(column: np.ndarray | int, row: np.ndarray | int) -> np.ndarray:
    """One number for a cell, which sorts row by row."""
    return (np.asarray(row) << 32) + (column + MOST_CELLS)


def cell_keys(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """The key of the cell that holds each point (N, 3)."""
    columns, rows = cell_of(points[:, :2], voxel_size).T
    return key_of(columns, rows)


def cells_of_keys(keys: np.ndarray) -> np.ndarray:
    columns = (keys & 0xFFFFFFFF) - MOST_CELLS
    rows = keys >> 32
    return np.stack([columns, rows], axis=-1)


def run_starts(rows: np.ndarray) -> np.ndarray:
    """The indices at which each run of equal rows starts."""
    differs = np.zeros(len(rows) - 1, bool)
    for column in rows.T:  # several times as fast as `any` over short rows
        differs |= column[1:] != column[:-1]
    return np.flatnonzero(np.r_[True, differs])


def voxel_samples(starts: np.ndarray, ends: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Rows (SAMPLES_A_VOXEL, V): `counts` of each voxel's points, from its lowest to its highest.

    Any further rows repeat the last.
    """
    steps = np.minimum(counts, SAMPLES_A_VOXEL) - 1
    taken = np.minimum(np.arange(SAMPLES_A_VOXEL)[:, None], steps)
    return starts + taken * (ends - starts - 1) // steps.clip(1)


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Several ranges, end to end.

    >>> ranges(np.array([5, 0]), np.array([8, 2])).tolist()
    [5, 6, 7, 0, 1]
    """
    counts = ends - starts
    output_starts = counts.cumsum() - counts
    shifts = np.repeat(starts - output_starts, counts)
    return np.arange(len(shifts)) + shifts
