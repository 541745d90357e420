"""Casts the parallel pulses of one flight strip.

A pulse at `start` passes through `start + lean * z` at each height z, so every object covers a
patch of starts. Each object visits the pulses in its patch, as in a renderer's depth buffer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from point2vec.ops.numba_jit import kernel, subroutine
from point2vec.scenes.simulator.land import STEP
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.solid import Solid

GROUND = 2
VEGETATION = 5
_HITS = 10  # the highest that a pulse remembers
_HEIGHT, _STOPPED, _CODE = range(3)  # a hit's columns; it stops a fraction of the pulse


class Scanner(NamedTuple):
    footprint: float  # the radius of a pulse, in metres
    leafiness: float  # the mean fraction of a pulse that foliage stops
    threshold: float  # the least fraction of a pulse that makes a return
    dead_zone: float  # metres after a return, in which the next is missed
    most_returns: int
    tolerance: float  # the height up to which the survey calls a plant ground


def cast(
    pulses: np.ndarray,
    lean: np.ndarray,
    terrain: np.ndarray,
    solids: Sequence[Solid],
    plants: Plants,
    scanner: Scanner,
    random: np.random.Generator,
) -> np.ndarray:
    """Rows of x, y, z, code, the return's number, and the number of its pulse's returns."""
    starts = pulses - lean * terrain.mean()
    starts, grid = _sort_into_grid(starts)
    pulse_count = len(starts)
    hits = np.full((pulse_count, _HITS, 3), -np.inf, np.float32)
    ground = np.empty(pulse_count)  # the height at which each pulse meets the terrain

    _meet_terrain(starts / STEP, lean / STEP, terrain.astype(float), hits, ground)
    feet = starts + lean * ground[:, None]
    feet /= STEP
    leafiness = scanner.leafiness
    for layer in plants.layers:
        heights = layer.heights.astype(float)
        cover = layer.cover.astype(float)
        _meet_layer(feet, heights, cover, layer.depth, leafiness, hits, ground, random)
    table = np.array(solids, np.float64).reshape(-1, len(Solid._fields))
    _meet_solids(starts, lean, grid, table, scanner.footprint, hits, random)
    _meet_foliage(starts, lean, grid, plants.clumps, leafiness, hits, ground, random)
    return _returns(starts, lean, hits, ground, scanner)


def _sort_into_grid(starts: np.ndarray) -> tuple[np.ndarray, Any]:
    """Sort the pulses by squares of a metre.

    The grid is its corner, its shape, and the index of each square's first pulse.
    """
    corner = starts.min(0)
    squares = (starts - corner).astype(np.int64)
    shape = squares.max(0) + 1
    rows, columns = squares.T
    numbers = rows * shape[1] + columns
    order = numbers.argsort(kind="stable")
    counts = np.bincount(numbers, minlength=shape.prod())
    firsts = np.r_[0, counts.cumsum()]
    grid = corner, shape, firsts
    return starts[order], grid


def _returns(
    starts: np.ndarray, lean: np.ndarray, hits: np.ndarray, ground: np.ndarray, scanner: Scanner
) -> np.ndarray:
    """The hits that the scanner detects, as the rows that `cast` gives."""
    shape = len(starts), scanner.most_returns
    detected = np.zeros(shape, np.int64)
    _detect(hits, scanner.threshold, scanner.dead_zone, detected)
    pulses, returns = np.nonzero(detected)
    hit_indices = detected[pulses, returns] - 1
    z, _, codes = hits[pulses, hit_indices].T
    is_low = z < ground[pulses] + scanner.tolerance
    is_low_plant = is_low & (codes == VEGETATION)
    codes[is_low_plant] = GROUND
    return_counts = np.bincount(pulses)[pulses]
    xy = starts[pulses] + lean * z[:, None]
    return np.c_[xy, z, codes, returns + 1, return_counts]


@kernel
def _meet_terrain(
    starts: np.ndarray, lean: np.ndarray, terrain: np.ndarray, hits: np.ndarray, ground: np.ndarray
) -> None:
    """`starts` and `lean` are in units of the terrain's samples."""
    lowest = terrain.min()
    highest = terrain.max()
    lean_x, lean_y = lean
    z = 0.0
    for pulse in range(len(starts)):
        x = starts[pulse, 0]
        y = starts[pulse, 1]
        # Most pulses end near the one before.
        low = z - 0.3
        high = z + 0.3
        terrain_at_low = _sample(terrain, x + lean_x * low, y + lean_y * low)
        terrain_at_high = _sample(terrain, x + lean_x * high, y + lean_y * high)
        if terrain_at_low <= low or terrain_at_high >= high:
            low = lowest
            high = highest
        while high - low > 0.02:  # by bisection, which finds the face of a cliff too
            z = (low + high) / 2
            if _sample(terrain, x + lean_x * z, y + lean_y * z) > z:
                low = z
            else:
                high = z
        z = (low + high) / 2
        ground[pulse] = z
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
    """`feet` are where the pulses meet the terrain, in units of its samples."""
    for pulse in range(len(feet)):
        x = feet[pulse, 0]
        y = feet[pulse, 1]
        if random.random() >= _sample(cover, x, y):
            continue
        top = _sample(heights, x, y)
        height = top
        for hit in range(1, 5):
            mean_gap = top * depth * hit  # the leaves thin out below the top
            height -= mean_gap * random.exponential()
            if height > 0:
                stopped = leafiness * random.exponential()
                z = ground[pulse] + height
                _add(hits[pulse], z, stopped, VEGETATION)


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
        x, y, angle, _, _, _, _, code, _, _, _, _, _, opacity = solid
        cos = np.cos(angle)
        sin = np.sin(angle)
        local_lean = _rotated_back(lean[0], lean[1], cos, sin)
        east, north, low, high = _bounds(solid)
        east += footprint
        north += footprint
        for first, end in _runs(grid, lean, x, y, east, north, low, high):
            for pulse in range(first, end):
                dx = starts[pulse, 0] - x
                dy = starts[pulse, 1] - y
                start = _rotated_back(dx, dy, cos, sin)
                rim_z = _enter(solid, start, local_lean, footprint)
                if rim_z == -np.inf:
                    continue
                z = _enter(solid, start, local_lean, 0.0)
                if z < rim_z - 1:  # only the rim of the pulse has touched an edge
                    stopped = opacity * 0.5 * random.random()
                    _add(hits[pulse], rim_z, stopped, code)
                stopped = opacity
                inner_z = _enter(solid, start, local_lean, -footprint)
                if inner_z <= z - 1:  # part of the pulse passes the edge
                    stopped *= 0.5 + random.random()
                _add(hits[pulse], z, stopped, code)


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
    """A pulse is inside an ellipsoid between the two roots of a quadratic in its height."""
    lean_x, lean_y = lean
    lean_squared = lean_x**2 + lean_y**2
    for clump in clumps:
        x, y, z, radius, half_height, leaves = clump
        quadratic = lean_squared + (radius / half_height) ** 2
        low = z - half_height
        high = z + half_height
        for first, end in _runs(grid, lean, x, y, radius, radius, low, high):
            for pulse in range(first, end):
                dx = starts[pulse, 0] + lean_x * z - x
                dy = starts[pulse, 1] + lean_y * z - y
                linear = dx * lean_x + dy * lean_y
                constant = dx**2 + dy**2 - radius**2
                middle = -linear / quadratic
                discriminant = middle**2 - constant / quadratic
                if discriminant <= 0:
                    continue
                half_chord = discriminant**0.5
                depth = random.exponential() / leaves
                height = z + middle + half_chord - depth
                if depth < 2 * half_chord and height > ground[pulse]:
                    stopped = leafiness * random.exponential()
                    _add(hits[pulse], height, stopped, VEGETATION)


