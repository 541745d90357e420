"""Templates of things that are built: hollow, divided, padded or made of bars."""

import numpy as np
from numpy.random import Generator

from point2vec.data.primitives import Surface, box, loft, mirrored, outline, shifted, turned


def cushion(random: Generator) -> Surface:
    """A box with rounded edges."""
    rounding = random.uniform(0.15, 0.7)
    inner = 1 - rounding
    corner = inner + 0.7 * rounding
    half_widths = [0, inner, corner, 1, 1, corner, inner, 0]
    heights = [-1, -1, -corner, -inner, inner, corner, 1, 1]
    return loft(half_widths, half_widths, heights, squareness=1 - 0.6 * rounding)


def basin(random: Generator) -> Surface:
    """A hollow with a wall and a rim. Its outside follows the hollow, or is upright."""
    levels = np.linspace(0, 1, 5)
    foot = random.uniform(0.3, 1)
    profile = foot + (1 - foot) * levels ** random.uniform(0.3, 1.2)
    outside = profile
    if random.random() < 0.3:
        outside = np.ones(5)
    elif random.random() < 0.3:
        outside = profile = outline(random, 5)
    inside = profile * random.uniform(0.7, 0.97)
    floor = random.choice([0.05, random.uniform(0.05, 0.7)])
    inner_levels = floor + (1 - floor) * levels
    half_widths = [0, *outside, *inside[::-1], 0]
    heights = [0, *levels, *inner_levels[::-1], floor]
    squareness = random.choice([0, 0.6, 1])
    return loft(half_widths, half_widths, heights, squareness)


def cabinet(random: Generator) -> Surface:
    """A case whose compartments are open to the front, have doors, or hold drawers."""
    row_count = int(random.integers(1, 7))
    column_count = random.choice([1, 1, 2, 3])
    thickness = random.uniform(0.01, 0.06)
    pieces = []
    for y in np.linspace(0, 1, row_count + 1):
        pieces.append(box((0.5, y, 0.5), (1, thickness, 1)))
    for x in np.linspace(0, 1, column_count + 1):
        pieces.append(box((x, 0.5, 0.5), (thickness, 1, 1)))
    if random.random() < 0.85:
        back = box((0.5, 0.5, 0), (1, 1, thickness))
        pieces.append(back)

    some_rows = int(random.integers(row_count + 1))
    closed_row_count = random.choice([0, row_count, row_count, some_rows])
    filling_depth = random.choice([thickness, 0.9])  # of a door, or of a drawer
    size = 0.9 / column_count, 0.85 / row_count, filling_depth
    for row in range(closed_row_count):
        for column in range(column_count):
            x = (column + 0.5) / column_count
            y = 1 - (row + 0.5) / row_count
            pieces.append(box((x, y, 1.02 - filling_depth / 2), size))
    quarter_turns = random.choice([0, 2])
    return turned(np.concatenate(pieces), "y", np.pi / 2 * quarter_turns)


def lattice(random: Generator) -> Surface:
    """Crossing bars, which stand or lie."""
    thickness = random.uniform(0.03, 0.12)
    bars = []
    post_count = random.choice([2, 2, 3, 5, 8])
    rail_count = random.choice([1, 2, 3, 5, 8])
    for x in np.linspace(0, 1, post_count):
        bars.append(box((x, 0.5, 0), (thickness, 1, 1)))
    for y in np.linspace(1, 0, rail_count):
        bars.append(box((0.5, y, 0), (1, thickness, 1)))
    axis = random.choice(["x", "y", "z"])
    return turned(np.concatenate(bars), axis, np.pi / 2)


def steps(random: Generator) -> Surface:
    """Blocks or treads that rise in a line, or around the up axis."""
    count = random.integers(2, 14)
    height = random.choice([0.2, 1])
    is_spiral = random.random() < 0.25
    treads = []
    for index in range(count):
        if is_spiral:
            tread = box((1, index, 0), (2, height, 0.8))
            treads.append(turned(tread, "y", 0.45 * index))
        else:
            treads.append(box((0, index, index), (1, height, 1)))
    if not is_spiral and random.random() < 0.4:
        rail = box((0.5, 0, 0), (0.04, 0.3, 1.4 * count))
        rail = turned(rail, "x", -np.pi / 4)
        rail = shifted(rail, y=count / 2 + 2, z=count / 2)
        treads += mirrored([rail], "x")
    return np.concatenate(treads)
