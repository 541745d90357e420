"""What `PointNet.plain` computes, with less work.

- The maximum goes through `linear3` once a patch, not once a point.
- `linear2` and `linear3` merge into one layer.
- Each BatchNorm follows a linear layer, so its moments follow from the covariance of that layer's
  narrow input, and it folds into the weights.

The wide layers then run only on the patches whose tokens are wanted.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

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
        return _fold(self, offsets)(None) if can_fold(self) else self.plain(offsets)

    def tokens_at(self, offsets: Tensor, index: Tensor, detached: Tensor | None = None) -> Tensor:
        """As `Encoder.tokens_at`. The other patches only count towards BatchNorm's moments."""
        is_ours = type(self).forward is Folding.forward and is_unhooked(self) and can_fold(self)
        tokens = _fold(self, offsets) if is_ours else partial(take, self(offsets))
        learning = tokens(index)
        with torch.no_grad():
            fixed = None if detached is None else tokens(detached)
        return learning if fixed is None else torch.cat([learning, fixed], dim=1)


def can_fold(net: Folding) -> bool:
    """Whether the layers are still of the kinds that `_fold` assumes."""
    linears = net.linear1, net.linear2, net.linear3, net.linear4
    return (
        is_stock(*linears, net.norm1, net.norm2)
        and all(isinstance(layer, nn.Linear) for layer in linears)
        and [layer.bias is not None for layer in linears] == [False, True, False, True]
        and _is_foldable(net.norm1)
        and _is_foldable(net.norm2)
    )


def _fold(net: Folding, offsets: Tensor) -> Callable[[Tensor | None], Tensor]:
    """Fold the layers for patches (B, P, K, inputs). Training updates BatchNorm's statistics.

    Returns a function from patch indices (B, I), or None for all, to their tokens (B, I, dim).
    """
    dtype, patches = net.linear2.bias.dtype, offsets.flatten(0, 1)
    with without_autocast(offsets):
        first = _fold_first_layer(net, _at_least_float32(patches)).to(dtype)
    # The shift rides along as a last input, which saves a pass over the output.
    points = F.pad(offsets, (0, 1), value=1.0)
    weight2 = net.linear2.weight
    peak, means, scatter = _first_maximum(points.flatten(0, 1), first, weight2, net.norm2.training)

    with without_autocast(offsets):
        on_peak, on_features = _at_least_float32(net.linear3.weight).chunk(2, dim=1)
        bias2 = _at_least_float32(net.linear2.bias)
        per_point = on_features @ _at_least_float32(weight2)  # (wide, hidden)
        per_patch = linear(peak + bias2, on_peak, on_features @ bias2)  # (B * P, wide)
        if means is None or scatter is None:
            scale, shift = _affine(net.norm2)
        else:
            # The total variance is the variance within patches plus that between their means.
            rows = patches.shape[0] * patches.shape[1]
            within = _output_variance(scatter / rows, per_point)
            patch_means = linear(means, per_point) + per_patch
            mean = patch_means.mean(0)
            between = (patch_means - mean).square().mean(0)
            scale, shift = _batch_affine(net.norm2, mean, within + between, rows)
        per_point = (per_point * scale[:, None]).to(dtype)
        per_patch = torch.addcmul(shift, per_patch, scale).unflatten(0, offsets.shape[:2])
    weights, bias = (first, per_point, net.linear4.weight), net.linear4.bias

    def tokens(index: Tensor | None) -> Tensor:
        own, added = (x if index is None else take(x, index) for x in (points, per_patch))
        maxima = _second_maximum(own.flatten(0, 1), added.flatten(0, 1), *weights)
        return (maxima + bias).unflatten(0, own.shape[:2])

    return tokens


def _fold_first_layer(net: Folding, patches: Tensor) -> Tensor:
    """`linear1` and `norm1` as one matrix (hidden, inputs + 1), whose last column is the shift."""
    weight = _at_least_float32(net.linear1.weight)
    if net.norm1.training:
        rows = patches.flatten(0, 1)
        mean = rows.mean(0)
        centred = rows - mean
        variance = _output_variance(centred.T @ centred / len(rows), weight)
        scale, shift = _batch_affine(net.norm1, weight @ mean, variance, len(rows))
    else:
        scale, shift = _affine(net.norm1)
    return torch.cat([weight * scale[:, None], shift[:, None]], dim=1)


