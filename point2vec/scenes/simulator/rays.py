"""Casts the parallel pulses of one flight strip.

A pulse at `start` passes through `start + lean * z` at each height z, so every object covers a
patch of starts. Each object visits the pulses in its patch, as in a renderer's depth buffer.
"""

from typing import Any, NamedTuple

import numpy as np

from point2vec.ops.numba_backend import kernel, subroutine
from point2vec.scenes.simulator.land import STEP
from point2vec.scenes.simulator.plants import Plants

GROUND, VEGETATION = 2, 5
_HITS = 10  # the highest that a pulse remembers
_HEIGHT, _SHARE, _CODE = range(3)


class Scanner(NamedTuple):
    footprint: float  # the radius of a pulse, in metres
    leafiness: float  # the mean share of a pulse that foliage stops
    threshold: float  # the least share of a pulse that makes a return
    dead_zone: float  # metres after a return, in which the next is missed
    most_returns: int
    tolerance: float  # the height up to which the survey calls a plant ground


def cast(
    pulses: np.ndarray,
    lean: np.ndarray,
    terrain: np.ndarray,
    solids: np.ndarray,
    plants: Plants,
    scanner: Scanner,
    random: np.random.Generator,
) -> np.ndarray:
    """Rows of x, y, z, code, the return's number, and the number of its pulse's returns."""
    starts = pulses - lean * terrain.mean()
    corner = starts.min(0)
    squares = (starts - corner).astype(np.int64)  # of a metre
    shape = squares.max(0) + 1
    numbers = squares[:, 0] * shape[1] + squares[:, 1]
    starts = starts[numbers.argsort(kind="stable")]
    firsts = np.r_[0, np.bincount(numbers, minlength=shape.prod()).cumsum()]
    grid = corner, shape, firsts

    hits = np.full((len(starts), _HITS, 3), -np.inf, np.float32)
    ground = np.empty(len(starts))
    _meet_terrain(starts / STEP, lean / STEP, terrain.astype(float), hits, ground)
    feet = (starts + lean * ground[:, None]) / STEP
    for heights, cover, depth in plants.layers:
        fields = heights.astype(float), cover.astype(float)
        _meet_layer(feet, *fields, depth, scanner.leafiness, hits, ground, random)
    _meet_solids(starts, lean, grid, solids, scanner.footprint, hits, random)
    _meet_foliage(starts, lean, grid, plants.clumps, scanner.leafiness, hits, ground, random)
    found = np.zeros((len(starts), scanner.most_returns), np.int64)
    _detect(hits, scanner.threshold, scanner.dead_zone, found)
    pulse, number = np.nonzero(found)
    z, _, codes = hits[pulse, found[pulse, number] - 1].T
    codes[(codes == VEGETATION) & (z < ground[pulse] + scanner.tolerance)] = GROUND
    counts = np.bincount(pulse)[pulse]
    return np.c_[starts[pulse] + lean * z[:, None], z, codes, number + 1, counts]


@kernel
def _meet_terrain(
    starts: np.ndarray, lean: np.ndarray, terrain: np.ndarray, hits: np.ndarray, ground: np.ndarray
) -> None:
    """`starts` and `lean` count the terrain's samples."""
    lowest, highest, z = terrain.min(), terrain.max(), 0.0
    for pulse in range(len(starts)):
        x, y = starts[pulse, 0], starts[pulse, 1]
        low, high = z - 0.3, z + 0.3  # most pulses end near the one before
        if not (
            _sample(terrain, x + lean[0] * low, y + lean[1] * low) > low
            and _sample(terrain, x + lean[0] * high, y + lean[1] * high) < high
        ):
            low, high = lowest, highest
        while high - low > 0.02:  # by halving, which finds the face of a cliff too
            z = (low + high) / 2
            if _sample(terrain, x + lean[0] * z, y + lean[1] * z) > z:
                low = z
            else:
                high = z
        z = ground[pulse] = (low + high) / 2
        _add(hits[pulse], z, 1.0, GROUND)


@kernel
def _meet_layer(
    feet: np.ndarray,
    heights: np.ndarray,
    cover: np.ndarray,
    depth: float,
    leafiness: float,
    hits: np.ndarray,
    ground: np.ndarray,
    random: np.random.Generator,
) -> None:
    for pulse in range(len(feet)):
        if random.random() < _sample(cover, feet[pulse, 0], feet[pulse, 1]):
            top = height = _sample(heights, feet[pulse, 0], feet[pulse, 1])
            for hit in range(1, 5):  # the leaves thin out below the top
                height -= top * depth * hit * random.exponential()
                if height > 0:
                    share = leafiness * random.exponential()
                    _add(hits[pulse], ground[pulse] + height, share, VEGETATION)


@kernel
def _meet_solids(
    starts: np.ndarray,
    lean: np.ndarray,
    grid: Any,
    solids: np.ndarray,
    footprint: float,
    hits: np.ndarray,
    random: np.random.Generator,
) -> None:
    for solid in solids:
        x, y, angle, length, width, bottom, top, code, pitch, _, rise, tilt, grade, opacity = solid
        cos, sin = np.cos(angle), np.sin(angle)
        swing = abs(tilt) * width + abs(grade) * length
        low, high = bottom - swing, top + min(rise, pitch * width) + swing
        east, north = abs(cos) * length + abs(sin) * width, abs(sin) * length + abs(cos) * width
        leaning = lean[0] * cos + lean[1] * sin, lean[1] * cos - lean[0] * sin
        for first, end in _runs(grid, lean, x, y, east + footprint, north + footprint, low, high):
            for pulse in range(first, end):
                dx, dy = starts[pulse, 0] - x, starts[pulse, 1] - y
                start = dx * cos + dy * sin, dy * cos - dx * sin
                grazed = _enter(solid, start, leaning, footprint)
                if grazed == -np.inf:
                    continue
                z = _enter(solid, start, leaning, 0.0)
                if z < grazed - 1:  # only the rim of the pulse has touched an edge
                    _add(hits[pulse], grazed, opacity * 0.5 * random.random(), code)
                is_whole = _enter(solid, start, leaning, -footprint) > z - 1
                _add(hits[pulse], z, opacity * (1.0 if is_whole else 0.5 + random.random()), code)


