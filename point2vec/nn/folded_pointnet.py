"""What `PointNet.plain` computes, with less work.

- The maximum goes through `linear3` once a patch, not once a point.
- `linear2` and `linear3` merge into one layer.
- Each BatchNorm follows a linear layer, so its moments follow from the covariance of that layer's
  narrow input, and it folds into the weights.

The wide layers then run only on the patches whose tokens are wanted.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.folded_norm import batch_affine, is_foldable, running_affine
from point2vec.nn.linear import linear
from point2vec.nn.maximum import first_maximum, second_maximum
from point2vec.nn.precision import at_least_float32, without_autocast
from point2vec.nn.stock import is_stock
from point2vec.ops import take


class PointNetLayers(Protocol):
    linear1: nn.Linear
    norm1: nn.BatchNorm1d
    linear2: nn.Linear
    linear3: nn.Linear
    norm2: nn.BatchNorm1d
    linear4: nn.Linear


@dataclass
class FoldedPatches:
    """A token is `max(relu(relu(points @ first.T) @ per_point.T + per_patch) @ last.T) + bias`."""

    points: Tensor  # (B, P, K, inputs + 1)
    first: Tensor  # (hidden, inputs + 1)
    per_point: Tensor  # (wide, hidden)
    per_patch: Tensor  # (B, P, wide)
    last: Tensor  # (dim, wide)
    bias: Tensor  # (dim,)

    def tokens(self, index: Tensor | None = None) -> Tensor:
        points, per_patch = self.points, self.per_patch
        if index is not None:
            points, per_patch = take(points, index), take(per_patch, index)
        maxima = second_maximum(
            points.flatten(0, 1), per_patch.flatten(0, 1), self.first, self.per_point, self.last
        )
        return (maxima + self.bias).unflatten(0, points.shape[:2])


def can_fold(net: PointNetLayers) -> bool:
    """Whether the layers are still of the kinds that `fold` assumes."""
    linears = net.linear1, net.linear2, net.linear3, net.linear4
    return (
        is_stock(*linears, net.norm1, net.norm2)
        and all(isinstance(layer, nn.Linear) for layer in linears)
        and [layer.bias is not None for layer in linears] == [False, True, False, True]
        and is_foldable(net.norm1)
        and is_foldable(net.norm2)
    )


def fold(net: PointNetLayers, offsets: Tensor) -> FoldedPatches:
    """Fold the layers for patches (B, P, K, inputs). Training updates BatchNorm's statistics."""
    dtype, patches = net.linear2.bias.dtype, offsets.flatten(0, 1)
    with without_autocast(offsets):
        first = _fold_first_layer(net, at_least_float32(patches)).to(dtype)
    # The shift rides along as a last input, which saves a pass over the output.
    points = F.pad(offsets, (0, 1), value=1.0)
    weight2 = net.linear2.weight
    peak, means, scatter = first_maximum(points.flatten(0, 1), first, weight2, net.norm2.training)

    with without_autocast(offsets):
        on_peak, on_features = at_least_float32(net.linear3.weight).chunk(2, dim=1)
        bias2 = at_least_float32(net.linear2.bias)
        per_point = on_features @ at_least_float32(weight2)  # (wide, hidden)
        per_patch = linear(peak + bias2, on_peak, on_features @ bias2)  # (B * P, wide)
        if means is None or scatter is None:
            scale, shift = running_affine(net.norm2)
        else:
            # The total variance is the variance within patches plus that between their means.
            rows = patches.shape[0] * patches.shape[1]
            within = _output_variance(scatter / rows, per_point)
            patch_means = linear(means, per_point) + per_patch
            mean = patch_means.mean(0)
            between = (patch_means - mean).square().mean(0)
            scale, shift = batch_affine(net.norm2, mean, within + between, rows)
        per_point = (per_point * scale[:, None]).to(dtype)
        per_patch = torch.addcmul(shift, per_patch, scale).unflatten(0, offsets.shape[:2])
    return FoldedPatches(points, first, per_point, per_patch, net.linear4.weight, net.linear4.bias)


def _fold_first_layer(net: PointNetLayers, patches: Tensor) -> Tensor:
    """`linear1` and `norm1` as one matrix (hidden, inputs + 1), whose last column is the shift."""
    weight = at_least_float32(net.linear1.weight)
    if net.norm1.training:
        rows = patches.flatten(0, 1)
        mean = rows.mean(0)
        centred = rows - mean
        variance = _output_variance(centred.T @ centred / len(rows), weight)
        scale, shift = batch_affine(net.norm1, weight @ mean, variance, len(rows))
    else:
        scale, shift = running_affine(net.norm1)
    return torch.cat([weight * scale[:, None], shift[:, None]], dim=1)


def _output_variance(covariance: Tensor, weight: Tensor) -> Tensor:
    """The variance of each output of a linear layer whose input has this covariance."""
    return ((weight @ covariance) * weight).sum(1).clamp_min(0)
