"""Whether a scan lies on its side or upside down, judged by its geometry and its returns.

Only clear evidence counts, since a mountain, a room or a street between tall houses must pass.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from point2vec.scenes.extent import density_of, is_on_a_map, position_hash
from point2vec.utils.errors import UserError

Cells = tuple[np.ndarray, np.ndarray]  # each point's row and column in a grid
_FEWEST_POINTS = 500
_STRAYS = 0.5  # the percentage of points at either end of an axis that may lie anywhere

# For a scan on its side
_MOST_SEARCHED = 20_000  # points to search among
_MOST_PROBES = 1000  # points to search from
_NEIGHBOURS = 12
_FLAT = 0.04  # the most variance across a flat patch, as a fraction of the least along it
_FACING = np.cos(np.radians(35))
_LEVEL = np.cos(np.radians(60))
_LEAST_FACING = 0.1  # the fraction of probes
_FACING_PER_LEVEL = 5
_COLUMNS_ACROSS = 40
_TALLEST_FOREST = 120  # metres
_WIDTH_PER_DEPTH = 2

# For a scan that is upside down
_POINTS_A_CELL = 6
_CELLS_A_CUBE = 3  # along a side
_COMPANY = 3  # points in a cube
_SMALLEST_CELL = 1.0  # metres
_MOST_CELLS_ACROSS = 1000
_EVEN = 0.15  # how far a cell may lie off the line between its neighbours, in cells
_FEWEST_CELLS = 250
_SMALLEST_OBJECT = 20  # square metres; anything less may be a reflection under the ground
_TALLEST_CROP = 3.5  # metres; seen from below, the even top of a field of maize is like a ground
# Fractions of the cells
_NO_GROUND = 0.06
_LEAST_GROUND = 0.12
_OPEN_GROUND = 0.4  # a smaller one may be a roof with gaps
_LEAST_OBJECTS = 0.01
_SURE_FLOOR = 0.15  # with so much floor under other things, an even top is a ceiling
_LEAST_PIERCED = 0.1
_CLEARLY_MORE = 3

_IF_UPRIGHT = "If it is upright after all, say so with --up_axis {} (in `fit`, --data.up_axis)."


def require_not_on_its_side(sample: np.ndarray, up_axis: str, name: str) -> None:
    """The axes of the sample (N, 3) are cycled so that `up_axis` comes last."""
    if len(sample) < _FEWEST_POINTS:
        return
    points = sample[_is_inlier(sample)]
    column = _axis_across_the_ground(points)
    if column is None:
        return
    index = "xyz".index(up_axis) + 1 + column
    true_axis = "xyz"[index % 3]
    raise UserError(
        f"{name}: lies on its side: its up axis seems to be {true_axis}, and not {up_axis}. Give "
        f"--up_axis {true_axis}. {_IF_UPRIGHT.format(up_axis)}"
    )


def require_not_upside_down(
    sample: np.ndarray, up_axis: str, name: str, returns: np.ndarray | None = None
) -> None:
    """The sample is as above, and in metres. `returns` (N, 2) are as in a `Cloud`."""
    if len(sample) < _FEWEST_POINTS:
        return
    is_inlier = _is_inlier(sample)
    is_inlier[is_inlier] = _has_company(sample[is_inlier])
    if is_inlier.sum() < _FEWEST_POINTS:
        return
    if returns is not None:
        returns = returns[is_inlier]
    if _is_upside_down(sample[is_inlier], returns):
        other_axis = "z" if up_axis == "y" else "y"
        raise UserError(
            f"{name}: is upside down: its trees and houses hang from the ground, so {up_axis} "
            f"points down. Turn it over, by negating {up_axis} and {other_axis}. "
            + _IF_UPRIGHT.format(up_axis)
        )


def _is_inlier(points: np.ndarray) -> np.ndarray:
    low, high = np.percentile(points, [_STRAYS, 100 - _STRAYS], axis=0)
    margin = (high - low) / 2
    is_inside = (points >= low - margin) & (points <= high + margin)
    return is_inside.all(1)


def _has_company(points: np.ndarray) -> np.ndarray:
    """False echoes may fill the space below the ground, where they would pass for hanging trees."""
    side = _CELLS_A_CUBE * _cell_size(points)
    offsets = points - points.min(0)
    cubes = (offsets / side).astype(np.int64)
    keys = np.ravel_multi_index(cubes.T, cubes.max(0) + 1)
    _, cube_of_point, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[cube_of_point] >= _COMPANY


def _cell_size(points: np.ndarray) -> float:
    density = density_of(points, stride=1)
    width = np.ptp(points[:, :2], axis=0).max()
    return max(_SMALLEST_CELL, np.sqrt(_POINTS_A_CELL / density), width / _MOST_CELLS_ACROSS)


# On its side


def _axis_across_the_ground(points: np.ndarray) -> int | None:
    """0 or 1 if the ground clearly faces along that axis, and not along the last one."""
    if is_on_a_map(points):
        return None
    normals = abs(_normals(points))
    level = np.mean(normals[:, 2] > _LEVEL)
    facing = np.mean(normals[:, :2] > _FACING, axis=0)
    if facing.max() > max(_LEAST_FACING, _FACING_PER_LEVEL * level):
        return int(facing.argmax())

    # A closed forest shows no flat ground, but it is far wider than it is tall.
    depths = [_depth_along(points, axis) for axis in range(3)]
    shallowest = int(np.argmin(depths))
    _, width, _ = sorted(depths)
    if shallowest != 2 and width > max(_TALLEST_FOREST, _WIDTH_PER_DEPTH * depths[shallowest]):
        return shallowest
    return None


def _normals(points: np.ndarray) -> np.ndarray:
    """The surface's normal (P, 3) at some of the points, or zeros where it is not flat."""
    hashes = position_hash(points)
    points = points[np.argsort(hashes)[:_MOST_SEARCHED]]
    tree = KDTree(points, balanced_tree=False)
    _, rows = tree.query(points[:_MOST_PROBES], _NEIGHBOURS)
    patches = points[rows]
    patches -= patches.mean(1, keepdims=True)
    variances, directions = np.linalg.eigh(patches.mT @ patches)
    across, along, lengthwise = variances.T
    is_flat = across < _FLAT * along
    is_line = along < _FLAT * lengthwise  # such as a wire, or one sweep of the scanner
    normals = directions[..., 0]
    normals[is_line | ~is_flat] = 0
    return normals


