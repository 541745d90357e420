"""An endless stream of random shapes to pretrain on (Chen and Cheng, arXiv 2411.17467).

A shape is a body with parts attached, each a stretched template. It follows from the seed and its
number alone.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.batches import Batches, Split
from point2vec.data.config import PROCEDURAL, DataConfig
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.data.primitives import Surface, arc, box, ellipsoid, lathe, rod, turned
from point2vec.ops.numba_backend import kernel, subroutine
from point2vec.utils.errors import require

_OF_FILES = ("variant", "scale", "labels", "columns", "label_column", "channels", "val_fraction")
SHAPES_AN_EPOCH = 41_952  # as in ShapeNet55's training split, so that a recipe keeps its length
VALIDATION_SHAPES = 256
_FLAWED = 0.1  # the share of the shapes that have each flaw
# Composing

_KINDS = "box", "open_box", "lathe", "prism", "cylinder", "ellipsoid", "sheet", "arc"
_BODIES, _PARTS = (32, 12, 18, 14, 10, 8, 4, 2), (36, 4, 10, 14, 12, 12, 5, 7)  # each kind's share
_ROUND = ("lathe", "cylinder", "ellipsoid")
_MOST_PARTS = 40
# Templates

_VARIANTS = 150  # of each kind that has a random outline


def open_procedural(config: DataConfig, usual: Preprocessing) -> Splits["ProceduralSet"]:
    how = config.preprocessing(usual, is_benchmark=True)
    replace(config, scale=how.scale, channels=how.channel_names).refuse(
        (*_OF_FILES, "classes", "labels_per_class", "label_fraction"),
        "files, and the procedural shapes have none",
    )
    require(how.up_axis in ("y", "any"), "The procedural shapes are y up, or any.")
    val = ProceduralSet(how, is_held_out=True)
    return Splits(PROCEDURAL, how, ProceduralSet(how), val, is_benchmark=True)


@dataclass(frozen=True)
class ProceduralSet(Split):
    how: Preprocessing
    is_held_out: bool = False
    seed: int = 0
    is_endless = True

    def __len__(self) -> int:
        return VALIDATION_SHAPES if self.is_held_out else SHAPES_AN_EPOCH

    def batches(self, num_points: int, seed: int = 0) -> Batches:
        return Batches(replace(self, seed=seed), num_points)

    def cloud(self, number: int) -> Cloud:
        """With twice the points that a model samples, so that sampling can spread them evenly."""
        random = np.random.default_rng([self.seed, int(self.is_held_out), number])
        has_no_strays = replace(self.how, drop_strays=False)
        return has_no_strays.prepare(Cloud(generate(2 * self.how.num_points, random)), PROCEDURAL)


def generate(count: int, random: np.random.Generator) -> np.ndarray:
    """A shape (count, 3) with y up. Some have a scan's flaws."""
    parts = compose(Random(random.bytes(8)))
    is_one_sided, is_uneven, is_noisy = random.random(3) < _FLAWED
    if not (is_one_sided or is_uneven):
        points = sample_parts(parts, count, random)
    else:
        points = sample_parts(parts, 3 * count, random)
        across, up, depth = (points @ _viewpoint(random)).T
        cost = random.exponential(size=len(points))  # the cheapest points are kept
        if is_uneven:
            cost *= np.exp(random.uniform(0.3, 1.5) * depth / depth.std())
        if is_one_sided:
            cost += 100 * _is_hidden(across, up, depth)
        points = points[cost.argpartition(count)[:count]]
    if random.random() < 0.5:  # so that the plane of symmetry may face either way
        points = points[:, ::-1]
    if is_noisy:
        points += random.normal(0, random.uniform(0, 0.02) * np.ptp(points) / 2, points.shape)
    return points


def _viewpoint(random: np.random.Generator) -> np.ndarray:
    """Columns for right, up and away, as seen from the side or from above."""
    turn, tilt = random.uniform(0, [2 * np.pi, np.pi / 2])
    right = np.array([np.cos(turn), 0, np.sin(turn)])
    away = np.array([-np.sin(turn) * np.cos(tilt), -np.sin(tilt), np.cos(turn) * np.cos(tilt)])
    return np.c_[right, np.cross(away, right), away]


