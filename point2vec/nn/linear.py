"""A linear layer that multiplies through oneDNN on AVX-512 CPUs.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors; oneDNN, which
PyTorch also ships, does not. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_AVAILABLE = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_LEAST_WORK = 2**22  # multiply-adds; below this, setting oneDNN up costs more than it saves


def is_eager_cpu(x: Tensor) -> bool:
    """Whether the CPU's fast paths apply. A compiler or a GPU does better on the plain forms."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (
        _AVAILABLE
        and is_eager_cpu(x)
        and torch.backends.mkldnn.enabled
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * len(weight) >= _LEAST_WORK
        and x.shape[-1] > 3
    ):
        return _OneDnnLinear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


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
        rows, grad_rows = x.flatten(0, -2).contiguous(), grad.flatten(0, -2)
        return (
            _product(grad, weight.contiguous().T) if wants_x else None,
            _weight_gradient(rows, grad_rows) if wants_weight else None,
            grad_rows.sum(0) if wants_bias else None,
        )


def _weight_gradient(rows: Tensor, grad_rows: Tensor) -> Tensor:
    # oneDNN copies a transposed first argument, so let that be the narrower one.
    if rows.shape[1] < grad_rows.shape[1]:
        return _product(rows.T, grad_rows.T).T.contiguous()
    return _product(grad_rows.T, rows.T)
