"""Fewer kernel launches, which take the host longer than a large GPU takes to run the kernels.

Work that each layer would do for itself is done for a whole transformer at once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# By the identity of the float32 weight.
_cast_weights: ContextVar[dict[int, Tensor] | None] = ContextVar("cast_weights", default=None)


def is_eager_gpu(x: Tensor) -> bool:
    """Whether each operator is a launch of its own. A compiler fuses them by itself."""
    return (
        x.is_cuda
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def draw_drop_scales(rates: Sequence[float], x: Tensor) -> Sequence[Tensor]:
    """For each rate, a factor (B, 1, 1): 0 for a dropped sample of `x`, or else 1 / (1 - rate)."""
    draws = torch.rand(len(rates), len(x), 1, 1, device=x.device)
    rows = draws.unbind()
    # These take the rates as numbers. A tensor of them would have to be copied to the device.
    torch._foreach_sub_(rows, rates)
    draws.ge_(0)
    keep_rates = [1 - rate for rate in rates]
    torch._foreach_div_(rows, keep_rates)
    return draws.to(x.dtype).unbind()


@contextmanager
def cast_together(weights: Sequence[Tensor]) -> Iterator[None]:
    """Cast the weights as autocast would one by one. Within this, `as_cast` gives the copies."""
    dtype = torch.get_autocast_dtype("cuda")
    copies = _Cast.apply(dtype, *weights)
    by_identity = {id(weight): copy for weight, copy in zip(weights, copies, strict=True)}
    token = _cast_weights.set(by_identity)
    try:
        yield
    finally:
        _cast_weights.reset(token)


def as_cast(weight: Any) -> Any:
    """The copy that `cast_together` has made of a weight, or else the weight itself."""
    copies = _cast_weights.get()
    if copies is None or not torch.is_autocast_enabled("cuda"):
        return weight
    return copies.get(id(weight), weight)


class _Cast(torch.autograd.Function):
    """Casts tensors of one dtype with one operator, and their gradients with another."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
        torch._foreach_copy_(copies, tensors)
        frozen = []
        for tensor, copy in zip(tensors, copies, strict=True):
            if not tensor.requires_grad:
                frozen.append(copy)
        ctx.mark_non_differentiable(*frozen)
        ctx.set_materialize_grads(False)  # an unused weight gets no gradient, and so no decay
        ctx.source_dtype = tensors[0].dtype
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [grad for grad in grads if grad is not None]
        if not present:
            return None, *grads
        cast = iter(_Cast.apply(ctx.source_dtype, *present))
        cast_grads = [None if grad is None else next(cast) for grad in grads]
        return None, *cast_grads
