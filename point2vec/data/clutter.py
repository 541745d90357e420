"""What a scanner sees beside an object: the floor, a wall, a neighbour, foliage and stray echoes.

Each kind maps shapes (B, N, 3), which are y up and in the unit sphere, to as many new points.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.data.preprocessing import frame_of
from point2vec.ops import take

_CLUMPS = 7  # at most


def with_clutter(points: Tensor, most: float, often: float, unit_sphere: bool) -> Tensor:
    """Clutter takes the last rows, so that those of a farthest point sample stay evenly spread."""
    frame = frame_of(points, unit_sphere=True)
    mixed = shapes = frame.apply(points)
    from_end = torch.linspace(1, 0, points.shape[1] + 1, device=points.device)[:-1, None]
    taken = torch.zeros_like(points[:, :1, :1])
    for make, how_often, share in _KINDS:
        amount = _uniform(points) * most * share * (_uniform(points) < often * how_often)
        before, taken = taken, (taken + amount).clamp_max(most)
        mixed = torch.where((before < from_end) & (from_end <= taken), make(shapes), mixed)
    mixed = mixed * frame.radius + frame.centre
    return torch.where(taken > 0, frame_of(mixed, unit_sphere).apply(mixed), points)


def _floor(shapes: Tensor) -> Tensor:
    return _sheet(shapes, -_up(shapes))


def _wall(shapes: Tensor) -> Tensor:
    return _sheet(shapes, _sideways(shapes))


def _sheet(shapes: Tensor, way: Tensor) -> Tensor:
    """A plane that touches each shape on its far side."""
    sheet = (2 * torch.rand_like(shapes) - 1) * (0.4 + 0.6 * _uniform(shapes))
    return sheet + way * (_along(shapes, way).amax(1, keepdim=True) - _along(sheet, way))


def _neighbour(shapes: Tensor) -> Tensor:
    """The near side of the batch's next shape."""
    other, way = shapes.roll(1, 0) * (0.3 + 0.5 * _uniform(shapes)), _sideways(shapes)
    ranks = (torch.rand_like(shapes[..., 0]) * shapes.shape[1] / 2).long()
    part = take(other, _along(other, way)[..., 0].argsort(1).gather(1, ranks))
    gap = _along(shapes, way).amax(1, keepdim=True) - _along(part, way).amin(1, keepdim=True)
    return part + way * gap


def _clumps(shapes: Tensor) -> Tensor:
    count = (_uniform(shapes)[..., 0] * _CLUMPS).ceil()
    anywhere = take(shapes, torch.rand_like(shapes[..., 0]).argsort(1))
    centres = take(anywhere, (torch.rand_like(shapes[..., 0]) * count).long() % shapes.shape[1])
    return centres + torch.randn_like(shapes) * (0.05 + 0.11 * _uniform(shapes))


def _haze(shapes: Tensor) -> Tensor:
    radii = torch.rand_like(shapes[..., :1]) ** (1 / 3)
    return F.normalize(torch.randn_like(shapes), dim=-1) * radii


# Each with how often it comes and how many points it takes, beside the other kinds.
_KINDS = (
    (_haze, 0.6, 0.2),
    (_clumps, 1.2, 1.0),
    (_floor, 0.4, 0.7),
    (_wall, 0.25, 0.5),
    (_neighbour, 0.25, 0.4),
)


def _uniform(shapes: Tensor) -> Tensor:
    return torch.rand_like(shapes[:, :1, :1])


def _along(points: Tensor, way: Tensor) -> Tensor:
    return (points * way).sum(-1, keepdim=True)


def _up(shapes: Tensor) -> Tensor:
    return torch.eye(3, device=shapes.device)[1]  # `new_tensor` would wait for a copy


def _sideways(shapes: Tensor) -> Tensor:
    return F.normalize(torch.randn_like(shapes[:, :1]) * (1 - _up(shapes)), dim=-1)
