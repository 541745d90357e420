"""A sample of a scan: its density, and whether its coordinates can be in the unit they seem."""

import numpy as np
from scipy.spatial import KDTree

from point2vec.cloud import ODD_NUMBERS
from point2vec.scenes.tile import CONTEXT, Tile
from point2vec.utils.errors import UserError

_SAMPLE = 100_000  # points, or up to twice as many
HASH_BITS = 24
SPARSEST = 8  # voxels between two points

# For the density
_NEIGHBOURS = 8
_MOST_SEARCHED = 30_000  # points to search among
_MOST_PROBES = 1000  # points to search from

# For the unit. A survey's edge tile may have a few points, in any arrangement.
_FEW_POINTS = 100
_MANY_POINTS = 5000
_HIGHEST = 9000  # metres
_MOST_RELIEF = 2500  # metres
_LARGEST_NORTHING = 1.05e7  # at the pole
_LARGEST_EASTING = 6.2e7  # which may begin with the number of its zone
_TALLEST_TREES = 75  # metres
_MOST_ABOVE_TREES = 0.04  # the fraction of the points, which noise may make up


class UntrueHeights(UserError):
    """A header gives x and y in feet and z in metres, and the points show that z is in feet."""


class Sample:
    """Values of about every `stride`th point. The same are chosen in any order of the points."""

    def __init__(self) -> None:
        self.count = 0
        self.stride = 1
        self._hashes = np.empty(0, np.uint64)
        self.values: np.ndarray = np.empty(0)

    def add(self, points: np.ndarray, values: np.ndarray) -> None:
        self.count += len(points)
        while self.count > 2 * _SAMPLE * self.stride:
            self.stride *= 2
        hashes = position_hash(points)
        keeps_old = self._is_sampled(self._hashes)
        takes_new = self._is_sampled(hashes)
        values = values[takes_new]
        if keeps_old.any():
            old_values = self.values[keeps_old]
            values = np.concatenate([old_values, values])
        self.values = values
        old_hashes = self._hashes[keeps_old]
        self._hashes = np.concatenate([old_hashes, hashes[takes_new]])

    def _is_sampled(self, hashes: np.ndarray) -> np.ndarray:
        low_bits = self.stride - 1  # the stride is a power of two
        return (hashes & low_bits) == 0


def position_hash(points: np.ndarray) -> np.ndarray:
    """A number of HASH_BITS bits for each point (N, 3), from its position alone."""
    millimetres = (points * 1000).round().astype(np.int64)
    hashes = millimetres.view(np.uint64) @ ODD_NUMBERS
    hashes ^= hashes >> 29
    hashes *= ODD_NUMBERS[0]
    return hashes >> (64 - HASH_BITS)


def density_of(sample: np.ndarray, stride: int) -> float:
    """Points a square metre where there are any, from every `stride`th point (N, 3) of a scan."""
    size = len(sample)
    neighbours = min(_NEIGHBOURS, size - 1)
    if neighbours < 1:
        return 0.0
    hashes = position_hash(sample) // stride
    search_stride = 1 + size // _MOST_SEARCHED
    probe_stride = 1 + size // _MOST_PROBES
    xy = sample[:, :2]
    searched = xy[hashes % search_stride == 0]
    probes = xy[hashes % probe_stride == 0]

    tree = KDTree(searched, balanced_tree=False)
    distances, _ = tree.query(probes, [neighbours + 1])
    radius = max(np.median(distances), 1e-6)
    area = np.pi * radius**2
    return stride * search_stride * neighbours / area


def why_not_metres(sample: np.ndarray, density: float, voxel_size: float) -> str | None:
    """What would be odd about the scan if its unit were the metre, or None if nothing would."""
    low, median, high = np.percentile(sample, [5, 50, 95], axis=0)
    x, y, z = median
    if abs(y) > _LARGEST_NORTHING or abs(x) > _LARGEST_EASTING:
        return f"lies at x {x:,.0f} and y {y:,.0f}, which is on no map in metres"
    if abs(z) > _HIGHEST:
        return f"would be {z:,.0f} m high"

    if len(sample) < _FEW_POINTS:
        return None
    sides = high - low
    width = sides[:2].max()
    relief = sides[2]
    if relief > _MOST_RELIEF:
        return f"would be {relief:,.0f} m tall"
    if width < voxel_size:
        return f"would be {width:.2g} m wide"

    if len(sample) < _MANY_POINTS:
        return None
    spacing = density**-0.5
    if spacing > 2 * SPARSEST * voxel_size:
        return f"would have a point every {spacing:,.0f} m"
    return None


def require_true_heights(tile: Tile) -> None:
    """Programs that are not told the vertical unit write the metre into the header."""
    if tile.unit != "feet, z in metres":
        return
    points = np.arange(0, tile.point_count, 1 + tile.point_count // _MOST_SEARCHED)
    points = points[tile.array("rows")[points] != CONTEXT]
    cells = tile.cells_of(tile.voxels_of(points))
    heights = tile.array("points")[points, 2] - tile.array("cell_lows")[cells]
    too_high = np.sum(heights > _TALLEST_TREES) / max(len(heights), 1)
    if too_high > _MOST_ABOVE_TREES:
        raise UntrueHeights(
            f"{tile.name}: says that x and y are in feet and z is in metres, but then "
            f"{too_high:.0%} of its points would be over {_TALLEST_TREES} m above the ground. If z "
            "is in feet too, give --unit ft (in `fit`, --data.unit; in Python, unit=)."
        )


def is_on_a_map(sample: np.ndarray) -> bool:
    """Whether x and y are map coordinates, and z is a height."""
    x, y, z = abs(np.median(sample, axis=0))
    return min(x, y) > _HIGHEST > z
