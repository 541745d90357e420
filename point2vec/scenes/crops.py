"""A crop is the voxels nearest to a spot on the ground. The lowest point stands for each.

So it has the same number of points in a forest as on a field, and its size in metres varies.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from point2vec.cloud import Cloud
from point2vec.data.preprocessing import SCENE_SCALE, turn_y_up
from point2vec.scenes.noise import is_apart
from point2vec.scenes.tile import Tile, cell_of, cells_of_keys, key_of, ranges

# In cells, so that a rectangular crop lies well within its map
WIDEST_BLOCK = 30
_BLOCK_MARGIN = 4

# A crop's shape is None for a disc. For a rectangle, it holds how much longer each half side is
# than the shorter one.
Shape = np.ndarray | None
SQUARE = np.zeros(2)


class Queries(NamedTuple):
    """Points of a crop that are to be given a class."""

    rows: np.ndarray  # (Q,), in the tile
    anchors: np.ndarray  # (Q,): the index of the encoder's input point that stands for each
    weights: np.ndarray  # (Q,): from 1 at the crop's centre down to almost 0 at its rim


class Crop(NamedTuple):
    """The points that the encoder sees, and the voxels whose points the crop predicts."""

    centre: np.ndarray  # (2,)
    input_rows: np.ndarray  # (N,): the tile's points that the encoder sees
    input_ends: np.ndarray  # (N,): the row after the last one of the voxel of each
    input_counts: np.ndarray  # (N,): how many points that voxel has, after any thinning
    is_thinned: bool
    voxels: np.ndarray  # (V,)
    starts: np.ndarray  # (V,): each voxel's points are the tile's rows from its start to its end
    ends: np.ndarray  # (V,)
    anchors: np.ndarray  # (V,), as in `Queries`
    weights: np.ndarray  # (V,)

    @property
    def size(self) -> int:
        """The number of points that the crop predicts."""
        counts = self.ends - self.starts
        return int(counts.sum())

    def queries(self, indices: np.ndarray | None = None) -> Queries:
        """All the points that the crop predicts, or those with these indices among them."""
        if indices is None:
            indices = np.arange(self.size)
        counts = self.ends - self.starts
        totals = counts.cumsum()
        voxels = totals.searchsorted(indices, side="right")
        row_offsets = self.ends - totals
        rows = row_offsets[voxels] + indices
        return Queries(rows, self.anchors[voxels], self.weights[voxels])

    def select(self, index: np.ndarray) -> "Crop":
        """The same crop, predicting only some of its voxels."""
        return self._replace(
            voxels=self.voxels[index],
            starts=self.starts[index],
            ends=self.ends[index],
            anchors=self.anchors[index],
            weights=self.weights[index],
        )


class Sparser(NamedTuple):
    """Thins a crop as if the scan had only a fraction of its points, among them the row `kept`."""

    fraction: float
    kept: int
    random: np.random.Generator

    def lowest_left(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The row of each voxel's lowest remaining point. If none remains, it is past the end."""
        dropped = self.random.geometric(self.fraction, len(starts)) - 1
        lowest = starts + dropped
        holds_kept = (starts <= self.kept) & (self.kept < ends)
        lowest[holds_kept] = lowest[holds_kept].clip(max=self.kept)
        return lowest


class Surroundings(NamedTuple):
    """The cells around a spot, nearest first."""

    numbers: np.ndarray  # (M,), among the tile's cells
    distances: np.ndarray  # (M,), of their middles, in metres
    voxel_counts: np.ndarray  # (M,)

    def radius_of(self, count: int, max_radius: float) -> float:
        """About how far out the nearest `count` voxels lie."""
        totals = self.voxel_counts.cumsum()
        last_cell = totals.searchsorted(count)
        if last_cell == len(totals):
            return max_radius
        return min(self.distances[last_cell], max_radius)


def reach(tile: Tile, count: int) -> float:
    """A crop's largest radius, which it has where a sixth of the ground's voxels are filled."""
    return 1.4 * count**0.5 * tile.voxel_size