def _is_hidden(across: np.ndarray, up: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Whether a point lies well behind the nearest one in its pixel."""
    side = int(len(depth) ** 0.5 / 3) + 1
    pixel_size = max(np.ptp(across), np.ptp(up)) / side
    column, row = (((x - x.min()) / pixel_size).astype(int) for x in (across, up))
    nearest = np.full((side + 1) ** 2, np.inf)
    np.minimum.at(nearest, pixels := column * (side + 1) + row, depth)
    return depth > nearest[pixels] + 2 * pixel_size


class Part(NamedTuple):
    """A template that is stretched, laid along an axis, tilted, moved, turned and mirrored."""

    template: int
    half_sizes: list[float]
    centre: list[float]
    axis: int = 1  # along which the template's own y lies
    tilt_axis: int = 0
    tilt: float = 0.0
    turn: float = 0.0  # about the shape's up axis
    mirror_x: float = 1.0
    mirror_z: float = 1.0

    def numbers(self) -> list[float]:
        return [self.template, *self.half_sizes, *self.centre, *self[3:]]


def compose(random: Random) -> list[Part]:
    kind = _choose(random, _BODIES)
    sizes = [_between(random, 0.3, 1) for _ in range(3)]
    axis = 1 if kind not in _ROUND or random.random() < 0.7 else random.choice([0, 2])
    if kind in _ROUND and random.random() < 0.85:
        sizes[axis - 1] = sizes[axis - 2] = _between(random, 0.1, 1)
    elif random.random() < 0.45:
        sizes[random.choice([0, 1, 1, 2])] *= _between(random, 0.04, 0.4)
    parts = [Part(_template(random, kind), sizes, [0, 0, 0], axis)]
    hosts, is_round = parts[:], kind in _ROUND and axis == 1
    for _ in range(random.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7])):
        host = hosts[0] if random.random() < 0.6 else random.choice(hosts)
        part, facing = _attach(random, host, max(sizes))
        hosts.append(part)
        parts += _repeat(random, part, host, facing, is_round)
    return parts[:_MOST_PARTS]


def _attach(random: Random, host: Part, size: float) -> tuple[Part, int]:
    """A part that touches a face of its host, or lies within it, and the axis of that face."""
    facing, style = random.choice([0, 1, 1, 1, 2]), random.random()
    first, second = random.sample([axis for axis in range(3) if axis != facing], 2)
    sizes, length = [0.0] * 3, size * _between(random, 0.25, 1.2)
    kind, axis = _choose(random, _PARTS), facing if random.random() < 0.6 else random.randrange(3)
    if style < 0.3:  # a leg or a stem
        kind, axis = random.choice(["rod", "box"]), facing
        sizes = [size * _between(random, 0.015, 0.12)] * 3
        sizes[facing] = length
    elif style < 0.6:  # a panel that stands on the face, such as a back or a wing
        sizes[facing], sizes[second] = length, size * _between(random, 0.015, 0.15)
        sizes[first] = host.half_sizes[first] * random.choice([1, _between(random, 0.15, 1)])
    else:  # a plate on the face, or a block
        share = random.choice([1, _between(random, 0.15, 1.5)])
        sizes = [
            max(half * share * _between(random, 0.8, 1.2), 0.05 * size) for half in host.half_sizes
        ]
        sizes[facing] = length * (_between(random, 0.03, 0.15) if style < 0.78 else 0.6)
    if kind not in _ROUND and kind != "rod":
        axis = 1

    centre = list(host.centre)
    for along in (first, second):  # in the middle, flush with an edge, or anywhere
        place = random.choice([0, 0, 1, -1, random.uniform(-1, 1)])
        centre[along] += place * max(host.half_sizes[along] - sizes[along], 0)
    if random.random() < 0.9:
        reach = host.half_sizes[facing] + sizes[facing] * random.choice([1, 1, 0.7])
        centre[facing] += random.choice([-1, 1]) * reach
    tilt = random.gauss(0, 0.35) if random.random() < 0.25 else 0.0
    return Part(
        _template(random, kind), sizes, centre, axis, random.choice([first, second]), tilt
    ), facing


def _repeat(random: Random, part: Part, host: Part, facing: int, is_round: bool) -> list[Part]:
    style, (x, _, z) = random.random(), part.centre
    if style < 0.1:
        return [part]
    if style < (0.6 if is_round else 0.15) and (x or z):
        count = random.choice([2, 3, 4, 5, 6])
        return [part._replace(turn=2 * math.pi * index / count) for index in range(count)]
    copies = [part]
    if style > 0.8:  # in a row across its host, like shelves or slats
        along, count = min(range(3), key=part.half_sizes.__getitem__), random.randint(2, 6)
        copies = [part._replace(centre=list(part.centre)) for _ in range(count)]
        for index, copy in enumerate(copies):
            copy.centre[along] = host.centre[along] + host.half_sizes[along] * (
                2 * index / (count - 1) - 1
            )
    if x and all(copy.centre[0] == x for copy in copies):
        copies += [copy._replace(mirror_x=-1.0) for copy in copies]
    if z and random.random() < (0.7 if facing == 1 and part.centre[1] < 0 else 0.3):
        copies += [copy._replace(mirror_z=-1.0) for copy in copies]
    return copies


def _template(random: Random, kind: str) -> int:
    return random.choice(templates().kinds[kind])


def _choose(random: Random, weights: tuple[int, ...]) -> str:
    return random.choices(_KINDS, weights)[0]


def _between(random: Random, low: float, high: float) -> float:
    """Each factor of two is equally likely."""
    return low * (high / low) ** random.random()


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


# Sampling the surface


def sample_parts(parts: list[Part], count: int, random: np.random.Generator) -> np.ndarray:
    numbers, bank = np.array([part.numbers() for part in parts]), templates()
    points = np.empty((count, 3))
    _sample(numbers, bank.triangles, bank.starts, random.random((count, 3)), points)
    return points


@kernel
def _sample(
    parts: np.ndarray, bank: np.ndarray, starts: np.ndarray, draws: np.ndarray, points: np.ndarray
) -> None:
    chosen = parts[:, 0].astype(np.int64)
    corners = np.empty(((starts[chosen + 1] - starts[chosen]).sum(), 3, 3))
    areas, done = np.empty(len(corners)), 0
    for index, template in enumerate(chosen):
        placing = _placing(parts[index])
        for triangle in range(starts[template], starts[template + 1]):
            for corner in range(3):
                x, y, z = (
                    bank[triangle, corner, 0],
                    bank[triangle, corner, 1],
                    bank[triangle, corner, 2],
                )
                for axis in range(3):
                    moved = x * placing[0, axis] + y * placing[1, axis] + z * placing[2, axis]
                    corners[done, corner, axis] = moved + placing[3, axis]
            areas[done] = _area(corners, done)
            done += 1
    ends = areas.cumsum()
    for index, triangle in enumerate(np.searchsorted(ends, draws[:, 0] * ends[-1])):
        u, v = draws[index, 1], draws[index, 2]
        if u + v > 1:  # fold the far half of the parallelogram back onto the triangle
            u, v = 1 - u, 1 - v
        for axis in range(3):
            a, b, c = (
                corners[triangle, 0, axis],
                corners[triangle, 1, axis],
                corners[triangle, 2, axis],
            )
            points[index, axis] = a + u * (b - a) + v * (c - a)


@subroutine
def _placing(part: np.ndarray) -> np.ndarray:
    """Where a part takes the x, y and z axes and the origin: (4, 3). See `Part.numbers`."""
    placing = np.zeros((4, 3))
    for own in range(3):
        axis = (own + int(part[7]) + 2) % 3
        placing[own, axis] = part[1 + axis]
    _rotate(placing, int(part[8]), part[9])
    placing[3] = part[4:7]
    _rotate(placing, 1, part[10])
    placing[:, 0] *= part[11]
    placing[:, 2] *= part[12]
    return placing


@subroutine
def _rotate(vectors: np.ndarray, axis: int, angle: float) -> None:
    first, second, cos, sin = (axis + 1) % 3, (axis + 2) % 3, np.cos(angle), np.sin(angle)
    for row in range(len(vectors)):
        a, b = vectors[row, first], vectors[row, second]
        vectors[row, first], vectors[row, second] = a * cos - b * sin, a * sin + b * cos


@subroutine
def _area(corners: np.ndarray, triangle: int) -> float:
    """Twice the area: the length of the cross product of two edges."""
    squares = 0.0
    for axis in range(3):
        first, second = (axis + 1) % 3, (axis + 2) % 3
        a, b = corners[triangle, 0, first], corners[triangle, 0, second]
        along = (corners[triangle, 1, first] - a) * (corners[triangle, 2, second] - b)
        squares += (
            along - (corners[triangle, 1, second] - b) * (corners[triangle, 2, first] - a)
        ) ** 2
    return squares**0.5
