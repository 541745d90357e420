"""The small PointNet that turns each patch into a token.

Written out for one patch, it is

    hidden   = relu(norm1(linear1(offsets)))
    features = linear2(hidden)
    wide     = relu(norm2(linear3([max(features), features])))
    token    = max(linear4(wide))

The code computes exactly that with less work. The maximum goes through `linear3` once a patch, not
once a point. `linear2` and `linear3` merge. And each BatchNorm follows a linear layer, so its
moments follow from the covariance of that layer's narrow input, and it folds into the weights.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.folded_norm import batch_affine, running_affine
from point2vec.nn.linear import is_eager_cpu, linear
from point2vec.nn.maximum import max_of_linear
from point2vec.transforms import take

_CHUNK_VALUES = 2**20  # on a CPU, wide activations are made in pieces that stay in the cache


class PointNet(nn.Module):
    def __init__(self, widths: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        hidden, features, wide = widths
        self.linear1 = nn.Linear(3, hidden, bias=False)
        self.norm1 = nn.BatchNorm1d(hidden)
        self.linear2 = nn.Linear(hidden, features)
        self.linear3 = nn.Linear(2 * features, wide, bias=False)
        self.norm2 = nn.BatchNorm1d(wide)
        self.linear4 = nn.Linear(wide, dim)

    def forward(self, offsets: Tensor) -> Tensor:
        """(B, P, K, 3) -> (B, P, dim)"""
        return self.begin(offsets).tokens()

    def begin(self, offsets: Tensor) -> "PendingTokens":
        """Do the narrow part, which BatchNorm needs from every patch."""
        hidden = self._first_layer(offsets)  # (B, P, K, hidden)
        pieces = _chunks(self.linear2.out_features, hidden.flatten(0, 1))
        peak = torch.cat([max_of_linear(x, self.linear2.weight) for (x,) in pieces])
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            on_peak, on_features = self.linear3.weight.chunk(2, dim=1)
            per_point = on_features @ self.linear2.weight  # (wide, hidden)
            per_patch = linear(peak + self.linear2.bias, on_peak, on_features @ self.linear2.bias)
            scale, shift = self._second_norm(hidden.flatten(0, 1), per_point, per_patch)
            per_patch = torch.addcmul(shift, per_patch, scale).unflatten(0, offsets.shape[:2])
        return PendingTokens(hidden, per_point * scale[:, None], per_patch, self.linear4)

    def _first_layer(self, offsets: Tensor) -> Tensor:
        weight = self.linear1.weight
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            if self.norm1.training:
                rows = offsets.flatten(0, -2)
                mean = rows.mean(0)
                variance = _output_variance(rows - mean, weight)
                scale, shift = batch_affine(self.norm1, weight @ mean, variance, len(rows))
            else:
                scale, shift = running_affine(self.norm1)
        # The shift rides along as a fourth coordinate, which saves a pass over the output.
        folded = torch.cat([weight * scale[:, None], shift[:, None]], dim=1)
        return (F.pad(offsets, (0, 1), value=1.0) @ folded.T).relu_()

    def _second_norm(
        self, hidden: Tensor, per_point: Tensor, per_patch: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not self.norm2.training:
            return running_affine(self.norm2)
        # The total variance is the variance within patches plus that between their means.
        hidden_means = hidden.mean(1, dtype=per_point.dtype)
        centred = hidden - hidden_means.detach()[:, None]  # a variance is flat in its own mean
        within = _output_variance(centred.flatten(0, 1), per_point)
        patch_means = linear(hidden_means, per_point) + per_patch
        mean = patch_means.mean(0)
        between = (patch_means - mean).square().mean(0)
        return batch_affine(self.norm2, mean, within + between, hidden.shape[0] * hidden.shape[1])


@dataclass
class PendingTokens:
    """The wide, costly rest of the PointNet, to be run on the patches that need it."""

    hidden: Tensor  # (B, P, K, hidden)
    per_point: Tensor  # (wide, hidden)
    per_patch: Tensor  # (B, P, wide)
    last: nn.Linear

    def tokens(self, index: Tensor | None = None) -> Tensor:
        """Tokens (B, I, dim) of the patches at `index` (B, I), by default of all."""
        hidden, per_patch = self.hidden, self.per_patch
        if index is not None:
            hidden, per_patch = take(hidden, index), take(per_patch, index)
        pieces = _chunks(len(self.per_point), hidden.flatten(0, 1), per_patch.flatten(0, 1))
        tokens = [max_of_linear(self._wide(*x), self.last.weight) for x in pieces]
        return (torch.cat(tokens) + self.last.bias).unflatten(0, hidden.shape[:2])

    def _wide(self, hidden: Tensor, shift: Tensor) -> Tensor:
        wide = linear(hidden, self.per_point)
        return (wide + shift[:, None].to(wide.dtype)).relu_()  # stays half under autocast


def _output_variance(centred: Tensor, weight: Tensor) -> Tensor:
    """The variance of each column of `centred @ weight.T`, without forming that product."""
    covariance = _Gram.apply(centred) / len(centred)
    return ((weight @ covariance) * weight).sum(1).clamp_min(0)


class _Gram(torch.autograd.Function):
    """x.T @ x, whose gradient takes one product where autograd would take two and a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.T @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return linear(ctx.saved_tensors[0], grad + grad.T)


def _chunks(width: int, patches: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """Cut (patches, K, C), and `others` alike, for a layer with `width` outputs."""
    if not is_eager_cpu(patches):
        return [(patches, *others)]
    size = max(1, _CHUNK_VALUES // (patches.shape[1] * width))
    return list(zip(*(x.split(size) for x in (patches, *others)), strict=True))
