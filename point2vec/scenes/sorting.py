"""Builds a `Tile` from a scan of any size, with half a million points in memory at a time."""

import json
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.scenes import extent, orientation
from point2vec.scenes.codes import NOISE
from point2vec.scenes.noise import raise_pits
from point2vec.scenes.reading import Piece, name_of, pieces_of
from point2vec.scenes.spool import Spool, append_to
from point2vec.scenes.threads import in_threads
from point2vec.scenes.tile import (
    DESCRIPTION,
    POINTS_AT_ONCE,
    VOXELS_A_CELL,
    Tile,
    cell_keys,
    cells_of_keys,
    run_starts,
    voxel_of,
)
from point2vec.utils.errors import UserError, require
from point2vec.utils.leftovers import temporary_folder

_OBJECT_CELLS = 4  # the most that a shape in the unit sphere can touch
_OBJECT_POINTS = 100  # the fewest that are taken for an object
_LEVELS = 2**13  # in a voxel; points on one level count as equally high
_MOST_RANKS = 2**21
Context = Callable[[np.ndarray], Iterable[Cloud]]  # the points of other scans around a box (2, 2)


@contextmanager
def temporary_tile(
    scan: Path | Cloud,
    preprocessing: Preprocessing,
    options: ReadOptions,
    hidden: Sequence[int] = NOISE,
    checks_up_axis: bool = False,
    context: Context | None = None,
) -> Iterator[Tile]:
    name = name_of(scan)
    with temporary_folder() as folder:
        try:
            tile = build_tile(
                scan, preprocessing, options, Path(folder), hidden, checks_up_axis, context
            )
        except OSError as error:
            raise UserError(
                f"{name}: cannot be sorted in {folder} ({error.strerror or error}). Set TMPDIR to "
                "a folder with about 100 free bytes for each point."
            ) from error
        require(
            not _is_an_object(tile),
            f"{name}: is under {2 * tile.cell_size:g} m wide, and this is a model "
            "of scenes. If it is a single object, use a model of objects. If not, its unit must be "
            "the metre.",
        )
        try:
            yield tile
        except BaseException as error:
            # The frames hold views of the files, and Windows and NFS cannot delete a mapped file.
            traceback.clear_frames(error.__traceback__)
            raise


def _is_an_object(tile: Tile) -> bool:
    """A scan's edge tile may be as small, but it has few points or lies out on a map."""
    if tile.point_count < _OBJECT_POINTS:
        return False
    keys = tile.array("cell_keys")
    if len(keys) > _OBJECT_CELLS:
        return False
    farthest = abs(cells_of_keys(keys)).max()
    return bool(farthest <= _OBJECT_CELLS)


def build_tile(
    scan: Path | Cloud,
    preprocessing: Preprocessing,
    options: ReadOptions,
    folder: Path,
    hidden: Sequence[int] = NOISE,
    checks_up_axis: bool = False,
    context: Context | None = None,
) -> Tile:
    """Sort a scan into an empty `folder`. Withheld points and `hidden` codes are left out."""
    assert preprocessing.voxel_size is not None
    name = name_of(scan)
    spool = Spool(folder / "unsorted", name, preprocessing.voxel_size, preprocessing.channel_names)
    unit = _read_into(spool, pieces_of(scan, preprocessing, options, hidden), folder)
    if spool.count:
        sample = spool.sample.values["points"]
        if checks_up_axis:  # first, or a northing that is taken for a height would blame the unit
            orientation.require_not_on_its_side(sample, preprocessing.up_axis, name)
        _check_extent(spool, unit)
        if checks_up_axis:
            returns = spool.sampled_channel("returns")
            orientation.require_not_upside_down(sample, preprocessing.up_axis, name, returns)
        if context is not None:
            for cloud in context(spool.box):
                spool.add_context(cloud)
    voxel_count = _write_sorted(spool, folder)

    description = {
        "name": name,
        "voxel_size": spool.voxel_size,
        "point_count": spool.total,
        "row_count": spool.row_count,
        "voxel_count": voxel_count,
        "fingerprint": spool.fingerprint.item(),
        "code_counts": sorted(spool.code_counts.items()),
        "channels": spool.scalings(),
        "unit": unit,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description))
    tile = Tile.open(folder)
    if tile.point_count:
        _lift_lows_over_noise(tile)
        extent.require_true_heights(tile)
    if spool.context_count:
        return replace(tile, own_box=spool.box)
    return tile


def _read_into(spool: Spool, pieces: Iterable[Piece], folder: Path) -> str | None:
    """Spool the scan's points, and write its codes to the folder. Return the scan's unit."""
    codes_path = folder / "file_codes"
    codes_path.touch()

    def store(piece: Piece) -> str | None:
        if piece.finite is not None:
            append_to(folder / "finite", piece.finite)
        append_to(codes_path, piece.codes)
        spool.add(piece.cloud, piece.is_hidden)
        return piece.cloud.unit

    units = list(in_threads(store, pieces, max_threads=1, backlog=1))  # while the next is read
    return units[-1] if units else None


