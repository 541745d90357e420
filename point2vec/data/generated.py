"""Twelve classes of objects with labelled parts, so that the demo and tests need no download."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from point2vec.cloud import Cloud
from point2vec.data.catalog import Catalog, Entry
from point2vec.data.primitives import (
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
    sample_surface,
    turned,
)
from point2vec.utils.errors import require

_POINTS = 1024
_TRAINING_SHAPES = 200  # of each class; the test split has half as many
_TAPER = np.array([0.06, 0.22, 0.06])  # the largest, along x, y and z
_NOISE = 0.005  # standard deviation, for an object whose longest side is 2
_LEVELS = np.linspace(0, 1, 7)  # the heights at which a vessel has a radius


def find_generated(data_dir: str) -> Catalog:
    """For `generated` or `generated:COUNT`."""
    count = data_dir.partition(":")[2] or str(_TRAINING_SHAPES)
    require(
        count.isdecimal() and int(count) > 1,
        f"{data_dir}: expected generated:COUNT, with at least 2 training shapes a class.",
    )
    splits = {
        split: [Entry(Path("/generated", split), label) for label in range(len(PARTS))]
        for split in ("train", "test")
    }
    parts = tuple(tuple(range(first, end)) for first, end in pairwise(_FIRST_PARTS))
    read = partial(_generate, int(count))
    return Catalog("generated", Path("/generated"), splits, read, (*PARTS,), parts, version=count)


def _generate(count: int, entry: Entry) -> Iterator[Cloud]:
    is_test = entry.path.name == "test"
    for index in range(count // 2 if is_test else count):
        random = np.random.default_rng([int(is_test), entry.label, index])
        points, parts = generate([*PARTS][entry.label], _POINTS, random)
        yield Cloud(points, entry.label, parts + _FIRST_PARTS[entry.label])


def generate(
    class_name: str, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """A new object: points (count, 3) with y up, and their indices into `PARTS[class_name]`.

    The object is centred, and its longest side is about 2. It may lack an optional part.

    >>> points, parts = generate("chair", 1024, np.random.default_rng(0))
    """
    require(class_name in PARTS, f"There is no shape {class_name!r}. Use {', '.join(PARTS)}.")
    parts = _BUILDERS[class_name](random).values()
    pieces = [piece for part in parts for piece in part]
    part_of_triangle = np.repeat(np.arange(len(parts)), [sum(map(len, part)) for part in parts])

    surface = _reproportioned(np.concatenate(pieces), random)
    heading = random.integers(4) * np.pi / 2 + random.uniform(-0.2, 0.2)
    points, triangles = sample_surface(turned(surface, "y", heading), count, random)
    points += random.normal(0, _NOISE, points.shape)
    return points.astype(np.float32), part_of_triangle[triangles]


def _reproportioned(surface: Surface, random: np.random.Generator) -> Surface:
    """Taper and stretch at random, so that outline and balance say little about the class."""
    unit, sides = _fit_to_cube(surface.reshape(-1, 3).T.copy())
    # A perspective map swells one end and shrinks the other, yet keeps straight edges straight.
    tapered, _ = _fit_to_cube(unit / (1 + (_TAPER * random.uniform(-1, 1, 3)) @ unit))
    sides = sides**0.4 * np.exp(random.uniform(-0.25, 0.25, (3, 1)))
    return (tapered * (sides / sides.max())).T.reshape(surface.shape)


def _fit_to_cube(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates (3, N) stretched to span -1 to 1 on each axis, and their former sides (3, 1)."""
    low, high = coordinates.min(axis=1, keepdims=True), coordinates.max(axis=1, keepdims=True)
    return (2 * coordinates - low - high) / (high - low), high - low


# Furniture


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


# Vehicles


def airplane(random: Generator) -> Assembly:
    girth, span, chord, sweep = random.uniform([0.09, 0.7, 0.25, 0.0], [0.17, 1.2, 0.55, 0.6])
    hull = lathe(girth * np.array([0, 0.4, 1, 1, 0.65, 0]), [-1, -0.98, -0.4, 0.65, 0.88, 1])
    root, lift = random.uniform([0.0, -0.7 * girth], [0.3, 0.9 * girth])
    wing = turned(_fin(span, chord, sweep, random.uniform(0.3, 0.9)), "x", np.pi / 2)
    height = random.uniform(0.3, 0.5)
    fin = _fin(height, 0.3, 0.2, 0.5)
    stabiliser = turned(_fin(0.35 * span, 0.2, 0.3 * sweep, 0.6), "x", np.pi / 2)
    if random.random() < 0.3:  # a T-tail
        stabiliser += [-0.2, height, 0]
    engines = [
        rod((-0.1, 0, 0), (0.2, 0, 0), 0.06) + np.array([root - at * sweep, lift - 0.08, at * span])
        for at in (0.35, 0.62)[: random.integers(3)]
    ]
    return {
        "body": [turned(hull, "z", -np.pi / 2)],
        "wings": mirrored([wing + np.array([root, lift, 0])], "z"),
        "tail": [piece - [0.8, 0, 0] for piece in (fin, *mirrored([stabiliser], "z"))],
        "engines": mirrored(engines, "z"),
    }


