"""Finds the few points that lie apart from a cloud, such as a scanner's stray echoes.

Only points that farthest point sampling picks early can move the centre, the scale or a patch, so
only those are examined. One is stray if its neighbours are far away, unless it lies on a line or a
plane with its neighbours, as on a wire, a pole or a distant wall. model/onnx_ops.py does the same.
"""

import numpy as np
import torch

from point2vec import ops

FEWEST_POINTS = 32  # in a smaller cloud, nothing counts as stray
CANDIDATES = 128
# A point is apart if the gap to its 2 nearest neighbours is large by both of the first measures.
# So is a member of a clump that is too small to be a part: the gap to its 8th is over the last.
GAP_IN_SPACINGS, GAP_IN_RADII, CLUMP_GAP_IN_RADII = 3.0, 0.2, 1.5
PAIR, CLUMP = 2, 8
TWIN = 0.1  # sampling passes over a stray's twin: a neighbour within this share of its 8th
ON_A_LINE, ON_A_PLANE = 4, 7  # so many points, with at most these shares of their variance off it:
OFF_THE_LINE, OFF_THE_PLANE = 0.01, 0.001
REACH = 1.0  # seen from afar, any cluster is a line; so the gap to it is at most this many lengths


def find_strays(points: np.ndarray) -> np.ndarray:
    """The rows of points (N, 3) that are stray."""
    if len(points) < FEWEST_POINTS:
        return np.empty(0, np.int64)
    centred = (points - _lower_median(points)).astype(np.float32)
    radii, cloud = np.square(centred).sum(1), torch.from_numpy(centred)[None]
    start = torch.tensor([radii.argmax()])
    rows = ops.farthest_point_sample(cloud, min(CANDIDATES, len(points)), start)[0]
    neighbours = ops.knn(cloud[:, rows], cloud, 1 + CLUMP)[0, :, 1:].numpy()
    picked = centred[rows.numpy()]
    distances = np.linalg.norm(centred[neighbours] - picked[:, None], axis=2)
    gaps, radius = distances[:, :PAIR].mean(1), _lower_median(np.linalg.norm(picked, axis=1))
    is_apart = gaps > max(GAP_IN_SPACINGS * _lower_median(gaps), GAP_IN_RADII * radius)
    is_apart |= distances[:, -1] > CLUMP_GAP_IN_RADII * radius
    if not is_apart.any() or not radius:
        return np.empty(0, np.int64)
    exact = picked.astype(np.float64)
    strays = np.flatnonzero(is_apart)[~_is_structure(exact[is_apart], exact)]
    is_twin = distances[strays] < TWIN * distances[strays, -1:]
    return np.union1d(rows.numpy()[strays], neighbours[strays][is_twin])


def _is_structure(points: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    nearest = np.linalg.norm(points[:, None] - candidates, axis=2).argsort(1, kind="stable")
    groups = candidates[nearest[:, :ON_A_PLANE]]  # each point itself comes first
    gaps = np.linalg.norm(groups[:, 0] - groups[:, 1], axis=1)
    lengths = np.linalg.norm(groups[:, 2:ON_A_LINE] - groups[:, 1:2], axis=2).max(1)
    is_on_a_line = _shares_off(groups[:, :ON_A_LINE])[0] < OFF_THE_LINE
    return (gaps <= REACH * lengths) & (is_on_a_line | (_shares_off(groups)[1] < OFF_THE_PLANE))


def _shares_off(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Groups (G, K, 3) -> about the share of each one's variance off its best line, and plane."""
    centred = groups - groups.mean(1, keepdims=True)
    scatter = centred.mT @ centred
    scatter /= np.trace(scatter, axis1=1, axis2=2)[:, None, None] + 1e-300  # eigenvalues sum to 1
    pairwise_products = (1 - np.square(scatter).sum((1, 2))) / 2
    return pairwise_products, np.linalg.det(scatter) / (pairwise_products + 1e-12)


def _lower_median(values: np.ndarray) -> np.ndarray:
    middle = (len(values) - 1) // 2
    return np.partition(values, middle, axis=0)[middle]
