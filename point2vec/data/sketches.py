"""A few numbers that tell a cloud from any other, and barely change when it is rounded or moved.

A sketch holds the sums of some plane waves over the centred and scaled points, divided by the root
of their number. In that unit two clouds differ by about 1 in every sum, even if they are samples of
the same surface. Rounding changes a sum by far less. Models store sketches, so they never change.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from scipy.spatial import KDTree

from point2vec.cloud import Cloud
from point2vec.data.preprocessing import Preprocessing, turn_y_up

# Each wave's frequency along x, y and z, in radians for the cloud's RMS radius, and its phase.
_WAVES = np.array(
    [
        [1.1, 4.3, -2.6, 0.3],
        [-3.4, 1.7, 5.2, 1.9],
        [5.8, -2.9, 1.3, 4.1],
        [2.3, 6.7, 3.9, 5.6],
        [-7.1, -1.2, 3.1, 2.7],
        [4.6, 3.5, -6.4, 0.9],
        [-1.8, 7.9, -4.5, 3.4],
        [8.3, 2.2, 2.0, 5.0],
        [2.9, -5.1, 7.6, 1.4],
        [-5.2, 5.9, 0.7, 4.6],
        [0.6, -0.8, 8.8, 2.2],
        [6.5, -7.3, -3.5, 6.0],
        [-4.0, -3.9, -5.8, 3.0],
        [9.4, 0.5, -4.1, 0.1],
        [-2.5, -9.1, 1.6, 3.8],
        [7.7, 5.5, 7.0, 1.1],
    ],
    np.float32,
)
# The columns of a sketch. The sums come twice, since a conversion may change the up axis or not.
_COUNT = 0
_TOLERANCE = 1  # by which a copy's sums may differ, as a root mean square
_SIZE = 2  # NaN where the size does not count
_AS_STORED = slice(3, 3 + len(_WAVES))
_UPRIGHT = slice(3 + len(_WAVES), 3 + 2 * len(_WAVES))
SKETCH_WIDTH = _UPRIGHT.stop

_LEAST_TOLERANCE = 0.015
_MOST_TOLERANCES = 0.12, 0.25  # for few points, and for many, which flat faces round all alike
_FINEST_STEP = 3e-4  # in radii; enough for float16, and for four significant digits
_COARSEST_STEP = 2.5e-3  # in radii, between the two largest tolerances
_REACH = 10  # interquartile ranges. A point beyond them would shrink all others to a speck.
_POINTS_AT_ONCE = 65_536
_QUERIES_AT_ONCE = 32


class Points(Protocol):
    """An array (N, 3), or something that gives its rows from a disk."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


def sketch_object(cloud: Cloud, preprocessing: Preprocessing) -> np.ndarray:
    """For a model that is blind to size, a scaled cloud is a copy too."""
    points = cloud.points
    horizontal, vertical = cloud.metres
    if horizontal != 1 or vertical != 1:
        points = points * np.array([horizontal, horizontal, vertical])
    return sketch(points, preprocessing.up_axis_of(cloud), preprocessing.shows_size)


def sketch(points: Points, up_axis: str = "y", with_size: bool = True) -> np.ndarray:
    """Points (N, 3) -> float32 (SKETCH_WIDTH,). They are read in pieces."""
    count = len(points)
    coordinates = _sorted_sample(points)
    median, reach = _median_and_reach(coordinates)
    mean, radius = _mean_and_radius(_pieces(points, median, reach), count)

    frequencies = _frequencies(up_axis)
    sums = np.zeros(frequencies.shape[:2])
    for piece in _pieces(points, median, reach):
        normalised = ((piece - mean) / radius).astype(np.float32)
        angles = frequencies @ normalised
        angles += _WAVES[:, 3:]
        sums += np.cos(angles, out=angles).sum(2)

    root = count**0.5
    result = np.empty(SKETCH_WIDTH, np.float32)
    result[_COUNT] = count
    result[_TOLERANCE] = _tolerance(_rounding_step(coordinates) / radius, root)
    result[_SIZE] = root * np.log(radius) if with_size else np.nan
    result[_AS_STORED] = sums[0] / root
    result[_UPRIGHT] = sums[-1] / root
    return result


def _sorted_sample(points: Points) -> np.ndarray:
    """The coordinates (3, n) of evenly spaced points, each axis sorted by itself."""
    stride = 1 + len(points) // _POINTS_AT_ONCE
    samples = []
    for start in range(0, len(points), _POINTS_AT_ONCE):
        sample = points[start : start + _POINTS_AT_ONCE : stride]
        samples.append(np.array(sample.T, np.float64, order="C"))
    coordinates = np.concatenate(samples, axis=1)
    coordinates.sort()
    return coordinates


