"""How high a crop's points are above the ground, which a crop of a roof could not tell by itself.

Every estimate comes from the lowest point of each cell, far beyond the crop. None is right
everywhere, so the head is given several.
"""

import numpy as np
import torch
from scipy import ndimage

from point2vec.data.preprocessing import SCENE_SCALE
from point2vec.nn.ground import (
    COLUMNS,
    MAP,
    OPENINGS,
    STEPS,
    WIDE_OPENINGS,
    Ground,
    Sight,
)
from point2vec.scenes.crops import Crop, cells_within
from point2vec.scenes.far_view import far_ground_of, floor_of, signs_of_water, within_voxels
from point2vec.scenes.rasters import bilinear, eroded, lower_along_slopes, opened, plane_through
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, cell_of

_MAP_MARGIN = 14  # cells beyond the map, for its openings
_RASTER_SIZE = MAP + 2 * _MAP_MARGIN


def ground_of(tile: Tile, crop: Crop, sight: Sight, turn: int = 0) -> Ground:
    """`turn`, from 0 to 7, mirrors the map and rotates it by right angles."""
    points = tile.points_at(crop.input_rows)
    if sight != "narrow":
        heights, layers, places = _wide_view(tile, crop, points, turn, sight == "far")
    else:
        heights = _narrow_view(tile, points)
        layers = np.empty(0)
        places = np.empty(0)
    return Ground(
        heights=torch.from_numpy(heights / SCENE_SCALE).float(),
        map=torch.from_numpy(layers).float(),
        places=torch.from_numpy(places).long(),
    )


def _narrow_view(tile: Tile, points: np.ndarray) -> np.ndarray:
    """The points' heights (N, len(OPENINGS)) above each opening, in voxels."""
    xy = points[:, :2]
    z = points[:, 2:]
    cells = cell_of(xy, tile.voxel_size)
    margin = max(OPENINGS) + 1
    corner = cells.min(0) - margin
    end = cells.max(0) + margin + 1
    lows, _, _ = _rasters(tile, corner, end)

    # An echo from underground makes a pit, which the third lowest cell around it fills.
    third_lowest = ndimage.rank_filter(lows, 2, size=3)
    has_neighbours = np.isfinite(third_lowest)
    np.maximum(lows, third_lowest, where=has_neighbours, out=lows)

    positions = xy / tile.cell_size - corner - 0.5
    grounds = []
    for width in OPENINGS:
        opening = opened(lows, width)
        ground = ndimage.map_coordinates(opening, positions.T, order=1)
        grounds.append(ground)
    heights = z - np.stack(grounds, axis=1)
    return heights / tile.voxel_size


def _wide_view(
    tile: Tile, crop: Crop, points: np.ndarray, turn: int, is_far: bool
) -> tuple[np.ndarray, ...]:
    """The fields of a `Ground`. Lengths are in voxels, and heights start at the first point."""
    voxel_size = tile.voxel_size
    corner = cell_of(crop.centre, voxel_size) - _RASTER_SIZE // 2
    base = points[0, 2]
    xy = points[:, :2] / voxel_size
    xy -= corner * VOXELS_A_CELL
    z = points[:, 2] - base
    z /= voxel_size
    rasters = _height_range(tile, corner, base)
    rasters, xy = _turned(rasters, xy, turn)
    lows, highs, voxel_counts = np.ascontiguousarray(rasters)
    if crop.is_thinned or np.isinf(lows).all():  # the map must not know of points that are gone
        _redraw_cells(lows, highs, xy, z)

    # Take the hillside's slope away first, or a wide opening reaches the top of the tile.
    is_filled = np.isfinite(lows)
    rough_ground = opened(lows, WIDE_OPENINGS[2])
    hillside = plane_through(rough_ground, is_filled)
    surface, grounds = _estimate_grounds(lows - hillside, is_filled)

    heights = _heights_above(grounds, hillside, xy, z)
    layers = _map_layers(lows, highs, surface, grounds)
    if is_far:
        far_ground = far_ground_of(lows - hillside, surface)
        floor = floor_of(lows)
        grounds = [far_ground + hillside, floor]
        contents = within_voxels(tile, crop, points)
        heights = np.column_stack([heights, _above(grounds, xy, z), *contents])
        layers += [surface - far_ground, *signs_of_water(lows, floor, voxel_counts)]
    inner = slice(_MAP_MARGIN, -_MAP_MARGIN)
    inner_layers = np.stack([layer[inner, inner] for layer in layers])
    return heights, inner_layers, _places(crop, xy, z)


def _height_range(tile: Tile, corner: np.ndarray, base: float) -> np.ndarray:
    """Each cell's lowest and highest point in voxels above `base`, and its voxels: (3, R, R)."""
    rasters = _rasters(tile, corner, corner + _RASTER_SIZE)
    rasters[:2] = (rasters[:2] - base).astype(np.float32) / tile.voxel_size
    return rasters


