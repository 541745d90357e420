"""Arranges templates into a procedural shape: a body, and parts that are attached and repeated.

An item that a list of choices repeats is that much more likely.
"""

import math
from random import Random
from typing import NamedTuple

from point2vec.data.shapes.templates import templates

_X, _Y, _Z = range(3)
_PERCENTAGES = {  # how often each kind is the body, and how often a part
    "box": (19, 29),
    "open_box": (3, 2),
    "cabinet": (13, 4),
    "cushion": (7, 10),
    "basin": (7, 2),
    "lattice": (1, 5),
    "steps": (2, 1),
    "prism": (8, 10),
    "sheet": (3, 3),
    "lathe": (14, 7),
    "cylinder": (4, 8),
    "ellipsoid": (2, 5),
    "hull": (9, 4),
    "arc": (1, 5),
    "limbs": (4, 2),
    "foliage": (3, 3),
}
_KINDS = tuple(_PERCENTAGES)
_BODY_WEIGHTS, _PART_WEIGHTS = zip(*_PERCENTAGES.values(), strict=True)
_ROUND_KINDS = "lathe", "cylinder", "ellipsoid"
_GROWN_KINDS = "limbs", "foliage"  # which little else is attached to
_CHANCES_OF_FLATNESS = {"box": 0.55, "cushion": 0.45, "prism": 0.55, "sheet": 0.8, "lattice": 0.8}
_ATTACHMENT_COUNTS = 0, 1, 1, 2, 2, 3, 3, 4, 5, 7
_MAX_PARTS = 40


class Part(NamedTuple):
    """A template that is stretched, laid along an axis, tilted, moved, turned and mirrored."""

    template: int
    half_sizes: list[float]
    centre: list[float]
    axis: int = _Y  # along which the template's y axis is laid
    tilt_axis: int = _X
    tilt: float = 0.0
    turn: float = 0.0  # about the shape's up axis
    mirror_x: float = 1.0
    mirror_z: float = 1.0


def compose(random: Random) -> list[Part]:
    kind = _draw_kind(random, _BODY_WEIGHTS)
    body, is_round = _draw_body(random, kind)
    body_size = max(body.half_sizes)
    parts = [body]
    hosts = [body]
    attachment_count = random.choice(_ATTACHMENT_COUNTS)
    if kind in _GROWN_KINDS:
        attachment_count //= 4
    if random.random() < (0.5 if kind == "foliage" else 0.04):
        parts.append(_draw_stand(random, body))
    for _ in range(attachment_count):
        host = body if random.random() < 0.6 else random.choice(hosts)
        part, face_axis = _attach(random, host, body_size)
        hosts.append(part)
        parts += _repeat(random, part, host, face_axis, is_round)
    return parts[:_MAX_PARTS]


def _draw_body(random: Random, kind: str) -> tuple[Part, bool]:
    """The body, and whether it is round about the up axis."""
    is_round = kind in _ROUND_KINDS
    half_sizes = [_log_uniform(random, 0.3, 1) for _ in range(3)]
    axis = _Y
    if is_round and random.random() >= 0.7:
        axis = random.choice([_X, _Z])
    if is_round and random.random() < 0.85:  # a circular cross-section
        radius = _log_uniform(random, 0.1, 1)
        half_sizes[axis - 1] = radius
        half_sizes[axis - 2] = radius
    elif kind == "hull":  # long, and lying or standing
        axis = random.choice([_Y, _Z, _Z])
        half_sizes = [_log_uniform(random, 0.08, 0.6) for _ in range(3)]
        half_sizes[axis] = 1.0
    elif kind == "limbs":
        half_sizes[_Y] = 1.0
        half_sizes[_Z] *= 0.5
    elif random.random() < _CHANCES_OF_FLATNESS.get(kind, 0.1):
        flat_axis = random.choice([_X, _Y, _Y, _Z])
        half_sizes[flat_axis] *= _log_uniform(random, 0.04, 0.4)
    template = _draw_template(random, kind)
    body = Part(template, half_sizes, [0, 0, 0], axis)
    return body, is_round and axis == _Y


def _draw_stand(random: Random, body: Part) -> Part:
    """A pot or a foot, on which the body stands."""
    width, height, _ = body.half_sizes
    radius = width * random.uniform(0.25, 0.9)
    half_height = radius * _log_uniform(random, 0.4, 2)
    template = _draw_template(random, random.choice(["lathe", "lathe", "basin"]))
    return Part(template, [radius, half_height, radius], [0, -height - 0.6 * half_height, 0])


