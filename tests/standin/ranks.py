"""Makes this process rank 0 of four on the stand-in GPU, under the real DDP and Lightning.

The other three ranks are imagined to do exactly the same as this one, so no socket is opened.
"""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.standin.device import activity

WORLD_SIZE = 4
_TORCHRUN = {
    "TORCHELASTIC_RUN_ID": "standin",
    "MASTER_ADDR": "127.0.0.1",  # Lightning asks for these two, and nothing connects to them
    "MASTER_PORT": "0",
    "WORLD_SIZE": str(WORLD_SIZE),
    "LOCAL_WORLD_SIZE": str(WORLD_SIZE),
    "RANK": "0",
    "LOCAL_RANK": "0",
    "GROUP_RANK": "0",
}


def _values(tensor):
    return tensor.on_host if tensor.is_cuda else tensor.detach()


class EqualRanks(dist.ProcessGroup):
    """As "nccl" it refuses tensors of the host. As "gloo" it would wait for those of the GPU."""

    def __init__(self, library, *_):
        super().__init__(0, WORLD_SIZE)
        self.library = library

    def getBackendName(self):
        return self.library

    def allreduce(self, tensors, opts=None):
        self._start("all_reduce", tensors)
        if opts is None or opts.reduceOp == dist.ReduceOp.SUM:
            for tensor in tensors:
                _values(tensor).mul_(WORLD_SIZE)
        return _finished(tensors)

    def allgather(self, outputs, inputs, opts=None):
        self._start("all_gather", [*inputs, *outputs[0]])
        for output in outputs[0]:
            _values(output).copy_(_values(inputs[0]))
        return _finished(outputs[0])

    def all_gather_single(self, output, tensor, opts=None):
        self._start("all_gather", [output, tensor])
        by_rank = _values(output).view(WORLD_SIZE, -1)
        by_rank.copy_(_values(tensor).flatten())
        return _finished([output])

    def broadcast(self, tensors, opts=None):
        self._start("broadcast", tensors)
        return _finished(tensors)

    def barrier(self, opts=None):
        if self.library == "nccl":
            activity.waits["a barrier of NCCL"] += 1
        return _finished([])

    def _start(self, collective, tensors):
        if self.library == "gloo":
            if any(tensor.is_cuda for tensor in tensors):
                activity.waits[f"{collective} over gloo"] += 1
            return
        if any(tensor.is_cpu for tensor in tensors):
            raise RuntimeError("No backend type associated with device type cpu")
        activity.launches[f"nccl.{collective}"] += 1


def _finished(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future)


for _library in ("nccl", "gloo"):
    dist.Backend.register_backend(
        f"standin_{_library}", partial(EqualRanks, _library), devices=["cpu", "cuda"]
    )


def _device_of_pickles(group=None):
    group = group or dist.group.WORLD
    return "cuda" if group.library == "nccl" else "cpu"


@contextmanager
def as_one_of_four():
    """As if torchrun had started this process. Give the Trainer four devices."""
    init_process_group = dist.init_process_group
    new_group = dist.new_group

    def join(backend, **_):
        store = dist.HashStore()
        init_process_group(f"standin_{backend}", store=store, rank=0, world_size=WORLD_SIZE)

    replacements = [
        (dist, "init_process_group", join),
        (dist, "new_group", lambda backend: new_group(backend=f"standin_{backend}")),
        (dist.distributed_c10d, "_get_object_coll_device", _device_of_pickles),
        (dist.Logger, "set_runtime_stats_and_log", lambda _: None),  # it needs CUDA's events
        (torch.cuda, "device_count", lambda: WORLD_SIZE),
    ]
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, _TORCHRUN))
        for owner, name, replacement in replacements:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        try:
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
