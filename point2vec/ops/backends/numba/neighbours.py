"""Exact kNN and ball query. A row is one query of one cloud; rows are numbered across the batch.

kNN ranks points by a key: the bits of the squared distance, which sort as the distance does,
above the index, which breaks ties. Minima over such integers vectorise and need no branches.
"""

from __future__ import annotations

import numpy as np

from point2vec.ops.backends.numba.compiling import kernel, subroutine

BLOCK = 32  # keys that share one stored minimum
TOGETHER = 4  # queries whose tournaments take turns, since each round waits for the one before
INDEX_BITS = 32
INDEX_MASK = 2**INDEX_BITS - 1
TAKEN = 2**63 - 1  # above every key


@kernel
def find_nearest(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, first: int, stop: int
) -> None:
    """Fill the rows of `groups` (B, Q, k) from `first` up to `stop`, by a two-level tournament."""
    _, query_count, k = groups.shape
    blocks = (points.shape[1] + BLOCK - 1) // BLOCK
    keys = np.full((TOGETHER, blocks * BLOCK), TAKEN, np.int64)
    block_keys = keys.reshape(TOGETHER, blocks, BLOCK)
    block_minima = np.empty((TOGETHER, blocks), np.int64)

    for cloud in range(first // query_count, (stop - 1) // query_count + 1):
        xyz = _by_axis(points[cloud])
        own = _queries_among_rows(cloud, query_count, first, stop)
        for q in range(own.start, own.stop, TOGETHER):
            together = min(TOGETHER, own.stop - q)
            for t in range(together):
                _fill_keys(keys[t], queries[cloud, q + t], xyz)
                for block in range(blocks):
                    block_minima[t, block] = _minimum(block_keys[t, block])
            for rank in range(k):
                for t in range(together):
                    winner = _minimum(block_minima[t]) & INDEX_MASK
                    groups[cloud, q + t, rank] = winner
                    keys[t, winner] = TAKEN
                for t in range(together):
                    block = groups[cloud, q + t, rank] // BLOCK
                    block_minima[t, block] = _minimum(block_keys[t, block])


@kernel
def find_in_ball(
    queries: np.ndarray,
    points: np.ndarray,
    squared_radius: np.float32,
    groups: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Fill the rows of `groups` (B, Q, k) from `first` up to `stop`."""
    _, query_count, k = groups.shape
    distances = np.empty(points.shape[1], np.float32)

    for cloud in range(first // query_count, (stop - 1) // query_count + 1):
        xyz = _by_axis(points[cloud])
        for q in _queries_among_rows(cloud, query_count, first, stop):
            x, y, z = queries[cloud, q, 0], queries[cloud, q, 1], queries[cloud, q, 2]
            for i in range(len(distances)):
                distances[i] = _squared_length(x - xyz[0, i], y - xyz[1, i], z - xyz[2, i])
            group, found = groups[cloud, q], 0
            for i in range(len(distances)):
                if distances[i] < squared_radius:
                    group[found] = i
                    found += 1
                    if found == k:
                        break
            group[found:] = group[0] if found else distances.argmin()


@subroutine
def _queries_among_rows(cloud: int, query_count: int, first: int, stop: int) -> range:
    offset = cloud * query_count
    return range(max(first - offset, 0), min(stop - offset, query_count))


@subroutine
def _by_axis(points: np.ndarray) -> np.ndarray:
    """(3, N), so that a vector register loads one coordinate of many points."""
    xyz = np.empty((3, len(points)), np.float32)
    for i in range(len(points)):
        for axis in range(3):
            xyz[axis, i] = points[i, axis]
    return xyz


@subroutine
def _fill_keys(keys: np.ndarray, query: np.ndarray, xyz: np.ndarray) -> None:
    x, y, z = query[0], query[1], query[2]
    for i in range(xyz.shape[1]):
        distance = _squared_length(x - xyz[0, i], y - xyz[1, i], z - xyz[2, i])
        keys[i] = np.int64(np.float32(distance).view(np.int32)) << INDEX_BITS | i


@subroutine
def _squared_length(x: np.float32, y: np.float32, z: np.float32) -> np.float32:
    return x * x + y * y + z * z


@subroutine
def _minimum(keys: np.ndarray) -> int:
    smallest = TAKEN
    for i in range(len(keys)):
        smallest = min(smallest, keys[i])
    return smallest
