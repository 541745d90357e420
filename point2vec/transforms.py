"""Batched sampling, normalising and augmenting. Clouds arrive centred and y up. Internal."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from point2vec import ops
from point2vec.errors import require


@dataclass(frozen=True)
class AugmentConfig:
    """What training draws anew for each cloud."""

    name: str = "standard"
    """standard, or the import path of your own augmentation, which follows the standard one."""
    sampling: Literal["farthest", "random", "replacement"] = "farthest"
    """Farthest points from a random start, or random points without or with replacement."""
    scale: tuple[float, float] = (1.0, 1.0)
    """Range of the factor by which each axis is scaled."""
    scale_last: bool = False
    """Scale after normalising, as Point-MAE does, and not before."""
    rotate: bool = False
    """Rotate about the up axis by any angle."""
    shift: float = 0.0
    """Largest shift along each axis, after normalising."""

    def __post_init__(self) -> None:
        require(
            0 < self.scale[0] <= self.scale[1],
            "model.augment.scale must be [low, high] with 0 < low <= high.",
        )


class Frame(NamedTuple):
    """Maps clouds to where the encoder expects them."""

    centre: Tensor  # (B, 1, 3)
    radius: Tensor  # (B, 1, 1)

    def apply(self, points: Tensor) -> Tensor:
        return (points - self.centre) / self.radius


def frame_of(points: Tensor, unit_sphere: bool) -> Frame:
    centre = points.mean(1, keepdim=True)
    radius = (points - centre).norm(dim=-1, keepdim=True).amax(1, keepdim=True)
    return Frame(centre, radius.clamp_min(1e-12) if unit_sphere else torch.ones_like(radius))


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick from each row of a batch: (B, N, *rest) at (B, *some) -> (B, *some, *rest)."""
    batch, length = values.shape[:2]
    starts = torch.arange(0, batch * length, length, device=index.device)[:, None]
    picked = values.flatten(0, 1).index_select(0, (index.flatten(1) + starts).flatten())
    return picked.unflatten(0, index.shape)


def sample_for_training(points: Tensor, lengths: Tensor, count: int, how: str) -> Tensor:
    """Indices (B, count) into padded clouds (B, N, 3) with `lengths` (B,) real points."""
    batch, width = points.shape[:2]
    if how == "random":
        padding = torch.arange(width, device=points.device) >= lengths[:, None]
        return (torch.rand(batch, width, device=points.device) + padding).argsort(1)[:, :count]
    drawn = torch.randint(2**62, (batch, count), device=points.device) % lengths[:, None]
    if how == "replacement":
        return drawn
    return ops.farthest_point_sample(points, count, drawn[:, 0])


def augment(points: Tensor, settings: AugmentConfig, unit_sphere: bool) -> Tensor:
    """Scale, normalise, rotate and shift each cloud (B, N, 3) by its own draws."""
    scale = points.new_empty(len(points), 1, 3).uniform_(*settings.scale)
    if not settings.scale_last:
        points = points * scale
    points = frame_of(points, unit_sphere).apply(points)
    if settings.scale_last:
        points = points * scale
    if settings.rotate:
        angle = points.new_empty(len(points), 1).uniform_(0, 2 * math.pi)
        x, y, z = points.unbind(-1)  # by hand: autocast would round a matrix product
        cos, sin = angle.cos(), angle.sin()
        points = torch.stack([x * cos + z * sin, y, z * cos - x * sin], dim=-1)
    if settings.shift:
        points = points + torch.empty_like(scale).uniform_(-settings.shift, settings.shift)
    return points


def sample_for_evaluation(
    points: Tensor, count: int, unit_sphere: bool, vote: int = 0
) -> tuple[Tensor, Frame]:
    """Sample (B, count, 3) and normalise, without randomness or regard for the points' order.

    Sampling starts at the point farthest from the centroid. Vote `v` starts at that run's `v`th.
    """
    start = points.square().sum(-1).argmax(1)
    if vote:
        start = ops.farthest_point_sample(points, vote % count + 1, start)[:, -1]
    sampled = take(points, ops.farthest_point_sample(points, count, start))
    frame = frame_of(sampled, unit_sphere)
    sampled = frame.apply(sampled)
    return (sampled if vote else farthest_first(sampled)), frame


def farthest_first(points: Tensor) -> Tensor:
    """Roll each cloud so that it begins with the point farthest from the origin."""
    first = points.square().sum(-1).argmax(1, keepdim=True)
    count = points.shape[1]
    return take(points, (torch.arange(count, device=points.device) + first) % count)
