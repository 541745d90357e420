"""Photogrammetry: a smoothed skin over the landscape, with nothing beneath it."""

import numpy as np
from scipy import ndimage

from point2vec.scenes.simulator import rays
from point2vec.scenes.simulator.land import Land
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.solid import WIRE, Solid

_PIXEL = 0.5  # metres
_LOWEST_OBJECT = 0.5  # metres
_EYE = rays.Scanner(0.01, leafiness=100, threshold=0.01, dead_zone=1, most_returns=1, tolerance=0.3)


def photograph(land: Land, solids: list[Solid], plants: Plants, density: float) -> np.ndarray:
    """Rows as `rays.cast` gives them, in which each point is its only return."""
    tops, codes = _from_above(land, solids, plants)
    blur = land.uniform(0.3, 1.55) ** 2 / _PIXEL
    skin = _skin(land, tops, codes, blur)
    codes = _codes_of_skin(land, skin, tops, codes, blur)

    count = int(density * land.side**2)
    pixels = _draw_pixels(land, skin, count)
    order = 1 if blur > 1 else 0  # a sharp skin keeps its steps
    z = ndimage.map_coordinates(skin, pixels.T, order=order, mode="nearest")
    error = land.log_uniform(0.005, 0.08)
    z += land.random.normal(0, error, count)
    point_codes = ndimage.map_coordinates(codes, pixels.T, order=0, mode="nearest")
    ones = np.ones(count)
    return np.c_[pixels * _PIXEL, z, point_codes, ones, ones]


def _from_above(land: Land, solids: list[Solid], plants: Plants) -> tuple[np.ndarray, np.ndarray]:
    """Rasters of the height and the code of whatever is on top. Foliage is opaque."""
    size = len(land.heights)
    pulses = np.indices((size, size)).reshape(2, -1).T * _PIXEL
    clumps = plants.clumps.copy()
    clumps[:, 5] = 20
    visible = [solid for solid in solids if solid.code != WIRE]
    echoes = rays.cast(
        pulses,
        np.zeros(2),
        land.heights,
        visible,
        plants._replace(clumps=clumps),
        _EYE,
        land.random,
    )
    rows, columns = np.rint(echoes[:, :2] / _PIXEL).astype(int).T
    tops = land.heights.astype(float)
    codes = np.full(tops.shape, rays.GROUND)
    tops[rows, columns] = echoes[:, 2]
    codes[rows, columns] = echoes[:, 3]
    return tops, codes


def _skin(land: Land, tops: np.ndarray, codes: np.ndarray, blur: float) -> np.ndarray:
    """Matching images closes the gaps in foliage, and rounds it more than it rounds roofs."""
    width = land.random.integers(2, 14)
    is_foliage = ndimage.grey_closing(codes == rays.VEGETATION, width)
    closed = ndimage.grey_closing(tops, width)
    crowns = ndimage.gaussian_filter(closed, land.log_uniform(0.5, 4))
    is_inner = ndimage.minimum_filter(is_foliage, 3)
    codes[is_foliage] = rays.VEGETATION
    skin = np.where(is_inner, crowns, np.where(is_foliage, closed, tops))
    roughness = land.noise(1.2) * land.log_uniform(0.02, 0.4)
    return ndimage.gaussian_filter(skin + roughness * is_inner, blur)


def _codes_of_skin(
    land: Land, skin: np.ndarray, tops: np.ndarray, codes: np.ndarray, blur: float
) -> np.ndarray:
    """Where the skin hangs from an object, it has that object's code. Elsewhere it is ground."""
    is_object = (codes != rays.GROUND) & (tops > land.heights + _LOWEST_OBJECT)
    if not is_object.any():
        return np.full_like(codes, rays.GROUND)
    nearest = ndimage.distance_transform_edt(
        ~is_object, return_distances=False, return_indices=True
    )
    ground = ndimage.gaussian_filter(land.heights, blur)
    return np.where(skin > ground + _LOWEST_OBJECT, codes[*nearest], rays.GROUND)


def _draw_pixels(land: Land, skin: np.ndarray, count: int) -> np.ndarray:
    """Places (count, 2) in pixels, which lie evenly on the map, or evenly on the skin."""
    areas = np.ones(skin.shape)
    if land.chance(0.5):
        gradients = np.gradient(skin, _PIXEL)
        slopes = np.hypot(*gradients).clip(max=4)
        areas = np.hypot(1, slopes)
    totals = areas.cumsum()
    strata = np.arange(count) + land.random.random(count)
    draws = strata * totals[-1] / count
    numbers = totals.searchsorted(draws)
    rows, columns = np.unravel_index(numbers, skin.shape)
    pixels = np.column_stack([rows, columns])
    within_pixels = land.random.uniform(-0.5, 0.5, pixels.shape)
    return pixels + within_pixels