def _turned(rasters: np.ndarray, xy: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
    """The three bits of `turn` mirror x, mirror y, and swap the two."""
    side = _RASTER_SIZE * VOXELS_A_CELL
    if turn & 1:
        rasters = np.flip(rasters, 1)
        xy[:, 0] = side - xy[:, 0]
    if turn & 2:
        rasters = np.flip(rasters, 2)
        xy[:, 1] = side - xy[:, 1]
    if turn & 4:
        rasters = rasters.transpose(0, 2, 1)
        xy = xy[:, ::-1]
    return rasters, xy


def _redraw_cells(lows: np.ndarray, highs: np.ndarray, xy: np.ndarray, z: np.ndarray) -> None:
    """Set the cells that hold any of these points to the range of these points alone."""
    cells = xy // VOXELS_A_CELL
    cells = cells.clip(0, _RASTER_SIZE - 1)
    index = tuple(cells.astype(np.int64).T)
    z = z.astype(np.float32)
    lows[index] = np.inf
    highs[index] = -np.inf
    np.minimum.at(lows, index, z)
    np.maximum.at(highs, index, z)


def _estimate_grounds(
    lows: np.ndarray, is_filled: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The lowest points as a surface without holes, and the estimates of the ground below it."""
    nearest_filled = ndimage.distance_transform_edt(
        ~is_filled, return_distances=False, return_indices=True
    )
    surface = lows[*nearest_filled]
    grounds = []
    for width in WIDE_OPENINGS:
        opening = opened(lows, width)
        grounds.append(opening[*nearest_filled])
    for step in STEPS:
        climbs = surface - grounds[-1]
        lower_along_slopes(climbs, surface, step)
        grounds.append(surface - climbs)
    lowest = np.minimum(grounds[0], grounds[-1])
    best_estimate = ndimage.gaussian_filter(lowest, 0.8)
    grounds.append(best_estimate)
    return surface, grounds


def _heights_above(
    grounds: list[np.ndarray], hillside: np.ndarray, xy: np.ndarray, z: np.ndarray
) -> np.ndarray:
    """The points' heights (N, H) above each estimate, and above the points nearby."""
    above_grounds = _above([ground + hillside for ground in grounds], xy, z)
    above_best = above_grounds[:, -1]
    columns = xy.astype(np.int64)
    above_columns = _above_columns(columns, above_best)
    return np.hstack([above_grounds, above_columns])


def _above(rasters: list[np.ndarray], xy: np.ndarray, z: np.ndarray) -> np.ndarray:
    positions = xy / VOXELS_A_CELL - 0.5
    return z[:, None] - bilinear(np.stack(rasters, -1), positions)


def _map_layers(
    lows: np.ndarray, highs: np.ndarray, surface: np.ndarray, grounds: list[np.ndarray]
) -> list[np.ndarray]:
    is_filled = np.isfinite(lows)
    tops = np.where(is_filled, highs, 0)
    bottoms = np.where(is_filled, lows, 0)
    layers = [is_filled, tops - bottoms]
    for ground in grounds:
        layers.append(surface - ground)
    for axis in (0, 1):
        for direction in (-1, 1):
            neighbours = np.roll(surface, direction, axis)
            layers.append(surface - neighbours)
    return layers


def _places(crop: Crop, xy: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Each point's cell on the map, its cube, and which copy of the point it is: (N, 3)."""
    on_map = xy // VOXELS_A_CELL - _MAP_MARGIN
    on_map = on_map.clip(0, MAP - 1).astype(np.int64)
    cells = on_map @ [MAP, 1]
    storeys = z // VOXELS_A_CELL
    cube_keys = cells + MAP**2 * storeys
    _, cubes = np.unique(cube_keys, return_inverse=True)
    starts_a_copy = crop.input_rows == crop.input_rows[0]
    copies = np.cumsum(starts_a_copy) - 1
    return np.column_stack([cells, cubes, copies])


def _rasters(tile: Tile, corner: np.ndarray, end: np.ndarray) -> np.ndarray:
    """The lowest and highest point of a rectangle's cells, and their numbers of voxels.

    Empty cells are infinite.
    """
    numbers, cells = cells_within(tile, corner, end - 1)
    rows, columns = (cells - corner).T
    row_count, column_count = end - corner
    rasters = np.full((3, row_count, column_count), np.inf, np.float32)
    starts = tile.array("cell_starts")
    lows = tile.array("cell_lows")[numbers]
    highs = tile.array("cell_highs")[numbers]
    rasters[:, rows, columns] = lows, highs, starts[numbers + 1] - starts[numbers]
    return rasters


def _above_columns(columns: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Heights above the lowest point of the voxel columns (N, 2) nearby, and above the highest."""
    columns = columns - columns.min(0)
    heights = heights.astype(np.float32)
    shape = columns.max(0) + 1
    numbers = columns @ [shape[1], 1]

    def minima_nearby(values: np.ndarray, widths: tuple[int, ...]) -> list[np.ndarray]:
        raster = np.full(shape, np.inf, np.float32)
        np.minimum.at(raster.ravel(), numbers, values)
        minima = []
        for width in widths:
            erosion = eroded(raster, width)
            minima.append(erosion.ravel()[numbers])
        return minima

    levels = minima_nearby(heights, COLUMNS)
    (negated_highest,) = minima_nearby(-heights, COLUMNS[:1])
    levels.append(-negated_highest)
    return heights[:, None] - np.stack(levels, axis=1)
