"""A scan's points on disk in the file's order, from where they are sorted into a tile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cloud import (
    UNLABELLED,
    Cloud,
    as_columns,
    file_scaling,
    fingerprint,
    is_blank,
    warn_of_missing,
)
from point2vec.scenes.codes import count_codes
from point2vec.scenes.extent import Sample
from point2vec.scenes.threads import in_threads
from point2vec.scenes.tile import (
    CONTEXT,
    MOST_CELLS,
    POINT_ARRAYS,
    POINTS_AT_ONCE,
    Channel,
    cell_keys,
)
from point2vec.utils.errors import require, warn

_ENOUGH_RETURNS = 100  # points to judge a scan's returns by
_FEWEST_LAST = 0.05  # the least fraction of a true scan's points that end their pulse


class Spool:
    """Takes a scan in pieces, gathers its statistics, and gives it back in bands of cells."""

    def __init__(self, path: Path, name: str, voxel_size: float, channels: Sequence[str]) -> None:
        self.path = path
        self.name = name
        self.voxel_size = voxel_size
        self.count = 0
        self.row_count = 0  # with the hidden points
        self.context_count = 0
        self.box = np.array([[np.inf, np.inf], [-np.inf, -np.inf]])  # around its own x and y
        self.fingerprint = np.zeros(1, np.int64)
        self.code_counts: Counter[int] = Counter()
        self.sample = Sample()
        self.available: set[str] = set()  # the scan's attributes
        self.filled: set[str] = set()  # the channels for which the scan has values
        self.files = {}  # the name under which each channel is stored
        for index, channel in enumerate(channels):
            self.files[channel] = f"channel_{index}"

    @property
    def total(self) -> int:
        return self.count + self.context_count

    def add(self, piece: Cloud, is_hidden: np.ndarray) -> None:
        self.fingerprint += fingerprint(piece.points)
        rows = self.row_count + np.flatnonzero(~is_hidden)
        self.row_count += len(is_hidden)
        if not len(rows):
            return
        if is_hidden.any():
            piece = piece.take(~is_hidden)
        lows = [axis.min() for axis in piece.points.T]
        highs = [axis.max() for axis in piece.points.T]
        self._require_within_grid(np.array([lows, highs]))
        self.box = np.array([np.minimum(self.box[0], lows[:2]), np.maximum(self.box[1], highs[:2])])

        channels = as_columns(piece.attributes, list(self.files), self.name)
        self.available.update(piece.attributes)
        for name, values in channels.items():
            if not is_blank(values):
                self.filled.add(name)
        if piece.parts is not None:
            self.code_counts += count_codes(piece.parts)

        records = self._records(piece, rows, channels)
        self.count += len(records)
        self.sample.add(piece.points, records)
        append_to(self.path, records)

    def add_context(self, cloud: Cloud) -> None:
        """Points that the model sees but does not classify. No statistics include them."""
        count = len(cloud.points)
        dtype = self.sample.values.dtype
        channels = {}
        for name, file in self.files.items():
            if file in (dtype.names or ()):
                missing = np.full((count, *dtype[file].shape), np.nan, np.float32)
                values = cloud.attributes.get(name, missing)
                channels[name] = values if values.shape == missing.shape else missing
        self.context_count += count
        append_to(self.path, self._records(cloud, np.full(count, CONTEXT), channels))

    def _require_within_grid(self, points: np.ndarray) -> None:
        farthest = np.abs(points).max()
        limit = (MOST_CELLS - 1000) * self.voxel_size
        require(
            farthest < limit,
            f"{self.name}: has a point {farthest:.3g} m from the origin, which "
            f"is too far for voxels of {self.voxel_size:g} m. Is the file damaged?",
        )

    def _records(
        self, piece: Cloud, rows: np.ndarray, channels: dict[str, np.ndarray]
    ) -> np.ndarray:
        """One record a point. Each of its fields becomes a file of the tile."""
        fields: list[Any] = list(POINT_ARRAYS.items())
        for name, values in channels.items():
            file = self.files[name]
            fields.append((file, np.float32, values.shape[1:]))
        records = np.empty(len(rows), fields)
        records["points"] = piece.points
        records["codes"] = UNLABELLED if piece.parts is None else piece.parts
        records["rows"] = rows
        for name, values in channels.items():
            file = self.files[name]
            records[file] = values
        return records

    def sampled_channel(self, name: str) -> np.ndarray | None:
        """The sample's values of a channel, if the model takes it and the scan has it."""
        if name not in self.filled:
            return None
        return self.sample.values[self.files[name]]

    def scalings(self) -> dict[str, Channel]:
        """The file and the scaling of each channel that has usable values."""
        if not self.count:
            return {}
        missing = [name for name in self.files if name not in self.filled]
        warn_of_missing(missing, self.available, self.name)
        scalings = {}
        for name in self.filled:
            file = self.files[name]
            values = self.sample.values[file]
            if name == "returns" and not _are_true_returns(values, self.name):
                continue
            centre, spread = file_scaling(name, values)
            scalings[name] = file, centre.tolist(), spread.tolist()
        return scalings

    def in_bands(self) -> Iterator[np.ndarray]:
        """The records, in runs of whole cells that follow each other. The spool is used up."""
        if not self.count:
            return
        bands = [self.path]
        if self.total > POINTS_AT_ONCE:
            bands = self._split_into_bands()
        for band in bands:
            if band.stat().st_size:
                yield self._read_and_delete(band)
            else:
                band.unlink()

    def _read_and_delete(self, band: Path) -> np.ndarray:
        records = np.fromfile(band, self.sample.values.dtype)
        band.unlink()
        return records

    def _split_into_bands(self) -> list[Path]:
        """Move the records to files of about POINTS_AT_ONCE each, by the keys of their cells."""
        sample = self.sample.values
        keys = cell_keys(sample["points"], self.voxel_size)
        keys.sort()
        step = max(1, POINTS_AT_ONCE // self.sample.stride)
        borders = np.unique(keys[step::step])
        bands = []
        for index in range(len(borders) + 1):
            bands.append(self.path.with_name(f"band_{index}"))

        deal = partial(self._deal, borders)
        starts = range(0, self.total, POINTS_AT_ONCE)
        for shares in in_threads(deal, starts, max_threads=2, backlog=1):
            for band, records in zip(bands, shares, strict=True):
                append_to(band, records)
        self.path.unlink()
        return bands

    def _deal(self, borders: np.ndarray, start: int) -> list[np.ndarray]:
        """Each band's share of the records from `start` on, by the borders between their keys."""
        dtype = self.sample.values.dtype
        records = np.fromfile(self.path, dtype, POINTS_AT_ONCE, offset=start * dtype.itemsize)
        keys = cell_keys(records["points"], self.voxel_size)
        band_count = len(borders) + 1
        small_type = np.min_scalar_type(band_count)  # which sorts by radix
        band_numbers = borders.searchsorted(keys).astype(small_type)
        order = band_numbers.argsort(kind="stable")
        ends = np.bincount(band_numbers, minlength=band_count).cumsum()
        return np.split(records.take(order), ends[:-1])


def _are_true_returns(sample: np.ndarray, scan_name: str) -> bool:
    """Each pulse has a last return. And a program that knows of no returns fills in 1 of 1."""
    is_missing = np.isnan(sample).any(1)
    numbers, counts = sample[~is_missing].T
    if len(numbers) < _ENOUGH_RETURNS:
        return True
    last_fraction = np.mean(numbers == counts)
    if last_fraction >= _FEWEST_LAST and np.ptp(counts) > 0:
        return True
    typical = f"return {np.median(numbers):.0f} of {np.median(counts):.0f}"
    warn(f"{scan_name}: its returns count as missing, since nearly every point is {typical}.")
    return False


def append_to(path: Path, values: np.ndarray | np.generic) -> None:
    flat = np.ascontiguousarray(values).reshape(-1)
    with path.open("ab") as file:
        file.write(flat.view(np.uint8).data)
