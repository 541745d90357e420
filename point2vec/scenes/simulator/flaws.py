"""What a real survey lacks, and what it has that was never there.

Echoes are rows of x, y, z, the code, the return's number, and the number of its pulse's returns.
"""

import numpy as np

from point2vec.scenes.codes import HIGH_NOISE, LOW_NOISE
from point2vec.scenes.simulator import rays
from point2vec.scenes.simulator.land import WATER, Land

_WATER_CODE = 9
_Z, _CODE, _RETURN_NUMBER, _RETURN_COUNT = range(2, 6)
_FEWEST = 100  # echoes that a scan must keep


def as_delivered(land: Land, echoes: np.ndarray) -> np.ndarray:
    """The echoes of a laser."""
    echoes = _kept(echoes, _is_on_land(land, echoes))
    echoes = _with_water(land, echoes)
    echoes = _with_gaps(land, echoes)
    return _with_noise(land, _cut(land, echoes))


def as_matched(land: Land, echoes: np.ndarray) -> np.ndarray:
    """The points of photogrammetry, in which water is rough, and at times missing."""
    is_water = _mark_water(land, echoes)
    roughness = land.log_uniform(0.01, 0.3)
    echoes[is_water, _Z] += land.random.normal(0, roughness, is_water.sum())
    echoes = _kept(echoes, ~is_water | _are_reflected(land, echoes))
    return _cut(land, echoes)


