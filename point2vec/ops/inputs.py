"""Bring tensors into the one form that back ends accept.

Values are checked on the CPU only, since reading one from a GPU would stall its queue. The checks
use NumPy, which unlike torch does not set OpenMP threads spinning just before a kernel starts.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from point2vec.errors import UserError


def as_geometry(**clouds: Tensor) -> list[Tensor]:
    """Convert `points`, and any other clouds in its frame, to contiguous float32."""
    if any(cloud.dtype == torch.float64 for cloud in clouds.values()):
        # Far from the origin, float32 would round neighbouring points to the same place.
        origin = _central_point(clouds["points"].double())
        clouds = {name: cloud - origin for name, cloud in clouds.items()}
    clouds = {name: cloud.float().contiguous() for name, cloud in clouds.items()}
    for name, cloud in reversed(clouds.items()):  # a bad origin spoils the others: blame it first
        if cloud.is_cpu and not np.isfinite(cloud.numpy()).all():
            raise UserError(f"{name} holds NaN or infinite coordinates. Remove those points.")
    return list(clouds.values())


def as_start(start: Tensor | None, points: Tensor) -> Tensor:
    """The first index for each cloud, as contiguous int64. Off the CPU it is clamped to range."""
    batch, size, _ = points.shape
    if start is None:
        return points.new_zeros(batch, dtype=torch.int64)
    in_range = start.clamp(0, size - 1)
    if start.is_cpu and not torch.equal(start, in_range):
        raise UserError(
            f"start must hold indices from 0 to {size - 1}, not {int(start[start != in_range][0])}."
        )
    return in_range.long().contiguous()


def _central_point(points: Tensor) -> Tensor:
    """The point nearest to the centroid, which unlike the centroid keeps a lattice's ties exact."""
    spread = (points - points.mean(dim=1, keepdim=True)).square().sum(dim=2, keepdim=True)
    return points.take_along_dim(spread.argmin(dim=1, keepdim=True), dim=1)  # (B, 1, 3)
