"""Compiled, vectorised CPU kernels that round exactly as the plain version does.

Squared distances are kept as int32 bits, which sort as the floats do: the compiler vectorises a
minimum or a maximum over integers, but not over floats.

Points are ranked by a key: an int64 with the distance in its high half and an index in its low
half. One comparison of keys then also breaks a tie, without a branch.

The kernels share their subroutines, so they must share this file: see `subroutine`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from point2vec.ops.numba_jit import kernel, run_in_parts, subroutine

DEVICES = ("cpu",)

BUCKET = 128  # points in a bucket
WORTH_BUCKETS = 3000  # queries and points, from which sorting into buckets pays in kNN
MAX_MORTON_BITS = 7  # for each axis, which bounds the table of the counting sort
BLOCK = 32  # keys that share one stored minimum
LANES = 4  # queries whose tournaments take turns, since each round waits for the one before
INT32_MAX = 2**31 - 1  # above every distance and every index
NO_POINT = 2**63 - 1  # above every key
TAKEN = -1  # the distance of a chosen point: below its duplicates, so it is never chosen again

Position = tuple[np.float32, np.float32, np.float32]


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    chosen = points.new_empty((batch, count), dtype=torch.int64)
    arrays = points.numpy(), start.numpy(), chosen.numpy()
    run_in_parts(sample_clouds, arrays, items=batch, distances_each=size * count)
    return chosen


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    query_count = queries.shape[1]
    size = points.shape[1]
    is_large = min(query_count, size) >= WORTH_BUCKETS
    if is_large and k <= BLOCK:
        return _search(find_nearest_in_buckets, queries, points, k)
    return _search(find_nearest, queries, points, k)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    squared_radius = np.float32(radius * radius)
    limit = squared_radius.view(np.int32)
    return _search(find_in_ball, queries, points, k, limit)


def _search(kernel: Any, queries: Tensor, points: Tensor, k: int, *extra: object) -> Tensor:
    batch, query_count, _ = queries.shape
    size = points.shape[1]
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    arguments = queries.numpy(), points.numpy(), groups.numpy(), *extra
    rows = batch * query_count
    run_in_parts(kernel, arguments, items=rows, distances_each=size)
    return groups


# Distances and keys.


@subroutine
def _position(points: np.ndarray, index: int) -> Position:
    x = points[index, 0]
    y = points[index, 1]
    z = points[index, 2]
    return x, y, z


@subroutine
def _distance_bits(dx: np.float32, dy: np.float32, dz: np.float32) -> np.int32:
    squared = dx * dx + dy * dy + dz * dz
    return np.float32(squared).view(np.int32)


@subroutine
def _distance_to_column(position: Position, xyz: np.ndarray, column: int) -> np.int32:
    """`xyz` is (3, N), so that a vector register loads one coordinate of many points."""
    x, y, z = position
    dx = x - xyz[0, column]
    dy = y - xyz[1, column]
    dz = z - xyz[2, column]
    return _distance_bits(dx, dy, dz)


@subroutine
def _key(distance: np.int32, index: int) -> np.int64:
    return np.int64(distance) << 32 | index


@subroutine
def _key_distance(key: int) -> int:
    return key >> 32


@subroutine
def _key_index(key: int) -> int:
    return key & INT32_MAX


@subroutine
def _minimum(keys: np.ndarray) -> int:
    smallest = NO_POINT
    for i in range(len(keys)):
        smallest = min(smallest, keys[i])
    return smallest


# Nearby points share a bucket, so that a kernel can skip a whole bucket by its bounding box.
# A point's slot is its place in the order of the buckets. Its priority is `INT32_MAX - index`,
# so that the lowest index has the highest priority. Padding has priority 0.


@subroutine
def _morton_ranks(points: np.ndarray) -> np.ndarray:
    """Each point's position along a Z-shaped curve through a grid with about a cell a point."""
    size = len(points)
    ideal_bits = np.log2(size) / 3 + 0.5
    bits_per_axis = min(int(ideal_bits + 0.5), MAX_MORTON_BITS)
    side = 1 << bits_per_axis
    spread_bits = _spread_bits(side)

    extent = 0.0  # the same along each axis, or the buckets of a flat cloud would be wide
    for axis in range(3):
        low, high = _span(points, axis)
        extent = max(extent, np.float64(high) - low)
    cells_per_unit = side / extent if extent else 0.0

    codes = np.zeros(size, np.int32)  # the bits of a point's three cell numbers, interleaved
    for axis in range(3):
        low, _ = _span(points, axis)
        for i in range(size):
            coordinate = np.float64(points[i, axis])
            offset = coordinate - low
            cell = int(offset * cells_per_unit)
            cell = min(cell, side - 1)
            codes[i] |= spread_bits[cell] << axis
    return _counting_ranks(codes, side**3)


