"""DDP's own options that spare a GPU's host hundreds of launches a step."""

import inspect
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_OPTIONS = inspect.signature(DistributedDataParallel).parameters  # which depend on torch's version
_BUFFER_OPTIONS = {"forward_sync_buffers", "broadcast_buffers"}  # the new name and the old


def with_fewer_launches(chosen: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """The arguments for DDP. Those that the user has `chosen` hold."""
    # The optimizer reads the gradients from the buckets, so they need not be copied back.
    defaults = {"gradient_as_bucket_view": True}
    if "batched_grad_copy" in _OPTIONS:  # and they get there with two kernels for each bucket
        defaults["batched_grad_copy"] = True
    if _BUFFER_OPTIONS.isdisjoint(chosen) and _buffers_stay_equal(model):
        if "forward_sync_buffers" in _OPTIONS:
            defaults["forward_sync_buffers"] = False
        else:
            defaults["broadcast_buffers"] = False
    return defaults | chosen


def _buffers_stay_equal(model: nn.Module) -> bool:
    """Whether they all belong to synchronised BatchNorm. Any other may rely on DDP's broadcast."""
    for module in model.modules():
        buffers = list(module.buffers(recurse=False))
        if buffers and not isinstance(module, nn.SyncBatchNorm):
            return False
    return True
