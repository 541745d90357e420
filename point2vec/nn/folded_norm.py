"""BatchNorm from known moments, as a scale and a shift that fold into the layer before it."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from point2vec.nn.precision import at_least_float32


def is_foldable(norm: nn.Module) -> bool:
    """Whether this is BatchNorm as it is built by default, over all ranks if it is synchronised."""
    return (
        isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
        and norm.bias is not None
        and norm.track_running_stats
        and norm.momentum is not None
        and getattr(norm, "process_group", None) is None
    )


def batch_affine(
    norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """What `norm` does in training to `rows` rows with these moments, running statistics too."""
    if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized():
        # Training gives every rank the same number of rows, so plain averages are right.
        local_mean, mean = mean, _average_over_ranks(mean)
        variance = _average_over_ranks(variance + (local_mean - mean).square())
        rows *= dist.get_world_size()
    with torch.no_grad():
        unbiased = variance * (rows / max(rows - 1, 1))
        for name, moment in (("running_mean", mean), ("running_var", unbiased)):
            running = norm.get_buffer(name)
            running.lerp_(moment.to(running.dtype), norm.momentum or 0.0)
        norm.get_buffer("num_batches_tracked").add_(1)
    return _affine(norm, mean, variance)


def running_affine(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """What `norm` does in evaluation."""
    return _affine(norm, norm.get_buffer("running_mean"), norm.get_buffer("running_var"))


def _affine(norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    scale = norm.weight * torch.rsqrt(at_least_float32(variance) + norm.eps)
    return scale, norm.bias - mean * scale


def _average_over_ranks(x: Tensor) -> Tensor:
    return _SumOverRanks.apply(x) / dist.get_world_size()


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