def _check_extent(spool: Spool, unit: str | None) -> None:
    """Refuse a scan that cannot be in metres, and widen the voxels of a very sparse one."""
    sample = spool.sample.values["points"]
    density = extent.density_of(sample, spool.sample.stride)
    if unit is None:
        oddity = extent.why_not_metres(sample, density, spool.voxel_size)
        require(
            oddity is None,
            f"{spool.name}: states no unit, and does not seem to be in metres: it {oddity}. Give "
            "--unit m, ft, cm or mm (in `fit`, --data.unit; in Python, unit=). If it is in "
            "degrees, project it first. If it is a single object, use a model of objects.",
        )
    if density:
        spacing = density**-0.5
        if spacing > extent.SPARSEST * spool.voxel_size:  # each point would be a crop by itself
            spool.voxel_size = 2 * spacing / extent.SPARSEST


# Sorting


def _write_sorted(spool: Spool, folder: Path) -> int:
    """Write the tile's arrays, one band at a time. Return the number of voxels."""
    point_count = 0
    voxel_count = 0
    sort = partial(_sorted_arrays, voxel_size=spool.voxel_size)
    for arrays in in_threads(sort, spool.in_bands(), max_threads=2, backlog=1):
        arrays["voxel_starts"] += point_count
        arrays["cell_starts"] += voxel_count
        for name, values in arrays.items():
            append_to(folder / name, values)
        point_count += len(arrays["points"])
        voxel_count += len(arrays["voxel_starts"])
    append_to(folder / "voxel_starts", np.int64(point_count))
    append_to(folder / "cell_starts", np.int64(voxel_count))
    return voxel_count


def _sorted_arrays(records: np.ndarray, voxel_size: float) -> dict[str, np.ndarray]:
    """One band's part of each of the tile's arrays."""
    records = records.take(voxel_order(records["points"], voxel_size))
    arrays = {}
    for name in records.dtype.names or ():
        arrays[name] = np.ascontiguousarray(records[name])
    return arrays | _index(arrays["points"], voxel_size)


def voxel_order(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """Sort by one key of 63 bits, which is several times faster than by each of its parts."""
    keys = _voxel_keys(points[:, :2], voxel_size)
    levels = np.floor(points[:, 2] / voxel_size * _LEVELS)
    height_ranks = _ranks(levels.astype(np.int64))
    keys *= height_ranks.max() + 1
    keys += height_ranks

    # Fill the spare bits with a hash, or the file's order would choose among equal heights.
    used_bits = int(keys.max()).bit_length()
    spare_bits = min(63 - used_bits, extent.HASH_BITS)
    hashes = extent.position_hash(points).view(np.int64)
    hashes >>= extent.HASH_BITS - spare_bits
    keys <<= spare_bits
    keys |= hashes
    return keys.argsort()


def _voxel_keys(xy: np.ndarray, voxel_size: float) -> np.ndarray:
    """Small numbers that sort columns of voxels by their cell, and row by row within the cell."""
    x = voxel_of(xy[:, 0], voxel_size)
    y = voxel_of(xy[:, 1], voxel_size)
    columns = x // VOXELS_A_CELL
    rows = y // VOXELS_A_CELL
    x -= columns * VOXELS_A_CELL
    y -= rows * VOXELS_A_CELL
    cell_ranks = _ranks(rows * (np.ptp(columns) + 1) + columns)
    row_ranks = cell_ranks * VOXELS_A_CELL + y
    return row_ranks * VOXELS_A_CELL + x


def _ranks(numbers: np.ndarray) -> np.ndarray:
    """Small numbers from 0 in the same order. Only those that lie far apart need sorting."""
    if np.ptp(numbers) < _MOST_RANKS:
        return numbers - numbers.min()
    _, ranks = np.unique(numbers, return_inverse=True)
    return ranks


def _index(points: np.ndarray, voxel_size: float) -> dict[str, np.ndarray]:
    """The voxels and cells of one band's sorted points."""
    voxel_starts = run_starts(voxel_of(points, voxel_size))
    keys = cell_keys(points.take(voxel_starts, 0), voxel_size)
    cell_starts = run_starts(keys[:, None])
    z = points[:, 2]
    lows = np.minimum.reduceat(z[voxel_starts], cell_starts)
    highs = np.maximum.reduceat(z, voxel_starts[cell_starts])
    return {
        "voxel_starts": voxel_starts,
        "cell_starts": cell_starts,
        "cell_keys": keys[cell_starts],
        "cell_lows": lows.astype(np.float32),
        "cell_highs": highs.astype(np.float32),
    }


def _lift_lows_over_noise(tile: Tile) -> None:
    path = tile.folder / "cell_lows"
    lows = np.fromfile(path, np.float32)
    cell_starts = tile.array("cell_starts")
    starts = tile.array("voxel_starts")[cell_starts]  # each cell's first point

    # Map the points anew for each run of cells, so that their pages do not pile up.
    piece_starts = range(0, tile.point_count, 4 * POINTS_AT_ONCE)
    borders = np.unique(starts.searchsorted(piece_starts)).tolist()
    borders.append(len(lows))
    for first, end in pairwise(borders):
        keys = tile.array("cell_keys")
        heights = tile.array("points")[:, 2]
        raise_pits(keys, lows, starts, heights, tile.voxel_size, first, end)
    lows.tofile(path)