def _attach(random: Random, host: Part, body_size: float) -> tuple[Part, int]:
    """A part that touches a face of its host, or lies within it, and the axis of that face."""
    face_axis = random.choice([_X, _Y, _Y, _Y, _Z])
    style = random.random()
    other_axes = [axis for axis in range(3) if axis != face_axis]
    in_plane_axes = random.sample(other_axes, 2)
    length = body_size * _log_uniform(random, 0.25, 1.2)
    kind = _draw_kind(random, _PART_WEIGHTS)
    axis = face_axis if random.random() < 0.6 else random.randrange(3)

    if style < 0.3:  # a leg or a stem
        kind = random.choice(["rod", "box"])
        axis = face_axis
        thickness = body_size * _log_uniform(random, 0.015, 0.12)
        half_sizes = [thickness] * 3
    elif style < 0.6:  # a panel that stands on the face, such as a back or a wing
        half_sizes = _draw_panel_sizes(random, host, body_size, in_plane_axes)
    elif style < 0.78:  # a plate that lies on the face
        half_sizes = _draw_sizes_like_host(random, host, body_size)
        length *= _log_uniform(random, 0.03, 0.15)
    else:  # a block
        half_sizes = _draw_sizes_like_host(random, host, body_size)
        length *= 0.6
    half_sizes[face_axis] = length
    if kind not in (*_ROUND_KINDS, "rod", "hull"):
        axis = _Y

    centre = _draw_centre(random, host, half_sizes, face_axis, in_plane_axes)
    tilt = 0.0
    if random.random() < 0.25:
        tilt = random.gauss(0, 0.35)
    template = _draw_template(random, kind)
    tilt_axis = random.choice(in_plane_axes)
    part = Part(template, half_sizes, centre, axis, tilt_axis, tilt)
    return part, face_axis


def _draw_panel_sizes(
    random: Random, host: Part, body_size: float, in_plane_axes: list[int]
) -> list[float]:
    """The half sizes within the host's face. The third is left at 0."""
    wide_axis, thin_axis = in_plane_axes
    half_sizes = [0.0] * 3
    half_sizes[thin_axis] = body_size * _log_uniform(random, 0.015, 0.15)
    fraction = random.choice([1, _log_uniform(random, 0.15, 1)])
    half_sizes[wide_axis] = host.half_sizes[wide_axis] * fraction
    return half_sizes


def _draw_sizes_like_host(random: Random, host: Part, body_size: float) -> list[float]:
    scale = random.choice([1, _log_uniform(random, 0.15, 1.5)])
    smallest = 0.05 * body_size
    half_sizes = []
    for host_size in host.half_sizes:
        half_size = host_size * scale * _log_uniform(random, 0.8, 1.2)
        half_sizes.append(max(half_size, smallest))
    return half_sizes


def _draw_centre(
    random: Random, host: Part, half_sizes: list[float], face_axis: int, in_plane_axes: list[int]
) -> list[float]:
    centre = list(host.centre)
    for axis in in_plane_axes:  # in the middle, flush with an edge, or anywhere
        anywhere = random.uniform(-1, 1)
        position = random.choice([0, 0, 1, -1, anywhere])
        room = host.half_sizes[axis] - half_sizes[axis]
        centre[axis] += position * max(room, 0)
    is_outside = random.random() < 0.9
    if is_outside:
        protrusion = half_sizes[face_axis] * random.choice([1, 1, 0.7])
        distance = host.half_sizes[face_axis] + protrusion
        side = random.choice([-1, 1])
        centre[face_axis] += side * distance
    return centre


def _repeat(random: Random, part: Part, host: Part, face_axis: int, is_round: bool) -> list[Part]:
    """The part alone, copies in a ring, or the part or a row of copies with mirror images."""
    style = random.random()
    x, y, z = part.centre
    if style < 0.1:
        return [part]
    ring_limit = 0.6 if is_round else 0.15
    is_off_axis = x != 0 or z != 0
    if style < ring_limit and is_off_axis:
        return _ring(random, part)

    copies = [part]
    if style > 0.8:
        copies = _row(random, part, host)
    if x != 0 and all(copy.centre[_X] == x for copy in copies):
        copies += [copy._replace(mirror_x=-1.0) for copy in copies]
    is_underneath = face_axis == _Y and y < 0  # like a leg, which tends to come in fours
    mirror_probability = 0.7 if is_underneath else 0.3
    if z != 0 and random.random() < mirror_probability:
        copies += [copy._replace(mirror_z=-1.0) for copy in copies]
    return copies


def _ring(random: Random, part: Part) -> list[Part]:
    count = random.choice([2, 3, 4, 5, 6])
    copies = []
    for index in range(count):
        angle = 2 * math.pi * index / count
        copies.append(part._replace(turn=angle))
    return copies


def _row(random: Random, part: Part, host: Part) -> list[Part]:
    """Copies across the host, along the part's thinnest axis, like shelves or slats."""
    axis = part.half_sizes.index(min(part.half_sizes))
    count = random.randint(2, 6)
    copies = []
    for index in range(count):
        position = 2 * index / (count - 1) - 1  # from -1 to 1
        centre = list(part.centre)
        centre[axis] = host.centre[axis] + host.half_sizes[axis] * position
        copies.append(part._replace(centre=centre))
    return copies


def _draw_template(random: Random, kind: str) -> int:
    return random.choice(templates().kinds[kind])


def _draw_kind(random: Random, weights: tuple[int, ...]) -> str:
    return random.choices(_KINDS, weights)[0]


def _log_uniform(random: Random, low: float, high: float) -> float:
    return low * (high / low) ** random.random()
