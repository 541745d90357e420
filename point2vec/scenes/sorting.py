"""Builds a `Tile` from a scan of any size, with a million points or so in memory at a time."""

import json
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from point2vec.cloud import (
    NOT_PROJECTED,
    UNLABELLED,
    Cloud,
    as_columns,
    file_scaling,
    fingerprint,
    is_blank,
    warn_of_missing,
)
from point2vec.data.preprocessing import Preprocessing, require_valid
from point2vec.formats import ReadOptions, read_scan, with_labels
from point2vec.formats.base import UNITS
from point2vec.scenes import extent
from point2vec.scenes.codes import NOISE, count_codes
from point2vec.scenes.noise import raise_pits
from point2vec.scenes.tile import (
    DESCRIPTION,
    MOST_CELLS,
    OF_POINTS,
    POINTS_AT_ONCE,
    VOXELS_A_CELL,
    Tile,
    cell_of,
    cells_of_keys,
    key_of,
    voxel_of,
)
from point2vec.utils.errors import UserError, require, warn

_OBJECT_CELLS = 4  # the most that a shape in the unit sphere can touch
_ENOUGH = 100  # points to judge by
_FEWEST_LAST = 0.05  # the share of a true scan's points that end their pulse


@contextmanager
def temporary_tile(
    scan: Path | Cloud, how: Preprocessing, options: ReadOptions, hidden: Sequence[int] = NOISE
) -> Iterator[Tile]:
    name = "cloud" if isinstance(scan, Cloud) else str(scan)
    with tempfile.TemporaryDirectory(prefix="point2vec-") as folder:
        try:
            tile = build_tile(scan, how, options, Path(folder), hidden)
        except OSError as error:
            raise UserError(
                f"{name}: cannot be sorted in {folder} ({error.strerror or error}). Set TMPDIR to "
                "a folder with about 100 free bytes for each point."
            ) from error
        require(
            not _is_an_object(tile),
            f"{name}: is under {2 * VOXELS_A_CELL * tile.voxel_size:g} m wide, and this is a model "
            "of scenes. If it is a single object, use a model of objects. If not, its unit must be "
            "the metre.",
        )
        try:
            yield tile
        except BaseException as error:
            # They hold views of the files, and Windows and NFS cannot delete a mapped file.
            traceback.clear_frames(error.__traceback__)
            raise


def _is_an_object(tile: Tile) -> bool:
    """A scan's edge tile may be as small, but it has few points or lies out on a map."""
    if tile.point_count < _ENOUGH or len(keys := tile.array("cell_keys")) > _OBJECT_CELLS:
        return False
    return bool(abs(cells_of_keys(keys)).max() <= _OBJECT_CELLS)


def build_tile(
    scan: Path | Cloud,
    how: Preprocessing,
    options: ReadOptions,
    folder: Path,
    hidden: Sequence[int] = NOISE,
) -> Tile:
    """Sort it into an empty `folder`, but for points that are withheld or of a `hidden` code."""
    assert how.voxel_size is not None
    name, voxel_size = "cloud" if isinstance(scan, Cloud) else str(scan), how.voxel_size
    spool, unit = _Spool(folder / "unsorted", name, voxel_size, how.channel_names), None
    (folder / "file_codes").touch()
    pieces = [_with_unit(scan, options)] if isinstance(scan, Cloud) else read_scan(scan, options)
    for piece in pieces:
        piece, unit = _upright(piece, how, name), piece.unit
        if piece.finite is not None:  # only a file that is read in one piece has such rows
            _append(folder / "finite", piece.finite)
        for first in range(0, len(piece.points), POINTS_AT_ONCE):
            some = piece.take(slice(first, first + POINTS_AT_ONCE))
            _append(folder / "file_codes", codes := _classification(some, options))
            is_hidden = np.isin(codes, hidden) | (some.attributes.get("withheld", 0) == 1)
            spool.add(some, is_hidden)
    if spool.count:
        density = extent.density_of(sample := spool.sample.values["points"], spool.sample.stride)
        oddity = unit is None and extent.why_not_metres(sample, density, voxel_size)
        require(
            not oddity,
            f"{name}: states no unit, and does not seem to be in metres: it {oddity}. Give --unit "
            "m, ft, cm or mm (in `fit`, --data.unit; in Python, unit=). If it is in degrees, "
            "project it first. If it is a single object, use a model of objects.",
        )
        if density and (spacing := density**-0.5) > extent.SPARSEST * voxel_size:
            # Or else each point would be a crop.
            voxel_size = spool.voxel_size = 2 * spacing / extent.SPARSEST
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
        "row_count": spool.row_count,
        "voxel_count": voxels,
        "fingerprint": spool.fingerprint.item(),
        "code_counts": sorted(spool.code_counts.items()),
        "channels": spool.scalings(),
        "unit": unit,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description))
    tile = Tile.open(folder)
    if tile.point_count:
        _lift_lows_over_noise(tile)
    return tile


