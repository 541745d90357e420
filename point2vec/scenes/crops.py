"""A crop is the voxels nearest to a spot on the ground. The lowest point stands for each.

So it has the same number of points in a forest as on a field, and its size in metres varies.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from point2vec.scenes import grid, terrain
from point2vec.scenes.tile import Tile

# In voxels. Points that a gap above or below sets apart are noise if they are few or far off.
_GAP, _FEWEST, _FARTHEST = 10, 8, 200


class Crop(NamedTuple):
    centre: np.ndarray  # (2,)
    shown: np.ndarray  # (N,): the tile's points that the encoder sees
    asked: np.ndarray  # (Q,): all of its points within the crop, which are given a class
    anchors: np.ndarray  # (Q,): the shown point that stands for each of those
    weights: np.ndarray  # (Q,): from 1 at the centre down to almost 0 at the rim


class Surroundings(NamedTuple):
    """The cells around a spot, nearest first."""

    numbers: np.ndarray  # among the tile's cells
    cells: np.ndarray  # (M, 2)
    distances: np.ndarray  # of their middles, in metres
    voxel_counts: np.ndarray

    def radius_of(self, count: int, most: float) -> float:
        """About how far out the nearest `count` voxels lie."""
        enough = self.voxel_counts.cumsum().searchsorted(count)
        return min(self.distances[enough], most) if enough < len(self.numbers) else most


def reach(tile: Tile, count: int) -> float:
    """A crop's largest radius, which it has where a sixth of the ground's voxels are filled."""
    return 1.4 * count**0.5 * tile.voxel_size


def surroundings(tile: Tile, centre: np.ndarray, radius: float) -> Surroundings:
    cell_size = tile.voxel_size * grid.VOXELS_A_CELL
    low, high = grid.cell_of(np.stack([centre - radius, centre + radius]), tile.voxel_size)
    keys, rows = tile.array("cell_keys"), np.arange(low[1], high[1] + 1)
    index = grid.ranges(*(keys.searchsorted(grid.key_of(x, rows)) for x in (low[0], high[0] + 1)))
    cells = grid.cells_of_keys(keys[index])
    distances = np.hypot(*((cells + 0.5) * cell_size - centre).T)
    order, starts = distances.argsort(), tile.array("cell_starts")
    index = index[order]
    return Surroundings(index, cells[order], distances[order], starts[index + 1] - starts[index])


def cut(
    tile: Tile,
    centre: np.ndarray,
    count: int,
    covering: float = 0.0,
    sparser: "Sparser | None" = None,
) -> Crop:
    """Show `count` points, and ask about at least those that lie within `covering` metres."""
    cell_size, most = tile.voxel_size * grid.VOXELS_A_CELL, max(reach(tile, count), covering)
    around = surroundings(tile, centre, most + 2 * cell_size)
    enough = count if sparser is None else round(count / sparser.share)
    radius = max(around.radius_of(enough, most), covering) + 1.5 * cell_size
    cells, starts = around.numbers[around.distances <= radius], tile.array("cell_starts")
    voxels, starts = grid.ranges(starts[cells], starts[cells + 1]), tile.array("voxel_starts")
    firsts, ends = starts[voxels], starts[voxels + 1]
    if sparser is not None:
        firsts, ends = sparser.apply(firsts, ends)

    points = tile.array("points")[firsts]
    distances = np.hypot(*(points[:, :2] - centre).T)
    order = distances.argsort(kind="stable")
    shown = order[~_is_noise(points[order, 2] / tile.voxel_size)][:count]
    rim = distances[shown[-1]]
    inside = np.flatnonzero(distances <= max(rim, covering))
    anchors = np.full(len(points), -1)
    anchors[shown] = np.arange(len(shown))
    if (others := inside[anchors[inside] < 0]).size:
        anchors[others] = KDTree(points[shown]).query(points[others])[1]
    weights = (1 - (distances[inside] / (rim + tile.voxel_size)) ** 2).clip(0) ** 2 + 1e-6

    repeated, sizes = np.arange(count) % len(shown), (ends - firsts)[inside]
    return Crop(
        centre,
        firsts[shown][repeated],
        grid.ranges(firsts[inside], ends[inside]),
        anchors[inside].repeat(sizes),
        weights.astype(np.float32).repeat(sizes),
    )


def heights(tile: Tile, crop: Crop) -> np.ndarray:
    """Those (N, H) of the shown points above the ground, in metres."""
    points, cell_size = tile.array("points")[crop.shown], tile.voxel_size * grid.VOXELS_A_CELL
    radius = np.abs(points[:, :2] - crop.centre).max() + terrain.MARGIN * cell_size
    around = surroundings(tile, crop.centre, radius)
    lows = tile.array("cell_lows")[around.numbers]
    return terrain.heights_above_ground(points, around.cells, lows, tile.voxel_size)


def _is_noise(heights: np.ndarray) -> np.ndarray:
    """Heights (N,) are in voxels. They fall into layers, of which the fullest is the scene."""
    order = heights.argsort()
    ascending = heights[order]
    layer = np.r_[0, np.diff(ascending) > _GAP].cumsum()
    sizes = np.bincount(layer)
    main = ascending[layer == sizes.argmax()]
    is_far = (ascending < main[0] - _FARTHEST) | (ascending > main[-1] + _FARTHEST)
    is_noise = np.empty(len(heights), bool)
    is_noise[order] = is_far | (sizes[layer] < min(_FEWEST, sizes.max()))
    return is_noise


class Sparser(NamedTuple):
    """Makes a crop that of a scan with only a share of the points, among them the point `kept`."""

    share: float
    kept: int
    random: np.random.Generator

    def apply(self, firsts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lowest = firsts + self.random.geometric(self.share, len(firsts)) - 1
        holds_kept = (firsts <= self.kept) & (self.kept < ends)
        lowest[holds_kept] = lowest[holds_kept].clip(max=self.kept)
        return lowest[lowest < ends], ends[lowest < ends]