def _output_variance(covariance: Tensor, weight: Tensor) -> Tensor:
    """The variance of each output of a linear layer whose input has this covariance."""
    return ((weight @ covariance) * weight).sum(1).clamp_min(0)


def _at_least_float32(x: Tensor) -> Tensor:
    """For moments: a sum of squares over a batch's points is far beyond float16's 65,504."""
    return x if x.dtype == torch.float64 else x.float()


# BatchNorm from known moments, as a scale and a shift that fold into the layer before it.


def _is_foldable(norm: nn.Module) -> bool:
    """Whether this is BatchNorm as it is built by default, over all ranks if it is synchronised."""
    return (
        isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
        and norm.bias is not None
        and norm.track_running_stats
        and norm.momentum is not None
        and getattr(norm, "process_group", None) is None
    )


def _batch_affine(
    norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """What `norm` does in training to `rows` rows with these moments, running statistics too."""
    if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized():
        # Training gives every rank the same number of rows, so plain averages are right.
        ranks = dist.get_world_size()
        local_mean, mean = mean, _SumOverRanks.apply(mean) / ranks
        variance = _SumOverRanks.apply(variance + (local_mean - mean).square()) / ranks
        rows *= ranks
    with torch.no_grad():
        unbiased = variance * (rows / max(rows - 1, 1))
        for name, moment in (("running_mean", mean), ("running_var", unbiased)):
            running = norm.get_buffer(name)
            running.lerp_(moment.to(running.dtype), norm.momentum or 0.0)
        norm.get_buffer("num_batches_tracked").add_(1)
    return _affine(norm, mean, variance)


def _affine(norm: nn.BatchNorm1d, *moments: Tensor) -> tuple[Tensor, Tensor]:
    """What `norm` does with a mean and a variance: by default, as in evaluation, its own."""
    mean, variance = moments or (norm.get_buffer("running_mean"), norm.get_buffer("running_var"))
    scale = norm.weight * torch.rsqrt(_at_least_float32(variance) + norm.eps)
    return scale, norm.bias - mean * scale


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return _sum_over_ranks(x)

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return _sum_over_ranks(grad)


def _sum_over_ranks(x: Tensor) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


# The two passes over the points (patches, K, inputs), each ending in a maximum over a patch. Both
# begin with `hidden = relu(points @ first.T)`, which is cheaper to compute twice than to keep.
# On a CPU, `cpu.py` computes the same. It imports numba, which a GPU does without.


def _first_maximum(
    points: Tensor, first: Tensor, weight: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`max(hidden @ weight.T)`, and if asked for, the moments of `hidden`.

    They are each patch's mean (patches, hidden), and the sum of the outer products of the points'
    deviations from their patch's mean (hidden, hidden).
    """
    if _suits_cpu_kernels(points) and not points.requires_grad:
        from point2vec.nn.fast import cpu

        with without_autocast(points):
            return cpu.first_maximum(points, first, weight, with_moments)
    hidden = (points @ first.T).relu()
    peak = linear(hidden, weight).amax(1)
    if not with_moments:
        return peak, None, None
    with without_autocast(points):
        hidden = _at_least_float32(hidden)
        means = hidden.mean(1)
        centred = (hidden - means.detach()[:, None]).flatten(0, 1)  # a variance is flat in its mean
        return peak, means, centred.T @ centred


def _second_maximum(
    points: Tensor, per_patch: Tensor, first: Tensor, per_point: Tensor, last: Tensor
) -> Tensor:
    """`max(relu(hidden @ per_point.T + per_patch) @ last.T)`, which is (patches, dim)."""
    if _suits_cpu_kernels(points) and not points.requires_grad:
        from point2vec.nn.fast import cpu

        with without_autocast(points):
            return cpu.second_maximum(points, per_patch, first, per_point, last)
    wide = linear((points @ first.T).relu(), per_point)
    wide = (wide + per_patch[:, None].to(wide.dtype)).relu_()  # stays half under autocast
    return linear(wide, last).amax(1)


def neighbour_maximum(values: Tensor, neighbours: Tensor) -> Tensor:
    """The maximum of values (M, C) over the rows (M, K) that each row looks at, as (M, C)."""
    if _suits_cpu_kernels(values):
        from point2vec.nn.fast import cpu

        return cpu.NeighbourMaximum.apply(values, neighbours)
    return F.embedding_bag(neighbours, values, mode="max")


def _suits_cpu_kernels(x: Tensor) -> bool:
    return is_eager_cpu(x) and x.dtype in (torch.float32, torch.float64)
