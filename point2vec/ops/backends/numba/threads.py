"""Share a kernel's work between threads that sleep when they have none.

numba's own `parallel=True` is not used. Depending on the threading layer that it finds, it aborts
in forked workers, aborts when two threads call it, or keeps a second pool spinning beside torch's.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise

import torch

# A millisecond or two. Less is not worth sharing, as torch's threads may still be spinning.
DISTANCES_WORTH_A_PART = 2**21
PARTS_PER_THREAD = 4  # so that the others make up for a thread that starts late


def run_in_parts(
    kernel: Callable[..., None], arguments: tuple[object, ...], items: int, distances_each: int
) -> None:
    """Call `kernel(*arguments, first, stop)` on ranges that together cover `range(items)`."""
    threads = torch.get_num_threads()
    parts = min(items, threads * PARTS_PER_THREAD, items * distances_each // DISTANCES_WORTH_A_PART)
    if threads == 1 or parts <= 1:
        kernel(*arguments, 0, items)
        return

    # A list's iterator hands each range to exactly one thread.
    ranges = iter(list(pairwise(items * part // parts for part in range(parts + 1))))

    def work() -> None:
        for first, stop in ranges:
            kernel(*arguments, first, stop)

    helpers = []
    with suppress(RuntimeError):  # the pool closes when the main thread ends; others may go on
        for _ in range(min(threads, parts) - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():  # one that has not started has nothing left to do
            helper.result()


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, because threads do not survive a fork. They start on demand."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="point2vec-ops")