def cells_within(tile: Tile, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers (M,) and the places (M, 2) of the tile's cells from one corner to another."""
    left, bottom = low
    right, top = high
    keys = tile.array("cell_keys")
    rows = np.arange(bottom, top + 1)
    starts = keys.searchsorted(key_of(left, rows))
    ends = keys.searchsorted(key_of(right + 1, rows))
    numbers = ranges(starts, ends)
    return numbers, cells_of_keys(keys[numbers])


def distances_of(offsets: np.ndarray, shape: Shape) -> np.ndarray:
    """The lengths of offsets (N, 2) from a crop's centre, which are equal all along its rim."""
    if shape is None:
        x, y = offsets.T
        return np.hypot(x, y)
    x, y = (np.abs(offsets) - shape).T
    return np.maximum(x, y)


def surroundings(
    tile: Tile, centre: np.ndarray, radius: float, shape: Shape = None
) -> Surroundings:
    half_sides = radius if shape is None else radius + shape
    low = cell_of(centre - half_sides, tile.voxel_size)
    high = cell_of(centre + half_sides, tile.voxel_size)
    numbers, cells = cells_within(tile, low, high)
    middles = (cells + 0.5) * tile.cell_size
    distances = distances_of(middles - centre, shape)

    order = distances.argsort()
    numbers = numbers[order]
    starts = tile.array("cell_starts")
    voxel_counts = starts[numbers + 1] - starts[numbers]
    return Surroundings(numbers, distances[order], voxel_counts)


def cut(
    tile: Tile,
    centre: np.ndarray,
    count: int,
    covering: float = 0.0,
    sparser: Sparser | None = None,
    shape: Shape = None,
) -> Crop:
    """A crop with `count` input points, which predicts at least all within `covering` metres."""
    voxels_needed = count
    if sparser is not None:
        voxels_needed = round(count / sparser.fraction)
    max_radius = _max_radius(tile, count, covering, shape)
    cells = _cells_to_search(tile, centre, voxels_needed, covering, max_radius, shape)
    voxels, cell_lows = _voxels_in(tile, cells)
    voxel_starts = tile.array("voxel_starts")
    starts = voxel_starts[voxels]
    ends = voxel_starts[voxels + 1]
    if sparser is not None:
        starts = sparser.lowest_left(starts, ends)
        has_points = starts < ends
        voxels = voxels[has_points]
        cell_lows = cell_lows[has_points]
        starts = starts[has_points]
        ends = ends[has_points]

    points = tile.points_at(starts)  # each voxel's lowest
    offsets = points[:, :2] - centre
    distances = distances_of(offsets, shape)
    order = distances.argsort(kind="stable")
    order = _without_noise(order, points[:, 2], cell_lows, tile.voxel_size)
    inputs = order[:count]

    point_counts = ends[inputs] - starts[inputs]
    if sparser is not None:
        point_counts = 1 + sparser.random.binomial(point_counts - 1, sparser.fraction)

    rim = distances[inputs[-1]]
    is_inside = distances <= max(rim, covering)
    crop = Crop(
        centre=centre,
        input_rows=np.resize(starts[inputs], count),  # too few points are repeated
        input_ends=np.resize(ends[inputs], count),
        input_counts=np.resize(point_counts, count),
        is_thinned=sparser is not None,
        voxels=voxels,
        starts=starts,
        ends=ends,
        anchors=_anchors(points, inputs, is_inside),
        weights=_weights(distances, rim + tile.voxel_size),
    )
    return crop.select(np.flatnonzero(is_inside))


def _max_radius(tile: Tile, count: int, covering: float, shape: Shape) -> float:
    radius = reach(tile, count)
    if shape is not None:
        half_side = (WIDEST_BLOCK / 2 + _BLOCK_MARGIN) * tile.cell_size
        radius = min(radius, half_side - shape.max())
    return max(radius, covering)


def _cells_to_search(
    tile: Tile, centre: np.ndarray, count: int, covering: float, max_radius: float, shape: Shape
) -> np.ndarray:
    """The numbers of the cells that hold the nearest `count` voxels, and all within `covering`."""
    search_radius = max_radius + 2 * tile.cell_size
    around = surroundings(tile, centre, search_radius, shape)
    radius = around.radius_of(count, max_radius)
    margin = 1.5 if shape is None else 1  # in cells, since the distances are of their middles
    radius = max(radius, covering) + margin * tile.cell_size
    return around.numbers[around.distances <= radius]


def _voxels_in(tile: Tile, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The voxels of these cells, and for each the height below which its cell has only noise."""
    cell_starts = tile.array("cell_starts")
    starts = cell_starts[cells]
    ends = cell_starts[cells + 1]
    lows = tile.array("cell_lows")[cells]
    return ranges(starts, ends), lows.repeat(ends - starts)


def _without_noise(
    indices: np.ndarray, z: np.ndarray, cell_lows: np.ndarray, voxel_size: float
) -> np.ndarray:
    """Leave out points below their cell's floor, and those far above or below all the others."""
    is_above_floor = z.astype(np.float32) >= cell_lows
    if is_above_floor.any():
        indices = indices[is_above_floor[indices]]
    is_noise = is_apart(z[indices] / voxel_size)
    return indices[~is_noise]


def _anchors(points: np.ndarray, inputs: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """For each point inside the crop, the index of the nearest input point, which may be itself."""
    anchors = np.full(len(points), -1)
    anchors[inputs] = np.arange(len(inputs))
    needs_anchor = is_inside & (anchors < 0)
    if needs_anchor.any():
        tree = KDTree(points[inputs], balanced_tree=False, compact_nodes=False)
        _, nearest = tree.query(points[needs_anchor])
        anchors[needs_anchor] = nearest
    return anchors


def _weights(distances: np.ndarray, radius: float) -> np.ndarray:
    """Tukey's biweight, which falls smoothly from 1 at the centre to almost 0 at the radius."""
    relative = distances.clip(0) / radius
    falloff = (1 - relative**2).clip(0)
    weights = falloff**2 + 1e-6
    return weights.astype(np.float32)


def crop_cloud(tile: Tile, rows: np.ndarray, origin: np.ndarray) -> Cloud:
    """Points as the model takes them: from `origin`, in float32, y up and scaled."""
    unit = SCENE_SCALE * tile.voxel_size
    points = tile.points_at(rows)
    points = (points - origin) / unit
    points = turn_y_up(points.astype(np.float32), "z")
    attributes = tile.attributes(rows)
    if "normal" in attributes:
        attributes["normal"] = turn_y_up(attributes["normal"], "z")
    return Cloud(points, attributes=attributes)
