"""What people have put on the land: buildings, bridges, vehicles, fences, poles and wires."""

from itertools import product
from typing import NamedTuple

import numpy as np

from point2vec.scenes.simulator.land import BUILT, KINDS, OPEN, ROAD, Land, Road

OTHER, BUILDING, WIRE, BRIDGE = 1, 6, 14, 17
_UPRIGHT = 1000.0  # the pitch of a gable


class Solid(NamedTuple):
    """A box under a roof. Each is convex, so that a ray enters it once."""

    x: float
    y: float
    angle: float
    length: float  # half of it, as for the width
    width: float
    bottom: float
    top: float  # of the walls
    code: int
    pitch: float = _UPRIGHT  # from the long sides
    hip: float = _UPRIGHT  # from the short sides
    rise: float = 0.0  # above which the roof is flat
    lean: float = 0.0  # of the whole, across and along
    grade: float = 0.0
    opacity: float = 1.0  # the share of a pulse that it stops

    def moved(self, along: float, across: float, **changes: float) -> "Solid":
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        x, y = self.x + along * cos - across * sin, self.y + along * sin + across * cos
        return self._replace(x=x, y=y, **changes)  # type: ignore[arg-type]

    def roof_at(self, along: float, across: float) -> float:
        sloped = self.pitch * (self.width - abs(across)), self.hip * (self.length - abs(along))
        return self.top + min(*sloped, self.rise) + self.lean * across


def build(land: Land) -> list[Solid]:
    random, solids = land.random, list[Solid]()
    storeys, flat_roofs = land.between(5, 24), random.random() ** 1.5
    for x, y in land.places(random.uniform(*land.kind.buildings) * land.hectares):
        solids += _site(land, x, y, storeys, flat_roofs)
    busy = random.random() * min(1, land.kind.roads / 3) ** 2
    for road in land.roads:
        solids += _bridges(land, road) + _parked(land, road, busy * 0.7)
    for x, y in land.places(1.5 * busy * land.hectares):  # car parks
        aisle = Road(x, y, land.angle, 6)
        solids += _parked(land, aisle, random.uniform(0.3, 1), random.uniform(8, 30), sideways=True)
    for x, y in land.places(12 * busy * land.hectares):
        solids += _vehicle(land, x, y, land.angle + random.normal(0, 1))
    for make, count in ((_fence, 25), (_thing, 70), (_pole, 15)):
        for x, y in land.places(count * busy * random.uniform(0, 2) * land.hectares):
            solids += make(land, x, y) if land.at(land.use, x, y) == OPEN else []
    return solids + (_power_line(land) if land.chance(0.25) else [])


# Buildings


def _site(land: Land, x: float, y: float, storeys: float, flat_roofs: float) -> list[Solid]:
    """A shed, a house, a terrace or a hall, if there is room."""
    uniform, kind = land.random.uniform, land.kind
    is_city = kind is KINDS["city"]
    if land.chance(0.55 if kind is KINDS["industry"] else 0.025):
        length = land.between(9, 55)
        width, height = min(length, land.between(6, 40)), land.between(3, 14)
        flat_roofs = 0.6
    elif land.chance(0.25):
        length, width, height = land.between(1.3, 5), land.between(1.2, 3), uniform(1.9, 3)
    elif is_city or land.chance(0.1):
        length, width, height = land.between(5, 35), uniform(4, 9), storeys * uniform(0.4, 1.3)
    else:
        length, width, height = uniform(3.5, 11), uniform(2.8, 6.5), land.between(2.2, 7)
    angle = land.angle + land.random.integers(2) * np.pi / 2
    angle += land.random.normal(0, 0.03 if is_city else 0.3)

    patch = land.patch(x, y, angle, np.hypot(length, width) + 15)
    outside = np.maximum(abs(patch.along) - length, abs(patch.across) - width)
    use, ground = land.use[patch.where][outside < 0], land.heights[patch.where][outside < 0]
    is_taken = np.mean(use != OPEN) > (0.25 if is_city or length > 20 else 0.03)
    if not use.size or is_taken or np.ptp(ground) > 9:
        return []
    floor = float(np.percentile(ground, uniform(30, 80)))
    if np.ptp(ground) > height or land.chance(0.5):
        land.level(patch, outside - uniform(0, 5), floor)
    if land.chance(0.15 * land.kind.woods[1]):  # a plot that is cleared, and not yet built on
        land.level(patch, outside - 2, floor)
        land.use[patch.where][outside < 2] = ROAD
        return []
    land.use[patch.where][outside < 0] = BUILT

    plan = Solid(x, y, angle, length, width, floor - 10, floor + height, BUILDING)
    if length > 5 and land.chance(0.03):
        return _greenhouses(land, plan._replace(top=floor + uniform(2, 4.5)), floor)
    is_flat, solids = land.chance(flat_roofs), list[Solid]()
    count = int(length / uniform(3, 8)) + 1 if is_city and land.chance(0.5) else 1
    for along in (2 * np.arange(count) + 1 - count) * length / count:  # the houses of a terrace
        top = floor + max(2.2, height * uniform(0.8, 1.1))
        solids += _roofed(land, plan.moved(along, 0, length=length / count, top=top), is_flat)
    for _ in range(land.random.poisson(min(length / 6, 3)) if length > 3.5 else 0):  # wings
        wing = plan.moved(
            uniform(-length, length),
            width * land.random.choice([-1, 1]),
            angle=angle + np.pi / 2 * land.chance(0.6),
            length=uniform(1.5, 3 + width),
            width=uniform(1.2, 1.5 + width / 1.5),
            top=floor + max(2.2, height * uniform(0.2, 1.1)),
        )
        solids += _roofed(land, wing, is_flat or land.chance(0.3))
    for level in (
        np.arange(floor + 3, floor + height - 2, 3) if land.chance(0.4) else ()
    ):  # balconies
        solids.append(
            plan._replace(length=length * 0.8, width=width + 1.2, bottom=level - 0.2, top=level)
        )
    return solids


