"""How many operators a full-size step dispatches. On a GPU the host pays for each of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import point2vec
from measuring.bare_step import make_step
from measuring.figures import Figure
from measuring.workload import Workload

MOST_OPERATORS = 1250


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_view = func.is_view or func is torch.ops.aten._unsafe_view.default
        if not is_view and func.namespace not in ("prim", "profiler"):
            self.counts[str(func.overloadpacket)] += 1
        return func(*args, **kwargs or {})


def count_operators(step: Callable[[], None]) -> Counter[str]:
    """By name, leaving out views, which launch nothing."""
    step()  # the first one also makes the optimizer's state
    with _Counting() as counting:
        step()
    return counting.counts


def operators_as_on_a_gpu() -> Counter[str]:
    """Fake tensors take none of the CPU's own paths, and autocast works on them."""
    # With dropout, a CPU splits attention into many operators where a GPU has one.
    overrides = {"model.encoder.attention_dropout": 0.0}
    with torch.device("meta"):
        task = point2vec.Pretrain.from_config("pretrain", overrides=overrides)
    with FakeTensorMode():
        for module in task.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: _fake(x) for name, x in tensors.items() if x is not None})
        return count_operators(make_step(task, torch.empty(2, 1024, 3), torch.bfloat16))


def _fake(tensor: torch.Tensor) -> Any:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
    is_weight = isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter(fake, tensor.requires_grad) if is_weight else fake


def measure(workload: Workload) -> Iterator[Figure]:
    if workload.on_cpu:
        name, counts = "operators a step, on a GPU's path", operators_as_on_a_gpu()
    else:
        task = point2vec.Pretrain.from_config("pretrain").to(workload.device)
        step = make_step(task, workload.clouds.to(workload.device), torch.bfloat16)
        name, counts = "operators a step", count_operators(step)
    yield Figure(name, counts.total(), at_most=MOST_OPERATORS)
