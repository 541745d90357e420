"""The maxima of `pointnet.py` for a CPU, where moving memory costs as much as multiplying.

Patches go through in chunks that stay in the cache. Only one point of a patch wins each channel,
so the backward pass visits the winners alone, and the layer before a maximum keeps no output.
`pointnet.py` has the plain form of each function, and says what its arguments are.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.nn.fast.layers import linear, outer_sum
from point2vec.ops.numba_jit import kernel, run_in_parts, subroutine

_CHUNK_VALUES = 2**19  # in a chunk's widest activation


def first_maximum(
    points: Tensor, weight1: Tensor, weight2: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    chunk_size = _chunk_size(points, width=len(weight2))
    results = []
    for chunk in points.split(chunk_size):
        result = _FirstMaximum.apply(chunk, weight1, weight2, with_moments)
        results.append(result)
    chunk_maxima, chunk_means, chunk_scatters = zip(*results, strict=True)

    maxima = torch.cat(chunk_maxima)
    if not with_moments:
        return maxima, None, None
    means = torch.cat(chunk_means)
    scatter = torch.stack(chunk_scatters).sum(0)
    return maxima, means, scatter


def second_maximum(
    points: Tensor, patch_bias: Tensor, weight1: Tensor, weight3: Tensor, weight4: Tensor
) -> Tensor:
    chunk_size = _chunk_size(points, width=len(weight3))
    point_chunks = points.split(chunk_size)
    bias_chunks = patch_bias.split(chunk_size)
    maxima = []
    for chunk, bias in zip(point_chunks, bias_chunks, strict=True):
        chunk_maxima = _SecondMaximum.apply(chunk, bias, weight1, weight3, weight4)
        maxima.append(chunk_maxima)
    return torch.cat(maxima)


def _chunk_size(points: Tensor, width: int) -> int:
    values_per_patch = points.shape[1] * width
    return max(1, _CHUNK_VALUES // values_per_patch)


class _FirstMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, points: Tensor, weight1: Tensor, weight2: Tensor, with_moments: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        hidden = _hidden(points, weight1)
        maxima, winners = _maximum(ctx, linear(hidden, weight2))
        means = scatter = None
        if with_moments:
            means = hidden.mean(1)
            hidden.sub_(means.unsqueeze(1))
            centred = hidden.flatten(0, 1)
            scatter = outer_sum(centred, centred)
        ctx.save_for_backward(points, weight1, weight2, winners, means)
        return maxima, means, scatter

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # some training loops call backward under autocast
    def backward(
        ctx: Any, grad_maxima: Tensor, grad_means: Tensor, grad_scatter: Tensor
    ) -> tuple[Tensor | None, ...]:
        points, weight1, weight2, winners, means = ctx.saved_tensors
        hidden = _hidden(points, weight1)
        if means is None:
            grad_hidden = torch.zeros_like(hidden)
            grad_patch = torch.zeros_like(hidden[:, 0])
        else:
            # The moments give `hidden` the gradient (hidden - means) @ symmetric + grad_means / K.
            # All but its first term is the same for every point of a patch.
            patch_size = hidden.shape[1]
            symmetric = grad_scatter + grad_scatter.T
            grad_hidden = linear(hidden, symmetric)
            grad_patch = torch.addmm(grad_means, means, symmetric, beta=1 / patch_size, alpha=-1)
        grad_weight2 = _maximum_backward(
            grad_maxima, winners, hidden, weight2, grad_hidden, grad_patch
        )
        grad_weight1 = _weight1_gradient(grad_hidden, points)
        return None, grad_weight1, grad_weight2, None


class _SecondMaximum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        points: Tensor,
        patch_bias: Tensor,
        weight1: Tensor,
        weight3: Tensor,
        weight4: Tensor,
    ) -> Tensor:
        wide = linear(_hidden(points, weight1), weight3)
        wide.add_(patch_bias.unsqueeze(1))
        wide.relu_()
        maxima, winners = _maximum(ctx, linear(wide, weight4))
        ctx.save_for_backward(points, weight1, weight3, weight4, wide, winners)
        return maxima

    @staticmethod
    @torch.autocast("cpu", enabled=False)  # some training loops call backward under autocast
    def backward(ctx: Any, grad_maxima: Tensor) -> tuple[Tensor | None, ...]:
        points, weight1, weight3, weight4, wide, winners = ctx.saved_tensors
        grad_patch_bias = torch.zeros_like(wide[:, 0])

        # A patch that every mask hides has no gradient, and is skipped.
        has_gradient = grad_maxima.any(1)
        active = has_gradient.nonzero().squeeze(1)
        if len(active) < len(points):
            points = points.index_select(0, active)
            wide = wide.index_select(0, active)
            winners = winners.index_select(0, active)
            grad_maxima = grad_maxima.index_select(0, active)

        grad_wide = torch.zeros_like(wide)
        grad_patch = torch.zeros_like(wide[:, 0])  # the maximum is the only use of `wide`
        grad_weight4 = _maximum_backward(grad_maxima, winners, wide, weight4, grad_wide, grad_patch)

        hidden = _hidden(points, weight1)
        grad_weight3 = outer_sum(grad_wide, hidden)
        grad_hidden = linear(grad_wide, weight3.T)
        grad_hidden.mul_(hidden.sign_())  # the slope of the ReLU
        grad_patch_bias.index_copy_(0, active, grad_wide.sum(1))
        grad_weight1 = _weight1_gradient(grad_hidden, points)
        return None, grad_patch_bias, grad_weight1, grad_weight3, grad_weight4


def _hidden(points: Tensor, weight1: Tensor) -> Tensor:
    return (points @ weight1.T).relu_()


def _weight1_gradient(grad_hidden: Tensor, points: Tensor) -> Tensor:
    rows = points.flatten(0, 1)
    grad_rows = grad_hidden.flatten(0, 1)
    return (rows.T @ grad_rows).T  # MKL is ten times slower at this product the other way round


def _maximum(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """(patches, K, C) -> the maxima (patches, C), and which of the K points gave each."""
    if not ctx.next_functions:  # no backward pass will ask for the winners
        return x.amax(1), None
    # Pooling finds the winners many times faster than `max` does.
    patch_size = x.shape[1]
    image = x.unsqueeze(1).permute(0, 3, 1, 2)  # (patches, C, 1, K)
    window = (1, patch_size)
    maxima, winners = F.max_pool2d(image, window, return_indices=True)
    return maxima.flatten(1), winners.flatten(1)


def _maximum_backward(
    grad: Tensor, winners: Tensor, x: Tensor, weight: Tensor, grad_x: Tensor, grad_patch: Tensor
) -> Tensor:
    """Pass `grad` (patches, C) back through `max(x @ weight.T)`, and the ReLU that made `x`.

    `grad_x` (patches, K, inputs) holds the gradient that `x` gets from its other uses, and
    `grad_patch` (patches, inputs) a further term that is the same for all points of a patch.
    `grad_x` becomes the gradient before the ReLU, and the weight's gradient is returned.
    """
    patches, channels = grad.shape
    inputs = x.shape[-1]
    grad_weight = weight.new_zeros(weight.shape)
    common = _array(grad), _array(winners), _array(x)

    input_arrays = *common, _array(weight), _array(grad_patch), grad_x.numpy()
    run_in_parts(_input_gradient, input_arrays, items=patches, distances_each=channels * inputs)
    weight_arrays = *common, grad_weight.numpy()
    run_in_parts(_weight_gradient, weight_arrays, items=channels, distances_each=patches * inputs)
    return grad_weight


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


@kernel
def _input_gradient(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    grad_patch: np.ndarray,
    grad_x: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A point sums the rows of the weight whose channels it won."""
    _, patch_size, inputs = x.shape
    for patch in range(first, stop):
        for channel in range(len(weight)):
            point = winners[patch, channel]
            factor = grad[patch, channel]
            for i in range(inputs):
                grad_x[patch, point, i] += factor * weight[channel, i]
        for point in range(patch_size):
            for i in range(inputs):
                total = grad_x[patch, point, i] + grad_patch[patch, i]
                relu_slope = x[patch, point, i] > 0
                grad_x[patch, point, i] = total * relu_slope


