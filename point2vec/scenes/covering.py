"""Where to cut crops, so that every point of a tile lies well inside at least one of them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from point2vec.scenes.crops import WIDEST_BLOCK, Crop, Shape, cut, reach, surroundings
from point2vec.scenes.tile import Tile, cells_of_keys

_WELL_INSIDE = 0.9  # of a crop's radius
_OVERLAP = 2.5  # how many round crops a point is in
_FULLEST_BLOCK = 0.86  # the fraction of a crop's voxels that it predicts; the rest is a margin


class Spot(NamedTuple):
    """The place of one crop."""

    centre: np.ndarray  # (2,)
    covering: float  # the distance to the farthest point that this crop predicts
    shape: Shape = None
    cells: np.ndarray | None = None  # for a block, the sorted numbers of the cells that it predicts

    def cut(self, tile: Tile, count: int) -> Crop:
        crop = cut(tile, self.centre, count, self.covering, shape=self.shape)
        if self.cells is None:
            return crop
        cells = tile.cells_of(crop.voxels)
        is_in_block = np.isin(cells, self.cells)
        return crop.select(is_in_block)


def cover(tile: Tile, count: int, in_blocks: bool = False) -> list[Spot]:
    """Spots for crops of `count` points: discs that overlap, or blocks that lie side by side."""
    if not tile.point_count:
        return []
    cells = cells_of_keys(tile.array("cell_keys"))
    cells = cells.astype(np.int32)
    voxel_counts = np.diff(tile.array("cell_starts"))
    voxel_counts = voxel_counts.astype(np.int32)
    if in_blocks:
        numbers = np.arange(len(cells))
        return list(_blocks(tile, cells, numbers, voxel_counts, count))
    discs = _discs(tile, cells, voxel_counts, count)
    return sorted(discs, key=lambda spot: spot.centre[1])  # in the order of the rows on disk


def _discs(tile: Tile, cells: np.ndarray, voxel_counts: np.ndarray, count: int) -> Iterator[Spot]:
    """Halve the cells (M, 2) again and again, until each part lies well inside one disc."""
    parts = round(voxel_counts.sum() * _OVERLAP / count)
    if parts <= 1 or len(cells) == 1:
        spot = _disc_around(tile, cells, count)
        if spot is not None:
            yield spot
            return
        parts = 2
    for half in _halves(cells, voxel_counts, parts):
        yield from _discs(tile, cells[half], voxel_counts[half], count)


def _disc_around(tile: Tile, cells: np.ndarray, count: int) -> Spot | None:
    """The spot in the middle of the cells, if a crop there has all of them well inside it."""
    cell_size = tile.cell_size
    low = cells.min(0).astype(float)
    end = cells.max(0) + 1
    centre = (low + end) / 2 * cell_size
    middles = (cells + 0.5) * cell_size
    x, y = (middles - centre).T
    farthest = np.hypot(x, y).max()

    max_radius = reach(tile, count)
    around = surroundings(tile, centre, max_radius)
    radius = around.radius_of(count, max_radius)
    if farthest > _WELL_INSIDE * radius:
        return None
    half_diagonal = 0.71 * cell_size
    return Spot(centre, farthest + half_diagonal)


def _blocks(
    tile: Tile, cells: np.ndarray, numbers: np.ndarray, voxel_counts: np.ndarray, count: int
) -> Iterator[Spot]:
    """Halve the cells (M, 2) again and again, until each part fits into one rectangular crop."""
    low = cells.min(0).astype(np.int64)
    end = cells.max(0) + 1
    sides = end - low
    capacity = _FULLEST_BLOCK * count
    parts = math.ceil(voxel_counts.sum() / capacity)
    fits = parts == 1 and sides.max() <= WIDEST_BLOCK
    if fits or len(cells) == 1:
        centre = (low + end) / 2 * tile.cell_size
        half_sides = sides / 2 * tile.cell_size
        shorter = half_sides.min()
        shape = half_sides - shorter
        yield Spot(centre, shorter + 1e-6, shape, np.sort(numbers))
        return
    # A little to spare, or uneven halves would each need one more cut.
    parts = math.ceil(1.03 * parts - 0.9)
    parts = max(2, parts)
    for half in _halves(cells, voxel_counts, parts):
        yield from _blocks(tile, cells[half], numbers[half], voxel_counts[half], count)


def _halves(cells: np.ndarray, voxel_counts: np.ndarray, parts: int) -> list[np.ndarray]:
    """Cut across the longer side, on the way to `parts` parts with equally many voxels."""
    longer_axis = np.ptp(cells, axis=0).argmax()
    order = cells[:, longer_axis].argsort(kind="stable")
    totals = voxel_counts[order].cumsum()
    first_parts = parts // 2
    first_voxels = totals[-1] * first_parts / parts
    border = totals.searchsorted(first_voxels)
    border = np.clip(border, 1, len(order) - 1)
    return np.split(order, [border])
