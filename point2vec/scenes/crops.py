"""A crop is the voxels nearest to a spot on the ground. The lowest point stands for each.

So it has the same number of points in a forest as on a field, and its size in metres varies.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial import KDTree
from torch import Tensor

from point2vec.cloud import Cloud
from point2vec.data.preprocessing import SCENE_SCALE, turn_y_up
from point2vec.scenes.noise import is_apart
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, cell_of, cells_of_keys, key_of, ranges

# In cells. A morphological opening takes away whatever is narrower, and leaves slopes as they are.
OPENINGS = (3, 9, 21)
MARGIN = max(OPENINGS) + 1  # the cells beyond a point that can bear on its heights
_WELL_INSIDE = 0.9  # of a crop's radius


class Asked(NamedTuple):
    """Points of a crop that are to be given a class."""

    rows: np.ndarray  # (Q,), in the tile
    anchors: np.ndarray  # (Q,): the shown point that stands for each
    weights: np.ndarray  # (Q,): from 1 at the crop's centre down to almost 0 at its rim


class Crop(NamedTuple):
    centre: np.ndarray  # (2,)
    shown: np.ndarray  # (N,): the tile's points that the encoder sees
    voxels: np.ndarray  # (V,): those that it answers for. The rest has a value for each.
    firsts: np.ndarray  # of their points
    ends: np.ndarray
    anchors: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> int:
        """The number of points that it answers for."""
        return int((self.ends - self.firsts).sum())

    def asked(self, places: np.ndarray | None = None) -> Asked:
        """All of those, or the ones at some places among them."""
        places = np.arange(self.size) if places is None else places
        passed = (self.ends - self.firsts).cumsum()
        voxels = passed.searchsorted(places, side="right")
        rows = (self.ends - passed)[voxels] + places
        return Asked(rows, self.anchors[voxels], self.weights[voxels])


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
    cell_size = tile.voxel_size * VOXELS_A_CELL
    low, high = cell_of(np.stack([centre - radius, centre + radius]), tile.voxel_size)
    keys, rows = tile.array("cell_keys"), np.arange(low[1], high[1] + 1)
    index = ranges(*(keys.searchsorted(key_of(x, rows)) for x in (low[0], high[0] + 1)))
    cells = cells_of_keys(keys[index])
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
    cell_size, most = tile.voxel_size * VOXELS_A_CELL, max(reach(tile, count), covering)
    around = surroundings(tile, centre, most + 2 * cell_size)
    enough = count if sparser is None else round(count / sparser.share)
    radius = max(around.radius_of(enough, most), covering) + 1.5 * cell_size
    cells, starts = around.numbers[around.distances <= radius], tile.array("cell_starts")
    voxels = ranges(starts[cells], starts[cells + 1])
    lows = tile.array("cell_lows")[cells].repeat(starts[cells + 1] - starts[cells])
    firsts, ends = tile.array("voxel_starts")[[voxels, voxels + 1]]
    if sparser is not None:
        firsts = sparser.lowest_left(firsts, ends)
        voxels, lows, firsts, ends = (of[firsts < ends] for of in (voxels, lows, firsts, ends))

    points = tile.array("points")[firsts]
    distances = np.hypot(*(points[:, :2] - centre).T)
    order = distances.argsort(kind="stable")
    if (is_above := points[order, 2].astype(np.float32) >= lows[order]).any():
        order = order[is_above]
    shown = order[~is_apart(points[order, 2] / tile.voxel_size)][:count]
    rim = distances[shown[-1]]
    inside = np.flatnonzero(distances <= max(rim, covering))
    anchors = np.full(len(points), -1)
    anchors[shown] = np.arange(len(shown))
    if (others := inside[anchors[inside] < 0]).size:
        anchors[others] = KDTree(points[shown]).query(points[others])[1]
    weights = (1 - (distances / (rim + tile.voxel_size)) ** 2).clip(0) ** 2 + 1e-6
    of_voxels = voxels, firsts, ends, anchors, weights.astype(np.float32)
    repeated = np.arange(count) % len(shown)
    return Crop(centre, firsts[shown][repeated], *(of[inside] for of in of_voxels))


class Sparser(NamedTuple):
    """Makes a crop that of a scan with only a share of the points, among them the point `kept`."""

    share: float
    kept: int
    random: np.random.Generator

    def lowest_left(self, firsts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Each voxel's first point. In one that has none left, it lies beyond the end."""
        lowest = firsts + self.random.geometric(self.share, len(firsts)) - 1
        holds_kept = (firsts <= self.kept) & (self.kept < ends)
        lowest[holds_kept] = lowest[holds_kept].clip(max=self.kept)
        return lowest