@kernel
def _weight_gradient(
    grad: np.ndarray,
    winners: np.ndarray,
    x: np.ndarray,
    grad_weight: np.ndarray,
    first: int,
    stop: int,
) -> None:
    """A row of the weight sums the points that won its channel."""
    patches, _, inputs = x.shape
    for patch in range(patches):
        for channel in range(first, stop):
            point = winners[patch, channel]
            factor = grad[patch, channel]
            for i in range(inputs):
                grad_weight[channel, i] += factor * x[patch, point, i]


class NeighbourMaximum(torch.autograd.Function):
    """`F.embedding_bag` with `mode="max"` gives the same, and takes many times as long."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, neighbours: Tensor) -> Tensor:
        rows, channels = values.shape
        maxima = values.new_empty(values.shape)
        winners = None
        if values.requires_grad:
            winners = np.empty(values.shape, np.int32)
            ctx.save_for_backward(torch.from_numpy(winners))
        arrays = _array(values), _array(neighbours), maxima.numpy(), winners
        comparisons = neighbours.shape[1] * channels
        run_in_parts(_neighbour_maxima, arrays, items=rows, distances_each=comparisons // 4)
        return maxima

    @staticmethod
    def backward(ctx: Any, grad_maxima: Tensor) -> tuple[Tensor, None]:
        (winners,) = ctx.saved_tensors
        grad_values = torch.zeros_like(grad_maxima)
        grad_values.scatter_add_(0, winners.long(), grad_maxima)
        return grad_values, None


@kernel
def _neighbour_maxima(
    values: np.ndarray,
    neighbours: np.ndarray,
    maxima: np.ndarray,
    winners: np.ndarray | None,
    first: int,
    stop: int,
) -> None:
    """Each pass takes four neighbours, a to d. With one, the channels' loop does not vectorise.

    Without `winners`, the compiler drops all the work on them.
    """
    last = neighbours.shape[1] - 1
    for row in range(first, stop):
        row_maxima = maxima[row]
        row_neighbours = neighbours[row]
        row_maxima[:] = -np.inf
        if winners is not None:
            winners[row] = row
        for column in range(0, last + 1, 4):
            # A short final pass repeats the last neighbour.
            a = row_neighbours[column]
            b = row_neighbours[min(column + 1, last)]
            c = row_neighbours[min(column + 2, last)]
            d = row_neighbours[min(column + 3, last)]
            values_a = values[a]
            values_b = values[b]
            values_c = values[c]
            values_d = values[d]
            for channel in range(len(row_maxima)):
                best = row_maxima[channel]
                winner = np.int32(0) if winners is None else winners[row, channel]
                best, winner = _larger(best, winner, values_a[channel], a)
                best, winner = _larger(best, winner, values_b[channel], b)
                best, winner = _larger(best, winner, values_c[channel], c)
                best, winner = _larger(best, winner, values_d[channel], d)
                row_maxima[channel] = best
                if winners is not None:
                    winners[row, channel] = winner


@subroutine
def _larger(best: float, winner: np.int32, value: float, row: int) -> tuple[float, np.int32]:
    is_larger = value > best
    new_best = value if is_larger else best
    new_winner = np.int32(row) if is_larger else winner
    return new_best, new_winner
