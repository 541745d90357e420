"""BatchNorm from known moments, and BatchNorm over several ranks that never waits for the GPU."""

import torch
import torch.distributed as dist
from torch import Tensor, nn


def at_least_float32(x: Tensor) -> Tensor:
    """For moments: a sum of squares over a batch's points is far beyond float16's 65,504."""
    if x.dtype == torch.float64:
        return x
    return x.float()


def has_default_statistics(norm: nn.BatchNorm1d | nn.SyncBatchNorm) -> bool:
    """Whether it keeps moving averages, and any synchronisation is over all ranks."""
    return (
        norm.track_running_stats
        and norm.momentum is not None
        and getattr(norm, "process_group", None) is None
    )


class UnwaitingSyncBatchNorm(nn.SyncBatchNorm):
    """What `nn.SyncBatchNorm` computes, which waits three times to leave out ranks without rows."""

    def forward(self, x: Tensor) -> Tensor:
        is_synchronised = self.training and dist.is_initialized()
        if not is_synchronised or not has_default_statistics(self):
            return super().forward(x)
        channels_last = at_least_float32(x).movedim(1, -1)
        rows = channels_last.flatten(0, -2)

        local_count = rows.new_full((1,), len(rows))
        local_totals = torch.cat([rows.sum(0), local_count])
        totals = _SumOverRanks.apply(local_totals)
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = rows - mean
        local_squares = centred.square().sum(0)
        squares = _SumOverRanks.apply(local_squares)
        with torch.no_grad():
            degrees_of_freedom = (count - 1).clamp_min(1)
            _update_statistics(self, mean, squares / degrees_of_freedom)

        variance = squares / count
        scale = torch.rsqrt(variance + self.eps)
        if self.weight is not None:
            scale = scale * self.weight
        normalised = centred * scale
        if self.bias is not None:
            normalised = normalised + self.bias
        normalised = normalised.to(x.dtype).view(channels_last.shape)
        return normalised.movedim(-1, 1).contiguous()


def replace_sync_batch_norms(network: nn.Module) -> None:
    """Each layer stays the same object, since DDP and the optimizer refer to it already."""
    for module in network.modules():
        if type(module) is nn.SyncBatchNorm:
            module.__class__ = UnwaitingSyncBatchNorm


# BatchNorm as a scale and a shift, which fold into the layer before it.


def batch_affine(
    norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor, rows: int
) -> tuple[Tensor, Tensor]:
    """What `norm` does in training to `rows` rows with these moments, running statistics too."""
    if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized():
        # Training gives every rank the same number of rows, so plain averages are right.
        ranks = dist.get_world_size()
        local_mean = mean
        mean = _SumOverRanks.apply(local_mean) / ranks
        deviation = local_mean - mean
        local_variance = variance + deviation.square()  # about the mean of all ranks
        variance = _SumOverRanks.apply(local_variance) / ranks
        rows *= ranks
    with torch.no_grad():
        bessel_correction = rows / max(rows - 1, 1)
        _update_statistics(norm, mean, variance * bessel_correction)
    return _affine(norm, mean, variance)


def running_affine(norm: nn.BatchNorm1d) -> tuple[Tensor, Tensor]:
    """What `norm` does in evaluation, where it uses its running statistics."""
    mean = norm.get_buffer("running_mean")
    variance = norm.get_buffer("running_var")
    return _affine(norm, mean, variance)


def _affine(norm: nn.BatchNorm1d, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the shift that `norm` applies to an input with these moments."""
    variance = at_least_float32(variance)
    inverse_std = torch.rsqrt(variance + norm.eps)
    scale = norm.weight * inverse_std
    shift = norm.bias - mean * scale
    return scale, shift


def _update_statistics(
    norm: nn.BatchNorm1d | nn.SyncBatchNorm, mean: Tensor, unbiased_variance: Tensor
) -> None:
    momentum = norm.momentum or 0.0
    running_mean = norm.get_buffer("running_mean")
    running_variance = norm.get_buffer("running_var")
    dtype = running_mean.dtype
    running_mean.lerp_(mean.to(dtype), momentum)
    running_variance.lerp_(unbiased_variance.to(dtype), momentum)
    norm.get_buffer("num_batches_tracked").add_(1)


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
