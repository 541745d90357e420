"""The maxima of `pointnet.py` for a CPU, where moving memory costs as much as multiplying.

Patches go through in chunks that stay in the cache. Only one point of a patch wins each channel,
so the backward pass visits the winners alone, and the layer before a maximum keeps no output.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.nn.fast.layers import linear, outer_sum
from point2vec.ops.numba_backend import kernel, run_in_parts, subroutine

_CHUNK_VALUES = 2**19  # in a chunk's widest activation


def first_maximum(
    points: Tensor, first: Tensor, weight: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    chunks = points.split(_chunk_size(points, len(weight)))
    results = [_FirstMaximum.apply(x, first, weight, with_moments) for x in chunks]
    peaks, means, scatters = zip(*results, strict=True)
    if not with_moments:
        return torch.cat(peaks), None, None
    return torch.cat(peaks), torch.cat(means), torch.stack(scatters).sum(0)


def second_maximum(
    points: Tensor, per_patch: Tensor, first: Tensor, per_point: Tensor, last: Tensor
) -> Tensor:
    size, weights = _chunk_size(points, len(per_point)), (first, per_point, last)
    chunks = zip(points.split(size), per_patch.split(size), strict=True)
    return torch.cat([_SecondMaximum.apply(*chunk, *weights) for chunk in chunks])


class _FirstMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, first: Tensor, weight: Tensor, with_moments: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        hidden = _hidden(points, first)
        peak, winners = _maximum(ctx, linear(hidden, weight))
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
        to_weight = _through_maximum(to_peak, winners, hidden, weight, to_hidden, per_patch)
        return None, _to_first(to_hidden, points), to_weight, None


class _SecondMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, per_patch: Tensor, first: Tensor, per_point: Tensor, last: Tensor
    ) -> Tensor:
        wide = linear(_hidden(points, first), per_point).add_(per_patch[:, None]).relu_()
        maxima, winners = _maximum(ctx, linear(wide, last))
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
        to_last = _through_maximum(to_maxima, winners, wide, last, to_wide, nothing)
        hidden = _hidden(points, first)
        to_per_point = outer_sum(to_wide, hidden)
        to_hidden = linear(to_wide, per_point.T).mul_(hidden.sign_())
        to_per_patch.index_copy_(0, used, to_wide.sum(1))
        return None, to_per_patch, _to_first(to_hidden, points), to_per_point, to_last


def _hidden(points: Tensor, first: Tensor) -> Tensor:
    return (points @ first.T).relu_()


def _to_first(to_hidden: Tensor, points: Tensor) -> Tensor:
    """MKL is ten times slower at this product the other way round."""
    return (points.flatten(0, 1).T @ to_hidden.flatten(0, 1)).T


def _maximum(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """(patches, K, C) -> the maxima (patches, C), and which of the K points gave each."""
    if not ctx.next_functions:  # no backward pass will ask for the winners
        return x.amax(1), None
    # Pooling finds the winners many times faster than `max` does.
    image = x[:, None].permute(0, 3, 1, 2)
    maxima, winners = F.max_pool2d(image, (1, x.shape[1]), return_indices=True)
    return maxima.flatten(1), winners.flatten(1)


def _chunk_size(points: Tensor, width: int) -> int:
    return max(1, _CHUNK_VALUES // (points.shape[1] * width))


def _through_maximum(
    grad: Tensor, winners: Tensor, x: Tensor, weight: Tensor, to_x: Tensor, per_patch: Tensor
) -> Tensor:
    """Pass `grad` (patches, C) back through `max(x @ weight.T)`, and the ReLU that made `x`.

    `to_x` (patches, K, inputs) and `per_patch` (patches, inputs) hold what `x` gets from its other
    uses. `to_x` becomes the gradient before the ReLU, and the weight's gradient is returned.
    """
    (patches, channels), inputs = grad.shape, x.shape[-1]
    to_weight = weight.new_zeros(weight.shape)
    shared = _array(grad), _array(winners), _array(x)
    of_points = *shared, _array(weight), _array(per_patch), to_x.numpy()
    run_in_parts(_to_points, of_points, patches, channels * inputs)
    run_in_parts(_to_channels, (*shared, to_weight.numpy()), channels, patches * inputs)
    return to_weight


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


@kernel
def _to_points(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    per_patch: np.ndarray,
    to_x: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A point sums the rows of the weight whose channels it won."""
    _, size, inputs = x.shape
    for patch in range(first, stop):
        for channel in range(len(weight)):
            point, factor = winners[patch, channel], grad[patch, channel]
            for i in range(inputs):
                to_x[patch, point, i] += factor * weight[channel, i]
        for point in range(size):
            for i in range(inputs):
                total = to_x[patch, point, i] + per_patch[patch, i]
                to_x[patch, point, i] = total * (x[patch, point, i] > 0)


@kernel
def _to_channels(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    to_weight: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A row of the weight sums the points that won its channel."""
    patches, _, inputs = x.shape
    for patch in range(patches):
        for channel in range(first, stop):
            point, factor = winners[patch, channel], grad[patch, channel]
            for i in range(inputs):
                to_weight[channel, i] += factor * x[patch, point, i]


class NeighbourMaximum(torch.autograd.Function):
    """`F.embedding_bag` with `mode="max"` gives the same, and takes many times as long."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, neighbours: Tensor) -> Tensor:
        peaks = values.new_empty(values.shape)
        winners = torch.empty_like(peaks, dtype=torch.int32)
        arrays = _array(values), _array(neighbours), peaks.numpy(), winners.numpy()
        run_in_parts(_maxima, arrays, len(values), neighbours.shape[1] * values.shape[1] // 4)
        ctx.save_for_backward(winners)
        return peaks

    @staticmethod
    def backward(ctx: Any, to_peaks: Tensor) -> tuple[Tensor, None]:
        (winners,) = ctx.saved_tensors
        return torch.zeros_like(to_peaks).scatter_add_(0, winners.long(), to_peaks), None


@kernel
def _maxima(
    values: np.ndarray,
    neighbours: np.ndarray,
    peaks: np.ndarray,
    winners: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """Four neighbours a pass: with one, the loop over the channels does not vectorise."""
    last = neighbours.shape[1] - 1
    for row in range(first, stop):
        peak, winner, own = peaks[row], winners[row], neighbours[row]
        peak[:], winner[:] = -np.inf, row
        for place in range(0, last + 1, 4):
            a, b = own[place], own[min(place + 1, last)]
            c, d = own[min(place + 2, last)], own[min(place + 3, last)]
            of_a, of_b, of_c, of_d = values[a], values[b], values[c], values[d]
            for channel in range(len(peak)):
                best, at = _larger(peak[channel], winner[channel], of_a[channel], a)
                best, at = _larger(best, at, of_b[channel], b)
                best, at = _larger(best, at, of_c[channel], c)
                peak[channel], winner[channel] = _larger(best, at, of_d[channel], d)


@subroutine
def _larger(best: float, at: np.int32, value: float, row: int) -> tuple[float, np.int32]:
    return value if value > best else best, np.int32(row) if value > best else at
