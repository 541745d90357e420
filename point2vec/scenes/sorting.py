"""Builds a `Tile` from a scan of any size, with a million points or so in memory at a time."""

import json
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from point2vec.cloud import NOT_PROJECTED, UNLABELLED, Cloud
from point2vec.data.preprocessing import Preprocessing, require_valid
from point2vec.formats import ReadOptions, read_scan, with_labels
from point2vec.formats.base import UNITS
from point2vec.scenes import extent, orientation
from point2vec.scenes.codes import NOISE
from point2vec.scenes.noise import raise_pits
from point2vec.scenes.spool import Spool, append_to
from point2vec.scenes.tile import (
    DESCRIPTION,
    POINTS_AT_ONCE,
    VOXELS_A_CELL,
    Tile,
    cell_keys,
    cells_of_keys,
    key_of,
    voxel_of,
)
from point2vec.utils.errors import UserError, require
from point2vec.utils.leftovers import temporary_folder

_OBJECT_CELLS = 4  # the most that a shape in the unit sphere can touch
_OBJECT_POINTS = 100  # the fewest that are taken for an object


@contextmanager
def temporary_tile(
    scan: Path | Cloud,
    preprocessing: Preprocessing,
    options: ReadOptions,
    hidden: Sequence[int] = NOISE,
    checks_up_axis: bool = False,
) -> Iterator[Tile]:
    name = _name_of(scan)
    with temporary_folder() as folder:
        try:
            tile = build_tile(scan, preprocessing, options, Path(folder), hidden, checks_up_axis)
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