def _kept(echoes: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    return echoes[is_kept] if is_kept.sum() > _FEWEST else echoes


def _is_on_land(land: Land, echoes: np.ndarray) -> np.ndarray:
    x, y = echoes[:, :2].T
    return (np.minimum(x, y) > 0) & (np.maximum(x, y) < land.side)


# Water


def _mark_water(land: Land, echoes: np.ndarray) -> np.ndarray:
    x, y = echoes[:, :2].T
    is_water = (land.use_at(x, y) == WATER) & (echoes[:, _CODE] == rays.GROUND)
    echoes[is_water, _CODE] = _WATER_CODE
    return is_water


def _are_reflected(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Calm water answers only where it faces the scanner, and muddy water everywhere."""
    x, y = echoes[:, :2].T
    glints = land.at(land.noise(land.log_uniform(15, 90)), x, y)
    logits = land.uniform(0, 5) * glints + land.uniform(-3.5, 4)
    return land.random.logistic(size=len(echoes)) < logits


def _with_water(land: Land, echoes: np.ndarray) -> np.ndarray:
    is_water = _mark_water(land, echoes)
    if not is_water.any():
        return echoes
    if land.chance(0.12):
        return np.concatenate([echoes[~is_water], _flattened_water(land)])
    x, y = echoes[is_water, :2].T
    waves = land.noise(land.log_uniform(1, 6)) * land.log_uniform(0.002, 0.04)
    echoes[is_water, _Z] += land.at(waves, x, y)
    return _kept(echoes, ~is_water | _are_reflected(land, echoes))


def _flattened_water(land: Land) -> np.ndarray:
    """Some surveys put a grid of points on all water."""
    axis = np.arange(0, land.side, land.uniform(1, 3))
    x, y = (coordinates.ravel() for coordinates in np.meshgrid(axis, axis))
    ones = np.ones(len(x))
    grid = np.c_[x, y, land.height_at(x, y), _WATER_CODE * ones, ones, ones]
    return grid[land.use_at(x, y) == WATER]


# Missing echoes


def _with_gaps(land: Land, echoes: np.ndarray) -> np.ndarray:
    x, y, _, codes, return_numbers, return_counts = echoes.T
    is_kept = np.ones(len(echoes), bool)
    if land.chance(0.15):  # dark roofs and puddles
        darkness = land.at(land.noise(land.log_uniform(3, 20)), x, y)
        is_kept &= (codes == rays.VEGETATION) | (darkness < land.uniform(1.3, 2))
    if land.chance(0.1):  # older surveys kept one return of each pulse
        keeps_last = land.chance(0.75)
        kept_number = return_counts if keeps_last else 1
        is_kept &= return_numbers == kept_number
    return _kept(echoes, is_kept)


def _cut(land: Land, echoes: np.ndarray) -> np.ndarray:
    """A survey's border or a corridor's edges may cross the tile."""
    if not land.chance(0.2):
        return echoes
    angle = land.uniform(0, 2 * np.pi)
    across = (echoes[:, :2] / land.side - 0.5) @ [np.cos(angle), np.sin(angle)]
    is_kept = (across < land.uniform(0.05, 0.4)) & (across > -land.uniform(0.1, 0.9))
    return _kept(echoes, is_kept)


# Noise


def _with_noise(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Add echoes from underground, and from birds or haze."""
    if land.chance(0.2):
        _delay_weak_echoes(land, echoes)
    parts = [echoes]
    if land.chance(0.3):
        parts.append(_outliers(land, echoes, sign=-1, least_distance=1.0))
    if land.chance(0.12):
        parts.append(_outliers(land, echoes, sign=1, least_distance=45.0))
    if land.chance(0.1):
        parts.append(_mirror_image(land, echoes))
    if land.chance(0.18):
        parts.append(_static(land, echoes))
    return np.concatenate(parts)


def _delay_weak_echoes(land: Land, echoes: np.ndarray) -> None:
    """Weak echoes come a little late, and still count as ground."""
    is_weak = land.random.random(len(echoes)) < 0.02
    is_ground = echoes[:, _CODE] == rays.GROUND
    is_late = is_weak & is_ground
    deepest = land.log_uniform(0.15, 0.7)
    echoes[is_late, _Z] -= land.random.uniform(0, deepest, is_late.sum())


def _some_of(land: Land, echoes: np.ndarray, least: float, most: float) -> np.ndarray:
    fraction = land.log_uniform(least, most)
    return land.random.choice(echoes, 1 + int(len(echoes) * fraction))


def _as_noise(land: Land, echoes: np.ndarray) -> np.ndarray:
    x, y, z = echoes[:, :3].T
    is_low = z < land.height_at(x, y)
    echoes[:, _CODE] = np.where(is_low, LOW_NOISE, HIGH_NOISE)
    echoes[:, _RETURN_NUMBER] = np.where(is_low, echoes[:, _RETURN_COUNT], 1)
    return echoes


def _outliers(land: Land, echoes: np.ndarray, sign: int, least_distance: float) -> np.ndarray:
    """Copies of a few echoes, moved to far above or below the terrain."""
    noise = _some_of(land, echoes, 3e-5, 8e-3)
    scale = land.log_uniform(2, 25)
    distances = least_distance + land.random.exponential(scale, len(noise))
    x, y = noise[:, :2].T
    noise[:, _Z] = land.height_at(x, y) + sign * distances
    return _as_noise(land, noise)


def _static(land: Land, echoes: np.ndarray) -> np.ndarray:
    """False echoes anywhere along the slanted pulses, and so also beside the scan."""
    noise = _some_of(land, echoes, 1e-3, 2.5e-2)
    reach = land.log_uniform(20, 120)
    rises = land.random.uniform(-reach, reach, len(noise))
    lean = land.random.uniform(-0.35, 0.35, 2)
    direction = np.append(lean, 1)
    noise[:, :3] += np.outer(rises, direction)
    x, y, z = noise[:, :3].T
    heights = z - land.height_at(x, y)
    is_off_ground = (heights < -1) | (heights > 3)
    return _as_noise(land, noise[is_off_ground])


def _mirror_image(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Glass or water mirrors a patch of the scene to below the ground."""
    centre = land.random.choice(echoes)[:2]
    offsets = echoes[:, :2] - centre
    radius = land.log_uniform(1, 6)
    is_near = np.hypot(*offsets.T) < radius
    draws = land.random.random(len(echoes))
    is_mirrored = draws < land.log_uniform(0.03, 0.5)
    ghost = echoes[is_near & is_mirrored]
    x, y, z = ghost[:, :3].T
    mirrored_z = 2 * land.height_at(x, y) - z
    ghost[:, _Z] = mirrored_z - land.log_uniform(3, 25)
    ghost[:, _CODE] = LOW_NOISE
    return ghost