def crop_cloud(tile: Tile, rows: np.ndarray, origin: np.ndarray) -> Cloud:
    """Points as the model takes them: from `origin`, in float32, y up and scaled."""
    points = (tile.array("points")[rows] - origin) / (SCENE_SCALE * tile.voxel_size)
    attributes = tile.attributes(rows)
    if "normal" in attributes:
        attributes["normal"] = turn_y_up(attributes["normal"], "z")
    return Cloud(turn_y_up(points.astype(np.float32), "z"), attributes=attributes)


def crop_heights(tile: Tile, crop: Crop) -> Tensor:
    """Those (N, H) of the shown points above the ground, which a crop of a roof could not tell."""
    points, cell_size = tile.array("points")[crop.shown], tile.voxel_size * VOXELS_A_CELL
    radius = np.abs(points[:, :2] - crop.centre).max() + MARGIN * cell_size
    around = surroundings(tile, crop.centre, radius)
    lows = tile.array("cell_lows")[around.numbers]
    metres = heights_above_ground(points, around.cells, lows, tile.voxel_size)
    return torch.from_numpy(metres / (SCENE_SCALE * tile.voxel_size)).float()


def heights_above_ground(
    points: np.ndarray, cells: np.ndarray, lows: np.ndarray, voxel_size: float
) -> np.ndarray:
    """Points (N, 3) -> (N, openings), given the cells (M, 2) around them and their lows (M,)."""
    own = cell_of(points[:, :2], voxel_size)
    corner, end = own.min(0) - MARGIN, own.max(0) + MARGIN + 1
    near = ((cells >= corner) & (cells < end)).all(1)
    raster = np.full(end - corner, np.inf, np.float32)
    raster[*(cells[near] - corner).T] = lows[near]
    third_lowest = ndimage.rank_filter(raster, 2, size=3)  # an echo from underground makes a pit
    raster = np.maximum(raster, third_lowest, where=np.isfinite(third_lowest), out=raster)

    at = (points[:, :2] / (voxel_size * VOXELS_A_CELL) - corner - 0.5).T
    heights = []
    for size in OPENINGS:
        eroded = ndimage.minimum_filter(raster, size)
        eroded[np.isinf(raster)] = -np.inf  # beyond the scan, or a roof at its edge would stay
        ground = ndimage.maximum_filter(eroded, size)
        ground[np.isinf(ground)] = 0  # too far from any point to be read
        heights.append(points[:, 2] - ndimage.map_coordinates(ground, at, order=1))
    return np.stack(heights, axis=1)


# Covering a tile, so that every point lies well inside a crop


class Spot(NamedTuple):
    centre: np.ndarray  # (2,)
    covering: float  # the distance to the farthest point that this crop answers for


def cover(tile: Tile, count: int, overlap: float) -> list[Spot]:
    """Spots for crops of `count` points, from south to north. A point is in about `overlap`."""
    if not tile.point_count:
        return []
    cells = cells_of_keys(tile.array("cell_keys")).astype(np.int32)
    sizes = np.diff(tile.array("cell_starts")).astype(np.int32)
    return sorted(_split(tile, cells, sizes, count, overlap), key=lambda spot: spot.centre[1])


def _split(
    tile: Tile, cells: np.ndarray, sizes: np.ndarray, count: int, overlap: float
) -> Iterator[Spot]:
    """Cut across the longer side, into parts with equally many voxels, until each fits a crop."""
    cell_size = tile.voxel_size * VOXELS_A_CELL
    low, high = cells.min(0), cells.max(0)
    parts = max(round(sizes.sum() * overlap / count), 1)
    if parts == 1 or len(cells) == 1:
        centre = (low.astype(float) + high + 1) / 2 * cell_size
        farthest = np.hypot(*((cells + 0.5) * cell_size - centre).T).max()
        most = reach(tile, count)
        if farthest <= _WELL_INSIDE * surroundings(tile, centre, most).radius_of(count, most):
            yield Spot(centre, farthest + 0.71 * cell_size)
            return
        parts = 2
    along = cells[:, (high - low).argmax()]
    order = along.argsort(kind="stable")
    before = sizes[order].cumsum().searchsorted(sizes.sum() * (parts // 2) / parts)
    for half in np.split(order, [np.clip(before, 1, len(order) - 1)]):
        yield from _split(tile, cells[half], sizes[half], count, overlap)
