"""Generated vessels, which stand on y = 0."""

import numpy as np
from numpy.random import Generator

from point2vec.data.primitives import (
    Assembly,
    Surface,
    arc,
    ellipsoid,
    lathe,
    mirrored,
    rod,
    shifted,
)

_LEVELS = np.linspace(0, 1, 7)  # the heights at which a vessel has a radius


def mug(random: Generator) -> Assembly:
    height = random.uniform(0.8, 1.5)
    foot_radius = random.uniform(0.3, 0.5)
    rim_radius = random.uniform(0.42, 0.6)
    bulge = random.uniform(-0.04, 0.12)
    saucer_radius = random.uniform(0.7, 0.9)
    body, waist_radius = _body(height, foot_radius, rim_radius, bulge)
    handle = _handle(random, waist_radius, height)
    saucer = []
    if random.random() < 0.25:
        radii = [0, foot_radius, saucer_radius]
        saucer = [lathe(radii, [-0.03, -0.03, 0.08])]
    return {"body": [body], "handle": [handle], "saucer": saucer}


def teapot(random: Generator) -> Assembly:
    height = random.uniform(0.7, 1.4)
    foot_radius = random.uniform(0.3, 0.5)
    rim_radius = random.uniform(0.25, 0.4)
    bulge = random.uniform(0.03, 0.25)
    body, waist_radius = _body(height, foot_radius, rim_radius, bulge)
    lid = _lid(random, rim_radius, height)

    spout_length = random.uniform(0.25, 0.5)
    spout_height = random.uniform(0.7, 1.05) * height
    if random.random() < 0.3:  # a handle that arches over the lid
        handle = arc(rim_radius, 0.035, 0, np.pi) * [1, 1.5, 1]
        handle = shifted(handle, y=height)
    else:
        handle = _handle(random, waist_radius, height)

    spout_radius = random.uniform(0.09, 0.15)
    root = -0.9 * waist_radius, 0.4 * height, 0
    tip = -waist_radius - spout_length, spout_height, 0
    spout = rod(root, tip, spout_radius, taper=0.45)
    return {"body": [body], "handle": [handle], "spout": [spout], "lid": lid}


def vase(random: Generator) -> Assembly:
    height = random.uniform(0.7, 1.3)
    foot_radius = random.uniform(0.2, 0.42)
    neck_radius = random.uniform(0.15, 0.38)
    bulge = random.uniform(0.08, 0.3)
    body, waist_radius = _body(height, foot_radius, neck_radius, bulge)

    neck_length = random.uniform(0.15, 0.6)
    flare = random.uniform(1.0, 1.7)
    radii = neck_radius * np.array([1, 0.9, flare])
    heights = height + neck_length * np.array([0, 0.5, 1])
    neck = lathe(radii, heights)

    handle = _handle(random, waist_radius, height)
    handle_count = random.choice([0, 0, 1, 2, 2])
    handles = mirrored([handle], "x")[:handle_count]
    return {"body": [body], "neck": [neck], "handles": handles}


def _body(
    height: float, foot_radius: float, rim_radius: float, bulge: float
) -> tuple[Surface, float]:
    """A pot with a floor and an open top, and its radius half way up."""
    radii = foot_radius + (rim_radius - foot_radius) * _LEVELS
    radii += bulge * np.sin(np.pi * _LEVELS)
    heights = height * _LEVELS
    pot = lathe([0, *radii], [0, *heights])
    return pot, radii[len(radii) // 2]


def _lid(random: Generator, radius: float, level: float) -> list[Surface]:
    dome_height = random.uniform(0.03, 0.2)
    knob_radius = random.uniform(0.05, 0.1)
    heights = level + dome_height * np.array([0, 0.7, 1])
    dome = lathe([radius, 0.6 * radius, 0], heights)
    knob_level = level + dome_height + knob_radius
    knob = ellipsoid((0, knob_level, 0), knob_radius)
    return [dome, knob]


def _handle(random: Generator, waist_radius: float, height: float) -> Surface:
    radius = random.uniform(0.22, 0.34) * height
    thickness = random.uniform(0.03, 0.065)
    stretch = random.uniform(0.8, 1.3)
    half_angle = 0.55 * np.pi
    loop = arc(radius, thickness, -half_angle, half_angle) * [stretch, 1, 1]
    return shifted(loop, x=0.95 * waist_radius, y=0.55 * height)
