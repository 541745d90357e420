"""The two passes of the folded PointNet over its points, each ending in a maximum over a patch.

`points` is (patches, K, inputs). Both passes begin with `hidden = relu(points @ first.T)`, which is
cheaper to compute twice than to keep. The plain functions say what is computed. On a CPU,
`maximum_cpu` computes the same in pieces that stay in the cache.
"""

from typing import Any

import torch
from torch import Tensor

from point2vec.nn.linear import is_eager_cpu, linear
from point2vec.nn.precision import at_least_float32, without_autocast


def first_maximum(
    points: Tensor, first: Tensor, weight: Tensor, with_moments: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`max(hidden @ weight.T)`, and if asked for, the moments of `hidden`.

    They are each patch's mean (patches, hidden), and the sum of the outer products of the points'
    deviations from their patch's mean (hidden, hidden).
    """
    if _suits_cpu_kernels(points):
        from point2vec.nn import maximum_cpu  # imports numba, which a GPU does without

        with without_autocast(points):
            return maximum_cpu.first_maximum(points, first, weight, with_moments)
    hidden = (points @ first.T).relu()
    peak = linear(hidden, weight).amax(1)
    if not with_moments:
        return peak, None, None
    with without_autocast(points):
        hidden = at_least_float32(hidden)
        means = hidden.mean(1)
        centred = hidden - means.detach()[:, None]  # a variance is flat in its own mean
        return peak, means, _Gram.apply(centred.flatten(0, 1))


def second_maximum(
    points: Tensor, per_patch: Tensor, first: Tensor, per_point: Tensor, last: Tensor
) -> Tensor:
    """`max(relu(hidden @ per_point.T + per_patch) @ last.T)`, which is (patches, dim)."""
    if _suits_cpu_kernels(points):
        from point2vec.nn import maximum_cpu

        with without_autocast(points):
            return maximum_cpu.second_maximum(points, per_patch, first, per_point, last)
    wide = linear((points @ first.T).relu(), per_point)
    wide = (wide + per_patch[:, None].to(wide.dtype)).relu_()  # stays half under autocast
    return linear(wide, last).amax(1)


def _suits_cpu_kernels(points: Tensor) -> bool:
    return (
        is_eager_cpu(points)
        and points.dtype in (torch.float32, torch.float64)
        and not points.requires_grad
    )


class _Gram(torch.autograd.Function):
    """x.T @ x, whose gradient takes one product where autograd would take two and a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.T @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        with without_autocast(grad):  # some training loops call backward under autocast
            return linear(ctx.saved_tensors[0], grad + grad.T)