def _depth_along(points: np.ndarray, axis: int) -> float:
    """The median length of the scan's columns along this axis."""
    across = np.delete(points, axis, axis=1)
    cell_size = np.ptp(points, axis=0).max() / _COLUMNS_ACROSS
    cells = _cells(across, cell_size)
    lows = _lows(cells, points[:, axis])
    highs = -_lows(cells, -points[:, axis])
    depths = highs - lows
    return float(np.median(depths[cells]))


def _cells(positions: np.ndarray, cell_size: float) -> Cells:
    offsets = positions - positions.min(0)
    rows, columns = (offsets / cell_size).astype(int).T
    return rows, columns


def _lows(cells: Cells, heights: np.ndarray) -> np.ndarray:
    """A grid of each cell's least height, with NaN where it has no point."""
    rows, columns = cells
    shape = rows.max() + 1, columns.max() + 1
    lows = np.full(shape, np.nan)
    np.fmin.at(lows, cells, heights)
    return lows


# Upside down


class _Floor(NamedTuple):
    """What the lowest points of a grid's cells show. Each number is a fraction of the cells."""

    ground: float  # the largest even surface
    covered: float  # even, and with something high above, such as the crown of a tree
    raised: float  # islands high above the ground, such as roofs
    sunken: float  # far under the ground