@kernel
def _detect(hits: np.ndarray, threshold: float, dead_zone: float, detected: np.ndarray) -> None:
    """Note which of each pulse's hits, counted from 1, are strong enough and far enough apart."""
    pulse_count, most_returns = detected.shape
    for pulse in range(pulse_count):
        energy = 1.0
        last_height = np.inf
        count = 0
        for index in range(_HITS):
            height = hits[pulse, index, _HEIGHT]
            if height == -np.inf or count == most_returns:
                break
            stopped = hits[pulse, index, _STOPPED]
            echo = energy * min(stopped, 1.0)
            energy -= echo
            if echo > threshold and height < last_height - dead_zone:
                detected[pulse, count] = index + 1
                last_height = height
                count += 1


@subroutine
def _add(hits: np.ndarray, height: float, stopped: float, code: float) -> None:
    """Insert a hit among a pulse's hits (_HITS, 3), which are sorted from the top down."""
    index = _HITS
    while index and hits[index - 1, _HEIGHT] < height:
        index -= 1
        if index < _HITS - 1:
            for column in range(3):
                hits[index + 1, column] = hits[index, column]
    if index < _HITS:
        hits[index, _HEIGHT] = height
        hits[index, _STOPPED] = stopped
        hits[index, _CODE] = code


@subroutine
def _sample(field: np.ndarray, x: float, y: float) -> float:
    """Interpolate bilinearly."""
    last = len(field) - 1.001
    x = min(max(x, 0.0), last)
    y = min(max(y, 0.0), last)
    row = int(x)
    near = _along_row(field, row, y)
    far = _along_row(field, row + 1, y)
    return near + (x - row) * (far - near)


