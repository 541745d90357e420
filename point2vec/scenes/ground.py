"""How high a crop's points are above the ground, which a crop of a roof could not tell by itself.

Every estimate comes from the lowest point of each cell, far beyond the crop. None is right
everywhere, so the head is given several.
"""

import numpy as np
import torch
from scipy import ndimage

from point2vec.data.preprocessing import SCENE_SCALE
from point2vec.nn.ground import COLUMNS, MAP, OPENINGS, STEPS, WIDE_OPENINGS, Ground
from point2vec.ops.numba_backend import kernel
from point2vec.scenes.crops import Crop, cells_within
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, cell_of

_MAP_MARGIN = 14  # cells beyond the map, for its openings


def ground_of(tile: Tile, crop: Crop, is_wide: bool, turn: int = 0) -> Ground:
    """`turn`, from 0 to 7, mirrors the map and turns it by right angles."""
    points = tile.array("points")[crop.shown]
    if is_wide:
        heights, layers, places = _wide_view(tile, crop, points, turn)
    else:
        heights, layers, places = _narrow_view(tile, points), np.empty(0), np.empty(0)
    return Ground(
        torch.from_numpy(heights / SCENE_SCALE).float(),
        torch.from_numpy(layers).float(),
        torch.from_numpy(places).long(),
    )


def _narrow_view(tile: Tile, points: np.ndarray) -> np.ndarray:
    own, margin = cell_of(points[:, :2], tile.voxel_size), max(OPENINGS) + 1
    corner = own.min(0) - margin
    (lows,) = _rasters(tile, corner, own.max(0) + margin + 1 - corner, "cell_lows")
    third_lowest = ndimage.rank_filter(lows, 2, size=3)  # an echo from underground makes a pit
    lows = np.maximum(lows, third_lowest, where=np.isfinite(third_lowest), out=lows)
    at = (points[:, :2] / (tile.voxel_size * VOXELS_A_CELL) - corner - 0.5).T
    grounds = [ndimage.map_coordinates(_opened(lows, size), at, order=1) for size in OPENINGS]
    return (points[:, 2:] - np.stack(grounds, axis=1)) / tile.voxel_size


