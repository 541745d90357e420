"""A scan on disk, sorted so that any crop of it can be read without the rest.

It is sorted by a grid of square cells on the ground, each over columns of voxels.
"""

import json
import mmap
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from point2vec.cloud import Attributes, Cloud, as_columns, file_scaling, is_blank, warn_of_missing
from point2vec.data.preprocessing import Preprocessing, require_points
from point2vec.formats import ReadOptions, read_scan
from point2vec.utils.errors import require

DESCRIPTION = "tile.json"
NO_CODE = -(2**31)
# One file each. Points are sorted by cell, then by voxel, and within a voxel from the lowest up.
OF_POINTS: dict[str, Any] = {
    "points": np.dtype((np.float64, 3)),  # metres, z up
    "codes": np.dtype(np.int32),  # the file's classes
    "rows": np.dtype(np.int64),  # each point's place in the file
}
_ARRAYS: dict[str, Any] = OF_POINTS | {
    "voxel_starts": np.dtype(np.int64),  # each voxel's first point, and then the number of points
    "cell_starts": np.dtype(np.int64),  # each cell's first voxel, and then the number of voxels
    "cell_keys": np.dtype(np.int64),
    "cell_lows": np.dtype(np.float32),  # the height of each cell's lowest point
}
VOXELS_A_CELL = 4  # along a side
MOST_CELLS = 2**30  # from the origin, along an axis
POINTS_AT_ONCE = 1_000_000
_SAMPLE = 100_000  # points, by which a file's channels are scaled
_ODD_NUMBERS = np.random.default_rng(0).integers(2**63, size=3, dtype=np.uint64) * 2 + 1


