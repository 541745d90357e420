"""Lakes, the sea, rivers, canals and ditches, and the dry hollows that look like them."""

import numpy as np

from point2vec.scenes.simulator.land import OPEN, ROAD, WATER, Land, Values

_DRY = 0.2  # the fraction of the hollows
_DEEPEST_PIT = 6  # metres of relief that a dug lake may cut through


def add_waters(land: Land) -> None:
    if land.chance(land.kind.lakes):
        is_hilly = np.ptp(land.heights) > 3
        if is_hilly and land.chance(0.7):
            _flood(land)
        else:
            _dig_lakes(land)
    elif land.chance(0.15):
        _silt_up(land)
    if land.chance(land.kind.valleys):
        _add_valley(land)
    if land.chance(land.kind.ditches):
        _add_ditches(land)


def _flood(land: Land) -> None:
    """Water fills all that lies below one level, and has washed out a low bank."""
    level = np.quantile(land.heights, land.log_uniform(0.03, 0.5))
    is_water = land.heights < level
    bank = land.log_uniform(0.1, 1.5)
    land.heights += bank * (4 * (land.heights - level)).clip(0, 1)
    land.heights[is_water] = level
    land.use[is_water] = WATER
    land.is_sunk |= is_water


def _silt_up(land: Land) -> None:
    """The lowest land is a plain. Unlike a lake, it has no banks, and is not quite level."""
    level = np.quantile(land.heights, land.uniform(0.1, 0.7))
    remainder = land.log_uniform(0.01, 0.15)
    land.heights = np.maximum(land.heights, level + remainder * (land.heights - level))


def _dig_lakes(land: Land) -> None:
    """Ponds, gravel pits or a harbour."""
    length = land.log_uniform(20, 120)
    field = land.noise(length)
    field += land.noise(8) * land.log_uniform(0.01, 0.15)
    wet_fraction = land.log_uniform(0.02, 0.45)
    shore = np.quantile(field, wet_fraction)
    outside = (field - shore) * length / 2
    if land.chance(0.25):
        x, y = land.random.uniform(0, land.side, 2)
        half_length = land.log_uniform(6, 120)
        half_width = land.log_uniform(5, 50)
        basin = land.patch(x, y, land.angle)
        outside = basin.outside(half_length, half_width)
    heights = land.heights[outside < 0]
    if len(heights) and np.ptp(heights) < _DEEPEST_PIT:
        level = heights.min() - land.log_uniform(0.3, 3)
        _dig(land, outside, level, steepness=land.log_uniform(0.15, 8))


def _add_valley(land: Land) -> None:
    """A river, a canal or a sunken road."""
    half_width = land.log_uniform(1.5, 25)
    _, patch = land.line(half_width, 0.2)
    across = patch.across + land.noise(70) * land.log_uniform(0.3, 15)
    half_widths = half_width * (1 + land.noise(20) * land.log_uniform(0.005, 0.25))
    outside = abs(across) - half_widths
    is_inside = outside < 0
    if not is_inside.any():
        return
    low_ground = np.percentile(land.heights[is_inside], 3)
    gradient = land.random.normal(0, land.log_uniform(1e-5, 1.5e-3))
    level = low_ground - land.log_uniform(0.5, 8) + gradient * patch.along
    _dig(land, outside, level, steepness=land.log_uniform(0.3, 8))


def _add_ditches(land: Land) -> None:
    _, patch = land.line(0, 0.05)
    spacing = land.log_uniform(20, 120)
    outside = abs(patch.across % spacing - spacing / 2) - land.log_uniform(0.4, 4)
    level = np.percentile(land.heights, 15) - land.uniform(0.2, 1.2)
    _dig(land, outside, level, steepness=land.log_uniform(0.3, 2))


def _dig(land: Land, outside: np.ndarray, level: Values, steepness: float) -> None:
    """Lower the land to a level where `outside` is negative. Earlier water stays as it is."""
    is_dry = land.chance(_DRY)
    if is_dry:  # ground is never as level as water
        level = level + land.noise(land.log_uniform(8, 40)) * land.log_uniform(0.04, 0.3)
    banks = level + outside.clip(0) * steepness
    is_land = land.use != WATER
    is_lowered = is_land & (banks < land.heights)
    is_inside = is_land & (outside < 0)
    land.is_sunk |= is_inside | (is_lowered & (banks < land.heights - 0.3))
    np.copyto(land.heights, banks, where=is_lowered | is_inside)
    land.use[is_inside] = land.random.choice([OPEN, ROAD]) if is_dry else WATER