@subroutine
def _spread_bits(count: int) -> np.ndarray:
    """A table for the numbers below `count`, which turns abc in binary into a00b00c."""
    table = np.zeros(count, np.int32)
    for number in range(1, count):
        higher_bits = table[number >> 1]
        lowest_bit = number & 1
        table[number] = higher_bits << 3 | lowest_bit
    return table


@subroutine
def _span(points: np.ndarray, axis: int) -> tuple[np.float32, np.float32]:
    """The lowest and the highest coordinate along an axis."""
    low = high = points[0, axis]
    for i in range(len(points)):
        coordinate = points[i, axis]
        low = min(low, coordinate)
        high = max(high, coordinate)
    return low, high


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
def _fill_buckets(points: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates (buckets, 3, BUCKET) and the priorities (buckets, BUCKET) of the points."""
    size = len(points)
    buckets = (size + BUCKET - 1) // BUCKET
    xyz = np.empty((buckets, 3, BUCKET), np.float32)
    priorities = np.zeros((buckets, BUCKET), np.int32)
    for index, slot in enumerate(slots):
        bucket = slot // BUCKET
        i = slot % BUCKET
        priorities[bucket, i] = INT32_MAX - index
        for axis in range(3):
            xyz[bucket, axis, i] = points[index, axis]

    # Pad the last bucket with its first point, which leaves its bounding box as it is.
    last = buckets - 1
    filled = size - last * BUCKET
    for i in range(filled, BUCKET):
        for axis in range(3):
            xyz[last, axis, i] = xyz[last, axis, 0]
    return xyz, priorities


@subroutine
def _bounding_boxes(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest corner of each bucket, both (3, buckets)."""
    buckets = len(xyz)
    lows = np.empty((3, buckets), np.float32)
    highs = np.empty_like(lows)
    for bucket in range(buckets):
        for axis in range(3):
            low = high = xyz[bucket, axis, 0]
            for i in range(BUCKET):
                coordinate = xyz[bucket, axis, i]
                low = min(low, coordinate)
                high = max(high, coordinate)
            lows[axis, bucket] = low
            highs[axis, bucket] = high
    return lows, highs


@subroutine
def _distance_in_bucket(position: Position, xyz: np.ndarray, bucket: int, i: int) -> np.int32:
    x, y, z = position
    dx = x - xyz[bucket, 0, i]
    dy = y - xyz[bucket, 1, i]
    dz = z - xyz[bucket, 2, i]
    return _distance_bits(dx, dy, dz)


@subroutine
def _distance_to_box(position: Position, lows: np.ndarray, highs: np.ndarray, box: int) -> np.int32:
    x, y, z = position
    dx = _gap(x, lows[0, box], highs[0, box])
    dy = _gap(y, lows[1, box], highs[1, box])
    dz = _gap(z, lows[2, box], highs[2, box])
    return _distance_bits(dx, dy, dz)


@subroutine
def _gap(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    clamped = min(max(value, low), high)
    return value - clamped


# Farthest point sampling skips most buckets at each step. A new choice cannot bring any point of a
# bucket closer to the chosen set if the bucket's bounding box is farther away than its farthest
# point already is. Rounding is monotonic, so this holds in float32 too.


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
    xyz, priorities = _fill_buckets(points, slots)
    lows, highs = _bounding_boxes(xyz)
    to_chosen = _initial_distances(priorities)  # from each point to the nearest chosen point
    buckets = len(xyz)
    farthest = np.full(buckets, INT32_MAX, np.int32)  # each bucket's largest distance
    farthest_keys = np.empty(buckets, np.int64)  # that distance, above its point's priority
    in_reach = np.empty(buckets, np.bool_)

    for step in range(len(chosen)):
        chosen[step] = latest
        slot = slots[latest]
        to_chosen[slot // BUCKET, slot % BUCKET] = TAKEN
        position = _position(points, latest)

        for bucket in range(buckets):
            to_box = _distance_to_box(position, lows, highs, bucket)
            in_reach[bucket] = to_box <= farthest[bucket]  # true for the latest choice's bucket

        for bucket in range(buckets):
            if in_reach[bucket]:
                largest = _update_distances(to_chosen, position, xyz, bucket)
                priority = _priority_at_distance(to_chosen, priorities, bucket, largest)
                farthest[bucket] = largest
                farthest_keys[bucket] = _key(largest, priority)

        best_key = 0
        for bucket in range(buckets):
            best_key = max(best_key, farthest_keys[bucket])
        latest = INT32_MAX - _key_index(best_key)


@subroutine
def _initial_distances(priorities: np.ndarray) -> np.ndarray:
    """Before the first choice every point is as far as can be. Padding counts as taken."""
    distances = np.empty_like(priorities)
    for bucket in range(len(priorities)):
        for i in range(BUCKET):
            is_padding = priorities[bucket, i] == 0
            distances[bucket, i] = TAKEN if is_padding else INT32_MAX
    return distances


@subroutine
def _update_distances(
    to_chosen: np.ndarray, latest: Position, xyz: np.ndarray, bucket: int
) -> np.int32:
    """Lower a bucket's distances where the latest choice is nearer, and return the largest."""
    largest = np.int32(TAKEN)
    for i in range(to_chosen.shape[1]):
        to_latest = _distance_in_bucket(latest, xyz, bucket, i)
        distance = min(to_chosen[bucket, i], to_latest)
        to_chosen[bucket, i] = distance
        largest = max(largest, distance)
    return largest


@subroutine
def _priority_at_distance(
    to_chosen: np.ndarray, priorities: np.ndarray, bucket: int, distance: np.int32
) -> np.int32:
    """The highest priority among those points of a bucket that are at this distance."""
    highest = np.int32(0)
    for i in range(to_chosen.shape[1]):
        is_tied = to_chosen[bucket, i] == distance
        priority = np.int32(priorities[bucket, i] * is_tied)  # a branch would not vectorise
        highest = max(highest, priority)
    return highest


# In a search, a row is one query of one cloud, and rows are numbered across the batch. Each kernel
# fills the rows of `groups` (B, Q, k) from `first` up to `stop`.


@subroutine
def _clouds_among_rows(query_count: int, first: int, stop: int) -> range:
    first_cloud = first // query_count
    last_cloud = (stop - 1) // query_count
    return range(first_cloud, last_cloud + 1)


@subroutine
def _queries_among_rows(cloud: int, query_count: int, first: int, stop: int) -> range:
    offset = cloud * query_count
    first_query = max(first - offset, 0)
    stop_query = min(stop - offset, query_count)
    return range(first_query, stop_query)


@kernel
def find_nearest(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, first: int, stop: int
) -> None:
    """kNN by a two-level tournament: taking a neighbour changes the minimum of one block only."""
    _, query_count, k = groups.shape
    size = points.shape[1]
    blocks = (size + BLOCK - 1) // BLOCK
    padded_size = blocks * BLOCK
    keys = np.full((LANES, padded_size), NO_POINT, np.int64)
    block_keys = keys.reshape(LANES, blocks, BLOCK)
    block_minima = np.empty((LANES, blocks), np.int64)

    for cloud in _clouds_among_rows(query_count, first, stop):
        xyz = points[cloud].T.copy()
        cloud_queries = queries[cloud]
        query_range = _queries_among_rows(cloud, query_count, first, stop)
        for query in range(query_range.start, query_range.stop, LANES):
            lanes = min(LANES, query_range.stop - query)
            for lane in range(lanes):
                position = _position(cloud_queries, query + lane)
                _fill_keys(keys[lane], position, xyz)
                for block in range(blocks):
                    block_minima[lane, block] = _minimum(block_keys[lane, block])
            for rank in range(k):
                for lane in range(lanes):
                    nearest_key = _minimum(block_minima[lane])
                    nearest = _key_index(nearest_key)
                    groups[cloud, query + lane, rank] = nearest
                    keys[lane, nearest] = NO_POINT
                for lane in range(lanes):
                    nearest = groups[cloud, query + lane, rank]
                    block = nearest // BLOCK
                    block_minima[lane, block] = _minimum(block_keys[lane, block])


@subroutine
def _fill_keys(keys: np.ndarray, position: Position, xyz: np.ndarray) -> None:
    for i in range(xyz.shape[1]):
        distance = _distance_to_column(position, xyz, i)
        keys[i] = _key(distance, i)


@kernel
def find_nearest_in_buckets(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, first: int, stop: int
) -> None:
    """kNN that visits the buckets nearest first, until a box lies beyond the `k`th point so far."""
    _, query_count, k = groups.shape
    best_keys = np.empty(k, np.int64)  # of the nearest points so far, in order
    distances = np.empty(BUCKET, np.int32)
    candidates = np.empty(BUCKET, np.int32)

    for cloud in _clouds_among_rows(query_count, first, stop):
        slots = _morton_ranks(points[cloud])
        xyz, priorities = _fill_buckets(points[cloud], slots)
        lows, highs = _bounding_boxes(xyz)
        buckets = len(xyz)
        box_keys = np.empty(buckets, np.int64)
        cloud_queries = queries[cloud]
        for query in _queries_among_rows(cloud, query_count, first, stop):
            position = _position(cloud_queries, query)
            for bucket in range(buckets):
                to_box = _distance_to_box(position, lows, highs, bucket)
                box_keys[bucket] = _key(to_box, bucket)
            best_keys[:] = NO_POINT
            limit = np.int32(INT32_MAX)  # no neighbour is farther away

            box_key = _minimum(box_keys)
            while box_key != NO_POINT and _key_distance(box_key) <= limit:
                bucket = _key_index(box_key)
                for i in range(BUCKET):
                    distance = _distance_in_bucket(position, xyz, bucket, i)
                    is_padding = priorities[bucket, i] == 0
                    distances[i] = INT32_MAX if is_padding else distance
                if limit == INT32_MAX:
                    limit = _rough_limit(distances, k)
                candidate_count = _list_within(candidates, distances, limit)
                for candidate in range(candidate_count):
                    i = candidates[candidate]
                    index = INT32_MAX - priorities[bucket, i]
                    key = _key(distances[i], index)
                    _insert_key(best_keys, key)
                kth_distance = _key_distance(best_keys[k - 1])
                limit = min(limit, np.int32(kth_distance))
                box_keys[bucket] = NO_POINT
                box_key = _minimum(box_keys)

            for rank in range(k):
                groups[cloud, query, rank] = _key_index(best_keys[rank])


@subroutine
def _rough_limit(distances: np.ndarray, k: int) -> np.int32:
    """A limit that `k` of a bucket's distances, or a few more, lie within. Found by bisection."""
    limit = np.int32(INT32_MAX)
    for bit in range(30, 20, -1):
        step = 1 << bit
        lower_limit = np.int32(limit - step)
        count = np.int32(0)
        for i in range(BUCKET):
            is_within = distances[i] <= lower_limit
            count = np.int32(count + is_within)
        if count >= k:
            limit = lower_limit
    return limit


@subroutine
def _list_within(indices: np.ndarray, distances: np.ndarray, limit: np.int32) -> int:
    """Write the indices of a bucket's distances up to `limit`, and return how many there are."""
    count = 0
    for i in range(BUCKET):
        indices[count] = i  # written always and kept only sometimes, which needs no branch
        count += distances[i] <= limit
    return count


@subroutine
def _insert_key(sorted_keys: np.ndarray, key: np.int64) -> None:
    """Insert a key in order and drop the largest, without a branch."""
    last = len(sorted_keys) - 1
    for rank in range(last, 0, -1):
        before = sorted_keys[rank - 1]
        smaller = min(sorted_keys[rank], key)
        sorted_keys[rank] = max(before, smaller)
    sorted_keys[0] = min(sorted_keys[0], key)


@kernel
def find_in_ball(
    queries: np.ndarray, points: np.ndarray, groups: np.ndarray, limit: int, first: int, stop: int
) -> None:
    """Ball query. `limit` holds the bits of the squared radius."""
    _, query_count, k = groups.shape
    size = points.shape[1]
    distances = np.empty(size, np.int32)

    for cloud in _clouds_among_rows(query_count, first, stop):
        xyz = points[cloud].T.copy()
        for query in _queries_among_rows(cloud, query_count, first, stop):
            position = _position(queries[cloud], query)
            for i in range(size):
                distances[i] = _distance_to_column(position, xyz, i)

            group = groups[cloud, query]
            count = 0
            for i in range(size):
                if distances[i] < limit:
                    group[count] = i
                    count += 1
                    if count == k:
                        break
            filler = group[0] if count else distances.argmin()
            group[count:] = filler
