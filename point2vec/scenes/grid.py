"""The grid by which a tile is sorted: square cells on the ground, each over columns of voxels."""

import numpy as np

VOXELS_A_CELL = 4  # along a side
MOST_CELLS = 2**30  # from the origin, along an axis


def cell_of(xy: np.ndarray, voxel_size: float) -> np.ndarray:
    """Positions (..., 2) -> whole numbers (..., 2)."""
    return voxel_of(xy, voxel_size) // VOXELS_A_CELL


def voxel_of(positions: np.ndarray, voxel_size: float) -> np.ndarray:
    return np.floor(positions / voxel_size).astype(np.int64)


def key_of(column: np.ndarray | int, row: np.ndarray | int) -> np.ndarray:
    """One number for a cell, which sorts row by row."""
    return (np.asarray(row) << 32) + (column + MOST_CELLS)


def cells_of_keys(keys: np.ndarray) -> np.ndarray:
    return np.stack([(keys & 0xFFFFFFFF) - MOST_CELLS, keys >> 32], axis=-1)


def ranges(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Several ranges, end to end.

    >>> ranges(np.array([5, 0]), np.array([8, 2])).tolist()
    [5, 6, 7, 0, 1]
    """
    counts = ends - starts
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
