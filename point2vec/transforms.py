"""Batched sampling and normalising. Clouds arrive centred and y up. Internal."""

from typing import NamedTuple

import torch
from torch import Tensor

from point2vec import ops
from point2vec.ops import take, with_xyz


class Frame(NamedTuple):
    """Maps clouds to where the encoder expects them."""

    centre: Tensor  # (B, 1, 3)
    radius: Tensor  # (B, 1, 1)

    def apply(self, points: Tensor) -> Tensor:
        return with_xyz(points, (points[..., :3] - self.centre) / self.radius)


def frame_of(points: Tensor, unit_sphere: bool) -> Frame:
    points = points[..., :3]
    centre = points.mean(1, keepdim=True)
    radius = (points - centre).norm(dim=-1, keepdim=True).amax(1, keepdim=True)
    return Frame(centre, radius.clamp_min(1e-12) if unit_sphere else torch.ones_like(radius))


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


def sample_for_evaluation(
    points: Tensor, count: int, unit_sphere: bool, vote: int = 0
) -> tuple[Tensor, Frame]:
    """Sample (B, count, 3 + C) and normalise, without randomness or regard for the points' order.

    Sampling starts at the point farthest from the centroid. Vote `v` starts at that run's `v`th.
    """
    xyz = points[..., :3]
    start = xyz.square().sum(-1).argmax(1)
    if vote:
        start = ops.farthest_point_sample(xyz, vote % count + 1, start)[:, -1]
    sampled = take(points, ops.farthest_point_sample(xyz, count, start))
    frame = frame_of(sampled, unit_sphere)
    sampled = frame.apply(sampled)
    return (sampled if vote else farthest_first(sampled)), frame


def farthest_first(points: Tensor) -> Tensor:
    """Roll each cloud so that it begins with the point farthest from the origin."""
    first = points[..., :3].square().sum(-1).argmax(1, keepdim=True)
    count = points.shape[1]
    return take(points, (torch.arange(count, device=points.device) + first) % count)
