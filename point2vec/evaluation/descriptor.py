"""A description of a cloud that has no weights, and so needs no training.

It pools plain statistics of small patches over slabs and shells of the cloud, much as PointHop does
(Zhang et al., 2020). An encoder that a probe scores no higher has learnt nothing of use.
"""

import torch
from torch import Tensor

from point2vec.nn.any_pose import invariant_offsets
from point2vec.nn.encoder import group_points

_PATCHES = 128
_PATCH_SIZE = 24
_SLAB_BORDER = 0.33  # as a fraction of the cloud's reach along an axis
_SHELL_BORDER = 0.6  # as a fraction of its radius


def describe(points: Tensor) -> Tensor:
    """Centred clouds (B, N, 3 + C) -> one vector each (B, D)."""
    count = points.shape[1]
    num_patches = min(_PATCHES, count)
    patch_size = min(_PATCH_SIZE, count)
    centres, offsets, _ = group_points(points, num_patches, patch_size)
    statistics = _patch_statistics(centres, offsets)
    pooled = [_pool(statistics, is_inside) for is_inside in _regions(centres)]
    return torch.cat(pooled, dim=-1)


def _patch_statistics(centres: Tensor, offsets: Tensor) -> Tensor:
    """(B, P, S): where each patch lies, how far it reaches, and how it is turned and bent."""
    xyz = offsets[..., :3]
    means = offsets.mean(2)  # of the channels too
    centred = xyz - xyz.mean(2, keepdim=True)
    variances = centred.square().mean(2)
    spreads = variances.sqrt()
    other_axes = centred.roll(1, dims=-1)  # z, x, y
    covariances = (centred * other_axes).mean(2)
    measures = invariant_offsets(xyz)
    bends = measures.abs().mean(2)
    lowest = xyz.amin(2)
    highest = xyz.amax(2)
    mirrored_centres = centres.abs()
    statistics = [centres, mirrored_centres, means, spreads, covariances, bends, lowest, highest]
    return torch.cat(statistics, dim=-1)


def _regions(centres: Tensor) -> list[Tensor]:
    """Which patches (B, P) lie in the whole, in two shells, and at either end of each axis."""
    radii = centres.norm(dim=-1)
    is_inner = radii < _SHELL_BORDER * radii.amax(1, keepdim=True)
    regions = [torch.ones_like(is_inner), is_inner, ~is_inner]
    for coordinates in centres.unbind(-1):
        lowest = coordinates.amin(1, keepdim=True)
        highest = coordinates.amax(1, keepdim=True)
        regions.append(coordinates < _SLAB_BORDER * lowest)
        regions.append(coordinates > _SLAB_BORDER * highest)
    return regions


def _pool(statistics: Tensor, is_inside: Tensor) -> Tensor:
    """The mean, the deviation and the extremes over a region. An empty region gives zeros."""
    is_inside = is_inside[..., None]
    count = is_inside.sum(1).clamp_min(1)
    mean = (statistics * is_inside).sum(1) / count
    deviations = (statistics - mean[:, None]) * is_inside
    variance = deviations.square().sum(1) / count
    lowest = mean + deviations.amin(1)
    highest = mean + deviations.amax(1)
    return torch.cat([mean, variance.sqrt(), lowest, highest], dim=-1)
