"""Compiled, vectorised CPU kernels that round exactly as the plain version does.

Squared distances are kept as int32 bits, which sort as the floats do: the compiler vectorises a
minimum or a maximum over integers, but not over floats.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import numpy as np
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor

from point2vec.utils.errors import warn

DEVICES = ("cpu",)
# No fast-math: fused or reordered arithmetic would break near-ties unlike the plain version.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
# A millisecond or two. Less is not worth sharing, as torch's threads may still be spinning.
DISTANCES_WORTH_A_PART = 2**21
PARTS_PER_THREAD = 4  # so that the others make up for a thread that starts late

BUCKET = 128  # points in a bucket
WORTH_BUCKETS = 3000  # queries and points, from which sorting into buckets pays in kNN
BLOCK = 32  # keys that share one stored minimum
TOGETHER = 4  # queries whose tournaments take turns, since each round waits for the one before
INT32_MAX = 2**31 - 1  # above every distance and every index
NO_POINT = 2**63 - 1  # above every key
TAKEN = -1  # the distance of a chosen point: below its duplicates, so it is never chosen again


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    chosen = points.new_empty((batch, count), dtype=torch.int64)
    arguments = points.numpy(), start.numpy(), chosen.numpy()
    run_in_parts(sample_clouds, arguments, items=batch, distances_each=size * count)
    return chosen


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    is_large = min(queries.shape[1], points.shape[1]) >= WORTH_BUCKETS and k <= BLOCK
    return _search(find_nearest_in_buckets if is_large else find_nearest, queries, points, k)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    return _search(find_in_ball, queries, points, k, np.float32(radius * radius).view(np.int32))


def _search(kernel: Any, queries: Tensor, points: Tensor, k: int, *extra: object) -> Tensor:
    batch, query_count, _ = queries.shape
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    arguments = queries.numpy(), points.numpy(), groups.numpy(), *extra
    run_in_parts(kernel, arguments, items=batch * query_count, distances_each=points.shape[1])
    return groups


# Compiling a kernel, and sharing its work between threads.


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first call, and cache beside the source or else in the user's cache folder."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # numba found no folder that it can write to
        warn(
            "The numba kernels cannot be cached, so every run compiles them again. "
            "Set NUMBA_CACHE_DIR to a writable folder."
        )
        return numba.njit(**_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile into the calling kernel. Keep both in one file: the cache watches no other."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


if hasattr(os, "register_at_fork"):
    # A worker forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def run_in_parts(
    kernel: Callable[..., None], arguments: tuple[object, ...], items: int, distances_each: int
) -> None:
    """Call `kernel(*arguments, first, stop)` on ranges that together cover `range(items)`.

    The threads sleep when they have no work. numba's own `parallel=True` is not used: depending on
    the threading layer that it finds, it aborts in forked workers, aborts when two threads call it,
    or keeps a second pool spinning beside torch's.
    """
    threads = torch.get_num_threads()
    parts = min(items, threads * PARTS_PER_THREAD, items * distances_each // DISTANCES_WORTH_A_PART)
    if threads == 1 or parts <= 1:
        kernel(*arguments, 0, items)
        return

    # A list's iterator hands each range to exactly one thread.
    ranges = iter(list(pairwise(items * part // parts for part in range(parts + 1))))

    def work() -> None:
        for first, stop in ranges:
            kernel(*arguments, first, stop)

    helpers = []
    with suppress(RuntimeError):  # the pool closes when the main thread ends; others may go on
        for _ in range(min(threads, parts) - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():  # one that has not started has nothing left to do
            helper.result()


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork. They start on demand."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="point2vec-ops")


# Farthest point sampling skips most of the points at each step. Nearby points share a bucket. A new
# choice cannot bring any point of a bucket closer to the chosen set if the bucket's bounding box is
# farther away than its farthest point already is. Rounding is monotonic, so this holds in float32
# too. Ties go to the highest priority, the reversed index.


@kernel
def sample_clouds(
    points: np.ndarray, start: np.ndarray, chosen: np.ndarray, first: int, stop: int
) -> None:
    """Fill `chosen` (B, count) for the clouds from `first` up to `stop`."""
    for cloud in range(first, stop):
        _sample(points[cloud], start[cloud], chosen[cloud])


@subroutine
def _sample(points: np.ndarray, latest: int, chosen: np.ndarray) -> None:
    slots = _morton_ranks(points)
    xyz, priorities, to_chosen = _fill_buckets(points, slots)
    low, high = _bounding_boxes(xyz)
    buckets, bucket_size = to_chosen.shape
    farthest = np.full(buckets, INT32_MAX, np.int32)  # each bucket's largest distance
    bids = np.empty(buckets, np.int64)  # that distance in the high half, its priority in the low
    in_reach = np.empty(buckets, np.bool_)

    for step in range(len(chosen)):
        chosen[step] = latest
        to_chosen[slots[latest] // BUCKET, slots[latest] % BUCKET] = TAKEN
        x, y, z = points[latest, 0], points[latest, 1], points[latest, 2]

        for b in range(buckets):
            to_box = _distance_bits(
                _gap(x, low[0, b], high[0, b]),
                _gap(y, low[1, b], high[1, b]),
                _gap(z, low[2, b], high[2, b]),
            )
            in_reach[b] = to_box <= farthest[b]  # always true for the latest choice's bucket

        for b in range(buckets):
            if not in_reach[b]:
                continue
            largest, priority = np.int32(TAKEN), np.int32(0)
            for i in range(bucket_size):
                to_latest = _distance_bits(x - xyz[b, 0, i], y - xyz[b, 1, i], z - xyz[b, 2, i])
                to_chosen[b, i] = min(to_chosen[b, i], to_latest)
                largest = max(largest, to_chosen[b, i])
            for i in range(bucket_size):
                priority = max(priority, np.int32(priorities[b, i] * (to_chosen[b, i] == largest)))
            farthest[b], bids[b] = largest, np.int64(largest) << 32 | priority

        best_bid = 0
        for b in range(buckets):
            best_bid = max(best_bid, bids[b])
        latest = INT32_MAX - (best_bid & INT32_MAX)


@subroutine
def _distance_bits(x: np.float32, y: np.float32, z: np.float32) -> np.int32:
    return np.float32(x * x + y * y + z * z).view(np.int32)


@subroutine
def _gap(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    return value - min(max(value, low), high)


@subroutine
def _morton_ranks(points: np.ndarray) -> np.ndarray:
    """Each point's position along a Z-shaped curve through a grid with about a cell a point."""
    bits = min(int(np.log2(len(points)) / 3 + 0.5), 7)  # for each axis
    side = 1 << bits
    interleaved = np.zeros(side, np.int32)  # abc in binary becomes a00b00c
    for value in range(1, side):
        interleaved[value] = interleaved[value >> 1] << 3 | value & 1

    cells = np.zeros(len(points), np.int32)
    for axis in range(3):
        low = high = points[0, axis]
        for i in range(len(points)):
            low, high = min(low, points[i, axis]), max(high, points[i, axis])
        scale = side / (np.float64(high) - low) if high > low else 0.0
        for i in range(len(points)):
            position = int((np.float64(points[i, axis]) - low) * scale)
            cells[i] |= interleaved[min(position, side - 1)] << axis
    return _counting_ranks(cells, side**3)


