"""A training step under torch.compile, and replayed as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def compiled(forward: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    """Compile a training step `forward(module, *inputs)`."""
    from torch._functorch import config  # slow to import

    # Lightning leaves autocast before the backward pass; the compiler would assume otherwise.
    settings: Any = config
    settings.backward_pass_autocast = "off"
    # The step traces as one graph. DDP cuts that at its buckets, and SyncBatchNorm may break it.
    if not cuda_graphs:
        return torch.compile(forward, dynamic=False)
    return _replayable(torch.compile(forward, dynamic=False, mode="reduce-overhead"))


def _replayable(forward: Callable[..., Any]) -> Callable[..., Any]:
    """A replay overwrites the last one's memory, so move out of it whatever must live longer."""

    def step(module: nn.Module, *inputs: Any) -> Any:
        _copy_gradients(module)  # they outlive a call when they accumulate
        torch.compiler.cudagraph_mark_step_begin()
        outputs = forward(module, *inputs)
        return tree_map_only(Tensor, Tensor.clone, outputs)

    return step


def _copy_gradients(module: nn.Module) -> None:
    gradients = {weight: weight.grad for weight in module.parameters() if weight.grad is not None}
    if not gradients:
        return
    copies = torch._foreach_mul(list(gradients.values()), 1)  # all in a few kernels
    for weight, copy in zip(gradients, copies, strict=True):
        weight.grad = copy
