"""The primitives that shapes are composed of. Each fills the cube from -1 to 1, with y up."""

from functools import cache
from typing import NamedTuple

import numpy as np

from point2vec.datasets.shapes.primitives import Surface, arc, box, ellipsoid, lathe, rod, turned

_VARIANTS = 150  # of each kind that has a random outline


class Templates(NamedTuple):
    triangles: np.ndarray  # (T, 3, 3), of all templates end to end
    starts: np.ndarray  # each template's first triangle, and then T
    kinds: dict[str, range]  # the templates of each kind


@cache
def templates() -> Templates:
    random, cube = np.random.default_rng(0), box(0, 2)
    facing = cube.mean(1)  # of a triangle's middle, one coordinate is 1 or -1
    arcs = [(random.uniform(0.03, 0.3), random.uniform(1.5, 7.5)) for _ in range(30)]
    of_kind = {
        "box": [cube],
        "open_box": [cube[facing[:, axis] < 0.99] for axis in (0, 1, 1, 2)],
        "ellipsoid": [ellipsoid(0, 1)],
        "cylinder": [lathe([0, 1, top, 0], [-1, -1, 1, 1]) for top in (1, 1, 1, 0.7, 0.4, 0)],
        "rod": [rod([0, -1, 0], [0, 1, 0], 1, taper) for taper in (1, 1, 0.6, 1.6)],
        "arc": [arc(1, thickness, 0, min(angle, 2 * np.pi)) for thickness, angle in arcs],
        "lathe": [_lathe(random) for _ in range(_VARIANTS)],
        "prism": [_prism(random) for _ in range(_VARIANTS)],
        "sheet": [_sheet(random) for _ in range(_VARIANTS)],
    }
    surfaces, kinds = list[Surface](), {}
    for kind, own in of_kind.items():
        kinds[kind] = range(len(surfaces), len(surfaces) + len(own))
        surfaces += map(_fitted, own)
    return Templates(np.concatenate(surfaces), np.cumsum([0, *map(len, surfaces)]), kinds)


def _fitted(surface: Surface) -> Surface:
    low, high = surface.min((0, 1)), surface.max((0, 1))
    return (2 * surface - low - high) / (high - low)


def _outline(random: np.random.Generator, count: int) -> np.ndarray:
    """Widths between 0 and 1, through a few random ones."""
    knots = random.integers(2, 6)
    places = np.r_[0, np.sort(random.random(knots - 2)), 1]
    return np.interp(np.linspace(0, 1, count), places, random.uniform(0.1, 1, knots))


def _lathe(random: np.random.Generator) -> Surface:
    """Closed, or open at the top like a vessel."""
    radii, heights = np.r_[0, _outline(random, 7)], np.r_[0, np.linspace(0, 1, 7)]
    if random.random() < 0.5:
        radii, heights = np.r_[radii, 0], np.r_[heights, 1]
    return lathe(radii, heights)


def _prism(random: np.random.Generator) -> Surface:
    """A flat outline with a thickness, like a wing, a side panel or a vehicle's body."""
    places, top = np.linspace(-1, 1, 8), _outline(random, 8)
    bottom = random.choice([-top, 0 * top, top - _outline(random, 8)])
    rim = np.c_[np.r_[places, places[::-1], -1], np.r_[top, bottom[::-1], top[0]]]
    faces = [
        _strip(np.c_[places, top, 0 * top + z], np.c_[places, bottom, 0 * top + z]) for z in (-1, 1)
    ]
    prism = np.concatenate([*faces, _strip(*(np.c_[rim, np.full(len(rim), z)] for z in (-1, 1)))])
    return turned(prism, "x", np.pi / 2 * random.integers(2))


def _sheet(random: np.random.Generator) -> Surface:
    """Upright and bent, waved or folded, like a curtain or a backrest."""
    x = np.linspace(-1, 1, 17)
    z = np.sin(x * random.choice([1, 1.5, 4, 12]) + random.uniform(0, 7))
    z = _outline(random, len(x)) if random.random() < 0.3 else z
    return _strip(np.c_[x, 0 * x - 1, z], np.c_[x, 0 * x + 1, z])


def _strip(first: np.ndarray, second: np.ndarray) -> Surface:
    """The surface between two lines of points."""
    corners = first[:-1], first[1:], second[1:], first[:-1], second[1:], second[:-1]
    return np.concatenate(corners, axis=1).reshape(-1, 3, 3)