@subroutine
def _counting_ranks(values: np.ndarray, limit: int) -> np.ndarray:
    """Where a counting sort would put each of `values`, which lie in `range(limit)`."""
    next_rank = np.zeros(limit + 1, np.int32)
    for value in values:
        next_rank[value + 1] += 1
    for value in range(limit):
        next_rank[value + 1] += next_rank[value]
    ranks = np.empty(len(values), np.int32)
    for i, value in enumerate(values):
        ranks[i] = next_rank[value]
        next_rank[value] += 1
    return ranks


@subroutine
def _fill_buckets(points: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, ...]:
    """Coordinates (buckets, 3, BUCKET), then priorities and first distances (buckets, BUCKET)."""
    buckets = (len(points) + BUCKET - 1) // BUCKET
    xyz = np.empty((buckets, 3, BUCKET), np.float32)
    priorities = np.zeros((buckets, BUCKET), np.int32)
    to_chosen = np.full((buckets, BUCKET), TAKEN, np.int32)
    for index, slot in enumerate(slots):
        b, i = slot // BUCKET, slot % BUCKET
        priorities[b, i], to_chosen[b, i] = INT32_MAX - index, INT32_MAX
        for axis in range(3):
            xyz[b, axis, i] = points[index, axis]
    for i in range(len(points) - (buckets - 1) * BUCKET, BUCKET):  # pad without growing the box
        for axis in range(3):
            xyz[-1, axis, i] = xyz[-1, axis, 0]
    return xyz, priorities, to_chosen


