"""Exact farthest point sampling that skips most of the points at each step.

Nearby points share a bucket. A new choice cannot bring any point of a bucket closer to the chosen
set if the bucket's bounding box is farther away than its farthest point already is. Rounding is
monotonic, so this holds in float32 too.

Squared distances are kept as int32 bits, which sort as the floats do: the compiler vectorises a
maximum over integers, but not over floats. Ties go to the highest priority, the reversed index.
"""

from __future__ import annotations

import numpy as np

from point2vec.ops.backends.numba.compiling import kernel, subroutine

BUCKET = 128  # points in a bucket
INT32_MAX = 2**31 - 1  # above every distance and every index
TAKEN = -1  # the distance of a chosen point: below its duplicates, so it is never chosen again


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
    to_update = np.empty(buckets, np.uint32)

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

        updates = 0
        for b in range(buckets):  # without a branch, which the processor could not predict
            to_update[updates] = b
            updates += in_reach[b]

        for update in range(updates):
            b, largest, priority = to_update[update], np.int32(TAKEN), np.int32(0)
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
