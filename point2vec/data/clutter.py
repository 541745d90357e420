"""What a scanner sees beside an object: the floor, a wall, a neighbour, foliage and stray echoes.

Each kind maps shapes (B, N, 3), which are y up and in the unit sphere, to as many new points.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.data.preprocessing import frame_of
from point2vec.ops import take

_MAX_CLUMPS = 7


def with_clutter(points: Tensor, max_fraction: float, often: float, unit_sphere: bool) -> Tensor:
    """Replace up to `max_fraction` of each cloud's points by clutter.

    Clutter takes the last rows, so that the rest of a farthest point sample stays evenly spread.
    """
    frame = frame_of(points, unit_sphere=True)
    shapes = frame.apply(points)
    count = points.shape[1]
    fraction_from_end = torch.linspace(1, 0, count + 1, device=points.device)
    fraction_from_end = fraction_from_end[:-1, None]

    mixed = shapes
    replaced_fraction = torch.zeros_like(points[:, :1, :1])
    for kind in _KINDS:
        fraction = _draw_per_cloud(points) * max_fraction * kind.amount
        is_present = _draw_per_cloud(points) < often * kind.frequency
        start = replaced_fraction
        replaced_fraction = (start + fraction * is_present).clamp_max(max_fraction)
        is_replaced = (start < fraction_from_end) & (fraction_from_end <= replaced_fraction)
        mixed = torch.where(is_replaced, kind.make(shapes), mixed)

    mixed = mixed * frame.radius + frame.centre
    mixed = frame_of(mixed, unit_sphere).apply(mixed)
    return torch.where(replaced_fraction > 0, mixed, points)


def _floor(shapes: Tensor) -> Tensor:
    return _plane(shapes, -_up(shapes))


def _wall(shapes: Tensor) -> Tensor:
    return _plane(shapes, _draw_horizontal_direction(shapes))


def _plane(shapes: Tensor, direction: Tensor) -> Tensor:
    """A plane that touches each shape at its farthest point in a direction."""
    cube = 2 * torch.rand_like(shapes) - 1
    half_size = 0.4 + 0.6 * _draw_per_cloud(shapes)
    cube = cube * half_size
    far_side = _project(shapes, direction).amax(1, keepdim=True)
    distances = far_side - _project(cube, direction)
    return cube + direction * distances


def _neighbour(shapes: Tensor) -> Tensor:
    """The near half of the batch's next shape, shrunk and moved so that the two touch."""
    size = 0.3 + 0.5 * _draw_per_cloud(shapes)
    neighbour = shapes.roll(1, 0) * size
    direction = _draw_horizontal_direction(shapes)
    depths = _project(neighbour, direction)[..., 0]
    nearest_first = depths.argsort(1)
    ranks = _draw_per_point(shapes) * shapes.shape[1] / 2
    rows = nearest_first.gather(1, ranks.long())
    near_half = take(neighbour, rows)
    far_side = _project(shapes, direction).amax(1, keepdim=True)
    near_side = _project(near_half, direction).amin(1, keepdim=True)
    return near_half + direction * (far_side - near_side)


def _clumps(shapes: Tensor) -> Tensor:
    """Gaussian blobs around a few of each shape's points."""
    clump_counts = (_draw_per_cloud(shapes)[..., 0] * _MAX_CLUMPS).ceil()
    random_order = _draw_per_point(shapes).argsort(1)
    shuffled = take(shapes, random_order)
    clump_indices = (_draw_per_point(shapes) * clump_counts).long()
    centres = take(shuffled, clump_indices % shapes.shape[1])
    noise = torch.randn_like(shapes)
    deviation = 0.05 + 0.11 * _draw_per_cloud(shapes)
    return centres + noise * deviation


def _haze(shapes: Tensor) -> Tensor:
    """Points spread evenly through the unit ball."""
    radii = torch.rand_like(shapes[..., :1]) ** (1 / 3)
    directions = F.normalize(torch.randn_like(shapes), dim=-1)
    return directions * radii


class _Kind(NamedTuple):
    make: Callable[[Tensor], Tensor]
    frequency: float  # how often it appears, as a multiple of `often`
    amount: float  # how many points it may take, as a multiple of `max_fraction`


_KINDS = (
    _Kind(_haze, frequency=0.6, amount=0.2),
    _Kind(_clumps, frequency=1.2, amount=1.0),
    _Kind(_floor, frequency=0.4, amount=0.7),
    _Kind(_wall, frequency=0.25, amount=0.5),
    _Kind(_neighbour, frequency=0.25, amount=0.4),
)


def _draw_per_cloud(shapes: Tensor) -> Tensor:
    """Uniform numbers (B, 1, 1) between 0 and 1."""
    return torch.rand_like(shapes[:, :1, :1])


def _draw_per_point(shapes: Tensor) -> Tensor:
    """Uniform numbers (B, N) between 0 and 1."""
    return torch.rand_like(shapes[..., 0])


def _draw_horizontal_direction(shapes: Tensor) -> Tensor:
    direction = torch.randn_like(shapes[:, :1])
    horizontal = direction * (1 - _up(shapes))
    return F.normalize(horizontal, dim=-1)


def _project(points: Tensor, direction: Tensor) -> Tensor:
    return (points * direction).sum(-1, keepdim=True)


def _up(shapes: Tensor) -> Tensor:
    return torch.eye(3, device=shapes.device)[1]  # `new_tensor` would wait for a copy
