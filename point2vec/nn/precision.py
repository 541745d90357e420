"""Mixed precision: what must stay in float32, and casting many weights at once."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

_casts: ContextVar[dict[int, Tensor]] = ContextVar("casts")  # by the id of the weight


def at_least_float32(x: Tensor) -> Tensor:
    """For moments: a sum of squares over a batch's points is far beyond float16's 65,504."""
    return x if x.dtype == torch.float64 else x.float()


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if is_autocast(x.device) else nullcontext()


def is_autocast(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def cast_together(
    model: nn.Module, kind: type[nn.Module], device: torch.device
) -> AbstractContextManager[None]:
    """Make the casts that autocast would make for the layers of this kind, in one operator.

    Autocast launches a kernel for every weight and bias, and another for its gradient. That is a
    fifth of a step's launches. Inside this context, `cast_of` gives the copies.
    """
    if torch.compiler.is_compiling() or not is_autocast(device):  # a compiler fuses its casts
        return nullcontext()
    layers = [layer for layer in model.modules() if type(layer) is kind]
    weights = [w for layer in layers for w in layer.parameters(False) if w.dtype == torch.float32]
    dtype = torch.get_autocast_dtype(device.type)
    casts: dict[int, Tensor] = {}
    for learns in (False, True):  # apart, or frozen weights would have their gradients computed
        if group := [weight for weight in weights if weight.requires_grad == learns]:
            casts.update(zip(map(id, group), _CastAll.apply(dtype, *group), strict=True))
    return _offering(casts)


def cast_of(weight: Tensor) -> Tensor:
    return weight if torch.compiler.is_compiling() else _casts.get({}).get(id(weight), weight)


@contextmanager
def _offering(casts: dict[int, Tensor]) -> Iterator[None]:
    token = _casts.set(casts)
    try:
        yield
    finally:
        _casts.reset(token)


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        return _cast_all(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_cast_all(grads, torch.float32)


def _cast_all(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    sizes = [tensor.numel() for tensor in tensors]
    pieces = tensors[0].new_empty(sum(sizes), dtype=dtype).split(sizes)
    copies = [
        x if like.ndim == 1 else x.view_as(like) for x, like in zip(pieces, tensors, strict=True)
    ]
    torch._foreach_copy_(copies, tensors)
    return tuple(copies)
