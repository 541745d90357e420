"""What `PointNet.plain` computes, with less work.

- The maximum goes through `linear3` once a patch, not once a point.
- `linear2` and `linear3` merge into one layer.
- Each BatchNorm follows a linear layer, so its moments follow from the covariance of that layer's
  narrow input, and it folds into the weights.

The wide layers then run only on the patches whose tokens are wanted.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.batch_norm import (
    at_least_float32,
    batch_affine,
    has_default_statistics,
    running_affine,
)
from point2vec.nn.fast.layers import is_eager_cpu, is_stock, is_unhooked, linear, without_autocast
from point2vec.ops import take


class Folding(nn.Module):
    """The base of the PointNet. It runs folded in place of `plain` where that gives the same."""

    linear1: nn.Linear
    norm1: nn.BatchNorm1d
    linear2: nn.Linear
    linear3: nn.Linear
    norm2: nn.BatchNorm1d
    linear4: nn.Linear
    plain: Callable[..., Tensor]

    def forward(self, offsets: Tensor) -> Tensor:
        if not can_fold(self):
            return self.plain(offsets)
        folded = _fold(self, offsets)
        return _tokens(folded)

    def tokens_at(self, offsets: Tensor, index: Tensor, detached: Tensor | None = None) -> Tensor:
        """As `Encoder.tokens_at`. The other patches only count towards BatchNorm's moments."""
        has_stock_forward = type(self).forward is Folding.forward and is_unhooked(self)
        if has_stock_forward and can_fold(self):
            folded = _fold(self, offsets)
            select = partial(_tokens, folded)
        else:
            all_tokens = self(offsets)
            select = partial(take, all_tokens)
        tokens = select(index)
        if detached is None:
            return tokens
        with torch.no_grad():
            detached_tokens = select(detached)
        return torch.cat([tokens, detached_tokens], dim=1)


def can_fold(net: Folding) -> bool:
    """Whether the layers are still of the kinds that `_fold` assumes."""
    linears = net.linear1, net.linear2, net.linear3, net.linear4
    return (
        is_stock(*linears, net.norm1, net.norm2)
        and all(isinstance(layer, nn.Linear) for layer in linears)
        and net.linear1.bias is None
        and net.linear2.bias is not None
        and net.linear3.bias is None
        and net.linear4.bias is not None
        and _is_foldable(net.norm1)
        and _is_foldable(net.norm2)
    )


class _Folded(NamedTuple):
    """A batch of patches after the first maximum, and the folded layers that remain to be run."""

    points: Tensor  # (B, P, K, inputs + 1): the offsets, each followed by a 1
    weight1: Tensor  # (hidden, inputs + 1): `linear1` and `norm1`
    weight3: Tensor  # (wide, hidden): `linear2`, the points' half of `linear3`, and `norm2`
    patch_bias: Tensor  # (B, P, wide): all that these layers add to each point of a patch
    weight4: Tensor  # (dim, wide)
    bias4: Tensor  # (dim,)


def _fold(net: Folding, offsets: Tensor) -> _Folded:
    """Fold the layers for patches (B, P, K, inputs). Training updates BatchNorm's statistics."""
    dtype = net.linear2.bias.dtype
    batch, patch_count, patch_size, _ = offsets.shape
    patches = offsets.flatten(0, 1)
    with without_autocast(offsets):
        weight1 = _fold_first_layer(net, at_least_float32(patches))
        weight1 = weight1.to(dtype)
    # The shift rides along as a last input, which saves a pass over the output.
    points = F.pad(offsets, (0, 1), value=1.0)
    weight2 = net.linear2.weight
    with_moments = net.norm2.training
    patch_points = points.flatten(0, 1)
    maxima, means, scatter = _first_maximum(patch_points, weight1, weight2, with_moments)

    with without_autocast(offsets):
        weight3, patch_bias = _merge_middle_layers(net, weight2, maxima)
        if means is None or scatter is None:
            scale, shift = running_affine(net.norm2)
        else:
            rows = batch * patch_count * patch_size
            covariance = scatter / rows
            mean, variance = _merged_moments(weight3, patch_bias, means, covariance)
            scale, shift = batch_affine(net.norm2, mean, variance, rows)
        weight3 = weight3 * scale.unsqueeze(1)
        weight3 = weight3.to(dtype)
        patch_bias = torch.addcmul(shift, patch_bias, scale)
        patch_bias = patch_bias.unflatten(0, (batch, patch_count))
    return _Folded(points, weight1, weight3, patch_bias, net.linear4.weight, net.linear4.bias)


def _tokens(folded: _Folded, index: Tensor | None = None) -> Tensor:
    """The tokens (B, I, dim) of the patches at `index` (B, I), or by default of all patches."""
    points, weight1, weight3, patch_bias, weight4, bias4 = folded
    if index is not None:
        points = take(points, index)
        patch_bias = take(patch_bias, index)
    batch_shape = points.shape[:2]
    points = points.flatten(0, 1)
    patch_bias = patch_bias.flatten(0, 1)
    maxima = _second_maximum(points, patch_bias, weight1, weight3, weight4)
    tokens = maxima + bias4
    return tokens.unflatten(0, batch_shape)


