"""Flies over a landscape, and turns what each pulse meets into returns."""

import numpy as np

from point2vec.scenes.simulator import rays
from point2vec.scenes.simulator.land import Land
from point2vec.scenes.simulator.plants import Plants
from point2vec.scenes.simulator.solid import Solid


def scan(land: Land, solids: list[Solid], plants: Plants, density: float) -> np.ndarray:
    """Rows as `rays.cast` gives them."""
    scanner = _draw_scanner(land, density)
    error = land.log_uniform(0.008, 0.06)  # the deviation of the heights, in metres
    if density < 2:
        error *= 2
    most_strips = 1 + min(int(density / 3), 3)
    strip_count = land.random.integers(1, most_strips + 1)

    strips = []
    for strip in range(strip_count):
        lean = land.random.uniform(-1, 1, 2)  # metres sideways for each metre down
        lean *= land.uniform(0, 0.5)
        is_whole = strip == 0 or land.chance(0.6)
        pulses = _pulses(land, density / strip_count, is_whole)
        echoes = rays.cast(pulses, lean, land.heights, solids, plants, scanner, land.random)
        _add_errors(echoes[:, :3], error, land.random)
        strips.append(echoes)
    return np.concatenate(strips)


def _draw_scanner(land: Land, density: float) -> rays.Scanner:
    # A sparse survey cannot tell grass from ground.
    tolerance = np.interp(density, [6, 15], [0.5, 0.15])
    return rays.Scanner(
        footprint=land.log_uniform(0.04, 0.25),
        leafiness=land.log_uniform(0.25, 2.5),
        threshold=land.log_uniform(0.03, 0.25),
        dead_zone=land.log_uniform(0.4, 3),
        most_returns=int(land.random.choice([2, 3, 4, 5, 7])),
        tolerance=0.15 if land.kind.is_closed_forest else tolerance,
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
    aspect = land.log_uniform(1, 4)
    if spacing < 0.5 and land.chance(0.2):  # the points of a voxel then lie on one smooth line
        aspect = land.log_uniform(4, 24)
    stretch = aspect**0.5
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
