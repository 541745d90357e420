"""Power lines on lattice towers or on poles."""

from itertools import pairwise

import numpy as np

from point2vec.scenes.simulator.land import Land, step_along
from point2vec.scenes.simulator.solid import OTHER, TOWER, WIRE, Solid

_SEGMENT = 12  # metres along a straight piece of a wire
_CORNERS = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1), (1, 1)])
_STEEPEST = 20  # the gradient above which a beam stands upright
Beam = tuple[np.ndarray, np.ndarray]  # its ends: along the line, across it, and up


def power_lines(land: Land) -> list[Solid]:
    solids = []
    if land.chance(land.kind.pylons):
        solids += _on_towers(land)
    if land.kind.roads and land.chance(0.15):
        solids += _on_poles(land)
    return solids


def _on_towers(land: Land) -> list[Solid]:
    height = land.log_uniform(16, 60)
    arm_count = land.random.integers(1, 4)
    top_level = land.uniform(0.8, 0.95)  # as fractions of the height
    spacing = land.uniform(0.1, 0.16)
    arm_levels = top_level - spacing * np.arange(arm_count)
    arm_levels *= height
    mean_length = height * land.uniform(0.1, 0.3)
    arm_lengths = mean_length * land.random.uniform(0.75, 1.2, arm_count)
    insulator = height * land.uniform(0.03, 0.09)
    waist = height * land.uniform(0.015, 0.035)

    beams = _mast(land, height, waist)
    hangers = [(0.0, height)]  # where the wires hang: across the line, and up
    wires_an_arm = land.random.integers(1, 3)
    places = land.random.choice([0.55, 1], wires_an_arm, replace=False, p=[0.1, 0.9])
    for level, length in zip(arm_levels, arm_lengths, strict=True):
        for side in (-1, 1):
            beams += _arm(level, side * length, waist)
            for across in side * length * places:
                hanger = across, level - insulator
                hangers.append(hanger)
                top = np.array([0, across, level])
                bottom = np.array([0, *hanger])
                beams.append((top, bottom))
    span = height * land.uniform(5, 9)
    return _line(land, beams, TOWER, land.log_uniform(0.03, 0.15), hangers, span)


def _mast(land: Land, height: float, waist: float) -> list[Beam]:
    """Four legs with crossed braces, or at times one tube."""
    if land.chance(0.15):
        return _tube(height, waist)
    foot = height * land.uniform(0.05, 0.12)
    ring_count = land.random.integers(6, 12)
    fractions = np.linspace(-0.05, 1, ring_count)
    outline = foot, 1.3 * waist, waist, 0.2
    half_widths = np.interp(fractions, [0, 0.6, 0.9, 1], outline)
    rings = []
    for half_width, fraction in zip(half_widths, fractions, strict=True):
        corners = half_width * _CORNERS
        levels = np.full(len(corners), fraction * height)
        rings.append(np.c_[corners, levels])
    beams = []
    for lower, upper in pairwise(rings):
        for corner in range(4):
            leg = lower[corner], upper[corner]
            rising_brace = lower[corner], upper[corner + 1]
            falling_brace = lower[corner + 1], upper[corner]
            beams += [leg, rising_brace, falling_brace]
    return beams


def _tube(height: float, waist: float) -> list[Beam]:
    beams = []
    for offset in 0.4 * waist * _CORNERS[:4]:
        bottom = np.r_[offset, -3]
        top = np.r_[offset / 2, height]
        beams.append((bottom, top))
    return beams


def _arm(level: float, reach: float, waist: float) -> list[Beam]:
    tip = np.array([0, reach, level])
    beams = []
    for along in (-waist, waist):
        for rise in (0, 2 * waist):
            beams.append((np.array([along, 0, level + rise]), tip))
    return beams


def _on_poles(land: Land) -> list[Solid]:
    height = land.uniform(6, 14)
    reach = land.uniform(0.3, 1.5)
    up = np.array([0, 0, 1])
    across = np.array([0, 1, 0])
    pole = -2 * up, height * up
    middle = (height - 0.3) * up
    crossbar = middle - reach * across, middle + reach * across
    wire_count = land.random.integers(1, 5)
    offsets = np.linspace(-reach, reach, wire_count)
    hangers = [(offset, height - 0.2) for offset in offsets]
    span = height * land.uniform(3, 7)
    return _line(land, [pole, crossbar], OTHER, 0.12, hangers, span)


def _line(
    land: Land,
    beams: list[Beam],
    code: int,
    radius: float,
    hangers: list[tuple[float, float]],
    span: float,
) -> list[Solid]:
    """A row of equal supports, of which one stands on the land, and the wires between them."""
    x, y = land.random.uniform(0.1, 0.9, 2) * land.side
    angle = land.uniform(0, np.pi)
    count = int(1.3 * land.side / span) + 1
    xs, ys = step_along(x, y, angle, span * np.arange(-count, count + 1))
    feet = np.c_[xs, ys, land.height_at(xs, ys)]
    cos = np.cos(angle)
    sin = np.sin(angle)
    axes = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])

    solids = []
    opacity = land.log_uniform(0.3, 1.2)
    for foot in feet:
        if _is_near_land(land, foot):
            for start, end in beams:
                solids.append(_beam(foot + start @ axes, foot + end @ axes, radius, code, opacity))

    wire_radius = land.log_uniform(0.01, 0.2 if code == TOWER else 0.03)  # with that of a bundle
    opacity = land.log_uniform(0.2, 1.5)
    sag = min(height for _, height in hangers) * land.uniform(0.1, 0.55)
    fractions = np.linspace(0, 1, int(span / _SEGMENT) + 4)[:, None]
    for first, second in pairwise(feet):
        curve = first + fractions * (second - first)
        curve[:, 2:] -= 4 * sag * fractions * (1 - fractions)
        for across, height in hangers:
            for start, end in pairwise(curve + np.array([0, across, height]) @ axes):
                if _is_near_land(land, start):
                    solids.append(_beam(start, end, wire_radius, WIRE, opacity))
    return solids


def _is_near_land(land: Land, point: np.ndarray) -> bool:
    return point[:2].min() > -20 and point[:2].max() < land.side + 20


def _beam(start: np.ndarray, end: np.ndarray, radius: float, code: int, opacity: float) -> Solid:
    x, y, z = (start + end) / 2
    east, north, up = (end - start) / 2
    length = np.hypot(east, north)
    angle = np.arctan2(north, east)
    if abs(up) > _STEEPEST * length:
        return Solid(x, y, angle, radius, radius, z - abs(up), z + abs(up), code, opacity=opacity)
    grade = up / length
    half_height = radius * np.hypot(1, grade)
    bottom = z - half_height
    top = z + half_height
    return Solid(x, y, angle, length, radius, bottom, top, code, grade=grade, opacity=opacity)
