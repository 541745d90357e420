"""Works through the crops or the bands of a tile on several cores."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")


def in_threads(
    work: Callable[[T], R], items: Iterable[T], max_threads: int | None, backlog: int | None = None
) -> Generator[R, None, None]:
    """Each core takes whole items. That is faster than all of them sharing each operation.

    The results keep the items' order. `backlog` bounds how many wait in memory for their turn.
    """
    cores = torch.get_num_threads()
    threads = min(cores, max_threads or cores)
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > (backlog or 2 * threads):
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # which is also the number that new threads start with