@subroutine
def _bounding_boxes(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest corner of each bucket, both (3, buckets)."""
    lows = np.empty((3, len(xyz)), np.float32)
    highs = np.empty((3, len(xyz)), np.float32)
    for b in range(len(xyz)):
        for axis in range(3):
            low = high = xyz[b, axis, 0]
            for i in range(BUCKET):
                low, high = min(low, xyz[b, axis, i]), max(high, xyz[b, axis, i])
            lows[axis, b], highs[axis, b] = low, high
    return lows, highs


# In a search, a row is one query of one cloud, and rows are numbered across the batch. kNN ranks
# points by a key: the distance's bits above the index, which breaks ties without a branch.


@kernel
def find_nearest(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, first: int, stop: int
) -> None:
    """Fill the rows of `groups` (B, Q, k) from `first` up to `stop`, by a two-level tournament."""
    _, query_count, k = groups.shape
    blocks = (points.shape[1] + BLOCK - 1) // BLOCK
    keys = np.full((TOGETHER, blocks * BLOCK), NO_POINT, np.int64)
    block_keys = keys.reshape(TOGETHER, blocks, BLOCK)
    block_minima = np.empty((TOGETHER, blocks), np.int64)

    for cloud in range(first // query_count, (stop - 1) // query_count + 1):
        xyz = points[cloud].T.copy()
        own = _queries_among_rows(cloud, query_count, first, stop)
        for q in range(own.start, own.stop, TOGETHER):
            together = min(TOGETHER, own.stop - q)
            for t in range(together):
                _fill_keys(keys[t], queries[cloud, q + t], xyz)
                for block in range(blocks):
                    block_minima[t, block] = _minimum(block_keys[t, block])
            for rank in range(k):
                for t in range(together):
                    winner = _minimum(block_minima[t]) & INT32_MAX
                    groups[cloud, q + t, rank] = winner
                    keys[t, winner] = NO_POINT
                for t in range(together):
                    block = groups[cloud, q + t, rank] // BLOCK
                    block_minima[t, block] = _minimum(block_keys[t, block])


@kernel
def find_nearest_in_buckets(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, first: int, stop: int
) -> None:
    """The same, but it looks only into buckets whose box is nearer than the `k`th point so far."""
    _, query_count, k = groups.shape
    best, distances = np.empty(k, np.int64), np.empty(BUCKET, np.int32)
    near = np.empty(BUCKET, np.int32)
    for cloud in range(first // query_count, (stop - 1) // query_count + 1):
        xyz, priorities, _ = _fill_buckets(points[cloud], _morton_ranks(points[cloud]))
        low, high = _bounding_boxes(xyz)
        to_boxes = np.empty(len(xyz), np.int64)
        for q in _queries_among_rows(cloud, query_count, first, stop):
            x, y, z = queries[cloud, q, 0], queries[cloud, q, 1], queries[cloud, q, 2]
            for b in range(len(xyz)):
                gaps = _gap(x, low[0, b], high[0, b]), _gap(y, low[1, b], high[1, b])
                to_box = _distance_bits(gaps[0], gaps[1], _gap(z, low[2, b], high[2, b]))
                to_boxes[b] = np.int64(to_box) << 32 | b
            best[:], limit = NO_POINT, np.int32(INT32_MAX)
            nearest = _minimum(to_boxes)
            while nearest != NO_POINT and nearest >> 32 <= limit:
                b = nearest & INT32_MAX
                for i in range(BUCKET):
                    bits = _distance_bits(x - xyz[b, 0, i], y - xyz[b, 1, i], z - xyz[b, 2, i])
                    distances[i] = bits if priorities[b, i] else INT32_MAX  # for padding
                if limit == INT32_MAX:
                    limit = _just_enough(distances, k)
                found = 0
                for i in range(BUCKET):  # without a branch
                    near[found] = i
                    found += distances[i] <= limit
                for place in range(found):
                    i = near[place]
                    key = np.int64(distances[i]) << 32 | INT32_MAX - priorities[b, i]
                    for rank in range(k - 1, 0, -1):
                        best[rank] = max(best[rank - 1], min(best[rank], key))
                    best[0] = min(best[0], key)
                limit = min(limit, np.int32(best[k - 1] >> 32))
                to_boxes[b] = NO_POINT
                nearest = _minimum(to_boxes)
            for rank in range(k):
                groups[cloud, q, rank] = best[rank] & INT32_MAX


@subroutine
def _just_enough(distances: np.ndarray, k: int) -> np.int32:
    """A limit that `k` of the distances, or a few more, lie within."""
    limit = np.int32(INT32_MAX)
    for bit in range(30, 20, -1):
        lower, within = np.int32(limit - (1 << bit)), np.int32(0)
        for i in range(BUCKET):
            within = np.int32(within + (distances[i] <= lower))
        limit = lower if within >= k else limit
    return limit


@kernel
def find_in_ball(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, limit: int, first: int, stop: int
) -> None:
    """Fill the rows of `groups` (B, Q, k) from `first` up to `stop` with points below `limit`."""
    _, query_count, k = groups.shape
    distances = np.empty(points.shape[1], np.int32)

    for cloud in range(first // query_count, (stop - 1) // query_count + 1):
        xyz = points[cloud].T.copy()
        for q in _queries_among_rows(cloud, query_count, first, stop):
            x, y, z = queries[cloud, q, 0], queries[cloud, q, 1], queries[cloud, q, 2]
            for i in range(len(distances)):
                distances[i] = _distance_bits(x - xyz[0, i], y - xyz[1, i], z - xyz[2, i])
            group, found = groups[cloud, q], 0
            for i in range(len(distances)):
                if distances[i] < limit:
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
def _fill_keys(keys: np.ndarray, query: np.ndarray, xyz: np.ndarray) -> None:
    """`xyz` is (3, N), so that a vector register loads one coordinate of many points."""
    x, y, z = query[0], query[1], query[2]
    for i in range(xyz.shape[1]):
        keys[i] = np.int64(_distance_bits(x - xyz[0, i], y - xyz[1, i], z - xyz[2, i])) << 32 | i


@subroutine
def _minimum(keys: np.ndarray) -> int:
    smallest = NO_POINT
    for i in range(len(keys)):
        smallest = min(smallest, keys[i])
    return smallest
