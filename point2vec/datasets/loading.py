"""Data loaders whose workers leave stopping to the training process."""

import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader, Dataset

from point2vec.datasets.batch import Batch


def make_loader(
    batches: Dataset[Any],
    sampler: Iterable[list[int]],
    workers: int = 0,
    pinned: bool = False,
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
    if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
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
