"""Compiling a CPU kernel with numba, and dividing its work between threads."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numba
import torch
from numba.core import event
from numba.core.compiler_lock import global_compiler_lock

from point2vec.utils.errors import warn

# No fast-math: fused or reordered arithmetic would break near-ties unlike the plain version.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
# A millisecond or two. Less is not worth a second thread, as torch's threads may still be spinning.
DISTANCES_WORTH_A_PART = 2**21
PARTS_PER_THREAD = 4  # so that the other threads make up for one that starts late

if hasattr(os, "register_at_fork"):
    # A worker forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


class _Notice(event.Listener):
    """Explains the wait. numba sends no event for a kernel that it finds in its cache."""

    is_given = False

    def on_start(self, compiling: event.Event) -> None:
        module = compiling.data["dispatcher"].py_func.__module__
        if not self.is_given and module.startswith("point2vec."):
            self.is_given = True
            logging.getLogger(__name__).warning(
                "Compiling CPU kernels. This takes a few seconds, once after installing."
            )

    def on_end(self, compiling: event.Event) -> None:
        pass


event.register("numba:compile", _Notice())


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile on first call, and cache beside the source or else in the user's cache folder."""
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # numba found no folder that it can write to
        warn(
            "The numba kernels cannot be cached, so every run compiles them again. "
            "Set NUMBA_CACHE_DIR to a writable folder."
        )
        return numba.njit(**_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile into the calling kernel.

    Keep a subroutine in its kernel's file, because numba's cache sees no change to any other file.
    """
    options = _OPTIONS.copy()
    options["no_cpython_wrapper"] = True  # wrappers take a quarter of the compile time
    return numba.njit(forceinline=True, **options)(function)


def run_in_parts(
    kernel: Callable[..., None], arguments: tuple[object, ...], items: int, distances_each: int
) -> None:
    """Call `kernel(*arguments, first, stop)` on ranges that together cover `range(items)`.

    `distances_each` is the cost of one item, counted in distances between two points.

    The threads sleep when they have no work. numba's own `parallel=True` is not used: depending on
    the threading layer that it finds, it aborts in forked workers, aborts when two threads call it,
    or keeps a second pool spinning beside torch's.
    """
    threads = torch.get_num_threads()
    worthwhile_parts = items * distances_each // DISTANCES_WORTH_A_PART
    parts = min(items, threads * PARTS_PER_THREAD, worthwhile_parts)
    if threads == 1 or parts <= 1:
        kernel(*arguments, 0, items)
        return

    boundaries = [items * part // parts for part in range(parts + 1)]
    ranges = list(pairwise(boundaries))
    remaining = iter(ranges)  # a list's iterator hands each range to exactly one thread

    def work() -> None:
        for first, stop in remaining:
            kernel(*arguments, first, stop)

    pool = _pool(os.getpid())
    futures = []
    with suppress(RuntimeError):  # the pool closes when the main thread ends; others may go on
        for _ in range(min(threads, parts) - 1):
            futures.append(pool.submit(work))
    work()
    for future in futures:
        if not future.cancel():  # a thread that has not started has nothing left to do
            future.result()


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """A pool for each process, because threads do not survive a fork. They start on demand."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="point2vec-ops")
