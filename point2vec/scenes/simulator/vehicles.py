"""Cars and lorries, along the roads and in car parks."""

import numpy as np

from point2vec.scenes.simulator.land import OPEN, ROAD, Land, Road
from point2vec.scenes.simulator.solid import OTHER, Solid, standing


def vehicles(land: Land, busyness: float) -> list[Solid]:
    solids = []
    for road in land.roads:
        solids += _parked(land, road, occupancy=busyness * 0.7)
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
    return car_at(land, standing(land, x, y, angle, 2, 1, height=0))


def _lorry(land: Land, x: float, y: float, angle: float) -> list[Solid]:
    length = land.log_uniform(2.4, 7)
    width = land.uniform(1, 1.25)
    height = land.uniform(1.9, 3.6)
    return [standing(land, x, y, angle, length, width, height)]


def car_at(land: Land, surface: Solid) -> list[Solid]:
    """A car on the middle of a solid's top."""
    length = land.uniform(1.8, 2.4)
    top = surface.top + land.uniform(0.6, 0.8)
    body = surface._replace(length=length, width=0.88, bottom=top - 0.5, top=top, code=OTHER)
    body = body._replace(pitch=1.5, hip=0.6, rise=0.25)
    setback = land.uniform(0.2, 0.5)
    rise = land.uniform(0.65, 1)
    cabin = body.moved(-setback, 0, length=length * 0.72, pitch=2.5, hip=0.8, rise=rise)
    return [body, cabin]
