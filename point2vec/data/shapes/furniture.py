"""Generated furniture. Its pieces meet at y = 0, the level of the seat or of the table top."""

import numpy as np
from numpy.random import Generator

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
    shifted,
    turned,
)

_ORIGIN = (0, 0, 0)


def chair(random: Generator) -> Assembly:
    width = random.uniform(0.8, 1.3)
    depth = random.uniform(0.8, 1.1)
    height = random.uniform(0.6, 1.1)
    make_legs = _pedestal if random.random() < 0.3 else _corner_legs
    seat = _slab(random, width, depth)
    back_height = random.uniform(0.6, 1.2)
    back = _backrest(random, width, depth, back_height)
    legs = make_legs(random, width, depth, height)
    arms = []
    if random.random() < 0.5:
        arms = _arms(random, width, depth)
    return {"seat": [seat], "back": back, "legs": legs, "arms": arms}


def bench(random: Generator) -> Assembly:
    width = random.uniform(1.6, 2.8)
    depth = random.uniform(0.6, 1.0)
    height = random.uniform(0.5, 0.9)
    make_legs = _side_panels if random.random() < 0.4 else _corner_legs

    slat_count = random.integers(3, 6)
    slat_depth = 0.55 * depth / slat_count
    slat = box(_ORIGIN, (width, 0.04, slat_depth))
    slat_positions = np.linspace(-0.45, 0.45, slat_count) * depth
    seat = [shifted(slat, z=z) for z in slat_positions]

    back_height = random.uniform(0.4, 0.9)
    back = _backrest(random, width, depth, back_height)
    if random.random() >= 0.75:
        back = []
    legs = make_legs(random, width, depth, height)
    arms = []
    if random.random() < 0.4:
        arms = _arms(random, width, depth)
    return {"seat": seat, "back": back, "legs": legs, "arms": arms}


def stool(random: Generator) -> Assembly:
    radius = random.uniform(0.4, 0.6)
    height = random.uniform(0.8, 1.6)
    leg_radius = random.uniform(0.025, 0.06)
    cushion = random.uniform(0.08, 0.2)
    top_spread = 0.6 * radius
    foot_spread = random.uniform(0.7, 1.3) * radius
    leg_count = int(random.integers(3, 6))
    ring_level = random.uniform(0.45, 0.75)  # as a fraction of the way down the legs

    if random.random() < 0.5:
        seat = ellipsoid(_ORIGIN, (radius, cushion, radius))
    else:
        seat = _slab(random, 2 * radius, 2 * radius)
    if random.random() < 0.7:
        leg = rod((top_spread, 0, 0), (foot_spread, -height, 0), leg_radius)
        legs = radial(leg, leg_count)
    else:
        legs = _pedestal(random, foot_spread * 2, foot_spread * 2, height)
    footrest = []
    if random.random() < 0.8:
        ring_radius = top_spread + ring_level * (foot_spread - top_spread)
        ring = arc(ring_radius, 0.03, 0, 2 * np.pi)
        ring = turned(ring, "x", np.pi / 2)
        footrest = [shifted(ring, y=-ring_level * height)]
    return {"seat": [seat], "legs": legs, "footrest": footrest}


def table(random: Generator) -> Assembly:
    width = random.uniform(1.1, 2.4)
    depth = random.uniform(1.0, 1.5)
    height = random.uniform(0.7, 1.4)
    leg_styles = _corner_legs, _corner_legs, _side_panels, _pedestal
    make_legs = leg_styles[random.integers(4)]
    has_pedestal = make_legs is _pedestal
    shelf_level = -random.uniform(0.3, 0.8) * height
    top = _slab(random, width, depth, may_be_round=has_pedestal)
    legs = make_legs(random, width, depth, height)
    shelf = []
    if not has_pedestal and random.random() < 0.4:
        size = 0.85 * width, 0.03, 0.8 * depth
        shelf = [box((0, shelf_level, 0), size)]
    return {"top": [top], "legs": legs, "shelf": shelf}


def bed(random: Generator) -> Assembly:
    width = random.uniform(1.0, 1.8)
    length = random.uniform(1.7, 2.2)
    height = random.uniform(0.25, 0.6)
    thickness = random.uniform(0.15, 0.35)
    mattress = box((0, -thickness / 2, 0), (width, thickness, length))

    headboard_height = random.uniform(0.5, 1.0)
    boards = _backrest(random, width, length, headboard_height)
    if random.random() < 0.5:
        footboard_height = random.uniform(0.2, 0.5)
        boards += _backrest(random, width, -length, footboard_height)
    legs = _corner_legs(random, width, length, thickness + height)

    pillow_centre = 0, 0.08, -0.36 * length
    pillow = ellipsoid(pillow_centre, (0.21 * width, 0.1, 0.2))
    if width > 1.3:
        pillow = shifted(pillow, x=width / 4)
        pillows = mirrored([pillow], "x")
    else:
        pillows = [pillow * [1.6, 1, 1]]
    return {"mattress": [mattress], "boards": boards, "legs": legs, "pillows": pillows}


