"""Generated vehicles. An airplane and a car point along x, and a rocket points up."""

import numpy as np
from numpy.random import Generator

from point2vec.data.primitives import (
    Assembly,
    Surface,
    box,
    disc,
    ellipsoid,
    lathe,
    mirrored,
    radial,
    rod,
    shifted,
    turned,
)

_QUARTER_TURN = np.pi / 2
_ENGINE_POSITIONS = (0.35, 0.62)  # as fractions of a wing's span


def airplane(random: Generator) -> Assembly:
    radius = random.uniform(0.09, 0.17)
    span = random.uniform(0.7, 1.2)
    chord = random.uniform(0.25, 0.55)
    sweep = random.uniform(0.0, 0.6)
    radii = radius * np.array([0, 0.4, 1, 1, 0.65, 0])
    fuselage = lathe(radii, [-1, -0.98, -0.4, 0.65, 0.88, 1])
    fuselage = turned(fuselage, "z", -_QUARTER_TURN)

    wing_x = random.uniform(0.0, 0.3)
    wing_y = random.uniform(-0.7 * radius, 0.9 * radius)
    taper = random.uniform(0.3, 0.9)
    wing = _fin(span, chord, sweep, taper)
    wing = turned(wing, "x", _QUARTER_TURN)
    wing = shifted(wing, x=wing_x, y=wing_y)
    tail = _tail(random, span, sweep)

    engines = []
    engine_count = random.integers(3)
    for position in _ENGINE_POSITIONS[:engine_count]:
        engine = rod((-0.1, 0, 0), (0.2, 0, 0), 0.06)
        x = wing_x - position * sweep
        y = wing_y - 0.08
        z = position * span
        engines.append(shifted(engine, x, y, z))
    return {
        "body": [fuselage],
        "wings": mirrored([wing], "z"),
        "tail": tail,
        "engines": mirrored(engines, "z"),
    }


def _tail(random: Generator, wing_span: float, wing_sweep: float) -> list[Surface]:
    height = random.uniform(0.3, 0.5)
    fin = _fin(height, chord=0.3, sweep=0.2, taper=0.5)
    stabiliser = _fin(0.35 * wing_span, chord=0.2, sweep=0.3 * wing_sweep, taper=0.6)
    stabiliser = turned(stabiliser, "x", _QUARTER_TURN)
    if random.random() < 0.3:  # a T-tail
        stabiliser = shifted(stabiliser, x=-0.2, y=height)
    pieces = [fin, *mirrored([stabiliser], "z")]
    return [shifted(piece, x=-0.8) for piece in pieces]


def rocket(random: Generator) -> Assembly:
    radius = random.uniform(0.15, 0.3)
    length = random.uniform(1.2, 1.9)
    radii = radius * np.array([0.7, 0.4, 1, 1])
    body = lathe(radii, [-0.2, 0, 0, length])

    nose_length = random.uniform(0.35, 0.7)
    nose_radius = random.uniform(0.5, 0.8) * radius  # half way up the nose
    heights = length + nose_length * np.array([0, 0.5, 1])
    nose = lathe([radius, nose_radius, 0], heights)

    span = random.uniform(0.25, 0.5)
    chord = random.uniform(0.35, 0.7)
    sweep = random.uniform(0.1, 0.4)
    taper = random.uniform(0.2, 0.7)
    fin = _fin(span, chord, sweep, taper)
    fin = turned(fin, "z", _QUARTER_TURN)
    fin = shifted(fin, x=-radius, y=0.3)
    fin_count = int(random.integers(3, 5))
    fins = radial(fin, fin_count)

    boosters = []
    if random.random() < 0.35:
        heights = np.array([0, 0, 0.45, 0.58]) * length
        booster = lathe([0, 0.1, 0.1, 0], heights)
        booster = shifted(booster, x=-(radius + 0.1))
        booster = turned(booster, "y", np.pi / fin_count)  # between the fins
        boosters = radial(booster, fin_count)
    return {"body": [body], "nose": [nose], "fins": fins, "boosters": boosters}


def car(random: Generator) -> Assembly:
    width = random.uniform(0.8, 1.1)
    height = random.uniform(0.25, 0.45)
    wheel_radius = random.uniform(0.17, 0.28)
    body = box((0, height / 2, 0), (2, height, width))
    cabin = _cabin(random, width, height)

    wheel = disc(wheel_radius, -0.07, 0.07)
    wheel = turned(wheel, "x", _QUARTER_TURN)
    has_two_axles = random.random() < 0.8
    axles = (0.65, -0.65) if has_two_axles else (0.7, -0.2, -0.75)
    wheels = [shifted(wheel, x=x, z=width / 2) for x in axles]
    return {"body": [body], "cabin": [cabin], "wheels": mirrored(wheels, "z")}


def _cabin(random: Generator, body_width: float, body_height: float) -> Surface:
    """A dome, or a box that narrows towards its roof."""
    length = random.uniform(0.6, 1.4)
    height = random.uniform(0.25, 0.45)
    narrowing = random.uniform(0.0, 0.4)
    if random.random() < 0.3:
        radii = length / 2, height, 0.45 * body_width
        cabin = ellipsoid((0, 0, 0), radii)
        is_upper_half = cabin[..., 1].mean(axis=1) > 0
        cabin = cabin[is_upper_half]
    else:
        size = length, height, 0.92 * body_width
        cabin = box((0, height / 2, 0), size)
        y = cabin[..., 1:2]
        cabin[..., ::2] *= 1 - narrowing * y / height
    x = random.uniform(-0.7, 0.7) * (1 - length / 2)
    return shifted(cabin, x=x, y=body_height)


def _fin(span: float, chord: float, sweep: float, taper: float) -> Surface:
    """A thin plate that rises along y, narrowing and leaning towards -x."""
    plate = box((0, span / 2, 0), (chord, span, 0.02))
    outward = plate[..., 1] / span
    plate[..., 0] *= 1 - (1 - taper) * outward
    plate[..., 0] -= sweep * outward
    return plate
