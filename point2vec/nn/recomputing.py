"""Saves a CPU's memory: what is cheap to compute is computed again for the backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from point2vec.nn.linear import is_eager_cpu

_FEWEST_VALUES = 2**20  # below this, the memory is not worth the time


def without_keeping(
    cheap: Callable[[Tensor], Tensor], x: Tensor, layer: Callable[[Tensor], Tensor]
) -> Tensor:
    """`layer(cheap(x))`, for a deterministic `cheap` whose own gradient needs `x` anyway."""
    between = cheap(x)
    if not (between.requires_grad and is_eager_cpu(x) and x.numel() >= _FEWEST_VALUES):
        return layer(between)
    address, shape, version = between.data_ptr(), between.shape, between._version
    source = x.detach()

    def pack(saved: Tensor) -> Tensor | torch.Size:
        is_between = saved.data_ptr() == address and saved.numel() == shape.numel()
        unchanged = saved._version == version and saved.is_contiguous()
        return saved.shape if is_between and unchanged else saved.detach()

    def unpack(packed: Tensor | torch.Size) -> Tensor:
        return packed if isinstance(packed, Tensor) else cheap(source).view(packed)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        return layer(between)
