"""Sorts a scan of any size into a `Tile`, with a million points or so in memory at a time."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from point2vec import channels
from point2vec.cloud import Cloud
from point2vec.errors import require
from point2vec.scenes import grid
from point2vec.scenes.tile import DESCRIPTION, NO_CODE, OF_POINTS, Tile

POINTS_AT_ONCE = 1_000_000
_SAMPLE = 100_000  # points, by which a file's channels are scaled
_ODD_NUMBERS = np.random.default_rng(0).integers(2**63, size=3, dtype=np.uint64) * 2 + 1


def build_tile(
    pieces: Iterable[Cloud], folder: Path, name: str, voxel_size: float, names: Sequence[str]
) -> Tile:
    """`pieces` are the scan's points in order, in metres and z up, with their codes as `parts`."""
    spool = _Spool(folder / "unsorted", name, voxel_size, names)
    for piece in pieces:
        if piece.finite is not None:  # only a file that is read in one piece has such rows
            _append(folder / "left_out", np.flatnonzero(~piece.finite).astype(np.int64))
        for first in range(0, len(piece.points), POINTS_AT_ONCE):
            spool.add(piece.take(slice(first, first + POINTS_AT_ONCE)))
    done = voxels = 0
    for records in spool.in_bands():
        records = _in_voxel_order(records, voxel_size)
        for field in records.dtype.names or ():
            _append(folder / field, records[field])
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
            np.abs(piece.points).max() < (grid.MOST_CELLS - 1000) * self.voxel_size,
            f"{self.name}: has a point {np.abs(piece.points).max():.3g} m from the origin, which "
            f"is too far for voxels of {self.voxel_size:g} m. Is the file damaged?",
        )
        values = channels.as_columns(piece.attributes, list(self.files), self.name)
        self.available |= piece.attributes.keys()
        self.filled |= {name for name in values if not channels.is_blank(values[name])}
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
        channels.warn_of_missing(missing, self.available, self.name)
        sample, scalings = np.concatenate(self.samples), {}
        for name in self.filled:
            centre, spread = channels.file_scaling(name, sample[self.files[name]])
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
    return grid.key_of(*grid.cell_of(points[:, :2], voxel_size).T)


def _in_voxel_order(records: np.ndarray, voxel_size: float) -> np.ndarray:
    points, side = records["points"], grid.VOXELS_A_CELL
    _, cell = np.unique(_cell_keys(points, voxel_size), return_inverse=True)
    across, along = (grid.voxel_of(points[:, :2], voxel_size) % side).T
    column = (cell * side + along) * side + across
    tie_break = _position_hash(points)  # or the file's order would choose among equal heights
    return records[np.lexsort([tie_break, points[:, 2], column])]


def _index(folder: Path, points: np.ndarray, voxel_size: float, before: int, voxels: int) -> int:
    """Index sorted points, which follow `before` others in `voxels` voxels. Count their voxels."""
    starts = np.flatnonzero(_changes(grid.voxel_of(points, voxel_size)))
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
