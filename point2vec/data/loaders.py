"""Which clouds each rank gets at each step, and the loader that fetches them.

The samplers yield lists of indices. They are DistributedSamplers so that Lightning does not divide
their work once more, and SequentialSamplers where it would otherwise replace them to overfit.
"""

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from point2vec.data.batches import Batch, Split
from point2vec.utils.cpu import cpus_per_process

_WORKERS_TO_COPY = 4  # enough where a batch is one copy from a memory map
_MOST_WORKERS = 32  # each holds two batches in shared memory


@dataclass
class TrainingSampler(DistributedSampler[list[int]]):
    """Cuts each shuffled epoch into global batches, and those into the ranks' parts.

    The order follows from the seed and the optimizer step alone. So a resumed run continues
    where it stopped, and every step sees the same clouds on any number of devices.
    """

    length: int
    batch_size: int
    batches: int  # an epoch, on each rank
    accumulation: int
    rank: int
    world_size: int
    seed: int
    position: Callable[[], tuple[int, int]]  # the epoch, and the optimizer step within it
    is_endless: bool = False  # each epoch has items of its own, which are numbered on
    labels: np.ndarray | None = None  # given if every class is to come equally often

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        epoch, step = self.position()
        order = self.order_of(epoch)
        for batch in range(step * self.accumulation, len(self)):
            start = (batch * self.world_size + self.rank) * self.batch_size
            yield order[start : start + self.batch_size].tolist()

    def order_of(self, epoch: int) -> np.ndarray:
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(self.length)
        if self.labels is not None:
            order = random.permutation(_balanced(order, self.labels))
        if self.is_endless:
            order += epoch * self.length
        return order


class OverfittingSampler(TrainingSampler, SequentialSampler):  # type: ignore[misc]
    """Every epoch has the first one's batches, for `trainer.overfit_batches`."""

    def order_of(self, epoch: int) -> np.ndarray:
        return super().order_of(0)


def _balanced(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As many clouds again. A rare class repeats its clouds, and a common one leaves some out."""
    classes = np.unique(labels)
    count = math.ceil(len(order) / len(classes))
    members = [order[labels[order] == label] for label in classes]
    return np.concatenate([np.resize(indices, count) for indices in members])


@dataclass
class EvaluationSampler(DistributedSampler[list[int]], SequentialSampler):
    batches: list[list[int]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def evaluation_batches(length: int, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """Deal out the same batches whatever the number of ranks, so that each cloud counts once.

    A rank that comes up short gets an empty batch, and so stays in step with the others.
    """
    indices = list(range(length))
    batches = [indices[start : start + batch_size] for start in range(0, length, batch_size)]
    while len(batches) % world_size:
        batches.append([])
    return batches[rank::world_size]


def default_workers(split: Split, devices: int) -> int:
    """For one of a machine's GPUs. An endless split computes its items, such as crops of scenes."""
    cores = cpus_per_process(devices)
    workers = min(cores, _WORKERS_TO_COPY)
    if not split.is_endless:
        return workers
    spare_cores = min(cores - 1, _MOST_WORKERS)  # one core launches the kernels
    return max(workers, spare_cores)


def make_loader(
    batches: Dataset[Any], sampler: Iterable[list[int]], workers: int = 0, pinned: bool = False
) -> DataLoader[Batch]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=_obey_parent_only,
        pin_memory=pinned,
        # Not Python 3.14's default: a scheduler's signal would kill the fork server, and torch
        # ends every worker whose parent has gone.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )


def stop_workers(loader: DataLoader[Batch]) -> None:
    """Left to the garbage collector, persistent workers linger, and then take 5 seconds each."""
    shut_down = getattr(loader._iterator, "_shutdown_workers", None)
    if shut_down is not None:
        shut_down()
    loader._iterator = None


def _unchanged(batch: Any) -> Batch:
    return batch


def _obey_parent_only(_worker: int) -> None:
    """Schedulers and Ctrl-C signal every process, but training needs its workers until it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    parent = os.getppid()

    def exit_when_parent_asks() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=exit_when_parent_asks, daemon=True).start()