def lamp(random: Generator) -> Assembly:
    """Its pieces meet at the top of the base."""
    height = random.uniform(0.7, 1.6)
    base_radius = random.uniform(0.25, 0.5)
    stem_radius = random.uniform(0.025, 0.07)
    shade_radius = random.uniform(0.35, 0.65)
    shade_taper = random.uniform(0.2, 1.0)
    shade_height = random.uniform(0.3, 0.7)
    styles = "straight", "gooseneck", "bulging"
    style = styles[random.integers(3)]

    stem = [rod(_ORIGIN, (0, height, 0), stem_radius)]
    if style == "gooseneck":  # the shade hangs from the end of a half circle
        bend = random.uniform(0.3, 0.5)
        neck = arc(bend, stem_radius, 0, np.pi)
        stem.append(shifted(neck, x=bend, y=height))
        radii = [0.8 * shade_radius, 0.6 * shade_radius, 0]
        heights = height - shade_height * np.array([0.8, 0.25, 0])
        shade = shifted(lathe(radii, heights), x=2 * bend)
    else:
        bottom = height - shade_height / 2
        top = height + shade_height / 2
        shade = lathe([shade_radius, shade_taper * shade_radius], [bottom, top])
    if style == "bulging":
        radius = 0.7 * base_radius
        level = 0.3 * height
        stem.append(ellipsoid((0, level, 0), (radius, level, radius)))
    base = _slab(random, 2 * base_radius, 2 * base_radius, may_be_round=True)
    return {"base": [base], "stem": stem, "shade": [shade]}


def _slab(random: Generator, width: float, depth: float, may_be_round: bool = False) -> Surface:
    thickness = random.uniform(0.04, 0.16)
    if may_be_round and random.random() < 0.7:
        return disc(0.5, -thickness, 0) * [width, 1, depth]
    centre = 0, -thickness / 2, 0
    return box(centre, (width, thickness, depth))


def _corner_legs(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    thickness = random.uniform(0.035, 0.07)
    splay = random.uniform(1.0, 1.25)
    taper = random.uniform(0.5, 1.0)
    x = 0.43 * width
    z = 0.43 * depth
    if random.random() < 0.5:
        side = 1.8 * thickness
        leg = box((x, -height / 2, z), (side, height, side))
    else:
        foot = splay * x, -height, splay * z
        leg = rod((x, 0, z), foot, thickness, taper)
    right_side = mirrored([leg], "z")
    if random.random() < 0.35:
        crossbar = box((x, -0.6 * height, 0), (thickness, thickness, 2 * z))
        right_side.append(crossbar)
    return mirrored(right_side, "x")


def _side_panels(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    x = random.uniform(0.32, 0.48) * width
    panel_depth = random.uniform(0.5, 1.0) * depth
    panel = box((x, -height / 2, 0), (0.06, height, panel_depth))
    return mirrored([panel], "x")


def _pedestal(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    """A column on a conical foot, or on spokes."""
    foot_radius = random.uniform(0.35, 0.55) * min(width, depth)
    column_radius = random.uniform(0.05, 0.11)
    column = rod(_ORIGIN, (0, -0.9 * height, 0), column_radius)
    floor = -height
    if random.random() < 0.4:
        foot = lathe([0, foot_radius, 0], [floor, floor, 0.87 * floor])
        return [column, foot]
    hub = 0, 0.85 * floor, 0
    tip = 1.2 * foot_radius, floor, 0
    spoke = rod(hub, tip, 0.04)
    spoke_count = int(random.integers(3, 6))
    return [column, *radial(spoke, spoke_count)]


def _backrest(random: Generator, width: float, depth: float, height: float) -> list[Surface]:
    """A board or a lattice that leans outwards. A negative `depth` puts it at the front."""
    if random.random() < 0.35:
        thickness = random.uniform(0.04, 0.14)
        back = box((0, height / 2, 0), (width, height, thickness))
    else:
        back = _lattice(random, width, height)
    lean = -np.sign(depth) * random.uniform(0, 0.25)
    back = turned(back, "x", lean)
    return [shifted(back, z=-depth / 2)]


def _lattice(random: Generator, width: float, height: float) -> Surface:
    if random.random() < 0.5:  # spindles under one rail
        post_count = int(random.integers(4, 8))
        rail_count = 1
    else:  # a ladder between two posts
        post_count = 2
        rail_count = 3
    post = box((0, height / 2, 0), (0.06, height, 0.05))
    rail = box(_ORIGIN, (width, 0.15 * height, 0.05))
    pieces = []
    for x in np.linspace(-0.47, 0.47, post_count) * width:
        pieces.append(shifted(post, x=x))
    for y in np.linspace(0.93, 0.33, rail_count) * height:
        pieces.append(shifted(rail, y=y))
    return np.concatenate(pieces)


def _arms(random: Generator, width: float, depth: float) -> list[Surface]:
    x = width / 2
    height = random.uniform(0.25, 0.45)
    if random.random() < 0.3:
        panel = box((x, height / 2, 0), (0.1, height, depth))
        return mirrored([panel], "x")
    armrest = box((x, height, -0.05 * depth), (0.1, 0.04, depth))
    front = 0.4 * depth
    support = rod((x, 0, front), (x, height, front), 0.03)
    return mirrored([armrest, support], "x")
