"""Flies over a landscape, and turns what each pulse meets into returns."""

import numpy as np

from point2vec.cloud import Cloud
from point2vec.scenes.simulator import rays
from point2vec.scenes.simulator.land import WATER, Land
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.solid import Solid

_NOISE_CODE = 7
_WATER_CODE = 9
_Z, _CODE, _RETURN_NUMBER, _RETURN_COUNT = range(2, 6)  # the columns of echoes, after x and y


def scan(land: Land, solids: list[Solid], plants: Plants, density: float) -> Cloud:
    scanner = _draw_scanner(land, density)
    error = land.log_uniform(0.008, 0.06)  # the deviation of the heights, in metres
    if density < 2:
        error *= 2
    most_strips = 1 + min(int(density / 3), 3)
    strip_count = land.random.integers(1, most_strips + 1)
    table = np.array(solids, np.float64)
    table = table.reshape(-1, len(Solid._fields))

    strips = []
    for strip in range(strip_count):
        lean = land.random.uniform(-1, 1, 2)  # metres sideways for each metre down
        lean *= land.uniform(0, 0.4)
        is_whole = strip == 0 or land.chance(0.6)
        pulses = _pulses(land, density / strip_count, is_whole)
        echoes = rays.cast(pulses, lean, land.heights, table, plants, scanner, land.random)
        _add_errors(echoes[:, :3], error, land.random)
        strips.append(echoes)

    echoes = _as_delivered(land, np.concatenate(strips))
    echoes = _with_noise(land, echoes)
    codes = echoes[:, _CODE].astype(np.int64)
    returns = echoes[:, _RETURN_NUMBER:].astype(np.uint8)
    return Cloud(echoes[:, :3], parts=codes, attributes={"returns": returns}, unit="metres")


def _draw_scanner(land: Land, density: float) -> rays.Scanner:
    return rays.Scanner(
        footprint=land.log_uniform(0.04, 0.25),
        leafiness=land.log_uniform(0.25, 2.5),
        threshold=land.log_uniform(0.03, 0.25),
        dead_zone=land.log_uniform(0.4, 3),
        most_returns=int(land.random.choice([2, 3, 4, 5, 7])),
        # A sparse survey cannot tell grass from ground.
        tolerance=np.interp(density, [6, 15], [0.55, 0.15]),
    )


def _add_errors(xyz: np.ndarray, error: float, random: np.random.Generator) -> None:
    """Each point has an error, and so has the strip as a whole: strips never quite fit."""
    horizontal = 1.5 * error
    xyz += random.normal(0, [horizontal, horizontal, error], xyz.shape)
    horizontal = 2 * error
    xyz += random.normal(0, [horizontal, horizontal, error / 1.5])


def _pulses(land: Land, density: float, is_whole: bool) -> np.ndarray:
    """Where the pulses (N, 2) would meet the terrain's mean height."""
    spacing = density**-0.5
    pulses = _scan_pattern(land, spacing)
    if not is_whole:
        strip_edge = land.uniform(-0.4, 0.3) * land.side
        pulses = pulses[pulses.real > strip_edge]
    heading = land.uniform(0, np.pi)
    pulses = pulses * np.exp(1j * heading)

    xy = np.column_stack([pulses.real, pulses.imag])
    half_side = land.side / 2
    is_over_land = (abs(xy) < half_side + 10).all(1)
    xy = xy[is_over_land] + half_side
    jitter = spacing * land.log_uniform(0.02, 0.6)
    return xy + land.random.normal(0, jitter, xy.shape)


def _scan_pattern(land: Land, spacing: float) -> np.ndarray:
    """Lines of pulses around the origin, as complex numbers. The lines may come in close pairs."""
    stretch = land.log_uniform(1, 4) ** 0.5
    reach = 0.75 * land.side + 15
    line_spacing = spacing * stretch
    pulse_spacing = spacing * (1 / stretch)
    lines = np.arange(-reach, reach, line_spacing)
    along_line = np.arange(-reach, reach, pulse_spacing)
    zigzag = line_spacing * land.uniform(-0.5, 0.5)
    if land.chance(0.4):
        lines[::2] += zigzag
        lines[1::2] -= zigzag
    grid = lines[:, None] + 1j * along_line
    return grid.ravel()


def _as_delivered(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Rows of x, y, z, code, return and returns, less those that a real survey would lack."""
    x, y, _, codes, return_numbers, return_counts = echoes.T
    is_kept = np.minimum(x, y) > 0
    is_kept &= np.maximum(x, y) < land.side

    is_water = land.use_at(x, y) == WATER
    is_water &= codes == rays.GROUND
    codes[is_water] = _WATER_CODE
    is_reflected = land.random.random(len(echoes)) < land.log_uniform(0.003, 1)
    is_kept &= is_reflected | ~is_water

    if land.chance(0.15):  # dark roofs and puddles
        darkness = land.at(land.noise(6), x, y)
        is_plant = codes == rays.VEGETATION
        is_kept &= is_plant | (darkness < 1.7)
    if land.chance(0.15):  # older surveys kept one return of each pulse
        keeps_last = land.chance(0.75)
        kept_number = return_counts if keeps_last else 1
        is_kept &= return_numbers == kept_number
    if is_kept.sum() <= 100:
        return echoes
    return echoes[is_kept]


def _with_noise(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Add echoes from underground, and from birds or haze."""
    if land.chance(0.2):
        _delay_weak_echoes(land, echoes)
    parts = [echoes]
    if land.chance(0.3):
        low_noise = _outliers(land, echoes, sign=-1, least_distance=1.0)
        low_noise[:, _RETURN_NUMBER] = low_noise[:, _RETURN_COUNT]
        parts.append(low_noise)
    if land.chance(0.12):
        high_noise = _outliers(land, echoes, sign=1, least_distance=40.0)
        high_noise[:, _RETURN_NUMBER] = 1
        parts.append(high_noise)
    if land.chance(0.12):
        parts.append(_mirror_image(land, echoes))
    return np.concatenate(parts)


def _delay_weak_echoes(land: Land, echoes: np.ndarray) -> None:
    """Weak echoes come a little late, and still count as ground."""
    is_weak = land.random.random(len(echoes)) < 0.02
    is_ground = echoes[:, _CODE] == rays.GROUND
    is_late = is_weak & is_ground
    deepest = land.log_uniform(0.15, 0.7)
    echoes[is_late, _Z] -= land.random.uniform(0, deepest, is_late.sum())


def _outliers(land: Land, echoes: np.ndarray, sign: int, least_distance: float) -> np.ndarray:
    """Copies of a few echoes, moved to far above or below the terrain."""
    fraction = land.log_uniform(3e-5, 8e-3)
    count = 1 + int(len(echoes) * fraction)
    noise = land.random.choice(echoes, count)
    scale = land.log_uniform(2, 25)
    distances = least_distance + land.random.exponential(scale, count)
    x, y = noise[:, :2].T
    noise[:, _Z] = land.height_at(x, y) + sign * distances
    noise[:, _CODE] = _NOISE_CODE
    return noise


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
    ghost[:, _CODE] = _NOISE_CODE
    return ghost