def _wide_view(tile: Tile, crop: Crop, points: np.ndarray, turn: int) -> tuple[np.ndarray, ...]:
    size, voxel = MAP + 2 * _MAP_MARGIN, tile.voxel_size
    corner = cell_of(crop.centre, voxel) - size // 2
    rasters = _rasters(tile, corner, np.array([size, size]), "cell_lows", "cell_highs")
    rasters = (rasters - points[0, 2]).astype(np.float32) / voxel
    xy, z = points[:, :2] / voxel - corner * VOXELS_A_CELL, (points[:, 2] - points[0, 2]) / voxel
    for axis in (0, 1):
        if turn >> axis & 1:
            rasters, xy[:, axis] = np.flip(rasters, 1 + axis), size * VOXELS_A_CELL - xy[:, axis]
    if turn & 4:
        rasters, xy = rasters.transpose(0, 2, 1), xy[:, ::-1]
    lows, highs = np.ascontiguousarray(rasters)
    if crop.is_thinned or np.isinf(lows).all():  # the map must not know of points that are gone
        own = tuple((xy // VOXELS_A_CELL).clip(0, size - 1).astype(np.int64).T)
        lows[own], highs[own] = np.inf, -np.inf
        np.minimum.at(lows, own, z.astype(np.float32))
        np.maximum.at(highs, own, z.astype(np.float32))

    # Without the hillside's own slope, a wide opening reaches the top of the tile.
    is_filled = np.isfinite(lows)
    hillside = _plane_through(_opened(lows, WIDE_OPENINGS[2]), is_filled)
    nearest = ndimage.distance_transform_edt(
        ~is_filled, return_distances=False, return_indices=True
    )
    level = lows - hillside
    grounds = [_opened(level, width)[*nearest] for width in WIDE_OPENINGS]
    level = level[*nearest]
    for step in STEPS:
        _lower_along_slopes(climbs := level - grounds[-1], level, step)
        grounds.append(level - climbs)
    grounds.append(ndimage.gaussian_filter(np.minimum(grounds[0], grounds[-1]), 0.8))

    inner = (slice(_MAP_MARGIN, -_MAP_MARGIN),) * 2
    layers = [is_filled, np.where(is_filled, highs, 0) - np.where(is_filled, lows, 0)]
    layers += [level - ground for ground in grounds]
    layers += [level - np.roll(level, way, axis) for axis in (0, 1) for way in (-1, 1)]
    over = z[:, None] - _at(np.stack(grounds, -1) + hillside[..., None], xy / VOXELS_A_CELL - 0.5)
    heights = np.c_[over, _over_columns(xy.astype(np.int64), over[:, -1])]

    cells = (xy // VOXELS_A_CELL - _MAP_MARGIN).clip(0, MAP - 1).astype(np.int64) @ [MAP, 1]
    cubes = np.unique(cells + MAP**2 * (z // VOXELS_A_CELL), return_inverse=True)[1]
    copies = np.cumsum(crop.shown == crop.shown[0]) - 1
    return heights, np.stack([layer[inner] for layer in layers]), np.c_[cells, cubes, copies]


def _rasters(tile: Tile, corner: np.ndarray, shape: np.ndarray, *names: str) -> np.ndarray:
    """A value for each cell of a rectangle, and infinity where it has no point."""
    numbers, cells = cells_within(tile, corner, corner + shape - 1)
    rasters = np.full((len(names), *shape), np.inf, np.float32)
    rasters[:, *(cells - corner).T] = [tile.array(name)[numbers] for name in names]
    return rasters


def _opened(lows: np.ndarray, size: int) -> np.ndarray:
    eroded = ndimage.minimum_filter(lows, size)
    eroded[np.isinf(lows)] = -np.inf  # beyond the scan, or a roof at its edge would stay
    ground = ndimage.maximum_filter(eroded, size)
    ground[np.isinf(ground)] = 0  # too far from any point to be read
    return ground


def _plane_through(raster: np.ndarray, where: np.ndarray) -> np.ndarray:
    cells = np.argwhere(where)
    middle, mean = cells.mean(0), raster[where].mean()
    offsets = cells - middle
    slopes = np.linalg.solve(offsets.T @ offsets + 100 * np.eye(2), raster[where] @ offsets)
    rows, columns = (np.arange(len(raster)) - middle[:, None]) * slopes[:, None]
    return (mean + rows[:, None] + columns).astype(np.float32)


@kernel
def _lower_along_slopes(climbs: np.ndarray, lows: np.ndarray, step: float) -> None:
    """Lower each cell's `climbs` to the least sum of cliffs and walls on any way to it.

    So a hill is at 0 however high it is, and a roof stays as high as its walls however wide it is.
    """
    rows, columns = lows.shape
    for sweep in range(4):
        down, right = 1 - 2 * (sweep % 2), 1 - 2 * ((sweep + 1) // 2 % 2)
        for row in range(1, rows):
            i = row if down > 0 else rows - 1 - row
            for column in range(1, columns):
                j = column if right > 0 else columns - 1 - column
                for a, b in ((i - down, j), (i, j - right)):
                    rise = lows[i, j] - lows[a, b]
                    wall = max(rise - step, 0.0) + min(rise + step, 0.0)
                    climbs[i, j] = min(climbs[i, j], max(climbs[a, b] + wall, 0.0))


def _at(rasters: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Rasters (R, R, L) between their cells, at places (N, 2)."""
    places = places.clip(0, len(rasters) - 1.001).astype(np.float32)
    corners, table = places.astype(np.int64), rasters.reshape(-1, rasters.shape[-1])
    across, along = (places - corners.astype(np.float32)).T[..., None]
    first = corners[:, 0] * len(rasters) + corners[:, 1]
    a, b, c, d = (table.take(first + by, 0) for by in (0, 1, len(rasters), len(rasters) + 1))
    near, far = a + along * (b - a), c + along * (d - c)
    return near + across * (far - near)


def _over_columns(columns: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Heights over the lowest point of the voxel columns nearby, and over the highest."""
    columns, heights = columns - columns.min(0), heights.astype(np.float32)
    shape = columns.max(0) + 1
    own, found = columns @ [shape[1], 1], []
    for sign, widths in ((1, COLUMNS), (-1, COLUMNS[:1])):
        least = np.full(shape.prod(), np.inf, np.float32)
        np.minimum.at(least, own, sign * heights)
        found += [
            sign * ndimage.minimum_filter(least.reshape(shape), w).ravel()[own] for w in widths
        ]
    return heights[:, None] - np.stack(found, axis=1)
