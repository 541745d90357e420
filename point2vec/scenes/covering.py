"""Where to cut crops, so that every point of a tile lies well inside at least one of them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from point2vec.scenes.crops import WIDEST_BLOCK, Crop, Shape, cut, reach, surroundings
from point2vec.scenes.tile import Tile, cells_of_keys, key_of, run_starts

_WELL_INSIDE = 0.9  # of a crop's radius
_OVERLAP = 2.5  # how many round crops a point is in
_FULLEST_BLOCK = 0.86  # the fraction of a crop's voxels that it predicts; the rest is a margin
# Crops are laid out in squares of this many cells, which lie alike in all scans. So a point gets
# the same crop wherever its survey was cut into tiles.
SQUARE_CELLS = 36


class Spot(NamedTuple):
    """The place of one crop."""

    centre: np.ndarray  # (2,)
    covering: float  # the distance to the farthest point that this crop predicts
    shape: Shape = None
    cells: np.ndarray | None = None  # for a block, the sorted numbers of the cells that it predicts

    @property
    def is_block(self) -> bool:
        return self.cells is not None

    def cut(self, tile: Tile, count: int) -> Crop:
        crop = cut(tile, self.centre, count, self.covering, shape=self.shape)
        if self.cells is None:
            return crop
        cells = tile.cells_of(crop.voxels)
        is_in_block = np.isin(cells, self.cells)
        crop = crop.select(is_in_block)
        return crop._replace(weights=np.ones_like(crop.weights))  # no other crop has a say


def cover(tile: Tile, count: int, in_blocks: bool = False) -> list[Spot]:
    """Spots for crops of `count` points: discs that overlap, or blocks that lie side by side."""
    if not tile.point_count:
        return []
    cells = cells_of_keys(tile.array("cell_keys"))
    cells = cells.astype(np.int32)
    voxel_counts = np.diff(tile.array("cell_starts"))
    voxel_counts = voxel_counts.astype(np.int32)
    spots: list[Spot] = []
    if in_blocks:
        for numbers in _in_squares(cells):
            spots += _blocks(tile, cells[numbers], numbers, voxel_counts[numbers], count)
    else:
        spots += _discs(tile, cells, voxel_counts, count)
        spots.sort(key=lambda spot: spot.centre[1])  # in the order of the rows on disk
    return [spot for spot in spots if _reaches_own_points(tile, spot, count)]


def _in_squares(cells: np.ndarray) -> list[np.ndarray]:
    """The numbers of the cells (M, 2) in each square. A scan that fits into one is not cut."""
    if np.ptp(cells, axis=0).max() < SQUARE_CELLS:
        return [np.arange(len(cells))]
    columns, rows = (cells // SQUARE_CELLS).astype(np.int64).T
    keys = key_of(columns, rows)
    order = keys.argsort(kind="stable")
    return np.split(order, run_starts(keys[order, None])[1:])


def _reaches_own_points(tile: Tile, spot: Spot, count: int) -> bool:
    if tile.own_box is None:
        return True
    half_sides = reach(tile, count) if spot.shape is None else spot.covering + spot.shape
    low, high = tile.own_box
    gaps = np.maximum(low - spot.centre, spot.centre - high)
    return bool((gaps <= half_sides).all())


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