def _median_and_reach(coordinates: np.ndarray) -> tuple[np.ndarray, float]:
    """Of sorted coordinates (3, N): the median (3, 1), and how far from it a point may count."""
    count = coordinates.shape[1]
    median = coordinates[:, count // 2, None]
    ranges = coordinates[:, 3 * count // 4] - coordinates[:, count // 4]
    reach = _REACH * ranges.max()
    return median, reach or np.inf


def _pieces(points: Points, median: np.ndarray, reach: float) -> Iterator[np.ndarray]:
    """The points' offsets (3, n) from the median, in float64 and within reach."""
    for start in range(0, len(points), _POINTS_AT_ONCE):
        piece = points[start : start + _POINTS_AT_ONCE]
        offsets = np.subtract(piece.T, median, order="C")
        yield offsets.clip(-reach, reach, out=offsets)


def _mean_and_radius(pieces: Iterator[np.ndarray], count: int) -> tuple[np.ndarray, float]:
    total = np.zeros((3, 1))
    squares = 0.0
    for piece in pieces:
        total += piece.sum(1, keepdims=True)
        squares += float(np.vdot(piece, piece))
    mean = total / count
    variance = squares / count - float(np.vdot(mean, mean))
    if variance <= 0:
        return mean, 1.0
    return mean, variance**0.5


def _frequencies(up_axis: str) -> np.ndarray:
    """(frames, waves, 3): for the cloud as it is stored, and as it is turned upright, if it is."""
    as_stored = _WAVES[:, :3]
    if up_axis in ("y", "any"):
        return as_stored[None]
    rotation = turn_y_up(np.eye(3, dtype=np.float32), up_axis)
    return np.stack([as_stored, as_stored @ rotation.T])


def _rounding_step(coordinates: np.ndarray) -> float:
    """The most that sorted coordinates (3, N) can have been rounded to: their smallest gap."""
    gaps = coordinates[:, 1:] - coordinates[:, :-1]
    gaps[gaps == 0] = np.inf
    steps = gaps.min(1, initial=np.inf)
    return steps[steps < np.inf].max(initial=0)


def _tolerance(step: float, root: float) -> float:
    """For a rounding `step` in radii, and the `root` of the number of points."""
    for_few, for_many = _MOST_TOLERANCES
    most = min(max(root * _COARSEST_STEP, for_few), for_many)
    needed = max(root * step, root * _FINEST_STEP, _LEAST_TOLERANCE)
    return min(needed, most)


def are_sketches(rows: np.ndarray) -> bool:
    if rows.shape[1] != SKETCH_WIDTH:
        return False
    is_valid = np.isfinite(rows)
    is_valid[:, _SIZE] |= np.isnan(rows[:, _SIZE])
    return bool(is_valid.all())


def matching_pairs(sketches: np.ndarray) -> np.ndarray:
    """Pairs (P, 2) of rows of (n, SKETCH_WIDTH), enough to connect each cloud with its copies."""
    shared = [sketches[:, _COUNT]]
    sizes = sketches[:, _SIZE]
    if not np.isnan(sizes).any():
        shared.append(sizes)
    frames = [sketches[:, _AS_STORED]]
    if not np.array_equal(frames[0], sketches[:, _UPRIGHT]):
        frames.append(sketches[:, _UPRIGHT])
    radii = sketches[:, _TOLERANCE] * len(_WAVES) ** 0.5
    pairs = []
    for sums in frames:
        pairs += _pairs_within(np.column_stack([*shared, sums]), radii)
    return np.array(pairs, np.int64).reshape(-1, 2)


def _pairs_within(positions: np.ndarray, radii: np.ndarray) -> list[tuple[int, int]]:
    """The coarsest clouds search first. One that was found does not, so many copies cost little."""
    tree = KDTree(positions)
    order = np.argsort(-radii, kind="stable")
    is_found = np.zeros(len(order), bool)
    pairs = []
    for start in range(0, len(order), _QUERIES_AT_ONCE):
        rows = order[start : start + _QUERIES_AT_ONCE]
        rows = rows[~is_found[rows]]
        neighbourhoods = tree.query_ball_point(positions[rows], radii[rows])
        for row, neighbours in zip(rows.tolist(), neighbourhoods, strict=True):
            if len(neighbours) > 1 and not is_found[row]:
                is_found[neighbours] = True
                pairs += [(row, neighbour) for neighbour in neighbours]
    return pairs