def _with_unit(cloud: Cloud, options: ReadOptions) -> Cloud:
    if options.unit is None:
        return cloud
    require(cloud.unit is None, f"cloud: is in {cloud.unit}, as it says itself. Leave `unit` out.")
    name, metres = UNITS[options.unit]
    return replace(cloud, unit=name, metres=(metres, metres))


def _classification(cloud: Cloud, options: ReadOptions) -> np.ndarray:
    is_the_label = str(options.label_column).lower() == "classification"
    codes = cloud.parts if is_the_label else with_labels(replace(cloud, parts=None), None).parts
    return np.broadcast_to(UNLABELLED if codes is None else codes, len(cloud.points)).astype("i4")


def _lift_lows_over_noise(tile: Tile) -> None:
    lows = np.fromfile(tile.folder / "cell_lows", np.float32)
    starts = tile.array("voxel_starts")[tile.array("cell_starts")]
    firsts = np.unique(starts.searchsorted(range(0, tile.point_count, 4 * POINTS_AT_ONCE)))
    for first, end in pairwise([*firsts, len(lows)]):
        keys, heights = tile.array("cell_keys"), tile.array("points")[:, 2]
        raise_pits(keys, lows, starts, heights, tile.voxel_size, int(first), int(end))
    lows.tofile(tile.folder / "cell_lows")


