"""A crop is the voxels nearest to a spot on the ground. The lowest point stands for each.

So it has the same number of points in a forest as on a field, and its size in metres varies.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from point2vec.cloud import Cloud
from point2vec.data.preprocessing import SCENE_SCALE, turn_y_up
from point2vec.scenes.noise import is_apart
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, cell_of, cells_of_keys, key_of, ranges

_WELL_INSIDE = 0.9  # of a crop's radius
_OVERLAP = 2.5  # how many round crops a point is in
_FULLEST_BLOCK = 0.86  # the share of a crop that it answers for; the rest is a margin
_WIDEST_BLOCK, _MARGIN = 30, 4  # in cells, so that the crop lies well within its map
SQUARE = np.zeros(2)


class Queries(NamedTuple):
    """Points of a crop that are to be given a class."""

    rows: np.ndarray  # (Q,), in the tile
    anchors: np.ndarray  # (Q,): the shown point that stands for each
    weights: np.ndarray  # (Q,): from 1 at the crop's centre down to almost 0 at its rim


class Crop(NamedTuple):
    centre: np.ndarray  # (2,)
    shown: np.ndarray  # (N,): the tile's points that the encoder sees
    is_thinned: bool
    voxels: np.ndarray  # (V,): those that it answers for. The rest has a value for each.
    firsts: np.ndarray  # of their points
    ends: np.ndarray
    anchors: np.ndarray
    weights: np.ndarray

    @property
    def size(self) -> int:
        """The number of points that it answers for."""
        return int((self.ends - self.firsts).sum())

    def asked(self, places: np.ndarray | None = None) -> Queries:
        """All of those, or the ones at some places among them."""
        places = np.arange(self.size) if places is None else places
        passed = (self.ends - self.firsts).cumsum()
        voxels = passed.searchsorted(places, side="right")
        rows = (self.ends - passed)[voxels] + places
        return Queries(rows, self.anchors[voxels], self.weights[voxels])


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


def cells_within(tile: Tile, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers (M,) and the places (M, 2) of the tile's cells from one corner to another."""
    keys, rows = tile.array("cell_keys"), np.arange(low[1], high[1] + 1)
    numbers = ranges(*(keys.searchsorted(key_of(x, rows)) for x in (low[0], high[0] + 1)))
    return numbers, cells_of_keys(keys[numbers])


def distances_of(offsets: np.ndarray, shape: np.ndarray | None) -> np.ndarray:
    """Those of offsets (N, 2) from a crop's centre. Its `shape` is None for a disc.

    For a rectangle, it is how much longer each half side is than the shorter one.
    """
    if shape is None:
        return np.hypot(*offsets.T)
    return np.maximum(*(np.abs(offsets) - shape).T)


def surroundings(
    tile: Tile, centre: np.ndarray, radius: float, shape: np.ndarray | None = None
) -> Surroundings:
    cell_size, half = tile.voxel_size * VOXELS_A_CELL, radius + (0 if shape is None else shape)
    corners = cell_of(np.stack([centre - half, centre + half]), tile.voxel_size)
    index, cells = cells_within(tile, *corners)
    distances = distances_of((cells + 0.5) * cell_size - centre, shape)
    order, starts = distances.argsort(), tile.array("cell_starts")
    index = index[order]
    return Surroundings(index, cells[order], distances[order], starts[index + 1] - starts[index])


def cut(
    tile: Tile,
    centre: np.ndarray,
    count: int,
    covering: float = 0.0,
    sparser: "Sparser | None" = None,
    shape: np.ndarray | None = None,
) -> Crop:
    """Show `count` points, and ask about at least those that lie within `covering` metres."""
    cell_size, most = tile.voxel_size * VOXELS_A_CELL, max(reach(tile, count), covering)
    if shape is not None:
        most = max(min(most, (_WIDEST_BLOCK / 2 + _MARGIN) * cell_size - shape.max()), covering)
    around = surroundings(tile, centre, most + 2 * cell_size, shape)
    enough = count if sparser is None else round(count / sparser.share)
    margin = (1.5 if shape is None else 1) * cell_size
    radius = max(around.radius_of(enough, most), covering) + margin
    cells, starts = around.numbers[around.distances <= radius], tile.array("cell_starts")
    voxels = ranges(starts[cells], starts[cells + 1])
    lows = tile.array("cell_lows")[cells].repeat(starts[cells + 1] - starts[cells])
    firsts, ends = tile.array("voxel_starts")[[voxels, voxels + 1]]
    if sparser is not None:
        firsts = sparser.lowest_left(firsts, ends)
        voxels, lows, firsts, ends = (of[firsts < ends] for of in (voxels, lows, firsts, ends))

    points = tile.array("points")[firsts]
    distances = distances_of(points[:, :2] - centre, shape)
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
    weights = (1 - (distances.clip(0) / (rim + tile.voxel_size)) ** 2).clip(0) ** 2 + 1e-6
    of_voxels = voxels, firsts, ends, anchors, weights.astype(np.float32)
    repeated = np.resize(firsts[shown], count)
    return Crop(centre, repeated, sparser is not None, *(of[inside] for of in of_voxels))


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


