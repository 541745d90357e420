"""Finds the few points that lie apart from a cloud, such as a scanner's stray echoes.

Only points that farthest point sampling picks early can move the centre, the scale or a patch, so
only those candidates are examined. A pole or a wire survives since it is a chain that leads to the
object, or is too long to be an island. model/onnx_ops.py does the same.
"""

import numpy as np
import torch

from point2vec import ops

FEWEST_POINTS = 32  # in a smaller cloud, nothing counts as stray
# A sparse cloud has wide gaps of its own. Only its islands count, and they must be farther out.
SPARSE_BELOW, SPARSE_MOAT = 256, 1.5
CANDIDATES = 128
# Each gap must be wide by two measures: the candidates' median radius, and their median gap.
LONE_IN_RADII, LONE_IN_GAPS = 0.45, 4.0  # from a lone point to the nearest of all points
# So many lone points near by show that a cloud is noisy. Smaller gaps, to two points, then count.
FEWEST_SPECKS, NEAR, SPECK_IN_RADII, SPECK_IN_GAPS = 2, 3.0, 0.2, 3.0
ISLAND_IN_RADII, ISLAND_IN_GAPS = 0.9, 3.0  # from an island to the other candidates
LARGEST_ISLAND = 10  # candidates, each of which may stand for any number of points
FARTHEST = 25.0  # radii; beyond it lie islands of any size, such as points with z = -9999


def find_strays(points: np.ndarray) -> np.ndarray:
    """The rows of points (N, 3) that are stray."""
    if len(points) < FEWEST_POINTS:
        return np.empty(0, np.int64)
    centred = (points - _lower_median(points)).astype(np.float32)
    rows, between = _candidates(centred)
    picked = centred[rows]
    radii = _lengths(picked - _lower_median(picked))
    radius = _lower_median(radii)

    spacing = _lower_median(np.where(between > 0, between, np.inf).min(0))
    moat = max(ISLAND_IN_RADII * radius, ISLAND_IN_GAPS * spacing)
    moat *= SPARSE_MOAT if len(points) < SPARSE_BELOW else 1
    is_island = _are_on_islands(between <= moat) | (radii > FARTHEST * radius)

    is_lone = np.zeros(len(rows), bool)
    if len(points) >= SPARSE_BELOW:
        cloud = torch.from_numpy(centred)[None]
        nearest = ops.knn(torch.from_numpy(picked)[None], cloud, 3)[0, :, 1:].numpy()
        gaps = _lengths(centred[nearest] - picked[:, None])  # (candidates, 2)
        is_lone = _are_wide(gaps[:, 0], LONE_IN_RADII * radius, LONE_IN_GAPS)
        if np.count_nonzero(is_lone & (radii < NEAR * radius)) >= FEWEST_SPECKS:
            is_lone |= _are_wide(gaps.sum(1) / 2, SPECK_IN_RADII * radius, SPECK_IN_GAPS)

    if np.count_nonzero(is_lone | is_island) in (0, len(rows)):
        return np.empty(0, np.int64)
    around = [np.flatnonzero(_lengths(centred - one) < moat / 2) for one in picked[is_island]]
    return np.unique(np.concatenate([rows[is_lone], *around]))


def _are_on_islands(links: np.ndarray) -> np.ndarray:
    """Whether each candidate reaches only a few others through `links`, (K, K)."""
    is_island = np.count_nonzero(links, axis=0) <= LARGEST_ISLAND
    if not is_island.any():  # as is usual; only these would need following
        return is_island
    reach, steps = links[is_island].astype(np.float32), links.astype(np.float32)
    for _ in range(LARGEST_ISLAND):
        reach = np.sign(reach @ steps)
    is_island[is_island] = reach.sum(1) <= LARGEST_ISLAND
    return is_island


def _are_wide(gaps: np.ndarray, least: np.ndarray, in_gaps: float) -> np.ndarray:
    return gaps > np.maximum(least, in_gaps * _lower_median(gaps))


def _candidates(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their rows (K,), and the distances (K, K) between them."""
    start = torch.tensor([np.square(centred).sum(1).argmax()])
    cloud = torch.from_numpy(centred)[None]
    rows = ops.farthest_point_sample(cloud, min(CANDIDATES, len(centred)), start)[0].numpy()
    between = np.sqrt(sum(np.square(axis[:, None] - axis) for axis in centred[rows].T.copy()))
    # Sampling repeats a place once it has run out of others, and those count once.
    count = np.count_nonzero(between.argmin(1) == np.arange(len(rows)))
    return rows[:count], between[:count, :count]


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _lower_median(values: np.ndarray) -> np.ndarray:
    middle = (len(values) - 1) // 2
    return np.partition(values, middle, axis=0)[middle]