class _Spool:
    """The scan's records on disk in the file's order, and what is learnt from them on the way."""

    def __init__(self, path: Path, name: str, voxel_size: float, names: Sequence[str]) -> None:
        self.path, self.name, self.voxel_size = path, name, voxel_size
        self.files = {name: f"channel_{index}" for index, name in enumerate(names)}
        self.count, self.row_count, self.fingerprint = 0, 0, np.zeros(1, np.int64)
        self.code_counts: Counter[int] = Counter()
        self.available: set[str] = set()
        self.filled: set[str] = set()
        self.sample = extent.Sample()

    def add(self, piece: Cloud, is_hidden: np.ndarray) -> None:
        self.fingerprint += fingerprint(piece.points)
        rows = self.row_count + np.flatnonzero(~is_hidden)
        self.row_count += len(is_hidden)
        if not len(rows):
            return
        piece = piece.take(~is_hidden) if is_hidden.any() else piece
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
        records["codes"] = UNLABELLED if piece.parts is None else piece.parts
        records["rows"] = rows
        for name in values:
            records[self.files[name]] = values[name]
        if piece.parts is not None:
            self.code_counts += count_codes(piece.parts)
        self.count += len(records)
        self.sample.add(piece.points, records)
        _append(self.path, records)

    def scalings(self) -> dict[str, tuple[str, list[float], list[float]]]:
        if not self.count:
            return {}
        missing = [name for name in self.files if name not in self.filled]
        warn_of_missing(missing, self.available, self.name)
        sample, scalings = self.sample.values, {}
        for name in self.filled:
            if name == "returns" and not _are_true_returns(sample[self.files[name]], self.name):
                continue
            centre, spread = file_scaling(name, sample[self.files[name]])
            scalings[name] = self.files[name], centre.tolist(), spread.tolist()
        return scalings

    def in_bands(self) -> Iterator[np.ndarray]:
        """The records, in runs of whole cells that follow each other. The spool is used up."""
        if not self.count:
            return
        sample = self.sample.values
        if self.count <= POINTS_AT_ONCE:
            yield np.fromfile(self.path, sample.dtype)
            self.path.unlink()
            return
        keys = np.sort(_cell_keys(sample["points"], self.voxel_size))
        step = max(1, POINTS_AT_ONCE // self.sample.stride)
        borders = np.unique(keys[step::step])
        bands = [self.path.with_name(f"band_{index}") for index in range(len(borders) + 1)]
        with self.path.open("rb") as file:
            while (records := np.fromfile(file, sample.dtype, POINTS_AT_ONCE)).size:
                band_of = borders.searchsorted(_cell_keys(records["points"], self.voxel_size))
                order = band_of.astype(np.min_scalar_type(len(bands))).argsort(kind="stable")
                ends = band_of[order].searchsorted(range(len(bands) + 1))
                for band, (first, end) in zip(bands, pairwise(ends), strict=True):
                    _append(band, records.take(order[first:end]))
        self.path.unlink()
        for band in bands:
            records = np.fromfile(band, sample.dtype)
            band.unlink()
            if records.size:
                yield records


def _are_true_returns(sample: np.ndarray, of: str) -> bool:
    """Each pulse has a last return. And a program that knows of none fills in 1 of 1."""
    number, count = sample[~np.isnan(sample).any(1)].T
    if len(number) < _ENOUGH or (np.mean(number == count) >= _FEWEST_LAST and np.ptp(count)):
        return True
    usual = f"return {np.median(number):.0f} of {np.median(count):.0f}"
    warn(f"{of}: its returns count as missing, since nearly every point is {usual}.")
    return False


def _cell_keys(points: np.ndarray, voxel_size: float) -> np.ndarray:
    return key_of(*cell_of(points[:, :2], voxel_size).T)


def _in_voxel_order(records: np.ndarray, voxel_size: float) -> np.ndarray:
    """By one key of 63 bits, which is several times faster than sorting by each of its parts."""
    points, side = records["points"], VOXELS_A_CELL
    cells, within = np.divmod(voxel_of(points[:, :2], voxel_size), side)
    cell = np.unique(key_of(*cells.T), return_inverse=True)[1]
    heights, height = np.unique(points[:, 2], return_inverse=True)
    keys = ((cell * side + within[:, 1]) * side + within[:, 0]) * len(heights) + height
    spare = min(63 - int(keys.max()).bit_length(), extent.HASH_BITS)
    # Without the hash, the file's order would choose among equal heights.
    tie_break = extent.position_hash(points).view(np.int64) >> extent.HASH_BITS - spare
    return records.take((keys << spare | tie_break).argsort())


def _index(folder: Path, points: np.ndarray, voxel_size: float, before: int, voxels: int) -> int:
    """Index sorted points, which follow `before` others in `voxels` voxels. Count their voxels."""
    starts = np.flatnonzero(_changes(voxel_of(points, voxel_size)))
    keys = _cell_keys(points[starts], voxel_size)
    cell_starts = np.flatnonzero(_changes(keys[:, None]))
    lows = np.minimum.reduceat(points[starts, 2], cell_starts)
    _append(folder / "voxel_starts", starts + before)
    _append(folder / "cell_starts", cell_starts + voxels)
    _append(folder / "cell_keys", keys[cell_starts])
    highs = np.maximum.reduceat(points[:, 2], starts[cell_starts])
    _append(folder / "cell_highs", highs.astype(np.float32))
    _append(folder / "cell_lows", lows.astype(np.float32))
    return len(starts)


def _changes(rows: np.ndarray) -> np.ndarray:
    return np.r_[True, (rows[1:] != rows[:-1]).any(1)]


def _append(path: Path, values: np.ndarray | np.generic) -> None:
    with path.open("ab") as file:
        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def _upright(cloud: Cloud, how: Preprocessing, name: str) -> Cloud:
    """In metres, and z up."""
    require_valid(cloud, how.channel_names, name)
    points, attributes, (across, up) = cloud.points, dict(cloud.attributes), cloud.metres
    require(across and up, f"{name}: {NOT_PROJECTED}. Project it to metres first.")
    if (across, up) != (1, 1):
        points = points * np.array([across, across, up])
    if turns := 2 - "xyz".index(how.up_axis):  # cycling the axes is a rotation
        points = np.roll(points, turns, axis=1)
        if "normal" in attributes:
            attributes["normal"] = np.roll(attributes["normal"], turns, axis=1)
    return replace(cloud, points=points, attributes=attributes)
