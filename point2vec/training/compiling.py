"""torch.compile, set up for a training step."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(forward: Callable[..., Any], cuda_graphs: bool = False) -> Callable[..., Any]:
    from torch._functorch import config  # slow to import

    # Lightning leaves autocast before the backward pass; the compiler would assume otherwise.
    settings: Any = config
    settings.backward_pass_autocast = "off"
    # The step is one graph, except that torch's SyncBatchNorm in a head breaks it.
    return torch.compile(forward, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)
