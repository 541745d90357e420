"""Finds the noise that nobody has marked, so that it reaches neither ground nor encoder."""

import numpy as np

from point2vec.ops.numba_backend import kernel, subroutine

# In voxels. Points that a gap above or below sets apart are noise if they are few or far off.
_GAP, _FEWEST, _FARTHEST = 10, 8, 200
# In voxels: how far a neighbouring cell's lowest point is when it is level, near, or well above.
_LEVEL, _NEAR, _ABOVE = 1, 3, 4
_AROUND, _ROUNDS = 2, 16  # cells to each side, and passes over them
_MOST_NOISE, _CHANCE = 0.01, 0.05  # of a cell's points, and of those on its floor
_COMPANY, _LAYER = 3, 2  # so many points within so many voxels above it keep a point company


def is_apart(heights: np.ndarray) -> np.ndarray:
    """Heights (N,) are in voxels. They fall into layers, of which the fullest is the scene."""
    order = heights.argsort()
    ascending = heights[order]
    layer = np.r_[0, np.diff(ascending) > _GAP].cumsum()
    sizes = np.bincount(layer)
    main = ascending[layer == sizes.argmax()]
    is_far = (ascending < main[0] - _FARTHEST) | (ascending > main[-1] + _FARTHEST)
    is_noise = np.empty(len(heights), bool)
    is_noise[order] = is_far | (sizes[layer] < min(_FEWEST, sizes.max()))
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
            around, own = _around(keys, lows, cell), heights[starts[cell] : starts[cell + 1]]
            above = (lows[around] > lows[cell] + _ABOVE * voxel).sum()
            # The more points a cell has, the more of its neighbours may hold noise too.
            if above < max(_COMPANY, len(around) * (1 - min(0.5, _MOST_NOISE * len(own)))):
                continue
            rising = np.sort(own).astype(np.float32)
            company = np.searchsorted(rising, rising + _LAYER * voxel) - np.arange(len(own))
            floor = np.argmax(np.append(company, _COMPANY + 1) > _COMPANY)
            # And the denser the floor above it, the more of them may be level with it by chance.
            by_chance = _CHANCE * company[floor] if floor < len(own) else 0.0
            for lonely in range(np.searchsorted(rising, lows[cell]), floor):
                steps = np.abs(lows[around] - lows[cell]) / voxel
                near = around[steps <= _NEAR]
                if (
                    (steps <= _LEVEL).sum() >= _COMPANY + by_chance
                    or len(near) >= len(around) / 4 + 2 * by_chance
                    or _any_has_a_floor(near, lows, starts, heights, voxel)
                ):
                    break
                lows[cell] = rising[lonely + 1] if lonely + 1 < len(own) else np.inf
                has_changed = True
        if not has_changed:
            break


@subroutine
def _around(keys: np.ndarray, lows: np.ndarray, cell: int) -> np.ndarray:
    found, count = np.empty((2 * _AROUND + 1) ** 2, np.int64), 0
    for row in range(-_AROUND, _AROUND + 1):
        middle = keys[cell] + (row << 32)
        other = np.searchsorted(keys, middle - _AROUND)
        while other < len(keys) and keys[other] <= middle + _AROUND:
            found[count] = other
            count += other != cell and lows[other] < np.inf
            other += 1
    return found[:count]


@subroutine
def _any_has_a_floor(
    cells: np.ndarray, lows: np.ndarray, starts: np.ndarray, heights: np.ndarray, voxel: float
) -> bool:
    for cell in cells:
        over = heights[starts[cell] : starts[cell + 1]] - lows[cell]
        if (np.abs(over) < _LAYER * voxel).sum() > 2 * _COMPANY:
            return True
    return False