def _greenhouses(land: Land, plan: Solid, floor: float) -> list[Solid]:
    """Pulses pass the glass, to the benches and the floor."""
    count, solids = int(plan.width / land.random.uniform(1.6, 4)) + 1, list[Solid]()
    glass = plan._replace(
        width=plan.width / count, pitch=0.45, rise=99, opacity=land.between(0.1, 0.9)
    )
    for across in (2 * np.arange(count) + 1 - count) * glass.width:
        bench = plan.moved(
            0, across, width=glass.width * land.random.uniform(0, 0.7), top=floor + 0.9
        )
        solids += [glass.moved(0, across), bench]
    return solids


def _roofed(land: Land, walls: Solid, is_flat: bool) -> list[Solid]:
    uniform, length, width = land.random.uniform, walls.length, walls.width
    eaves = 0 if is_flat and land.chance(0.6) else uniform(0.1, 1.1)
    roof = walls._replace(length=length + eaves, width=width + eaves, bottom=walls.top - 0.2)
    pitch, solids = min(land.between(0.15, 1.3), 7 / width), list[Solid]()
    if is_flat:
        roof = roof._replace(lean=land.random.normal(0, 0.02))
        parapet = roof._replace(top=roof.top + uniform(0.1, 1))
        for side in (-1, 1) if land.chance(0.4) else ():
            solids.append(parapet.moved(0, side * roof.width, width=0.15))
            solids.append(parapet.moved(side * roof.length, 0, length=0.15, lean=0))
    elif land.chance(0.15):
        roof = roof._replace(lean=min(pitch / 2, 1 / width))
    elif land.chance(0.1):  # a mansard, or a vault
        roof = roof._replace(pitch=uniform(1, 3), rise=uniform(1.5, 3.5))
    else:
        roof = roof._replace(pitch=pitch, hip=pitch if land.chance(0.4) else _UPRIGHT, rise=99)
    solids.append(roof._replace(opacity=uniform(0.2, 0.8)) if land.chance(0.02) else roof)  # glass
    if land.chance(0.9):  # or it stands on posts
        solids.append(walls._replace(top=walls.top - 0.2 - abs(roof.lean) * width))
    # Chimneys, dormers, skylights and machinery
    for _ in range(min(land.random.poisson(length * width * land.between(0.005, 0.2)), 60)):
        along, across = uniform(-0.8, 0.8) * length, uniform(-0.8, 0.8) * width
        sizes = {name: land.between(0.2, 1 + width / 4) for name in ("length", "width")}
        top = roof.roof_at(along, across) + land.between(0.1, 2.2)
        solids.append(walls.moved(along, across, bottom=walls.top, top=top, **sizes))
    return solids


# All the rest


def _standing(land: Land, x: float, y: float, angle: float, *sizes: float) -> Solid:
    """A box of this half length, half width and height, which follows the slope along it."""
    length, width, height = sizes
    ends = np.array([-1, 0, 1]) * length
    low, ground, high = land.at(land.heights, x + ends * np.cos(angle), y + ends * np.sin(angle))
    grade = np.clip((high - low) / (2 * length), -0.4, 0.4)
    return Solid(x, y, angle, length, width, ground - 1, ground + height, OTHER, grade=grade)


