"""The surfaces from which procedural shapes are composed. Each spans -1 to 1 on every axis."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from point2vec.data.primitives import Surface, arc, box, ellipsoid, lathe, outline, rod, turned
from point2vec.data.shapes import built, grown

_VARIANTS = 150  # of each kind that has a random outline
_FEW_VARIANTS = 30


class Templates(NamedTuple):
    triangles: np.ndarray  # (T, 3, 3), of all templates end to end
    starts: np.ndarray  # each template's first triangle, and then T
    kinds: dict[str, range]  # the templates of each kind


@cache
def templates() -> Templates:
    surfaces: list[Surface] = []
    starts = [0]
    kinds = {}
    for kind, variants in _surfaces_by_kind().items():
        first = len(surfaces)
        kinds[kind] = range(first, first + len(variants))
        for surface in variants:
            surfaces.append(_fit_to_cube(surface))
            starts.append(starts[-1] + len(surface))
    return Templates(np.concatenate(surfaces), np.array(starts), kinds)


def _surfaces_by_kind() -> dict[str, list[Surface]]:
    random = np.random.default_rng(0)
    return {
        "box": [box(0, 2)],
        "open_box": [_open_box(axis) for axis in (0, 1, 1, 2)],
        "ellipsoid": [ellipsoid(0, 1)],
        "cylinder": [_cylinder(taper) for taper in (1, 1, 1, 0.7, 0.4, 0)],
        "rod": [_rod(taper) for taper in (1, 1, 0.6, 1.6)],
        "arc": [_arc(random) for _ in range(_FEW_VARIANTS)],
        "lathe": [_lathe(random) for _ in range(_VARIANTS)],
        "prism": [_prism(random) for _ in range(_VARIANTS)],
        "sheet": [_sheet(random) for _ in range(_VARIANTS)],
        "cushion": [built.cushion(random) for _ in range(_FEW_VARIANTS)],
        "basin": [built.basin(random) for _ in range(_VARIANTS)],
        "cabinet": [built.cabinet(random) for _ in range(_VARIANTS)],
        "lattice": [built.lattice(random) for _ in range(_FEW_VARIANTS)],
        "steps": [built.steps(random) for _ in range(_FEW_VARIANTS)],
        "hull": [grown.hull(random) for _ in range(_VARIANTS)],
        "limbs": [grown.limbs(random) for _ in range(_VARIANTS)],
        "foliage": [grown.foliage(random) for _ in range(2 * _FEW_VARIANTS)],
    }


def _fit_to_cube(surface: Surface) -> Surface:
    low = surface.min((0, 1))
    high = surface.max((0, 1))
    return (2 * surface - low - high) / (high - low)


def _open_box(axis: int) -> Surface:
    """A cube without its face at the upper end of an axis."""
    cube = box(0, 2)
    triangle_centres = cube.mean(1)
    is_kept = triangle_centres[:, axis] < 0.99
    return cube[is_kept]


def _cylinder(taper: float) -> Surface:
    return lathe([0, 1, taper, 0], [-1, -1, 1, 1])


def _rod(taper: float) -> Surface:
    return rod([0, -1, 0], [0, 1, 0], 1, taper)


def _arc(random: Generator) -> Surface:
    thickness = random.uniform(0.03, 0.3)
    angle = min(random.uniform(1.5, 7.5), 2 * np.pi)
    return arc(1, thickness, 0, angle)


def _lathe(random: Generator) -> Surface:
    """A surface of revolution that is closed, or open at the top like a vessel."""
    radii = [0, *outline(random, 7)]
    heights = [0, *np.linspace(0, 1, 7)]
    is_closed = random.random() < 0.5
    if is_closed:
        radii.append(0)
        heights.append(1)
    return lathe(radii, heights)


def _prism(random: Generator) -> Surface:
    """A flat outline with a thickness, like a wing, a side panel or a vehicle's body."""
    x = np.linspace(-1, 1, 8)
    top = outline(random, 8)
    mirrored_bottom = -top
    flat_bottom = np.zeros(8)
    free_bottom = top - outline(random, 8)
    bottom = random.choice([mirrored_bottom, flat_bottom, free_bottom])

    faces = []
    rims = []
    for z in (-1, 1):
        top_edge = _line(x, top, z)
        bottom_edge = _line(x, bottom, z)
        faces.append(_strip(top_edge, bottom_edge))
        rim = np.concatenate([top_edge, bottom_edge[::-1], top_edge[:1]])
        rims.append(rim)
    wall = _strip(*rims)
    prism = np.concatenate([*faces, wall])
    quarter_turns = random.integers(2)
    return turned(prism, "x", np.pi / 2 * quarter_turns)


def _sheet(random: Generator) -> Surface:
    """An upright sheet that is bent, waved or folded, like a curtain or a backrest."""
    x = np.linspace(-1, 1, 17)
    frequency = random.choice([1, 1.5, 4, 12])
    phase = random.uniform(0, 7)
    z = np.sin(x * frequency + phase)
    if random.random() < 0.3:
        z = outline(random, len(x))
    bottom_edge = _line(x, -1, z)
    top_edge = _line(x, 1, z)
    return _strip(bottom_edge, top_edge)


def _line(x: np.ndarray, y: np.ndarray | float, z: np.ndarray | float) -> np.ndarray:
    points = np.empty((len(x), 3))
    points[:, 0] = x
    points[:, 1] = y
    points[:, 2] = z
    return points


def _strip(first: np.ndarray, second: np.ndarray) -> Surface:
    """The surface between two lines of points."""
    upper_triangles = [first[:-1], first[1:], second[1:]]
    lower_triangles = [first[:-1], second[1:], second[:-1]]
    corners = np.concatenate(upper_triangles + lower_triangles, axis=1)
    return corners.reshape(-1, 3, 3)
