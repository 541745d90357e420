"""A sample of a scan: its density, and whether coordinates without a stated unit can be metres."""

import numpy as np
from scipy.spatial import KDTree

from point2vec.cloud import ODD_NUMBERS

_SAMPLE = 100_000  # points, or up to twice as many
_NEIGHBOURS, _FOR_DENSITY = 8, (30_000, 1000)  # at most: points to search, and to search from
_FEW, _MANY = 100, 5000  # points. A survey's edge tile may have a few, in any arrangement.
_HIGHEST, _MOST_RELIEF = 9000, 2500  # metres
_POLE, _LAST_ZONE = 1.05e7, 6.2e7  # an easting may begin with the number of its zone
HASH_BITS = 24
SPARSEST = 8  # voxels between two points


class Sample:
    """Values of every `stride`th point or so, whatever order the points come in."""

    def __init__(self) -> None:
        self.count, self.stride = 0, 1
        self._hashes = np.empty(0, np.uint64)
        self.values: np.ndarray = np.empty(0)

    def add(self, points: np.ndarray, values: np.ndarray) -> None:
        self.count += len(points)
        while self.count > 2 * _SAMPLE * self.stride:
            self.stride *= 2
        hashes = position_hash(points)
        old, new = (self._hashes & self.stride - 1 == 0, hashes & self.stride - 1 == 0)
        self.values = np.concatenate([self.values[old], values[new]]) if old.any() else values[new]
        self._hashes = np.r_[self._hashes[old], hashes[new]]


def position_hash(points: np.ndarray) -> np.ndarray:
    millimetres = (points * 1000).round().astype(np.int64).view(np.uint64)
    mixed = millimetres @ ODD_NUMBERS
    return (mixed ^ mixed >> 29) * ODD_NUMBERS[0] >> 64 - HASH_BITS


def density_of(sample: np.ndarray, stride: int) -> float:
    """Points a square metre where there are any, from every so many points (N, 3) of a scan."""
    if (count := min(_NEIGHBOURS, len(sample) - 1)) < 1:
        return 0.0
    hashes = position_hash(sample) // stride
    xy, probes = (sample[hashes % (1 + len(sample) // most) == 0, :2] for most in _FOR_DENSITY)
    stride *= 1 + len(sample) // _FOR_DENSITY[0]
    radius = np.median(KDTree(xy, balanced_tree=False).query(probes, [count + 1])[0])
    return stride * count / (np.pi * max(radius, 1e-6) ** 2)


def why_not_metres(sample: np.ndarray, density: float, voxel_size: float) -> str | None:
    low, (x, y, z), high = np.percentile(sample, [5, 50, 95], axis=0)
    width, relief = (high - low)[:2].max(), (high - low)[2]
    if abs(y) > _POLE or abs(x) > _LAST_ZONE:
        return f"lies at x {x:,.0f} and y {y:,.0f}, which is on no map in metres"
    if abs(z) > _HIGHEST:
        return f"would be {z:,.0f} m high"
    if len(sample) >= _FEW and relief > _MOST_RELIEF:
        return f"would be {relief:,.0f} m tall"
    if len(sample) >= _FEW and width < voxel_size:
        return f"would be {width:.2g} m wide"
    if len(sample) >= _MANY and (spacing := density**-0.5) > 2 * SPARSEST * voxel_size:
        return f"would have a point every {spacing:,.0f} m"
    return None
