"""What people have put on the land: buildings, bridges, vehicles, fences, poles and wires."""

from itertools import pairwise

import numpy as np

from point2vec.scenes.simulator.buildings import buildings
from point2vec.scenes.simulator.land import OPEN, ROAD, Land, Road, step_along
from point2vec.scenes.simulator.solid import BRIDGE, OTHER, WIRE, Solid

_SEGMENTS = 6  # the straight pieces of a wire between two poles


def build(land: Land) -> list[Solid]:
    solids = buildings(land)
    urbanness = min(1, land.kind.roads / 3)
    busyness = land.random.random() * urbanness**2
    for road in land.roads:
        for valley in land.valleys:
            solids += _bridge(land, road, valley)
        solids += _parked(land, road, occupancy=busyness * 0.7)
    solids += _vehicles_off_road(land, busyness)
    solids += _clutter(land, busyness)
    if land.chance(0.25):
        solids += _power_line(land)
    return solids


def _standing(
    land: Land, x: float, y: float, angle: float, length: float, width: float, height: float
) -> Solid:
    """A box of this half length, half width and height, which follows the slope along it."""
    stations = np.array([-length, 0, length])
    xs, ys = step_along(x, y, angle, stations)
    rear, ground, front = land.height_at(xs, ys)
    grade = (front - rear) / (2 * length)
    grade = np.clip(grade, -0.4, 0.4)
    bottom = ground - 1
    top = ground + height
    return Solid(x, y, angle, length, width, bottom, top, OTHER, grade=grade)


# Vehicles


def _vehicles_off_road(land: Land, busyness: float) -> list[Solid]:
    solids = []
    mean_car_parks = 1.5 * busyness * land.hectares
    for x, y in land.places(mean_car_parks):
        aisle = Road(x, y, land.angle, half_width=6)
        occupancy = land.uniform(0.3, 1)
        length = land.uniform(8, 30)
        solids += _parked(land, aisle, occupancy, length, sideways=True)
    mean_strays = 12 * busyness * land.hectares
    for x, y in land.places(mean_strays):
        angle = land.angle + land.random.normal(0, 1)
        solids += _vehicle(land, x, y, angle)
    return solids


def _parked(
    land: Land, road: Road, occupancy: float, length: float = 150, sideways: bool = False
) -> list[Solid]:
    """Vehicles along both sides of a road."""
    spacing = 5.6
    angle = road.angle
    if sideways:
        spacing = 2.6
        angle += np.pi / 2
    middle = Solid(road.x, road.y, road.angle, 0, 0, 0, 0, OTHER)
    offset = road.half_width - 1
    solids = []
    for along in np.arange(-length, length, spacing):
        for across in (offset, -offset):
            bay = middle.moved(along, across)
            is_on_land = 0 < bay.x < land.side and 0 < bay.y < land.side
            if is_on_land and land.chance(occupancy):
                solids += _vehicle(land, bay.x, bay.y, angle)
    return solids


def _vehicle(land: Land, x: float, y: float, angle: float) -> list[Solid]:
    if land.use_at(x, y) not in (OPEN, ROAD):
        return []
    if land.chance(0.1):
        return _lorry(land, x, y, angle)
    return _car(land, x, y, angle)


def _lorry(land: Land, x: float, y: float, angle: float) -> list[Solid]:
    length = land.log_uniform(2.4, 7)
    width = land.uniform(1, 1.25)
    height = land.uniform(1.9, 3.6)
    return [_standing(land, x, y, angle, length, width, height)]


def _car(land: Land, x: float, y: float, angle: float) -> list[Solid]:
    length = land.uniform(1.8, 2.4)
    width = 0.88
    height = land.uniform(0.6, 0.8)
    body = _standing(land, x, y, angle, length, width, height)
    body = body._replace(bottom=body.top - 0.5, pitch=1.5, hip=0.6, rise=0.25)
    setback = land.uniform(0.2, 0.5)
    rise = land.uniform(0.65, 1)
    cabin = body.moved(-setback, 0, length=length * 0.72, pitch=2.5, hip=0.8, rise=rise)
    return [body, cabin]


# Bridges


