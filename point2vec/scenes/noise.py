"""Finds the noise that nobody has marked, so that it reaches neither ground nor encoder."""

import numpy as np

from point2vec.ops.numba_jit import kernel, subroutine

# Points that a vertical gap sets apart from the scene are noise if they are few or far off.
_GAP = 10  # voxels
_FEWEST = 8  # points
_FARTHEST = 200  # voxels

# How many voxels a neighbouring cell's lowest point is away when it is level, near, or well above
_LEVEL = 1
_NEAR = 3
_ABOVE = 4

_AROUND = 2  # cells to each side that count as neighbours
_ROUNDS = 16  # passes over the cells, at most
_MOST_NOISE = 0.01  # the fraction of a cell's points that may be noise
_CHANCE = 0.05  # how many neighbours are level by chance, for each point on a cell's floor

# A point has company if so many points lie within so many voxels above it.
_COMPANY = 3
_LAYER = 2


def is_apart(heights: np.ndarray) -> np.ndarray:
    """Heights (N,) are in voxels. They fall into layers, of which the fullest is the scene."""
    ascending = np.sort(heights)
    starts_a_layer = np.diff(ascending) > _GAP
    if not starts_a_layer.any():
        return np.zeros(len(heights), bool)
    layers = np.r_[0, starts_a_layer].cumsum()
    sizes = np.bincount(layers)
    scene = ascending[layers == sizes.argmax()]

    is_far_below = ascending < scene[0] - _FARTHEST
    is_far_above = ascending > scene[-1] + _FARTHEST
    fewest = min(_FEWEST, len(scene))
    is_in_small_layer = sizes[layers] < fewest
    is_noise = np.empty(len(heights), bool)
    is_noise[heights.argsort()] = is_far_below | is_far_above | is_in_small_layer
    return is_noise


@kernel
def raise_pits(
    keys: np.ndarray,
    lows: np.ndarray,
    starts: np.ndarray,
    heights: np.ndarray,
    voxel: float,
    first: int,
    end: int,
) -> None:
    """Lift the `lows` of some cells over low noise. Each cell's `heights` begin at its `starts`.

    An echo from underground is alone at its height, in its cell and among the lowest points of the
    cells around. The few pulses that reach the floor of a forest are alone in their cells too, but
    they lie on a common surface.

    These are plain loops, since numba takes seconds to compile each of NumPy's functions.
    """
    nearby = np.empty((2 * _AROUND + 1) ** 2, np.int64)
    for _ in range(_ROUNDS):
        has_changed = False
        row_starts = np.zeros(2 * _AROUND + 1, np.int64)
        for cell in range(first, end):
            count = _find_neighbours(keys, lows, cell, row_starts, nearby)
            neighbours = nearby[:count]
            cell_heights = heights[starts[cell] : starts[cell + 1]]
            if not _is_a_pit(lows, cell, neighbours, len(cell_heights), voxel):
                continue
            floor, floor_size = _find_floor(cell_heights, voxel)
            # The denser the floor, the more neighbours may be level with the noise by chance.
            by_chance = _CHANCE * floor_size
            while lows[cell] < floor:
                if _lies_on_a_surface(lows, cell, neighbours, voxel, by_chance):
                    break
                if _is_near_a_floor(lows, cell, neighbours, starts, heights, voxel):
                    break
                lows[cell] = _next_above(cell_heights, lows[cell])
                has_changed = True
        if not has_changed:
            break


@subroutine
def _find_neighbours(
    keys: np.ndarray, lows: np.ndarray, cell: int, row_starts: np.ndarray, neighbours: np.ndarray
) -> int:
    """List the cells around this one that hold more than noise, and return their number.

    The cells come in order, so the search in each row goes on from `row_starts`.
    """
    count = 0
    for row in range(len(row_starts)):
        middle_key = keys[cell] + ((row - _AROUND) << 32)
        other = row_starts[row]
        while other < len(keys) and keys[other] < middle_key - _AROUND:
            other += 1
        row_starts[row] = other
        while other < len(keys) and keys[other] <= middle_key + _AROUND:
            if other != cell and lows[other] < np.inf:
                neighbours[count] = other
                count += 1
            other += 1
    return count


@subroutine
def _is_a_pit(
    lows: np.ndarray, cell: int, neighbours: np.ndarray, point_count: int, voxel: float
) -> bool:
    """Whether the lowest points of nearly all the cell's neighbours are well above its own."""
    above_count = 0
    for other in neighbours:
        above_count += lows[other] > lows[cell] + _ABOVE * voxel
    # The more points a cell has, the more of its neighbours may hold noise too.
    noisy_fraction = min(0.5, _MOST_NOISE * point_count)
    clean_neighbours = len(neighbours) * (1 - noisy_fraction)
    return above_count >= _COMPANY and above_count >= clean_neighbours


@subroutine
def _next_above(heights: np.ndarray, level: np.float32) -> np.float32:
    """The lowest of the heights above a level, or infinity."""
    lowest = np.float32(np.inf)
    for height in heights:
        if level < np.float32(height) < lowest:
            lowest = np.float32(height)
    return lowest


@subroutine
def _find_floor(heights: np.ndarray, voxel: float) -> tuple[np.float32, int]:
    """The height of the lowest point that has company, or infinity, and the size of its layer."""
    level = np.float32(-np.inf)
    while True:
        level = _next_above(heights, level)
        layer_size = 0
        for height in heights:
            layer_size += level <= np.float32(height) < level + _LAYER * voxel
        if layer_size > _COMPANY or level == np.inf:
            return level, layer_size


@subroutine
def _lies_on_a_surface(
    lows: np.ndarray, cell: int, neighbours: np.ndarray, voxel: float, by_chance: float
) -> bool:
    level_count = 0
    near_count = 0
    for other in neighbours:
        step = abs(lows[other] - lows[cell]) / voxel
        level_count += step <= _LEVEL
        near_count += step <= _NEAR
    if level_count >= _COMPANY + by_chance:
        return True
    return near_count >= len(neighbours) / 4 + 2 * by_chance


@subroutine
def _is_near_a_floor(
    lows: np.ndarray,
    cell: int,
    neighbours: np.ndarray,
    starts: np.ndarray,
    heights: np.ndarray,
    voxel: float,
) -> bool:
    """Whether a neighbour at about this cell's height has many points there."""
    for other in neighbours:
        if abs(lows[other] - lows[cell]) / voxel > _NEAR:
            continue
        floor_size = 0
        for point in range(starts[other], starts[other + 1]):
            floor_size += abs(heights[point] - lows[other]) < _LAYER * voxel
        if floor_size > 2 * _COMPANY:
            return True
    return False