def _vehicle(land: Land, x: float, y: float, angle: float) -> list[Solid]:
    uniform = land.random.uniform
    if land.at(land.use, x, y) not in (OPEN, ROAD):
        return []
    if land.chance(0.1):
        return [
            _standing(land, x, y, angle, land.between(2.4, 7), uniform(1, 1.25), uniform(1.9, 3.6))
        ]
    body = _standing(land, x, y, angle, uniform(1.8, 2.4), 0.88, uniform(0.6, 0.8))
    body = body._replace(bottom=body.top - 0.5, pitch=1.5, hip=0.6, rise=0.25)
    cabin = body.moved(-uniform(0.2, 0.5), 0, length=body.length * 0.72, pitch=2.5, hip=0.8)
    return [body, cabin._replace(rise=uniform(0.65, 1))]


def _parked(
    land: Land, road: Road, share: float, length: float = 150, sideways: bool = False
) -> list[Solid]:
    line, solids = Solid(road.x, road.y, road.angle, 0, 0, 0, 0, OTHER), list[Solid]()
    for along in np.arange(-length, length, 2.6 if sideways else 5.6):
        for across in (road.half_width - 1, 1 - road.half_width):
            x, y, *_ = line.moved(along, across)
            if min(x, y) > 0 and max(x, y) < land.side and land.chance(share):
                solids += _vehicle(land, x, y, road.angle + sideways * np.pi / 2)
    return solids


def _bridges(land: Land, road: Road) -> list[Solid]:
    solids = []
    for valley in land.valleys:
        if abs(sin := np.sin(valley.angle - road.angle)) > 0.5:
            east, north = valley.x - road.x, valley.y - road.y
            along = (east * np.sin(valley.angle) - north * np.cos(valley.angle)) / sin
            x, y = road.x + along * np.cos(road.angle), road.y + along * np.sin(road.angle)
            ends = np.array([-1, 1]) * (valley.half_width + 10) / abs(sin)
            banks = land.at(
                land.heights, x + ends * np.cos(road.angle), y + ends * np.sin(road.angle)
            )
            length = (valley.half_width + 3) / abs(sin)
            top, grade = banks.mean(), (banks[1] - banks[0]) / np.ptp(ends)
            deck = Solid(
                x, y, road.angle, length, road.half_width, top - 1, top, BRIDGE, grade=grade
            )
            rail = deck._replace(width=0.05, top=top + 1, opacity=0.4)
            if top > land.at(land.heights, x, y) + 2:
                solids += [deck, rail.moved(0, deck.width), rail.moved(0, -deck.width)]
    return solids


def _fence(land: Land, x: float, y: float) -> list[Solid]:
    angle = land.angle + land.random.integers(2) * np.pi / 2
    sizes = land.between(2, 15), land.between(0.01, 0.2), land.random.uniform(0.7, 2.1)
    return [_standing(land, x, y, angle, *sizes)._replace(opacity=land.between(0.3, 1.5))]


def _thing(land: Land, x: float, y: float) -> list[Solid]:
    """A bin, a bench, a bale or a stack."""
    sizes = land.between(0.2, 1.5), land.between(0.2, 0.8), land.between(0.35, 1.7)
    return [_standing(land, x, y, land.random.uniform(0, 3), *sizes)]


def _pole(land: Land, x: float, y: float) -> list[Solid]:
    pole = _standing(land, x, y, land.random.uniform(0, 7), 0.1, 0.1, land.between(2.5, 12))
    return [pole, pole.moved(0.5, 0, length=0.7, bottom=pole.top - 0.2, grade=0)]


def _power_line(land: Land) -> list[Solid]:
    x, y = land.random.uniform(0, land.side, 2)
    angle, height = land.random.uniform(0, np.pi), land.between(6, 30)
    span, solids = 5 * height, list[Solid]()
    line = Solid(x, y, angle, span / 12, 0.01, 0, 0, WIRE, opacity=land.between(0.1, 0.6))
    offsets = np.linspace(-1, 1, land.random.integers(1, 6)) * height / 6
    for start in np.arange(-land.side, land.side, span):
        ends = [
            _standing(land, *line.moved(at, 0)[:3], 0.15, 0.15, height)
            for at in (start, start + span)
        ]
        solids.append(ends[0])
        shares = np.linspace(0, 1, 7)
        hang = (
            np.interp(shares, [0, 1], [end.top for end in ends])
            - height * shares * (1 - shares) / 2
        )
        for index, across in product(range(6), offsets):
            top, grade = hang[index : index + 2].mean(), np.diff(hang)[index] * 6 / span
            along = start + span * (index + 0.5) / 6
            solids.append(line.moved(along, across, bottom=top - 0.03, top=top, grade=grade))
    return solids