# Covering a tile, so that every point lies well inside a crop


class Spot(NamedTuple):
    centre: np.ndarray  # (2,)
    covering: float  # the distance to the farthest point that this crop answers for
    shape: np.ndarray | None = None
    cells: np.ndarray | None = None  # of a block: the sorted numbers of those that it answers for

    def cut(self, tile: Tile, count: int) -> Crop:
        crop = cut(tile, self.centre, count, self.covering, shape=self.shape)
        if self.cells is None:
            return crop
        cells = tile.array("cell_starts").searchsorted(crop.voxels, side="right") - 1
        is_own = np.isin(cells, self.cells)
        return Crop(*crop[:3], *(of[is_own] for of in crop[3:]))


def cover(tile: Tile, count: int, in_blocks: bool = False) -> list[Spot]:
    """Spots for crops of `count` points: discs that overlap, or blocks that lie side by side."""
    if not tile.point_count:
        return []
    cells = cells_of_keys(tile.array("cell_keys")).astype(np.int32)
    sizes = np.diff(tile.array("cell_starts")).astype(np.int32)
    if in_blocks:
        return list(_blocks(tile, np.c_[cells, np.arange(len(cells))], sizes, count))
    return sorted(_discs(tile, cells, sizes, count), key=lambda spot: spot.centre[1])


def _discs(tile: Tile, cells: np.ndarray, sizes: np.ndarray, count: int) -> Iterator[Spot]:
    cell_size = tile.voxel_size * VOXELS_A_CELL
    parts = max(round(sizes.sum() * _OVERLAP / count), 1)
    if parts == 1 or len(cells) == 1:
        centre = (cells.min(0).astype(float) + cells.max(0) + 1) / 2 * cell_size
        farthest = np.hypot(*((cells + 0.5) * cell_size - centre).T).max()
        most = reach(tile, count)
        if farthest <= _WELL_INSIDE * surroundings(tile, centre, most).radius_of(count, most):
            yield Spot(centre, farthest + 0.71 * cell_size)
            return
        parts = 2
    for half in _halves(cells, sizes, parts):
        yield from _discs(tile, cells[half], sizes[half], count)


def _blocks(tile: Tile, cells: np.ndarray, sizes: np.ndarray, count: int) -> Iterator[Spot]:
    """`cells` (M, 3) have their numbers in the last column."""
    low, end = cells[:, :2].min(0), cells[:, :2].max(0) + 1
    parts = math.ceil(sizes.sum() / (_FULLEST_BLOCK * count))
    if len(cells) == 1 or (parts == 1 and max(end - low) <= _WIDEST_BLOCK):
        centre, half = np.array([low + end, end - low]) / 2 * tile.voxel_size * VOXELS_A_CELL
        yield Spot(centre, half.min() + 1e-6, half - half.min(), np.sort(cells[:, 2]))
        return
    # A little to spare, or uneven halves would each need one more cut.
    for side in _halves(cells[:, :2], sizes, max(2, math.ceil(1.03 * parts - 0.9))):
        yield from _blocks(tile, cells[side], sizes[side], count)


def _halves(cells: np.ndarray, sizes: np.ndarray, parts: int) -> list[np.ndarray]:
    """Cut across the longer side, on the way to `parts` with equally many voxels."""
    order = cells[:, np.ptp(cells, axis=0).argmax()].argsort(kind="stable")
    before = sizes[order].cumsum().searchsorted(sizes.sum() * (parts // 2) / parts)
    return np.split(order, [np.clip(before, 1, len(order) - 1)])