def _fold_first_layer(net: Folding, patches: Tensor) -> Tensor:
    """`linear1` and `norm1` as one matrix (hidden, inputs + 1), whose last column is the shift."""
    weight = at_least_float32(net.linear1.weight)
    if net.norm1.training:
        points = patches.flatten(0, 1)
        rows = len(points)
        input_mean = points.mean(0)
        centred = points - input_mean
        covariance = centred.T @ centred / rows
        variance = _output_variance(covariance, weight)
        mean = weight @ input_mean
        scale, shift = batch_affine(net.norm1, mean, variance, rows)
    else:
        scale, shift = running_affine(net.norm1)
    scaled_weight = weight * scale.unsqueeze(1)
    shift_column = shift.unsqueeze(1)
    return torch.cat([scaled_weight, shift_column], dim=1)


def _merge_middle_layers(net: Folding, weight2: Tensor, maxima: Tensor) -> tuple[Tensor, Tensor]:
    """`linear2` and `linear3` as one weight (wide, hidden), and a bias (patches, wide).

    `linear3` reads a patch's maximum followed by a point's features. Its half for the maximum gives
    the same for every point of the patch, so that half goes into the bias.
    """
    weight3 = at_least_float32(net.linear3.weight)
    maximum_weight, point_weight = weight3.chunk(2, dim=1)
    bias2 = at_least_float32(net.linear2.bias)
    merged_weight = point_weight @ at_least_float32(weight2)
    patch_features = maxima + bias2
    merged_bias = point_weight @ bias2
    patch_bias = linear(patch_features, maximum_weight, merged_bias)
    return merged_weight, patch_bias


def _merged_moments(
    weight: Tensor, patch_bias: Tensor, input_means: Tensor, input_covariance: Tensor
) -> tuple[Tensor, Tensor]:
    """The mean and the variance of the merged layer's output, over all points of all patches.

    The input is known by each patch's mean, and by its covariance within patches. The total
    variance is the variance within patches plus the variance between their means.
    """
    within_patches = _output_variance(input_covariance, weight)
    patch_means = linear(input_means, weight) + patch_bias
    mean = patch_means.mean(0)
    deviations = patch_means - mean
    between_patches = deviations.square().mean(0)
    return mean, within_patches + between_patches


def _output_variance(covariance: Tensor, weight: Tensor) -> Tensor:
    """The variance of each output of a linear layer whose input has this covariance."""
    variance = ((weight @ covariance) * weight).sum(1)
    return variance.clamp_min(0)  # rounding can make it negative


def _is_foldable(norm: nn.Module) -> bool:
    """Whether this is BatchNorm as it is built by default, over all ranks if it is synchronised."""
    return (
        isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
        and norm.bias is not None
        and has_default_statistics(norm)
    )


# The two passes over the points (patches, K, inputs), each ending in a maximum over a patch. Both
# begin with `hidden = relu(points @ weight1.T)`, which is cheaper to compute twice than to keep.
# On a CPU, `cpu.py` computes the same. It imports numba, which a GPU does without.


def _first_maximum(
    points: Tensor, weight1: Tensor, weight2: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`max(hidden @ weight2.T)`, and if asked for, the moments of `hidden`.

    The moments are each patch's mean (patches, hidden), and the scatter matrix (hidden, hidden):
    the sum of the outer products of the points' deviations from their patch's mean.
    """
    if _suits_cpu_kernels(points) and not points.requires_grad:
        from point2vec.nn.fast import cpu

        with without_autocast(points):
            return cpu.first_maximum(points, weight1, weight2, with_moments)
    hidden = (points @ weight1.T).relu()
    maxima = linear(hidden, weight2).amax(1)
    if not with_moments:
        return maxima, None, None
    with without_autocast(points):
        hidden = at_least_float32(hidden)
        means = hidden.mean(1)
        # The gradient of a variance with respect to its mean is zero, so none need be computed.
        centred = hidden - means.detach().unsqueeze(1)
        centred = centred.flatten(0, 1)
        scatter = centred.T @ centred
    return maxima, means, scatter


def _second_maximum(
    points: Tensor, patch_bias: Tensor, weight1: Tensor, weight3: Tensor, weight4: Tensor
) -> Tensor:
    """`max(relu(hidden @ weight3.T + patch_bias) @ weight4.T)`, which is (patches, dim)."""
    if _suits_cpu_kernels(points) and not points.requires_grad:
        from point2vec.nn.fast import cpu

        with without_autocast(points):
            return cpu.second_maximum(points, patch_bias, weight1, weight3, weight4)
    wide = linear((points @ weight1.T).relu(), weight3)
    wide = wide + patch_bias.unsqueeze(1).to(wide.dtype)  # stays half under autocast
    wide.relu_()
    return linear(wide, weight4).amax(1)


def neighbour_maximum(values: Tensor, neighbours: Tensor) -> Tensor:
    """The maximum of values (M, C) over each row's neighbours (M, K), as (M, C)."""
    if _suits_cpu_kernels(values):
        from point2vec.nn.fast import cpu

        return cpu.NeighbourMaximum.apply(values, neighbours)
    if not torch.are_deterministic_algorithms_enabled():
        return F.embedding_bag(neighbours, values, mode="max")
    # On CUDA, `gather` has a deterministic backward pass, and `embedding_bag` has none.
    candidates = values.detach()[neighbours]  # (M, K, C)
    winners = neighbours.gather(1, candidates.argmax(1))
    return values.gather(0, winners)


def _suits_cpu_kernels(x: Tensor) -> bool:
    return is_eager_cpu(x) and x.dtype in (torch.float32, torch.float64)