def _name_of(scan: Path | Cloud) -> str:
    return "cloud" if isinstance(scan, Cloud) else str(scan)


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
) -> Tile:
    """Sort a scan into an empty `folder`. Withheld points and `hidden` codes are left out."""
    assert preprocessing.voxel_size is not None
    name = _name_of(scan)
    spool = Spool(folder / "unsorted", name, preprocessing.voxel_size, preprocessing.channel_names)
    unit = _read_into(spool, scan, preprocessing, options, folder, hidden)
    if spool.count:
        sample = spool.sample.values["points"]
        if checks_up_axis:  # first, or a northing that is taken for a height would blame the unit
            orientation.require_not_on_its_side(sample, preprocessing.up_axis, name)
        _check_extent(spool, unit)
        if checks_up_axis:
            returns = spool.sampled_channel("returns")
            orientation.require_not_upside_down(sample, preprocessing.up_axis, name, returns)
    voxel_count = _write_sorted(spool, folder)

    description = {
        "name": name,
        "voxel_size": spool.voxel_size,
        "point_count": spool.count,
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
    return tile


# Reading


def _read_into(
    spool: Spool,
    scan: Path | Cloud,
    preprocessing: Preprocessing,
    options: ReadOptions,
    folder: Path,
    hidden: Sequence[int],
) -> str | None:
    """Spool the scan's points, and write its codes to the folder. Return the scan's unit."""
    codes_path = folder / "file_codes"
    codes_path.touch()
    unit = None
    for block in _blocks_of(scan, options):
        unit = block.unit
        block = _upright(block, preprocessing, spool.name)
        if block.finite is not None:  # only a file that is read in one block has such rows
            append_to(folder / "finite", block.finite)
        for start in range(0, len(block.points), POINTS_AT_ONCE):
            piece = block.take(slice(start, start + POINTS_AT_ONCE))
            codes = _classification(piece, options)
            append_to(codes_path, codes)
            is_withheld = piece.attributes.get("withheld", 0) == 1
            is_hidden = np.isin(codes, hidden) | is_withheld
            spool.add(piece, is_hidden)
    return unit


def _blocks_of(scan: Path | Cloud, options: ReadOptions) -> Iterable[Cloud]:
    if isinstance(scan, Cloud):
        return [_with_unit(scan, options)]
    return read_scan(scan, options)


def _with_unit(cloud: Cloud, options: ReadOptions) -> Cloud:
    if options.unit is None:
        return cloud
    require(cloud.unit is None, f"cloud: is in {cloud.unit}, as it says itself. Leave `unit` out.")
    name, metres = UNITS[options.unit]
    return replace(cloud, unit=name, metres=(metres, metres))


def _upright(cloud: Cloud, preprocessing: Preprocessing, name: str) -> Cloud:
    """The cloud in metres, and z up."""
    require_valid(cloud, preprocessing.channel_names, name)
    horizontal, vertical = cloud.metres
    require(horizontal and vertical, f"{name}: {NOT_PROJECTED}. Project it to metres first.")
    points = cloud.points
    if horizontal != 1 or vertical != 1:
        scales = np.array([horizontal, horizontal, vertical])
        points = points * scales

    attributes = dict(cloud.attributes)
    shift = 2 - "xyz".index(preprocessing.up_axis)  # cycling the axes is a rotation
    if shift:
        points = np.roll(points, shift, axis=1)
        if "normal" in attributes:
            attributes["normal"] = np.roll(attributes["normal"], shift, axis=1)
    return replace(cloud, points=points, attributes=attributes)


def _classification(cloud: Cloud, options: ReadOptions) -> np.ndarray:
    """The scan's own class codes, even if another column holds the labels for training."""
    label_column = str(options.label_column).lower()
    if label_column != "classification":
        unlabelled = replace(cloud, parts=None)
        cloud = with_labels(unlabelled, None)
    if cloud.parts is None:
        return np.full(len(cloud.points), UNLABELLED, np.int32)
    return cloud.parts.astype(np.int32)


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
    for records in spool.in_bands():
        records = _in_voxel_order(records, spool.voxel_size)
        for name in records.dtype.names or ():
            append_to(folder / name, records[name])
        voxel_count += _index(folder, records["points"], spool.voxel_size, point_count, voxel_count)
        point_count += len(records)
    append_to(folder / "voxel_starts", np.int64(point_count))
    append_to(folder / "cell_starts", np.int64(voxel_count))
    return voxel_count


def _in_voxel_order(records: np.ndarray, voxel_size: float) -> np.ndarray:
    """Sort by one key of 63 bits, which is several times faster than by each of its parts."""
    points = records["points"]
    keys = _voxel_keys(points[:, :2], voxel_size)
    heights, height_ranks = np.unique(points[:, 2], return_inverse=True)
    keys *= len(heights)
    keys += height_ranks

    # Fill the spare bits with a hash, or the file's order would choose among equal heights.
    used_bits = int(keys.max()).bit_length()
    spare_bits = min(63 - used_bits, extent.HASH_BITS)
    hashes = extent.position_hash(points).view(np.int64)
    hashes >>= extent.HASH_BITS - spare_bits
    keys <<= spare_bits
    keys |= hashes
    return records.take(keys.argsort())


def _voxel_keys(xy: np.ndarray, voxel_size: float) -> np.ndarray:
    """Small numbers that sort columns of voxels by their cell, and row by row within the cell."""
    cells, within = np.divmod(voxel_of(xy, voxel_size), VOXELS_A_CELL)
    columns, rows = cells.T
    _, cell_ranks = np.unique(key_of(columns, rows), return_inverse=True)
    x, y = within.T
    row_ranks = cell_ranks * VOXELS_A_CELL + y
    return row_ranks * VOXELS_A_CELL + x


def _index(
    folder: Path, points: np.ndarray, voxel_size: float, points_before: int, voxels_before: int
) -> int:
    """Append the index of one band's sorted points. Return the number of its voxels."""
    voxel_starts = _run_starts(voxel_of(points, voxel_size))
    keys = cell_keys(points[voxel_starts], voxel_size)
    cell_starts = _run_starts(keys[:, None])
    append_to(folder / "voxel_starts", voxel_starts + points_before)
    append_to(folder / "cell_starts", cell_starts + voxels_before)
    append_to(folder / "cell_keys", keys[cell_starts])

    z = points[:, 2]
    lows = np.minimum.reduceat(z[voxel_starts], cell_starts)
    highs = np.maximum.reduceat(z, voxel_starts[cell_starts])
    append_to(folder / "cell_lows", lows.astype(np.float32))
    append_to(folder / "cell_highs", highs.astype(np.float32))
    return len(voxel_starts)


def _run_starts(rows: np.ndarray) -> np.ndarray:
    """The indices at which each run of equal rows starts."""
    differs = (rows[1:] != rows[:-1]).any(1)
    return np.flatnonzero(np.r_[True, differs])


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