def _is_upside_down(points: np.ndarray, returns: np.ndarray | None) -> bool:
    """Whether things stand on an even ground when the scan is turned over, and only then."""
    xy = points[:, :2]
    heights = points[:, 2]
    cell_size = _cell_size(points)
    cells = _cells(xy, cell_size)
    lows = _lows(cells, heights)
    highs = -_lows(cells, -heights)
    if np.isfinite(lows).sum() < _FEWEST_CELLS:
        return False

    as_given = _floor(lows, highs, cell_size)
    if returns is not None:
        is_lowest = heights == lows[cells]
        is_highest = heights == highs[cells]
        bottoms = is_lowest & ~is_highest
        tops = is_highest & ~is_lowest
        if _pulses_end_on_top(returns, tops, bottoms):  # they end at the bottom, so it is upright
            return False
        is_closed_forest = as_given.ground < _NO_GROUND
        if is_closed_forest and _pulses_end_on_top(returns, bottoms, tops):
            return True

    turned = _floor(-highs, -lows, cell_size)
    if turned.ground < _LEAST_GROUND or as_given.covered > _SURE_FLOOR:
        return False
    # In a small tile, a roof may pass for the ground. Turned over, much then lies under it.
    least_objects = max(_LEAST_OBJECTS, _SMALLEST_OBJECT / cell_size**2 / np.isfinite(lows).sum())
    against = max(_CLEARLY_MORE * as_given.covered, turned.sunken)
    trees_hang = turned.covered > max(least_objects, against)
    standing = as_given.covered + as_given.raised + turned.sunken
    houses_hang = turned.raised > max(least_objects, _CLEARLY_MORE * standing)
    return trees_hang or (houses_hang and turned.ground > _OPEN_GROUND)


def _pulses_end_on_top(returns: np.ndarray, is_lowest: np.ndarray, is_highest: np.ndarray) -> bool:
    """A pulse goes on through leaves, but never through the ground."""
    numbers, counts = returns.T
    goes_on = numbers < counts
    through_lowest = np.count_nonzero(goes_on & is_lowest)
    through_highest = np.count_nonzero(goes_on & is_highest)
    least_count = _LEAST_PIERCED * np.count_nonzero(is_lowest)
    return bool(through_lowest > max(least_count, _CLEARLY_MORE * through_highest))


def _floor(lows: np.ndarray, highs: np.ndarray, cell_size: float) -> _Floor:
    is_even = _is_even(lows, _EVEN * cell_size)
    is_ground = _largest(is_even)
    if not is_ground.any():
        return _Floor(0, 0, 0, 0)
    nearest = ndimage.distance_transform_edt(
        ~is_ground, return_distances=False, return_indices=True
    )
    rises = lows - lows[tuple(nearest)]
    least_height = max(_TALLEST_CROP, cell_size)

    is_covered = is_even & (highs - lows > least_height)
    is_sunken = rises < -least_height
    is_raised = rises > least_height
    for _ in range(2):  # which may be a quarry, or the land on both sides of a dam, from below
        is_raised &= ~_largest(is_raised)
    masks = np.stack([is_ground, is_covered, is_raised, is_sunken])
    fractions = masks.sum((1, 2)) / np.isfinite(lows).sum()
    return _Floor(*fractions.tolist())


def _is_even(lows: np.ndarray, tolerance: float) -> np.ndarray:
    """Which cells lie in line with their neighbours, both ways. The slope does not matter."""
    is_even = np.ones(lows.shape, bool)
    for axis in range(2):
        offsets = ndimage.correlate1d(lows, [-0.5, 1, -0.5], axis, mode="nearest")
        is_even &= abs(offsets) < tolerance
    return is_even


def _largest(mask: np.ndarray) -> np.ndarray:
    """The largest connected region of a mask."""
    regions, _ = ndimage.label(mask)
    sizes = np.bincount(regions[mask], minlength=1)
    return mask & (regions == sizes.argmax())
