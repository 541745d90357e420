"""Furniture. The seats and the table share their slabs and legs, and so are easily confused."""

import numpy as np
from numpy.random import Generator

from point2vec.datasets.shapes.primitives import (
    Assembly,
    Surface,
    arc,
    box,
    disc,
    ellipsoid,
    lathe,
    mirrored,
    radial,
    rod,
    turned,
)


def chair(random: Generator) -> Assembly:
    width, depth, height = random.uniform([0.8, 0.8, 0.6], [1.3, 1.1, 1.1])
    legs = _pedestal if random.random() < 0.3 else _corner_legs
    return {
        "seat": [_slab(random, width, depth)],
        "back": _backrest(random, width, depth, random.uniform(0.6, 1.2)),
        "legs": legs(random, width, depth, height),
        "arms": _arms(random, width, depth) if random.random() < 0.5 else [],
    }


def bench(random: Generator) -> Assembly:
    width, depth, height = random.uniform([1.6, 0.6, 0.5], [2.8, 1.0, 0.9])
    legs = _side_panels if random.random() < 0.4 else _corner_legs
    slats = random.integers(3, 6)
    slat = box((0, 0, 0), (width, 0.04, 0.55 * depth / slats))
    back = _backrest(random, width, depth, random.uniform(0.4, 0.9))
    return {
        "seat": [slat + np.array([0, 0, z]) for z in np.linspace(-0.45, 0.45, slats) * depth],
        "back": back if random.random() < 0.75 else [],
        "legs": legs(random, width, depth, height),
        "arms": _arms(random, width, depth) if random.random() < 0.4 else [],
    }


def stool(random: Generator) -> Assembly:
    radius, height, thickness = random.uniform([0.4, 0.8, 0.025], [0.6, 1.6, 0.06])
    seat = ellipsoid((0, 0, 0), (radius, random.uniform(0.08, 0.2), radius))
    top, foot = 0.6 * radius, random.uniform(0.7, 1.3) * radius
    legs = radial(rod((top, 0, 0), (foot, -height, 0), thickness), int(random.integers(3, 6)))
    level = random.uniform(0.45, 0.75)
    ring = turned(arc(top + level * (foot - top), 0.03, 0, 2 * np.pi), "x", np.pi / 2)
    return {
        "seat": [seat if random.random() < 0.5 else _slab(random, 2 * radius, 2 * radius)],
        "legs": legs if random.random() < 0.7 else _pedestal(random, foot * 2, foot * 2, height),
        "footrest": [ring - [0, level * height, 0]] if random.random() < 0.8 else [],
    }


def table(random: Generator) -> Assembly:
    width, depth, height = random.uniform([1.1, 1.0, 0.7], [2.4, 1.5, 1.4])
    legs = (_corner_legs, _corner_legs, _side_panels, _pedestal)[random.integers(4)]
    shelf = box((0, -random.uniform(0.3, 0.8) * height, 0), (0.85 * width, 0.03, 0.8 * depth))
    return {
        "top": [_slab(random, width, depth, may_be_round=legs is _pedestal)],
        "legs": legs(random, width, depth, height),
        "shelf": [shelf] if legs is not _pedestal and random.random() < 0.4 else [],
    }


def bed(random: Generator) -> Assembly:
    width, length, height, padding = random.uniform([1.0, 1.7, 0.25, 0.15], [1.8, 2.2, 0.6, 0.35])
    boards = _backrest(random, width, length, random.uniform(0.5, 1.0))
    if random.random() < 0.5:
        boards += _backrest(random, width, -length, random.uniform(0.2, 0.5))
    pillow = ellipsoid((0, 0.08, -0.36 * length), (0.21 * width, 0.1, 0.2))
    return {
        "mattress": [box((0, -padding / 2, 0), (width, padding, length))],
        "boards": boards,
        "legs": _corner_legs(random, width, length, padding + height),
        "pillows": mirrored([pillow + np.array([width / 4, 0, 0])], "x")
        if width > 1.3
        else [pillow * [1.6, 1, 1]],
    }


