"""Vehicles. Those that travel level point along +x."""

import numpy as np
from numpy.random import Generator

from point2vec.datasets.shapes.primitives import (
    Assembly,
    Surface,
    box,
    disc,
    ellipsoid,
    lathe,
    mirrored,
    radial,
    rod,
    turned,
)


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
