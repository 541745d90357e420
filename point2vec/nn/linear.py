"""A linear layer that multiplies through oneDNN where that is faster.

PyTorch sends float32 products to Intel's MKL, which leaves AVX-512 unused on AMD processors.
oneDNN, which PyTorch also ships, does not. On Intel's own processors MKL is the faster of the two.
The choice follows from the processor and not from a timing, so that runs repeat exactly.
`torch.backends.mkldnn.enabled = False` turns oneDNN off.
"""

import platform
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.precision import cast_of


def onednn_wins(capability: str, processor: str) -> bool:
    return capability == "AVX512" and "AuthenticAMD" in processor


def _describe_processor() -> str:
    """Text that names the vendor, on Linux and on Windows."""
    try:
        with Path("/proc/cpuinfo").open() as description:
            return description.read(200)
    except OSError:
        return platform.processor()


USES_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    and onednn_wins(torch.backends.cpu.get_cpu_capability(), _describe_processor())
)
_LEAST_WORK = 2**22  # multiply-adds; below this, setting oneDNN up costs more than it saves


def is_eager_cpu(x: Tensor) -> bool:
    """Whether the CPU's fast paths apply. A GPU, a compiler or a fake tensor needs fixed shapes."""
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and type(x) is Tensor
        and not torch.jit.is_tracing()  # neither a trace nor `vmap` can follow into numba
        and not torch._C._are_functorch_transforms_active()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x, len(weight)):
        return _OneDnnLinear.apply(x, weight, bias)
    if bias is not None and is_eager_cpu(x) and not torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight).add_(bias)  # faster than MKL adding to a copy of the bias
    return F.linear(x, weight, bias)


def outer_sum(left: Tensor, right: Tensor) -> Tensor:
    """(..., L) and (..., R) -> (L, R), as for a weight's gradient. Not differentiable."""
    left, right = left.flatten(0, -2), right.flatten(0, -2)
    if not _suits_onednn(right, left.shape[1]):
        return left.T @ right
    # oneDNN copies a transposed first argument, so let that be the narrower one.
    if right.shape[1] < left.shape[1]:
        return _product(right.T, left.T).T.contiguous()
    return _product(left.T, right.T)


def _suits_onednn(x: Tensor, outputs: int) -> bool:
    return (
        USES_ONEDNN
        and is_eager_cpu(x)
        and bool(torch.backends.mkldnn.enabled)
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * outputs >= _LEAST_WORK
        and x.shape[-1] > 4
    )


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, *self.operands())

    def operands(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias, or the copies of them that `cast_together` has made."""
        return cast_of(self.weight), cast_of(self.bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _product(grad, weight.contiguous().T) if wants_x else None,
            outer_sum(grad, x.contiguous()) if wants_weight else None,
            grad.flatten(0, -2).sum(0) if wants_bias else None,
        )
