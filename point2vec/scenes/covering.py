"""Where to put crops so that every point of a tile lies well inside one."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from point2vec.scenes import crops, grid
from point2vec.scenes.tile import Tile

_WELL_INSIDE = 0.9  # of a crop's radius


class Spot(NamedTuple):
    centre: np.ndarray  # (2,)
    covering: float  # the distance to the farthest point that this crop answers for


def cover(tile: Tile, count: int, overlap: float) -> list[Spot]:
    """Spots for crops of `count` points, from south to north. A point is in about `overlap`."""
    if not tile.point_count:
        return []
    cells = grid.cells_of_keys(tile.array("cell_keys")).astype(np.int32)
    sizes = np.diff(tile.array("cell_starts")).astype(np.int32)
    return sorted(_split(tile, cells, sizes, count, overlap), key=lambda spot: spot.centre[1])


def _split(
    tile: Tile, cells: np.ndarray, sizes: np.ndarray, count: int, overlap: float
) -> Iterator[Spot]:
    """Cut across the longer side, into parts with equally many voxels, until each fits a crop."""
    cell_size = tile.voxel_size * grid.VOXELS_A_CELL
    low, high = cells.min(0), cells.max(0)
    parts = max(round(sizes.sum() * overlap / count), 1)
    if parts == 1 or len(cells) == 1:
        centre = (low.astype(float) + high + 1) / 2 * cell_size
        farthest = np.hypot(*((cells + 0.5) * cell_size - centre).T).max()
        most = crops.reach(tile, count)
        if farthest <= _WELL_INSIDE * crops.surroundings(tile, centre, most).radius_of(count, most):
            yield Spot(centre, farthest + 0.71 * cell_size)
            return
        parts = 2
    along = cells[:, (high - low).argmax()]
    order = along.argsort(kind="stable")
    before = sizes[order].cumsum().searchsorted(sizes.sum() * (parts // 2) / parts)
    for half in np.split(order, [np.clip(before, 1, len(order) - 1)]):
        yield from _split(tile, cells[half], sizes[half], count, overlap)