@kernel
def _meet_foliage(
    starts: np.ndarray,
    lean: np.ndarray,
    grid: Any,
    clumps: np.ndarray,
    leafiness: float,
    hits: np.ndarray,
    ground: np.ndarray,
    random: np.random.Generator,
) -> None:
    for clump in clumps:
        x, y, z, radius, half, leaves = clump
        steep = lean[0] ** 2 + lean[1] ** 2 + (radius / half) ** 2
        for first, end in _runs(grid, lean, x, y, radius, radius, z - half, z + half):
            for pulse in range(first, end):
                dx, dy = starts[pulse, 0] + lean[0] * z - x, starts[pulse, 1] + lean[1] * z - y
                middle = -(dx * lean[0] + dy * lean[1]) / steep
                square = middle**2 - (dx**2 + dy**2 - radius**2) / steep
                if square > 0:
                    depth = random.exponential() / leaves
                    height = z + middle + square**0.5 - depth
                    if depth < 2 * square**0.5 and height > ground[pulse]:
                        _add(hits[pulse], height, leafiness * random.exponential(), VEGETATION)


@kernel
def _detect(hits: np.ndarray, threshold: float, dead_zone: float, found: np.ndarray) -> None:
    """Which of each pulse's hits, counted from 1, are strong enough and far enough apart."""
    for pulse in range(len(hits)):
        energy, latest, count = 1.0, np.inf, 0
        for place in range(_HITS):
            height, share, _ = hits[pulse, place]
            if height == -np.inf or count == found.shape[1]:
                break
            echo = energy * min(share, 1.0)
            energy -= echo
            if echo > threshold and height < latest - dead_zone:
                found[pulse, count], latest, count = place + 1, height, count + 1


@subroutine
def _add(hits: np.ndarray, height: float, share: float, code: float) -> None:
    """Keep a pulse's hits (_HITS, 3) in order, from the top down."""
    place = _HITS
    while place and hits[place - 1, _HEIGHT] < height:
        place -= 1
        if place < _HITS - 1:
            for column in range(3):
                hits[place + 1, column] = hits[place, column]
    if place < _HITS:
        hits[place, _HEIGHT], hits[place, _SHARE], hits[place, _CODE] = height, share, code


@subroutine
def _sample(field: np.ndarray, x: float, y: float) -> float:
    x, y = min(max(x, 0.0), len(field) - 1.001), min(max(y, 0.0), len(field) - 1.001)
    i, j = int(x), int(y)
    near = field[i, j] + (y - j) * (field[i, j + 1] - field[i, j])
    far = field[i + 1, j] + (y - j) * (field[i + 1, j + 1] - field[i + 1, j])
    return near + (x - i) * (far - near)


@subroutine
def _runs(
    grid: Any,
    lean: np.ndarray,
    x: float,
    y: float,
    east: float,
    north: float,
    low: float,
    high: float,
) -> list[tuple[int, int]]:
    """Ranges of the pulses that may pass through a box around x and y."""
    corner, shape, firsts = grid
    x, y = x - corner[0] - lean[0] * (low + high) / 2, y - corner[1] - lean[1] * (low + high) / 2
    east, north = east + abs(lean[0]) * (high - low) / 2, north + abs(lean[1]) * (high - low) / 2
    south_end, north_end = (
        min(max(int(y - north), 0), shape[1]),
        min(max(int(y + north) + 1, 0), shape[1]),
    )
    rows = range(max(int(x - east), 0), min(int(x + east) + 1, shape[0]))
    return [
        (firsts[row * shape[1] + south_end], firsts[row * shape[1] + north_end]) for row in rows
    ]


@subroutine
def _enter(solid: np.ndarray, start: Any, lean: Any, margin: float) -> float:
    """The height at which a ray enters a solid that is wider by a margin, or minus infinity."""
    _, _, _, length, width, bottom, top, _, pitch, hip, rise, tilt, grade, _ = solid
    length, width = length + margin, width + margin
    low, high = -1e9, 1e9
    for side in (-1.0, 1.0):
        # Each face is along * u + across * v + up * z <= limit, in the solid's own frame.
        for along, across, up, limit in (
            (side, 0.0, 0.0, length),
            (0.0, side, 0.0, width),
            (0.0, 0.0, side, top + rise if side > 0 else -bottom),
            (0.0, side * pitch, 1.0, top + pitch * width),
            (side * hip, 0.0, 1.0, top + hip * length),
        ):
            along, across = along - up * grade, across - up * tilt
            rate = along * lean[0] + across * lean[1] + up + 1e-12
            crossing = (limit - along * start[0] - across * start[1]) / rate
            low, high = (low, min(high, crossing)) if rate > 0 else (max(low, crossing), high)
    return high if low < high else -np.inf