@subroutine
def _along_row(field: np.ndarray, row: int, y: float) -> float:
    column = int(y)
    left = field[row, column]
    right = field[row, column + 1]
    return left + (y - column) * (right - left)


@subroutine
def _rotated_back(x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    """A vector along and across a direction that has this cosine and sine."""
    along = x * cos + y * sin
    across = y * cos - x * sin
    return along, across


@subroutine
def _bounds(solid: np.ndarray) -> tuple[float, float, float, float]:
    """How far a solid reaches east and north of its middle, and its lowest and highest z."""
    _, _, angle, length, width, bottom, top, _, pitch, _, rise, tilt, grade, _ = solid
    cos = abs(np.cos(angle))
    sin = abs(np.sin(angle))
    east = cos * length + sin * width
    north = sin * length + cos * width
    swing_across = abs(tilt) * width
    swing_along = abs(grade) * length
    swing = swing_across + swing_along
    roof_height = min(rise, pitch * width)
    low = bottom - swing
    high = top + roof_height + swing
    return east, north, low, high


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
    row_count = shape[0]
    column_count = shape[1]
    first_row, end_row = _squares(x - corner[0], east, lean[0], low, high, row_count)
    first_column, end_column = _squares(y - corner[1], north, lean[1], low, high, column_count)
    runs = []
    for row in range(first_row, end_row):
        row_start = row * column_count
        first = firsts[row_start + first_column]
        end = firsts[row_start + end_column]
        runs.append((first, end))
    return runs


@subroutine
def _squares(
    middle: float, reach: float, lean: float, low: float, high: float, count: int
) -> tuple[int, int]:
    """Along one axis of the grid, the range of the squares whose pulses may pass through a box."""
    middle -= lean * (low + high) / 2
    reach += abs(lean) * (high - low) / 2
    first = int(middle - reach)
    end = int(middle + reach) + 1
    first = min(max(first, 0), count)
    end = min(max(end, 0), count)
    return first, end


@subroutine
def _enter(solid: np.ndarray, start: Any, lean: Any, margin: float) -> float:
    """The height at which a ray enters a solid that is wider by a margin, or minus infinity."""
    _, _, _, length, width, bottom, top, _, pitch, hip, rise, tilt, grade, _ = solid
    length += margin
    width += margin
    start_along, start_across = start
    lean_along, lean_across = lean
    low = -1e9
    high = 1e9
    for side in (-1.0, 1.0):
        # Each face is along * u + across * v + up * z <= limit, in the solid's own frame.
        level_limit = top + rise if side > 0 else -bottom
        end_wall = side, 0.0, 0.0, length
        side_wall = 0.0, side, 0.0, width
        top_or_bottom = 0.0, 0.0, side, level_limit
        side_roof = 0.0, side * pitch, 1.0, top + pitch * width
        end_roof = side * hip, 0.0, 1.0, top + hip * length
        for along, across, up, limit in (end_wall, side_wall, top_or_bottom, side_roof, end_roof):
            along -= up * grade
            across -= up * tilt
            rate = along * lean_along + across * lean_across + up + 1e-12
            slack = limit - along * start_along - across * start_across
            crossing = slack / rate
            if rate > 0:
                high = min(high, crossing)
            else:
                low = max(low, crossing)
    if low < high:
        return high
    return -np.inf
