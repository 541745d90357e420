"""Finds the few points that lie apart from a cloud, such as a scanner's stray echoes.

Only points that farthest point sampling picks early can move the centre, the scale or a patch, so
only those candidates are examined. A pole or a wire survives since it is a chain that leads to the
object, or is too long to be an island. model/onnx_ops.py does the same.
"""

import numpy as np
import torch

from point2vec import ops

FEWEST_POINTS = 32  # in a smaller cloud, nothing counts as stray
CANDIDATES = 128
# A sparse cloud has wide gaps anyway. Only its islands count, and their moat must be wider.
SPARSE_BELOW = 256  # points
SPARSE_MOAT = 1.5
# A gap must be wide by two measures: the candidates' median radius, and their median gap.
# A lone point has such a gap to the nearest of all points.
LONE_IN_RADII = 0.45
LONE_IN_GAPS = 4.0
# A cloud is noisy if it has this many lone points within `NEAR` radii. A speck then counts as
# stray too: a point with a smaller mean gap to its two nearest points.
FEWEST_SPECKS = 2
NEAR = 3.0
SPECK_IN_RADII = 0.2
SPECK_IN_GAPS = 3.0
# An island is a small group of candidates with a wide gap, its moat, to all other candidates.
ISLAND_IN_RADII = 0.9
ISLAND_IN_GAPS = 3.0
LARGEST_ISLAND = 10  # candidates, each of which may stand for any number of points
FARTHEST = 25.0  # radii; beyond it lie islands of any size, such as points with z = -9999


def find_strays(points: np.ndarray) -> np.ndarray:
    """The rows of points (N, 3) that are stray."""
    no_rows = np.empty(0, np.int64)
    if len(points) < FEWEST_POINTS:
        return no_rows
    is_sparse = len(points) < SPARSE_BELOW
    centred = (points - _lower_median(points)).astype(np.float32)
    rows, distances = _pick_candidates(centred)
    candidates = centred[rows]
    radii = _lengths(candidates - _lower_median(candidates))
    median_radius = _lower_median(radii)

    gaps = np.where(distances > 0, distances, np.inf).min(0)
    median_gap = _lower_median(gaps)
    moat = max(ISLAND_IN_RADII * median_radius, ISLAND_IN_GAPS * median_gap)
    if is_sparse:
        moat *= SPARSE_MOAT
    is_island = _are_on_islands(distances <= moat)
    is_island |= radii > FARTHEST * median_radius

    if is_sparse:
        is_lone = np.zeros(len(rows), bool)
    else:
        is_lone = _are_lone(candidates, centred, radii, median_radius)

    stray_count = np.count_nonzero(is_lone | is_island)
    if stray_count in (0, len(rows)):
        return no_rows
    stray_rows = [rows[is_lone]]
    for candidate in candidates[is_island]:
        is_on_island = _lengths(centred - candidate) < moat / 2
        stray_rows.append(np.flatnonzero(is_on_island))
    return np.unique(np.concatenate(stray_rows))


def _are_lone(
    candidates: np.ndarray, points: np.ndarray, radii: np.ndarray, median_radius: np.ndarray
) -> np.ndarray:
    """Whether each candidate lies far from all other points."""
    queries = torch.from_numpy(candidates)[None]
    cloud = torch.from_numpy(points)[None]
    nearest = ops.knn(queries, cloud, 3)[0].numpy()
    neighbours = points[nearest[:, 1:]]  # the nearest point is the candidate itself
    gaps = _lengths(neighbours - candidates[:, None])  # (candidates, 2)
    is_lone = _are_wide(gaps[:, 0], LONE_IN_RADII * median_radius, LONE_IN_GAPS)
    is_near = radii < NEAR * median_radius
    if np.count_nonzero(is_lone & is_near) >= FEWEST_SPECKS:
        mean_gaps = gaps.sum(1) / 2
        is_lone |= _are_wide(mean_gaps, SPECK_IN_RADII * median_radius, SPECK_IN_GAPS)
    return is_lone


def _are_on_islands(links: np.ndarray) -> np.ndarray:
    """Whether each candidate reaches only a few others through `links`, (K, K)."""
    # Only a candidate with few direct links can be on an island, and most clouds have none.
    is_island = np.count_nonzero(links, axis=0) <= LARGEST_ISLAND
    if not is_island.any():
        return is_island
    adjacency = links.astype(np.float32)
    reached = adjacency[is_island]
    for _ in range(LARGEST_ISLAND):
        reached = np.sign(reached @ adjacency)
    is_island[is_island] = reached.sum(1) <= LARGEST_ISLAND
    return is_island


def _are_wide(gaps: np.ndarray, min_width: np.ndarray, in_median_gaps: float) -> np.ndarray:
    threshold = np.maximum(min_width, in_median_gaps * _lower_median(gaps))
    return gaps > threshold


def _pick_candidates(centred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The candidates' rows (K,), and the distances (K, K) between them."""
    squared_radii = np.square(centred).sum(1)
    start = torch.tensor([squared_radii.argmax()])
    cloud = torch.from_numpy(centred)[None]
    count = min(CANDIDATES, len(centred))
    sampled = ops.farthest_point_sample(cloud, count, start)
    rows = sampled[0].numpy()
    distances = _pairwise_distances(centred[rows])

    # Sampling repeats a position once it has run out of others, and the repeats are left out.
    is_first = distances.argmin(1) == np.arange(count)
    distinct = np.count_nonzero(is_first)
    return rows[:distinct], distances[:distinct, :distinct]


def _pairwise_distances(points: np.ndarray) -> np.ndarray:
    count = len(points)
    squared_distances = np.zeros((count, count), points.dtype)
    for coordinates in points.T.copy():
        differences = coordinates[:, None] - coordinates
        squared_distances += np.square(differences)
    return np.sqrt(squared_distances)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def _lower_median(values: np.ndarray) -> np.ndarray:
    middle = (len(values) - 1) // 2
    return np.partition(values, middle, axis=0)[middle]
