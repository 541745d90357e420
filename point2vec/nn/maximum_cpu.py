"""The passes of `maximum.py` for a CPU, where moving memory costs as much as multiplying.

Patches go through in chunks that stay in the cache. Only one point of a patch wins each channel,
so the backward pass visits the winners alone, and the layer before a maximum keeps no output.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.nn.linear import linear, outer_sum
from point2vec.nn.winners import through_maximum

_CHUNK_VALUES = 2**19  # in a chunk's widest activation


def first_maximum(
    points: Tensor, first: Tensor, weight: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    chunks = points.split(_chunk_size(points, len(weight)))
    learns = _learns(first, weight)
    results = [_FirstMaximum.apply(x, first, weight, with_moments, learns) for x in chunks]
    peaks, means, scatters = zip(*results, strict=True)
    if not with_moments:
        return torch.cat(peaks), None, None
    return torch.cat(peaks), torch.cat(means), torch.stack(scatters).sum(0)


def second_maximum(
    points: Tensor, per_patch: Tensor, first: Tensor, per_point: Tensor, last: Tensor
) -> Tensor:
    size, weights = _chunk_size(points, len(per_point)), (first, per_point, last)
    chunks = zip(points.split(size), per_patch.split(size), strict=True)
    learns = _learns(per_patch, *weights)
    return torch.cat([_SecondMaximum.apply(*chunk, *weights, learns) for chunk in chunks])


class _FirstMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, first: Tensor, weight: Tensor, with_moments: bool, learns: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        hidden = _hidden(points, first)
        peak, winners = _maximum(linear(hidden, weight), learns)
        means = scatter = None
        if with_moments:
            means = hidden.mean(1)
            centred = hidden.sub_(means[:, None]).flatten(0, 1)
            scatter = outer_sum(centred, centred)
        ctx.save_for_backward(points, first, weight, winners, means)
        return peak, means, scatter

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # some training loops call backward under autocast
    def backward(
        ctx: Any, to_peak: Tensor, to_means: Tensor, to_scatter: Tensor
    ) -> tuple[Tensor | None, ...]:
        points, first, weight, winners, means = ctx.saved_tensors
        hidden = _hidden(points, first)
        if means is None:
            to_hidden, per_patch = torch.zeros_like(hidden), torch.zeros_like(hidden[:, 0])
        else:  # (hidden - means) @ symmetric + to_means / K
            symmetric = to_scatter + to_scatter.T
            to_hidden = linear(hidden, symmetric)
            per_patch = torch.addmm(to_means, means, symmetric, beta=1 / hidden.shape[1], alpha=-1)
        to_weight = through_maximum(to_peak, winners, hidden, weight, to_hidden, per_patch)
        return None, _to_first(to_hidden, points), to_weight, None, None


class _SecondMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        per_patch: Tensor,
        first: Tensor,
        per_point: Tensor,
        last: Tensor,
        learns: bool,
    ) -> Tensor:
        wide = linear(_hidden(points, first), per_point).add_(per_patch[:, None]).relu_()
        maxima, winners = _maximum(linear(wide, last), learns)
        ctx.save_for_backward(points, first, per_point, last, wide, winners)
        return maxima

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # some training loops call backward under autocast
    def backward(ctx: Any, to_maxima: Tensor) -> tuple[Tensor | None, ...]:
        points, first, per_point, last, wide, winners = ctx.saved_tensors
        to_per_patch = torch.zeros_like(wide[:, 0])
        used = to_maxima.any(1).nonzero()[:, 0]  # a patch that every mask hides has no gradient
        if len(used) < len(points):
            of_patches = points, wide, winners, to_maxima
            points, wide, winners, to_maxima = (x.index_select(0, used) for x in of_patches)
        to_wide, nothing = torch.zeros_like(wide), torch.zeros_like(wide[:, 0])
        to_last = through_maximum(to_maxima, winners, wide, last, to_wide, nothing)
        hidden = _hidden(points, first)
        to_per_point = outer_sum(to_wide, hidden)
        to_hidden = linear(to_wide, per_point.T).mul_(hidden.sign_())
        to_per_patch.index_copy_(0, used, to_wide.sum(1))
        return None, to_per_patch, _to_first(to_hidden, points), to_per_point, to_last, None


def _hidden(points: Tensor, first: Tensor) -> Tensor:
    return (points @ first.T).relu_()


def _to_first(to_hidden: Tensor, points: Tensor) -> Tensor:
    """MKL is ten times slower at this product the other way round."""
    return (points.flatten(0, 1).T @ to_hidden.flatten(0, 1)).T


def _maximum(x: Tensor, with_winners: bool) -> tuple[Tensor, Tensor | None]:
    """(patches, K, C) -> the maxima (patches, C), and which of the K points gave each."""
    if not with_winners:
        return x.amax(1), None
    # Pooling finds the winners many times faster than `max` does.
    image = x[:, None].permute(0, 3, 1, 2)
    maxima, winners = F.max_pool2d(image, (1, x.shape[1]), return_indices=True)
    return maxima.flatten(1), winners.flatten(1)


def _chunk_size(points: Tensor, width: int) -> int:
    return max(1, _CHUNK_VALUES // (points.shape[1] * width))


def _learns(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