@dataclass(frozen=True)
class Tile:
    folder: Path
    name: str
    voxel_size: float
    point_count: int
    voxel_count: int
    code_counts: dict[int, int]
    channels: dict[str, tuple[str, list[float], list[float]]]  # file, and its centre and spread
    readers: WeakSet[Generator] = field(default_factory=WeakSet, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        values = json.loads((folder / DESCRIPTION).read_text())
        return cls(folder, **values | {"code_counts": dict(values["code_counts"])})

    def close(self) -> None:
        """Stop the `readers` that were left halfway, whose threads still have its files mapped."""
        for reader in list(self.readers):
            reader.close()

    def array(self, name: str) -> np.ndarray:
        return self._map(name, _ARRAYS[name])

    def _map(self, name: str, dtype: Any) -> np.ndarray:
        """Anew each time, so that no open files and read pages pile up. np.memmap is slower."""
        with open(f"{self.folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)

    def finite(self) -> np.ndarray | None:
        """As for a `Cloud`: which of the file's rows became points. `rows` counts only those."""
        path = self.folder / "finite"
        return np.fromfile(path, bool) if path.exists() else None

    def attributes(self, rows: np.ndarray | slice) -> Attributes:
        attributes = {}
        for name, (file, centre, spread) in self.channels.items():
            values = self._map(file, np.float32).reshape(self.point_count, -1)[rows]
            attributes[name] = ((values - centre) / spread).astype(np.float32)
        return attributes


def cell_of(xy: np.ndarray, voxel_size: float) -> np.ndarray:
    """Positions (..., 2) -> whole numbers (..., 2)."""
    return voxel_of(xy, voxel_size) // VOXELS_A_CELL


def voxel_of(positions: np.ndarray, voxel_size: float) -> np.ndarray:
    return np.floor(positions / voxel_size).astype(np.int64)


def key_of(column: np.ndarray | int, row: np.ndarray | int) -> np.ndarray:
    """One number for a cell, which sorts row by row."""
    return (np.asarray(row) << 32) + (column + MOST_CELLS)


def cells_of_keys(keys: np.ndarray) -> np.ndarray:
    return np.stack([(keys & 0xFFFFFFFF) - MOST_CELLS, keys >> 32], axis=-1)


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Several ranges, end to end.

    >>> ranges(np.array([5, 0]), np.array([8, 2])).tolist()
    [5, 6, 7, 0, 1]
    """
    counts = ends - starts
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


# Building, with a million points or so in memory at a time


def build_tile(scan: Path | Cloud, how: Preprocessing, options: ReadOptions, folder: Path) -> Tile:
    """Read a scan of any size, and sort it into `folder`, which must be empty."""
    assert how.voxel_size is not None
    name, voxel_size = "cloud" if isinstance(scan, Cloud) else str(scan), how.voxel_size
    spool = _Spool(folder / "unsorted", name, voxel_size, how.channel_names)
    for piece in [scan] if isinstance(scan, Cloud) else read_scan(scan, options):
        piece = _upright(piece, how, name)
        if piece.finite is not None:  # only a file that is read in one piece has such rows
            _append(folder / "finite", piece.finite)
        for first in range(0, len(piece.points), POINTS_AT_ONCE):
            spool.add(piece.take(slice(first, first + POINTS_AT_ONCE)))
    done = voxels = 0
    for records in spool.in_bands():
        records = _in_voxel_order(records, voxel_size)
        for array in records.dtype.names or ():
            _append(folder / array, records[array])
        voxels += _index(folder, records["points"], voxel_size, done, voxels)
        done += len(records)
    _append(folder / "voxel_starts", np.int64(spool.count))
    _append(folder / "cell_starts", np.int64(voxels))
    description = {
        "name": name,
        "voxel_size": voxel_size,
        "point_count": spool.count,
        "voxel_count": voxels,
        "code_counts": sorted(spool.code_counts.items()),
        "channels": spool.scalings(),
    }
    (folder / DESCRIPTION).write_text(json.dumps(description))
    return Tile.open(folder)


class _Spool:
    """The scan's records on disk in the file's order, and what is learnt from them on the way."""

    def __init__(self, path: Path, name: str, voxel_size: float, names: Sequence[str]) -> None:
        self.path, self.name, self.voxel_size = path, name, voxel_size
        self.files = {name: f"channel_{index}" for index, name in enumerate(names)}
        self.count = 0
        self.code_counts: Counter[int] = Counter()
        self.available: set[str] = set()
        self.filled: set[str] = set()
        self.samples: list[np.ndarray] = []
        self.stride = 1  # the samples hold every so many of the records

    def add(self, piece: Cloud) -> None:
        require(
            np.abs(piece.points).max() < (MOST_CELLS - 1000) * self.voxel_size,
            f"{self.name}: has a point {np.abs(piece.points).max():.3g} m from the origin, which "
            f"is too far for voxels of {self.voxel_size:g} m. Is the file damaged?",
        )
        values = as_columns(piece.attributes, list(self.files), self.name)
        self.available |= piece.attributes.keys()
        self.filled |= {name for name in values if not is_blank(values[name])}
        of_channels = [(self.files[name], np.float32, v.shape[1:]) for name, v in values.items()]
        records = np.empty(len(piece.points), [*OF_POINTS.items(), *of_channels])
        records["points"] = piece.points
        records["codes"] = NO_CODE if piece.parts is None else piece.parts
        records["rows"] = np.arange(self.count, self.count + len(records))
        for name in values:
            records[self.files[name]] = values[name]
        if piece.parts is not None:
            codes, counts = np.unique(piece.parts, return_counts=True)
            self.code_counts.update(dict(zip(codes.tolist(), counts.tolist(), strict=True)))
        self.count += len(records)
        self._sample(records)
        _append(self.path, records)

    def _sample(self, records: np.ndarray) -> None:
        """By a hash of the position, so that the sample does not depend on the points' order."""
        while self.count > 2 * _SAMPLE * self.stride:
            self.stride *= 2
        self.samples = [
            of[_position_hash(of["points"]) % self.stride == 0] if self.stride > 1 else of
            for of in (*self.samples, records)
        ]

    def scalings(self) -> dict[str, tuple[str, list[float], list[float]]]:
        if not self.count:
            return {}
        missing = [name for name in self.files if name not in self.filled]
        warn_of_missing(missing, self.available, self.name)
        sample, scalings = np.concatenate(self.samples), {}
        for name in self.filled:
            centre, spread = file_scaling(name, sample[self.files[name]])
            scalings[name] = self.files[name], centre.tolist(), spread.tolist()
        return scalings

    def in_bands(self) -> Iterator[np.ndarray]:
        """The records, in runs of whole cells that follow each other. The spool is used up."""
        if not self.count:
            return
        sample = np.concatenate(self.samples)
        keys = np.sort(_cell_keys(sample["points"], self.voxel_size))
        step = max(1, POINTS_AT_ONCE // self.stride)
        borders = np.unique(keys[step::step])
        bands = [self.path.with_name(f"band_{index}") for index in range(len(borders) + 1)]
        with self.path.open("rb") as file:
            while (records := np.fromfile(file, sample.dtype, POINTS_AT_ONCE)).size:
                band_of = borders.searchsorted(_cell_keys(records["points"], self.voxel_size))
                order = band_of.argsort(kind="stable")
                ends = band_of[order].searchsorted(range(len(bands) + 1))
                for band, (first, end) in zip(bands, pairwise(ends), strict=True):
                    _append(band, records[order[first:end]])
        self.path.unlink()
        for band in bands:
            records = np.fromfile(band, sample.dtype)
            band.unlink()
            if records.size:
                yield records


def _position_hash(points: np.ndarray) -> np.ndarray:
    millimetres = (points * 1000).round().astype(np.int64).view(np.uint64)
    mixed = millimetres @ _ODD_NUMBERS
    return (mixed ^ mixed >> 29) * _ODD_NUMBERS[0] >> 40


def _cell_keys(points: np.ndarray, voxel_size: float) -> np.ndarray:
    return key_of(*cell_of(points[:, :2], voxel_size).T)


def _in_voxel_order(records: np.ndarray, voxel_size: float) -> np.ndarray:
    points, side = records["points"], VOXELS_A_CELL
    _, cell = np.unique(_cell_keys(points, voxel_size), return_inverse=True)
    across, along = (voxel_of(points[:, :2], voxel_size) % side).T
    column = (cell * side + along) * side + across
    tie_break = _position_hash(points)  # or the file's order would choose among equal heights
    return records[np.lexsort([tie_break, points[:, 2], column])]


def _index(folder: Path, points: np.ndarray, voxel_size: float, before: int, voxels: int) -> int:
    """Index sorted points, which follow `before` others in `voxels` voxels. Count their voxels."""
    starts = np.flatnonzero(_changes(voxel_of(points, voxel_size)))
    keys = _cell_keys(points[starts], voxel_size)
    cell_starts = np.flatnonzero(_changes(keys[:, None]))
    lows = np.minimum.reduceat(points[starts, 2], cell_starts)
    _append(folder / "voxel_starts", starts + before)
    _append(folder / "cell_starts", cell_starts + voxels)
    _append(folder / "cell_keys", keys[cell_starts])
    _append(folder / "cell_lows", lows.astype(np.float32))
    return len(starts)


def _changes(rows: np.ndarray) -> np.ndarray:
    return np.r_[True, (rows[1:] != rows[:-1]).any(1)]


def _append(path: Path, values: np.ndarray | np.generic) -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values).tobytes())


def _upright(cloud: Cloud, how: Preprocessing, name: str) -> Cloud:
    """In metres, and z up."""
    require_points(cloud, how.channel_names, name)
    points, attributes, (across, up) = cloud.points, dict(cloud.attributes), cloud.metres
    require(across and up, f"{name}: has x and y in degrees. Project it to metres first.")
    if (across, up) != (1, 1):
        points = points * np.array([across, across, up])
    if turns := 2 - "xyz".index(how.up_axis):  # cycling the axes is a rotation
        points = np.roll(points, turns, axis=1)
        if "normal" in attributes:
            attributes["normal"] = np.roll(attributes["normal"], turns, axis=1)
    return replace(cloud, points=points, attributes=attributes)
