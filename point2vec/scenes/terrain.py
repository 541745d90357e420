"""How high points are above the ground, which a crop of a large roof could not tell by itself."""

import numpy as np
from scipy import ndimage

from point2vec.scenes import grid

# In cells. A morphological opening takes away whatever is narrower, and leaves slopes as they are.
OPENINGS = (3, 9, 21)
MARGIN = max(OPENINGS) + 1  # the cells beyond a point that can bear on its heights


def heights_above_ground(
    points: np.ndarray, cells: np.ndarray, lows: np.ndarray, voxel_size: float
) -> np.ndarray:
    """Points (N, 3) -> (N, openings), given the cells (M, 2) around them and their lows (M,)."""
    own = grid.cell_of(points[:, :2], voxel_size)
    corner, end = own.min(0) - MARGIN, own.max(0) + MARGIN + 1
    near = ((cells >= corner) & (cells < end)).all(1)
    raster = np.full(end - corner, np.inf, np.float32)
    raster[*(cells[near] - corner).T] = lows[near]
    third_lowest = ndimage.rank_filter(raster, 2, size=3)  # an echo from underground makes a pit
    raster = np.maximum(raster, third_lowest, where=np.isfinite(third_lowest), out=raster)

    at = (points[:, :2] / (voxel_size * grid.VOXELS_A_CELL) - corner - 0.5).T
    heights = []
    for size in OPENINGS:
        eroded = ndimage.minimum_filter(raster, size)
        eroded[np.isinf(raster)] = -np.inf  # beyond the scan, or a roof at its edge would stay
        ground = ndimage.maximum_filter(eroded, size)
        ground[np.isinf(ground)] = 0  # too far from any point to be read
        heights.append(points[:, 2] - ndimage.map_coordinates(ground, at, order=1))
    return np.stack(heights, axis=1)
