"""Templates of smooth and irregular things: hulls, limbs and foliage."""

import numpy as np
from numpy.random import Generator

from point2vec.data.primitives import (
    Surface,
    ellipsoid,
    loft,
    mirrored,
    outline,
    rod,
    triangulate,
)

_UP = np.array([0.0, 1.0, 0.0])


def hull(random: Generator) -> Surface:
    """A body along y whose width and depth vary separately. One of its sides may be flat."""
    levels = np.linspace(-1, 1, 11)
    bluntness = random.uniform(0.1, 0.6)
    closing = (1 - levels**2) ** bluntness
    half_widths = closing * (0.3 + outline(random, len(levels)))
    half_depths = closing * (0.3 + outline(random, len(levels)))
    surface = loft(half_widths, half_depths, levels, squareness=random.uniform(0, 0.9))
    if random.random() < 0.5:
        surface[..., 0] += np.interp(surface[..., 1], levels, half_widths)
    return surface


def limbs(random: Generator) -> Surface:
    """A trunk with jointed limbs, which come in pairs or branch freely."""
    girth = random.uniform(0.05, 0.35)
    trunk = ellipsoid(0, (girth, 0.6, girth * random.uniform(0.6, 1)))
    knob = ellipsoid(0.7 * _UP, girth * random.uniform(0.3, 0.8))
    is_paired = random.random() < 0.7
    pieces = []
    for index in range(random.integers(2, 4 if is_paired else 7)):
        level = (-0.45, 0.4, 0)[index % 3]
        joint = np.array([0.6 * girth, level, 0])
        direction = random.normal((0.2, -0.7, 0), 0.15 + 0.4 * index)
        radius = girth * random.uniform(0.25, 0.55)
        for _ in range(2):
            end = joint + random.uniform(0.4, 0.7) * _unit(direction)
            pieces.append(rod(joint, end, radius, taper=0.75))
            joint = end
            radius *= 0.75
            direction = _unit(direction) + random.normal(0, 0.3, 3)
    if is_paired:
        pieces = mirrored(pieces, "x")
    return np.concatenate([trunk, knob, *pieces])


def foliage(random: Generator) -> Surface:
    """Blades that arch away from a root, or small leaves around a few stems."""
    spread = random.uniform(0.2, 1)
    if random.random() < 0.4:
        width = random.uniform(0.02, 0.12)
        count = random.integers(5, 25)
        blades = [_leaf(random, _upward(random, spread), width) for _ in range(count)]
        return np.concatenate(blades)

    leaf_length = random.uniform(0.08, 0.3)
    lowest = random.uniform(0.2, 0.8)  # as a fraction of a stem
    stem_count = random.integers(1, 7)
    pieces = []
    for _ in range(stem_count):
        tip = _upward(random, 0.6 * spread) * random.uniform(0.6, 1)
        pieces.append(rod((0, 0, 0), tip, 0.012))
        for _ in range(40 // stem_count):
            leaf = _leaf(random, _upward(random, 3), width=0.25)
            stalk = tip * random.uniform(lowest, 1) + random.normal(0, 0.06 * spread, 3)
            pieces.append(stalk + leaf_length * leaf)
    return np.concatenate(pieces)


def _leaf(random: Generator, direction: np.ndarray, width: float) -> Surface:
    """A pointed blade of length 1, which leaves the origin in a direction and droops."""
    along = np.linspace(0, 1, 4)[:, None]
    droop = random.uniform(0, 0.7)
    sag = droop * along**2
    midrib = along * direction - sag * _UP
    sideways = _unit(np.cross(direction, _UP))
    half_widths = width * np.sin(np.pi * along)
    across = sideways * half_widths
    edges = np.stack([midrib - across, midrib + across])
    x, y, z = edges.transpose(2, 0, 1)
    return triangulate(x, y, z)


def _upward(random: Generator, spread: float) -> np.ndarray:
    return _unit(random.normal(_UP, spread))


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)
