"""Measures of a patch's points that no rotation changes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.nn.fast.layers import without_autocast

_TINY = 1e-12


def invariant_offsets(offsets: Tensor) -> Tensor:
    """Offsets (B, P, K, 3) from the patches' centres -> three measures of each (B, P, K, 3).

    They are a point's depth below the patch's tangent plane, its distance from the centre, and its
    distance from the mean, in which the patch's longer directions count for more.
    """
    with without_autocast(offsets):
        mean = offsets.mean(2, keepdim=True)
        centred = offsets - mean
        scatter = centred.mT @ centred
        trace = centred.square().sum((2, 3), keepdim=True)
        shape = scatter / (trace + _TINY)  # (B, P, 3, 3)

        normal = _normal(shape, towards=mean)
        depths = (offsets * normal).sum(-1)
        distances = offsets.norm(dim=-1)
        squared_reaches = ((centred @ shape) * centred).sum(-1)
        reaches = squared_reaches.clamp_min(0).sqrt()
    return torch.stack([depths, distances, reaches], dim=-1)


def _normal(shape: Tensor, towards: Tensor) -> Tensor:
    """The direction (B, P, 1, 3) of least variance, on the side to which the patch bends.

    The adjugate has the inverse's eigenvectors, so multiplying by it leads to that direction.
    Unlike `torch.linalg.eigh`, this does not wait for a GPU, and ONNX can express it.
    """
    adjugate = torch.linalg.cross(shape.roll(1, dims=-2), shape.roll(2, dims=-2))
    direction = towards @ adjugate @ adjugate
    return F.normalize(direction, dim=-1, eps=_TINY)