def lamp(random: Generator) -> Assembly:
    height, foot, thickness = random.uniform([0.7, 0.25, 0.025], [1.6, 0.5, 0.07])
    rim, crown, drop = random.uniform([0.35, 0.2, 0.3], [0.65, 1.0, 0.7])
    stem = [rod((0, 0, 0), (0, height, 0), thickness)]
    shade = lathe([rim, crown * rim], [height - drop / 2, height + drop / 2])
    style = random.integers(3)
    if style == 1:  # a gooseneck, from which the shade hangs
        bend = random.uniform(0.3, 0.5)
        stem.append(arc(bend, thickness, 0, np.pi) + np.array([bend, height, 0]))
        shade = lathe([0.8 * rim, 0.6 * rim, 0], height - drop * np.array([0.8, 0.25, 0]))
        shade += [2 * bend, 0, 0]
    elif style == 2:  # a bulging stem
        stem.append(ellipsoid((0, 0.3 * height, 0), (0.7 * foot, 0.3 * height, 0.7 * foot)))
    return {"base": [_slab(random, 2 * foot, 2 * foot, True)], "stem": stem, "shade": [shade]}


# The pieces below meet at y = 0, the level of the seat or table top.


def _slab(random: Generator, width: float, depth: float, may_be_round: bool = False) -> Surface:
    thickness = random.uniform(0.04, 0.16)
    if may_be_round and random.random() < 0.7:
        return disc(0.5, -thickness, 0) * [width, 1, depth]
    return box((0, -thickness / 2, 0), (width, thickness, depth))


def _corner_legs(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    thickness, splay, taper = random.uniform([0.035, 1.0, 0.5], [0.07, 1.25, 1.0])
    x, z = 0.43 * width, 0.43 * depth
    if random.random() < 0.5:
        leg = box((x, -height / 2, z), (1.8 * thickness, height, 1.8 * thickness))
    else:
        leg = rod((x, 0, z), (splay * x, -height, splay * z), thickness, taper)
    side = mirrored([leg], "z")
    if random.random() < 0.35:
        side.append(box((x, -0.6 * height, 0), (thickness, thickness, 2 * z)))
    return mirrored(side, "x")


def _side_panels(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    x, share = random.uniform([0.32, 0.5], [0.48, 1.0])
    return mirrored([box((x * width, -height / 2, 0), (0.06, height, share * depth))], "x")


def _pedestal(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    reach = random.uniform(0.35, 0.55) * min(width, depth)
    column = rod((0, 0, 0), (0, -0.9 * height, 0), random.uniform(0.05, 0.11))
    if random.random() < 0.4:
        return [column, lathe([0, reach, 0], [-height, -height, -0.87 * height])]
    spoke = rod((0, -0.85 * height, 0), (1.2 * reach, -height, 0), 0.04)
    return [column, *radial(spoke, int(random.integers(3, 6)))]


def _backrest(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    rail = box((0, 0, 0), (width, 0.15 * height, 0.05))
    post = box((0, height / 2, 0), (0.06, height, 0.05))
    if random.random() < 0.35:
        pieces = [box((0, height / 2, 0), (width, height, random.uniform(0.04, 0.14)))]
    else:  # spindles under one rail, or a ladder between two posts
        posts, rails = (random.integers(4, 8), 1) if random.random() < 0.5 else (2, 3)
        pieces = [post + np.array([x, 0, 0]) for x in np.linspace(-0.47, 0.47, posts) * width]
        pieces += [rail + np.array([0, y, 0]) for y in np.linspace(0.93, 0.33, rails) * height]
    lean = -np.sign(depth) * random.uniform(0, 0.25)
    return [turned(np.concatenate(pieces), "x", lean) - [0, 0, depth / 2]]


def _arms(random: Generator, width: float, depth: float) -> list[Surface]:
    x, height = width / 2, random.uniform(0.25, 0.45)
    if random.random() < 0.3:
        return mirrored([box((x, height / 2, 0), (0.1, height, depth))], "x")
    rest = box((x, height, -0.05 * depth), (0.1, 0.04, depth))
    return mirrored([rest, rod((x, 0, 0.4 * depth), (x, height, 0.4 * depth), 0.03)], "x")