def _bridge(land: Land, road: Road, valley: Road) -> list[Solid]:
    """A deck with two rails, if the road crosses the valley more than 2 m above its bed."""
    if not road.crosses(valley):
        return []
    x, y = _crossing(road, valley)
    sine = abs(np.sin(valley.angle - road.angle))
    to_bank = (valley.half_width + 10) / sine
    xs, ys = step_along(x, y, road.angle, np.array([-to_bank, to_bank]))
    near_bank, far_bank = land.height_at(xs, ys)
    top = (near_bank + far_bank) / 2
    if top <= land.height_at(x, y) + 2:
        return []

    length = (valley.half_width + 3) / sine
    width = road.half_width
    grade = (far_bank - near_bank) / (2 * to_bank)
    deck = Solid(x, y, road.angle, length, width, top - 1, top, BRIDGE, grade=grade)
    rail = deck._replace(width=0.05, top=top + 1, opacity=0.4)
    return [deck, rail.moved(0, width), rail.moved(0, -width)]


def _crossing(road: Road, valley: Road) -> tuple[float, float]:
    east = valley.x - road.x
    north = valley.y - road.y
    off_valley = east * np.sin(valley.angle) - north * np.cos(valley.angle)
    along_road = off_valley / np.sin(valley.angle - road.angle)
    return step_along(road.x, road.y, road.angle, along_road)


# Small things


def _clutter(land: Land, busyness: float) -> list[Solid]:
    per_hectare = {_fence: 25, _small_object: 70, _lamp_post: 15}
    solids = []
    for make, count in per_hectare.items():
        density = count * busyness * land.uniform(0, 2)
        for x, y in land.places(density * land.hectares):
            if land.use_at(x, y) == OPEN:
                solids += make(land, x, y)
    return solids


def _fence(land: Land, x: float, y: float) -> list[Solid]:
    angle = land.street_angle()
    length = land.log_uniform(2, 15)
    width = land.log_uniform(0.01, 0.2)
    height = land.uniform(0.7, 2.1)
    opacity = land.log_uniform(0.3, 1.5)
    fence = _standing(land, x, y, angle, length, width, height)
    return [fence._replace(opacity=opacity)]


def _small_object(land: Land, x: float, y: float) -> list[Solid]:
    """A bin, a bench, a bale or a stack."""
    length = land.log_uniform(0.2, 1.5)
    width = land.log_uniform(0.2, 0.8)
    height = land.log_uniform(0.35, 1.7)
    angle = land.uniform(0, 3)
    return [_standing(land, x, y, angle, length, width, height)]


def _lamp_post(land: Land, x: float, y: float) -> list[Solid]:
    angle = land.uniform(0, 7)
    height = land.log_uniform(2.5, 12)
    pole = _standing(land, x, y, angle, 0.1, 0.1, height)
    arm = pole.moved(0.5, 0, length=0.7, bottom=pole.top - 0.2, grade=0)
    return [pole, arm]


# Power lines


def _power_line(land: Land) -> list[Solid]:
    x, y = land.random.uniform(0, land.side, 2)
    angle = land.uniform(0, np.pi)
    height = land.log_uniform(6, 30)
    span = 5 * height
    opacity = land.log_uniform(0.1, 0.6)
    length = span / (2 * _SEGMENTS)
    segment = Solid(x, y, angle, length, 0.01, 0, 0, WIRE, opacity=opacity)
    wire_count = land.random.integers(1, 6)
    offsets = np.linspace(-1, 1, wire_count) * height / 6

    def pole_at(along: float) -> Solid:
        foot = segment.moved(along, 0)
        return _standing(land, foot.x, foot.y, angle, 0.15, 0.15, height)

    solids = []
    for start in np.arange(-land.side, land.side, span):
        pole = pole_at(start)
        next_pole = pole_at(start + span)
        solids.append(pole)
        wire_heights = _sagging(pole.top, next_pole.top, height)
        for index, (first, second) in enumerate(pairwise(wire_heights)):
            along = start + span * (index + 0.5) / _SEGMENTS
            top = (first + second) / 2
            grade = (second - first) * _SEGMENTS / span
            wire = segment._replace(bottom=top - 0.03, top=top, grade=grade)
            for across in offsets:
                solids.append(wire.moved(along, across))
    return solids


def _sagging(first_top: float, second_top: float, pole_height: float) -> np.ndarray:
    """A wire's heights at the ends of its segments, on a parabola between two poles."""
    fractions = np.linspace(0, 1, _SEGMENTS + 1)
    taut = np.interp(fractions, [0, 1], [first_top, second_top])
    sag = pole_height * fractions * (1 - fractions) / 2
    return taut - sag
