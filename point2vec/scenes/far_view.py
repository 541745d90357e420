"""What a far view adds to the wide one: the ground beyond halls, and signs of water and leaves.

Lengths are in voxels, and rasters are those of `ground.py`.
"""

import numpy as np

from point2vec.nn.ground import FAR_OPENING, STEPS
from point2vec.scenes.crops import Crop
from point2vec.scenes.rasters import eroded, lower_along_slopes, opened
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, voxel_samples

_FLOOR = 7  # cells across
_BIN = 0.02  # voxels of height, in the histogram of a raster
_BINS = 4000  # to either side of its median
_LEVEL = 3  # bins
_NEARLY_LEVEL = 20


def far_ground_of(lows: np.ndarray, surface: np.ndarray) -> np.ndarray:
    """An estimate that follows the slopes, from land that is low even beside the widest hall."""
    opening = opened(lows, FAR_OPENING)
    climbs = np.where(np.isfinite(lows), surface - opening, np.inf)
    lower_along_slopes(climbs, surface, STEPS[0])
    return surface - climbs


def floor_of(lows: np.ndarray) -> np.ndarray:
    """The lowest point within a few cells. Water lies on it, and its banks do not."""
    floor = eroded(lows, _FLOOR)
    floor[np.isinf(floor)] = 0  # too far from any point to be read
    return floor


def signs_of_water(
    lows: np.ndarray, floor: np.ndarray, voxel_counts: np.ndarray
) -> list[np.ndarray]:
    """Water has few echoes and one level, and little of the land is just below that level."""
    is_filled = np.isfinite(lows)
    filled = lows[is_filled]
    negated = np.where(is_filled, -lows, np.inf)
    highest = -eroded(negated, 3)
    lowest = eroded(lows, 3)
    relief = highest[is_filled] - lowest[is_filled]
    fullness = voxel_counts[is_filled].clip(max=1e4)
    fullness /= VOXELS_A_CELL**2
    level_fraction, lower_fraction = _cells_at_each_level(filled)

    layers = np.zeros((5, *lows.shape), np.float32)
    above_floor = filled - floor[is_filled]
    layers[:, is_filled] = above_floor, relief, fullness, 3 * level_fraction**2, lower_fraction
    return list(layers)


def _cells_at_each_level(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the cells at nearly each one's height, the fractions that are level with it, and lower."""
    bins = (heights - np.median(heights)) / _BIN
    bins = bins.clip(-_BINS, _BINS).astype(np.int64)
    bins += _BINS + _NEARLY_LEVEL + 1
    bin_count = bins.max() + _NEARLY_LEVEL + 1
    totals = np.bincount(bins, minlength=bin_count).cumsum()

    def count_between(first: int, last: int) -> np.ndarray:
        return totals[bins + last] - totals[bins + first - 1]

    level = count_between(-_LEVEL, _LEVEL)
    lower = count_between(-_NEARLY_LEVEL, -_LEVEL - 1)
    near = count_between(-_NEARLY_LEVEL, _NEARLY_LEVEL)
    near += 10  # so that a few cells are no lake
    return level / near, lower / near


def within_voxels(tile: Tile, crop: Crop, lowest: np.ndarray) -> list[np.ndarray]:
    """The height below each voxel's top, its points' distance from a plane, and their number.

    However steep a roof is, its points lie in a plane, and leaves do not.
    """
    rows = voxel_samples(crop.input_rows, crop.input_ends, crop.input_counts)
    offsets = tile.points_at(rows) - lowest
    offsets = offsets.astype(np.float32) / tile.voxel_size
    below_top = -offsets[-1, :, 2]
    thickness = _thickness(offsets)
    further_points = np.minimum(crop.input_counts, len(rows)) - 1
    return [below_top, 5 * thickness, further_points / 10]


def _thickness(samples: np.ndarray) -> np.ndarray:
    """About how far each group of points (S, N, 3) lies from its plane: (N,)."""
    centred = samples - samples.mean(0)
    x, y, z = np.ascontiguousarray(centred.transpose(2, 0, 1))

    def covariance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("sn,sn->n", first, second) / len(samples)

    xx = covariance(x, x)
    yy = covariance(y, y)
    zz = covariance(z, z)
    xy = covariance(x, y)
    xz = covariance(x, z)
    yz = covariance(y, z)

    # Where the least eigenvalue is far below the others, it is the determinant over the minors.
    minor_x = yy * zz - yz**2
    minor_y = xx * zz - xz**2
    minor_z = xx * yy - xy**2
    minors = minor_x + minor_y + minor_z
    determinant = xx * minor_x
    determinant -= xy * (xy * zz - yz * xz)
    determinant += xz * (xy * yz - yy * xz)
    least_eigenvalue = determinant.clip(0) / (minors.clip(0) + 1e-5)
    return np.sqrt(least_eigenvalue)
