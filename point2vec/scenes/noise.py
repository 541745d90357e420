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
    order = heights.argsort()
    ascending = heights[order]
    starts_a_layer = np.diff(ascending) > _GAP
    layers = np.r_[0, starts_a_layer].cumsum()
    sizes = np.bincount(layers)
    scene = ascending[layers == sizes.argmax()]

    is_far_below = ascending < scene[0] - _FARTHEST
    is_far_above = ascending > scene[-1] + _FARTHEST
    fewest = min(_FEWEST, len(scene))
    is_in_small_layer = sizes[layers] < fewest
    is_noise = np.empty(len(heights), bool)
    is_noise[order] = is_far_below | is_far_above | is_in_small_layer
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
    """
    for _ in range(_ROUNDS):
        has_changed = False
        for cell in range(first, end):
            neighbours = _neighbours(keys, lows, cell)
            cell_heights = heights[starts[cell] : starts[cell + 1]]
            count = len(cell_heights)
            if not _is_a_pit(lows, cell, neighbours, count, voxel):
                continue
            ascending = np.sort(cell_heights).astype(np.float32)
            floor, floor_size = _find_floor(ascending, voxel)
            # The denser the floor, the more neighbours may be level with the noise by chance.
            by_chance = _CHANCE * floor_size
            lowest = np.searchsorted(ascending, lows[cell])
            for point in range(lowest, floor):
                steps = np.abs(lows[neighbours] - lows[cell]) / voxel
                if _lies_on_a_surface(steps, by_chance):
                    break
                near = neighbours[steps <= _NEAR]
                if _any_has_a_floor(near, lows, starts, heights, voxel):
                    break
                if point + 1 < count:
                    lows[cell] = ascending[point + 1]
                else:
                    lows[cell] = np.inf
                has_changed = True
        if not has_changed:
            break


@subroutine
def _neighbours(keys: np.ndarray, lows: np.ndarray, cell: int) -> np.ndarray:
    """The numbers of the cells around this one that hold more than noise."""
    side = 2 * _AROUND + 1
    neighbours = np.empty(side**2, np.int64)
    count = 0
    for row in range(-_AROUND, _AROUND + 1):
        middle_key = keys[cell] + (row << 32)
        last_key = middle_key + _AROUND
        other = np.searchsorted(keys, middle_key - _AROUND)
        while other < len(keys) and keys[other] <= last_key:
            if other != cell and lows[other] < np.inf:
                neighbours[count] = other
                count += 1
            other += 1
    return neighbours[:count]


@subroutine
def _is_a_pit(
    lows: np.ndarray, cell: int, neighbours: np.ndarray, point_count: int, voxel: float
) -> bool:
    """Whether the lowest points of nearly all the cell's neighbours are well above its own."""
    well_above = lows[cell] + _ABOVE * voxel
    is_above = lows[neighbours] > well_above
    # The more points a cell has, the more of its neighbours may hold noise too.
    noisy_fraction = min(0.5, _MOST_NOISE * point_count)
    clean_neighbours = len(neighbours) * (1 - noisy_fraction)
    return is_above.sum() >= max(_COMPANY, clean_neighbours)


@subroutine
def _find_floor(ascending: np.ndarray, voxel: float) -> tuple[int, int]:
    """The index of the lowest point that has company, and the size of its layer.

    If no point has company, the index lies past the end.
    """
    count = len(ascending)
    layer_ends = np.searchsorted(ascending, ascending + _LAYER * voxel)
    for point in range(count):
        layer_size = layer_ends[point] - point
        if layer_size > _COMPANY:
            return point, layer_size
    return count, 0


@subroutine
def _lies_on_a_surface(steps: np.ndarray, by_chance: float) -> bool:
    """`steps` are the differences in height, in voxels, to the lowest points of the neighbours."""
    level_count = (steps <= _LEVEL).sum()
    if level_count >= _COMPANY + by_chance:
        return True
    near_count = (steps <= _NEAR).sum()
    return near_count >= len(steps) / 4 + 2 * by_chance


@subroutine
def _any_has_a_floor(
    cells: np.ndarray, lows: np.ndarray, starts: np.ndarray, heights: np.ndarray, voxel: float
) -> bool:
    for cell in cells:
        cell_heights = heights[starts[cell] : starts[cell + 1]]
        distances = np.abs(cell_heights - lows[cell])
        is_on_floor = distances < _LAYER * voxel
        if is_on_floor.sum() > 2 * _COMPANY:
            return True
    return False
