"""Filters on rasters of heights, in which an empty cell is infinite."""

import numpy as np

from point2vec.ops.numba_jit import kernel, subroutine

_SWEEPS = (1, 1), (-1, -1), (1, -1), (-1, 1)  # the four diagonal directions across a raster
_Cell = tuple[int, int]


def opened(lows: np.ndarray, width: int) -> np.ndarray:
    erosion = eroded(lows, width)
    erosion[np.isinf(lows)] = -np.inf  # beyond the scan, or a roof at its edge would stay
    ground = -eroded(-erosion, width)
    ground[np.isinf(ground)] = 0  # too far from any point to be read
    return ground


def eroded(raster: np.ndarray, width: int) -> np.ndarray:
    """As `ndimage.minimum_filter`, which takes several times as long on so small a raster."""
    for _ in range(2):
        raster = np.array(raster.T, np.float32, order="C")
        _lower_to_nearby_rows(raster, width // 2)
    return raster


@kernel
def _lower_to_nearby_rows(raster: np.ndarray, reach: int) -> None:
    """Each pass joins three windows that lie side by side, and so triples their width."""
    rows, columns = raster.shape
    reached = 0
    while reached < reach:
        step = min(2 * reached + 1, reach - reached)
        minima = raster.copy()
        for row in range(rows):
            before = minima[max(row - step, 0)]
            after = minima[min(row + step, rows - 1)]
            lowest = raster[row]
            for column in range(columns):
                lowest[column] = min(lowest[column], before[column], after[column])
        reached += step


def plane_through(raster: np.ndarray, is_filled: np.ndarray) -> np.ndarray:
    """Fit a plane to the filled cells by ridge regression, and return it as a raster."""
    cells = np.argwhere(is_filled)
    heights = raster[is_filled]
    middle = cells.mean(0)
    offsets = cells - middle
    ridge = 100 * np.eye(2)
    gram = offsets.T @ offsets + ridge
    slopes = np.linalg.solve(gram, heights @ offsets)

    axis = np.arange(len(raster))
    from_middle = axis - middle[:, None]
    row_rises, column_rises = from_middle * slopes[:, None]
    plane = heights.mean() + row_rises[:, None] + column_rises
    return plane.astype(np.float32)


@kernel
def lower_along_slopes(climbs: np.ndarray, lows: np.ndarray, step: float) -> None:
    """Lower each cell's `climbs` to the least sum of cliffs and walls on any way to it.

    So a hill is at 0 however high it is, and a roof stays as high as its walls however wide it is.
    """
    rows, columns = lows.shape
    for down, right in _SWEEPS:
        for row in range(1, rows):
            i = row if down > 0 else rows - 1 - row
            for column in range(1, columns):
                j = column if right > 0 else columns - 1 - column
                cell = i, j
                in_previous_row = i - down, j
                in_previous_column = i, j - right
                _lower_from(climbs, lows, step, in_previous_row, cell)
                _lower_from(climbs, lows, step, in_previous_column, cell)


@subroutine
def _lower_from(
    climbs: np.ndarray, lows: np.ndarray, step: float, origin: _Cell, cell: _Cell
) -> None:
    """Try the way to `cell` from its neighbour. Only what exceeds a `step` counts as a wall."""
    rise = lows[cell] - lows[origin]
    wall_up = max(rise - step, 0.0)
    wall_down = min(rise + step, 0.0)
    wall = wall_up + wall_down
    climb = max(climbs[origin] + wall, 0.0)
    climbs[cell] = min(climbs[cell], climb)


def bilinear(rasters: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Interpolate rasters (R, R, L) at positions (N, 2), in cells: (N, L)."""
    size, _, depth = rasters.shape
    positions = positions.clip(0, size - 1.001)
    positions = positions.astype(np.float32)
    corners = positions.astype(np.int64)
    fractions = positions - corners.astype(np.float32)
    across = fractions[:, :1]
    along = fractions[:, 1:]
    table = rasters.reshape(-1, depth)

    def along_row(cells: np.ndarray) -> np.ndarray:
        left = table.take(cells, 0)
        right = table.take(cells + 1, 0)
        return left + along * (right - left)

    rows, columns = corners.T
    cells = rows * size + columns
    near = along_row(cells)
    far = along_row(cells + size)
    return near + across * (far - near)
