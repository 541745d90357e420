"""Flies over a landscape, and turns what each pulse meets into returns."""

import numpy as np

from point2vec.cloud import Cloud
from point2vec.scenes.simulator import rays
from point2vec.scenes.simulator.land import WATER, Land
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.structures import Solid

_NOISE, _WATER = 7, 9


def scan(land: Land, solids: list[Solid], plants: Plants, density: float) -> Cloud:
    random, between = land.random, land.between
    scanner = rays.Scanner(
        between(0.04, 0.25),
        between(0.25, 2.5),
        between(0.03, 0.25),
        between(0.4, 3),
        int(random.choice([2, 3, 4, 5, 7])),
        np.interp(density, [6, 15], [0.55, 0.15]),  # a sparse survey cannot tell grass from ground
    )
    error, strips = (
        between(0.008, 0.06) * (1 + (density < 2)),
        random.integers(1, 2 + min(int(density / 3), 3)),
    )
    table = np.array(solids, np.float64).reshape(-1, len(Solid._fields))
    echoes = []
    for strip in range(strips):
        lean = random.uniform(-1, 1, 2) * random.uniform(0, 0.4)  # metres sideways for each down
        pulses = _pulses(land, density / strips, is_whole=not strip or land.chance(0.6))
        own = rays.cast(pulses, lean, land.heights, table, plants, scanner, random)
        own[:, :3] += random.normal(0, [1.5 * error, 1.5 * error, error], (len(own), 3))
        own[:, :3] += random.normal(
            0, [2 * error, 2 * error, error / 1.5]
        )  # strips never quite fit
        echoes.append(own)
    found = _with_noise(land, _as_delivered(land, np.concatenate(echoes)))
    returns = found[:, 4:].astype(np.uint8)
    return Cloud(
        found[:, :3],
        parts=found[:, 3].astype(np.int64),
        attributes={"returns": returns},
        unit="metres",
    )


def _pulses(land: Land, density: float, is_whole: bool) -> np.ndarray:
    """Where they would meet the terrain's mean height: in straight lines, zigzags, or anywhere."""
    random, stretch, reach = land.random, land.between(1, 4) ** 0.5, 0.75 * land.side + 15
    spacing = density**-0.5
    line, point = (np.arange(-reach, reach, spacing * of) for of in (stretch, 1 / stretch))
    zigzag = (-1.0) ** np.arange(len(line))[:, None] * spacing * stretch * random.uniform(-0.5, 0.5)
    pulses = (line[:, None] + zigzag * land.chance(0.4) + 1j * point).ravel()
    if not is_whole:
        pulses = pulses[pulses.real > random.uniform(-0.4, 0.3) * land.side]
    pulses = pulses * np.exp(1j * random.uniform(0, np.pi))
    xy = np.c_[pulses.real, pulses.imag]
    xy = xy[(abs(xy) < land.side / 2 + 10).all(1)] + land.side / 2
    return xy + random.normal(0, spacing * land.between(0.02, 0.6), xy.shape)


def _as_delivered(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Rows of x, y, z, code, return and returns, less those that a real survey would lack."""
    x, y, _, codes, number, count = echoes.T
    is_kept = (np.minimum(x, y) > 0) & (np.maximum(x, y) < land.side)
    on_water = (land.at(land.use, x, y) == WATER) & (codes == rays.GROUND)
    codes[on_water] = _WATER
    is_kept &= ~on_water | (land.random.random(len(x)) < land.between(0.003, 1))
    if land.chance(0.15):  # dark roofs and puddles
        is_kept &= (land.at(land.noise(6), x, y) < 1.7) | (codes == rays.VEGETATION)
    if land.chance(0.15):  # older surveys kept one return of each pulse
        is_kept &= number == (count if land.chance(0.75) else 1)
    return echoes[is_kept] if is_kept.sum() > 100 else echoes


def _with_noise(land: Land, echoes: np.ndarray) -> np.ndarray:
    """Echoes from underground, and birds or haze."""
    random, parts = land.random, [echoes]
    if land.chance(0.2):  # weak echoes come a little late, and still count as ground
        is_late = (echoes[:, 3] == rays.GROUND) & (random.random(len(echoes)) < 0.02)
        echoes[is_late, 2] -= random.uniform(0, land.between(0.15, 0.7), is_late.sum())
    for sign, nearest, share in ((-1, 1.0, 0.3), (1, 40.0, 0.12)):
        if land.chance(share):
            noise = random.choice(echoes, 1 + int(len(echoes) * land.between(3e-5, 8e-3)))
            away = nearest + random.exponential(land.between(2, 25), len(noise))
            noise[:, 2] = land.at(land.heights, *noise[:, :2].T) + sign * away
            noise[:, 3], noise[:, 4] = _NOISE, noise[:, 5] if sign < 0 else 1
            parts.append(noise)
    if land.chance(0.12):  # glass or water mirrors a patch of the scene to below the ground
        offsets = echoes[:, :2] - random.choice(echoes)[:2]
        is_near = np.hypot(*offsets.T) < land.between(1, 6)
        ghost = echoes[is_near & (random.random(len(echoes)) < land.between(0.03, 0.5))]
        ghost[:, 2] = 2 * land.at(land.heights, *ghost[:, :2].T) - ghost[:, 2] - land.between(3, 25)
        ghost[:, 3] = _NOISE
        parts.append(ghost)
    return np.concatenate(parts)
