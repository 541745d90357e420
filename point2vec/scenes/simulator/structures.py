"""What people have put on the land: buildings, vehicles, power lines, fences and poles."""

from point2vec.scenes.simulator.buildings import buildings
from point2vec.scenes.simulator.land import OPEN, Land
from point2vec.scenes.simulator.power import power_lines
from point2vec.scenes.simulator.solid import Solid, standing
from point2vec.scenes.simulator.vehicles import vehicles


def build(land: Land) -> list[Solid]:
    solids = buildings(land)
    urbanness = min(1, land.kind.roads / 3)
    busyness = land.random.random() * urbanness**2
    solids += vehicles(land, busyness)
    solids += _clutter(land, busyness)
    return solids + power_lines(land)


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
    fence = standing(land, x, y, angle, length, width, height)
    return [fence._replace(opacity=opacity)]


def _small_object(land: Land, x: float, y: float) -> list[Solid]:
    """A bin, a bench, a bale or a stack."""
    length = land.log_uniform(0.2, 1.5)
    width = land.log_uniform(0.2, 0.8)
    height = land.log_uniform(0.35, 1.7)
    angle = land.uniform(0, 3)
    return [standing(land, x, y, angle, length, width, height)]


def _lamp_post(land: Land, x: float, y: float) -> list[Solid]:
    angle = land.uniform(0, 7)
    height = land.log_uniform(2.5, 12)
    pole = standing(land, x, y, angle, 0.1, 0.1, height)
    arm = pole.moved(0.5, 0, length=0.7, bottom=pole.top - 0.2, grade=0)
    return [pole, arm]
