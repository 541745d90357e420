"""Vessels: similar bodies of revolution, told apart by rims, handles and spouts."""

import numpy as np
from numpy.random import Generator

from point2vec.datasets.shapes.primitives import (
    Assembly,
    Surface,
    arc,
    ellipsoid,
    lathe,
    mirrored,
    rod,
)

_LEVELS = np.linspace(0, 1, 7)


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
