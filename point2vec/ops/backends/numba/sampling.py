"""Exact farthest point sampling that skips most of the points at each step.

Nearby points share a bucket. A new choice cannot bring any point of a bucket closer to the chosen
set if the bucket's bounding box is farther away than its farthest point already is. Rounding is
monotonic, so this holds in float32 too.

Non-negative floats sort as their bits do, so distances are compared as int32: the compiler
vectorises a maximum over integers, but not over floats.
"""

from __future__ import annotations

import numpy as np

from point2vec.ops.backends.numba.compiling import kernel, subroutine

BUCKET = 128  # points in a bucket
TAKEN = -1  # the distance of a chosen point: below its duplicates, so it is never chosen again
UNREACHED = 2**31 - 1  # above every distance, and every index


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
    xyz, indices, to_chosen = _fill_buckets(points, slots)
    low, high = _bounding_boxes(xyz)
    buckets = len(indices)
    to_box = np.empty(buckets, np.int32)
    farthest = np.full((2, buckets), UNREACHED, np.int32)  # each bucket's distance and index

    for step in range(len(chosen)):
        chosen[step] = latest
        to_chosen[slots[latest] // BUCKET, slots[latest] % BUCKET] = TAKEN
        x, y, z = points[latest, 0], points[latest, 1], points[latest, 2]
        for b in range(buckets):
            to_box[b] = _squared_length(
                _gap(x, low[0, b], high[0, b]),
                _gap(y, low[1, b], high[1, b]),
                _gap(z, low[2, b], high[2, b]),
            )
        for b in range(buckets):
            if to_box[b] <= farthest[0, b]:  # always true for the bucket of the latest choice
                for i in range(to_chosen.shape[1]):
                    distance = _squared_length(x - xyz[b, 0, i], y - xyz[b, 1, i], z - xyz[b, 2, i])
                    to_chosen[b, i] = min(to_chosen[b, i], distance)
                farthest[0, b], farthest[1, b] = _largest(to_chosen[b], indices[b])
        _, latest = _largest(farthest[0], farthest[1])


@subroutine
def _squared_length(x: np.float32, y: np.float32, z: np.float32) -> np.int32:
    return np.float32(x * x + y * y + z * z).view(np.int32)


@subroutine
def _gap(value: np.float32, low: np.float32, high: np.float32) -> np.float32:
    return value - min(max(value, low), high)


@subroutine
def _largest(distances: np.ndarray, indices: np.ndarray) -> tuple[np.int32, np.int32]:
    """The largest distance, and the lowest index that has it."""
    largest, lowest = np.int32(TAKEN), np.int32(UNREACHED)
    for i in range(len(distances)):
        largest = max(largest, distances[i])
    for i in range(len(distances)):
        index = indices[i]
        lowest = min(lowest, index if distances[i] == largest else np.int32(UNREACHED))
    return largest, lowest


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
    """Coordinates (buckets, 3, BUCKET), and indices and first distances (buckets, BUCKET)."""
    buckets = (len(points) + BUCKET - 1) // BUCKET
    xyz = np.empty((buckets, 3, BUCKET), np.float32)
    indices = np.zeros((buckets, BUCKET), np.int32)
    to_chosen = np.full((buckets, BUCKET), TAKEN, np.int32)
    for index, slot in enumerate(slots):
        b, i = slot // BUCKET, slot % BUCKET
        indices[b, i], to_chosen[b, i] = index, UNREACHED
        for axis in range(3):
            xyz[b, axis, i] = points[index, axis]
    for i in range(len(points) - (buckets - 1) * BUCKET, BUCKET):  # pad without growing the box
        for axis in range(3):
            xyz[-1, axis, i] = xyz[-1, axis, 0]
    return xyz, indices, to_chosen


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
