"""Composes a shape as things are made: parts on a body, mostly square, and mostly symmetric.

It uses Python's own floats and generator, which are far faster than NumPy for single numbers.
"""

import math
from random import Random
from typing import NamedTuple

from point2vec.datasets.procedural.templates import templates

_KINDS = "box", "open_box", "lathe", "prism", "cylinder", "ellipsoid", "sheet", "arc"
_BODIES, _PARTS = (32, 12, 18, 14, 10, 8, 4, 2), (36, 4, 10, 14, 12, 12, 5, 7)  # each kind's share
_ROUND = ("lathe", "cylinder", "ellipsoid")
_MOST_PARTS = 40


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
