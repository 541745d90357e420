"""A linear layer and the maximum over each patch's points, as one operation.

Only one point of a patch wins each channel, so most of the layer's gradient is zero. On a CPU the
backward pass visits the winners alone, and the layer's large output is not kept.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.nn.linear import is_eager_cpu, linear


def max_of_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`(x @ weight.T).amax(1)`: (patches, K, inputs) and (C, inputs) -> (patches, C)."""
    learns = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    if learns and is_eager_cpu(x) and not torch.is_autocast_enabled("cpu"):
        return _MaxOfLinear.apply(x, weight)
    return linear(x, weight).amax(1)


class _MaxOfLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        patches, size, _ = x.shape
        # Pooling finds the winners many times faster than `max` does.
        image = linear(x, weight)[:, None].permute(0, 3, 1, 2)
        maxima, places = F.max_pool2d(image, (1, size), return_indices=True)
        winners = places.flatten(1) + size * torch.arange(patches, device=x.device)[:, None]
        ctx.save_for_backward(x, weight, winners)  # winners (patches, C) index all of x's rows
        return maxima.flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, winners = ctx.saved_tensors
        rows = x.flatten(0, 1)
        # An embedding bag is a weighted sum of chosen rows. A channel sums the points that won it,
        to_weight = F.embedding_bag(winners.T, rows, per_sample_weights=grad.T, mode="sum")
        # and a point sums the channels that it won.
        by_point = winners.flatten().argsort(stable=True)
        wins = winners.flatten().bincount(minlength=len(rows))
        to_rows = F.embedding_bag(
            by_point % len(weight),
            weight,
            offsets=wins.cumsum(0) - wins,
            per_sample_weights=grad.flatten()[by_point],
            mode="sum",
        )
        return to_rows.view_as(x), to_weight