def rocket(random: Generator) -> Assembly:
    radius, length, nose, curve = random.uniform([0.15, 1.2, 0.35, 0.5], [0.3, 1.9, 0.7, 0.8])
    span, chord, sweep, taper = random.uniform([0.25, 0.35, 0.1, 0.2], [0.5, 0.7, 0.4, 0.7])
    fin = turned(_fin(span, chord, sweep, taper), "z", np.pi / 2) + np.array([-radius, 0.3, 0])
    count = int(random.integers(3, 5))
    booster = lathe([0, 0.1, 0.1, 0], np.array([0, 0, 0.45, 0.58]) * length)
    booster = turned(booster - [radius + 0.1, 0, 0], "y", np.pi / count)  # between the fins
    return {
        "body": [lathe(radius * np.array([0.7, 0.4, 1, 1]), [-0.2, 0, 0, length])],
        "nose": [lathe([radius, curve * radius, 0], length + nose * np.array([0, 0.5, 1]))],
        "fins": radial(fin, count),
        "boosters": radial(booster, count) if random.random() < 0.35 else [],
    }


def car(random: Generator) -> Assembly:
    width, height, wheel = random.uniform([0.8, 0.25, 0.17], [1.1, 0.45, 0.28])
    length, rise, slope = random.uniform([0.6, 0.25, 0.0], [1.4, 0.45, 0.4])
    if random.random() < 0.3:
        cabin = ellipsoid((0, 0, 0), (length / 2, rise, 0.45 * width))
        cabin = cabin[cabin[..., 1].mean(axis=1) > 0]
    else:
        cabin = box((0, rise / 2, 0), (length, rise, 0.92 * width))
        cabin[..., ::2] *= 1 - slope * cabin[..., 1:2] / rise  # narrower at the roof
    shift = random.uniform(-0.7, 0.7) * (1 - length / 2)
    tyre = turned(disc(wheel, -0.07, 0.07), "x", np.pi / 2)
    axles = (0.65, -0.65) if random.random() < 0.8 else (0.7, -0.2, -0.75)
    return {
        "body": [box((0, height / 2, 0), (2, height, width))],
        "cabin": [cabin + np.array([shift, height, 0])],
        "wheels": mirrored([tyre + np.array([x, 0, width / 2]) for x in axles], "z"),
    }


def _fin(span: float, chord: float, sweep: float, taper: float) -> Surface:
    """A thin plate that rises along y, narrowing and leaning towards -x."""
    plate = box((0, span / 2, 0), (chord, span, 0.02))
    outward = plate[..., 1] / span
    plate[..., 0] = plate[..., 0] * (1 - (1 - taper) * outward) - sweep * outward
    return plate


# Vessels


def mug(random: Generator) -> Assembly:
    height, foot, rim, bulge = random.uniform([0.8, 0.3, 0.42, -0.04], [1.5, 0.5, 0.6, 0.12])
    body, waist = _body(height, foot, rim, bulge)
    saucer = lathe([0, foot, random.uniform(0.7, 0.9)], [-0.03, -0.03, 0.08])
    return {
        "body": [body],
        "handle": [_handle(random, waist, height)],
        "saucer": [saucer] if random.random() < 0.25 else [],
    }


def teapot(random: Generator) -> Assembly:
    height, foot, rim, bulge = random.uniform([0.7, 0.3, 0.25, 0.03], [1.4, 0.5, 0.4, 0.25])
    body, waist = _body(height, foot, rim, bulge)
    dome, knob, reach, rise = random.uniform([0.03, 0.05, 0.25, 0.7], [0.2, 0.1, 0.5, 1.05])
    lid = lathe([rim, 0.6 * rim, 0], height + dome * np.array([0, 0.7, 1]))
    root, tip = (-0.9 * waist, 0.4 * height, 0), (-waist - reach, rise * height, 0)
    bail = arc(rim, 0.035, 0, np.pi) * [1, 1.5, 1] + [0, height, 0]
    return {
        "body": [body],
        "handle": [bail if random.random() < 0.3 else _handle(random, waist, height)],
        "spout": [rod(root, tip, random.uniform(0.09, 0.15), taper=0.45)],
        "lid": [lid, ellipsoid((0, height + dome + knob, 0), (knob, knob, knob))],
    }


def vase(random: Generator) -> Assembly:
    height, foot, throat, bulge = random.uniform([0.7, 0.2, 0.15, 0.08], [1.3, 0.42, 0.38, 0.3])
    body, waist = _body(height, foot, throat, bulge)
    length, flare = random.uniform([0.15, 1.0], [0.6, 1.7])
    neck = lathe(throat * np.array([1, 0.9, flare]), height + length * np.array([0, 0.5, 1]))
    handles = mirrored([_handle(random, waist, height)], "x")
    return {"body": [body], "neck": [neck], "handles": handles[: random.choice([0, 0, 1, 2, 2])]}


def _body(height: float, foot: float, rim: float, bulge: float) -> tuple[Surface, float]:
    """A pot with a floor and an open top, and its radius half way up."""
    radii = foot + (rim - foot) * _LEVELS + bulge * np.sin(np.pi * _LEVELS)
    return lathe([0, *radii], [0, *(height * _LEVELS)]), radii[len(radii) // 2]


def _handle(random: Generator, waist: float, height: float) -> Surface:
    span, thickness, stretch = random.uniform([0.22, 0.03, 0.8], [0.34, 0.065, 1.3])
    loop = arc(span * height, thickness, -0.55 * np.pi, 0.55 * np.pi)
    return loop * [stretch, 1, 1] + [0.95 * waist, 0.55 * height, 0]


_BUILDERS = {
    build.__name__: build
    for build in (airplane, bed, bench, car, chair, lamp, mug, rocket, stool, table, teapot, vase)
}
# Any object shows the parts of its class, since those that it lacks are empty lists.
PARTS = {name: tuple(build(np.random.default_rng(0))) for name, build in _BUILDERS.items()}
_FIRST_PARTS = [0, *accumulate(map(len, PARTS.values()))]
