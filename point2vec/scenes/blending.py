"""Runs a tile's crops side by side, and averages what they say of each point, in bounded memory."""

import mmap
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Self, TypeVar

import numpy as np
import torch

from point2vec.scenes.crops import Crop, Queries, Spot
from point2vec.utils.display import progress
from point2vec.utils.errors import UserError

T = TypeVar("T")
R = TypeVar("R")
Answer = Callable[[Queries], np.ndarray]  # (Q, C), for any of one crop's points
POINTS_AT_ONCE = 65_536
_BYTES_AT_ONCE = 1 << 24


class Averages:
    """Weighted means (N, C), which lie in a temporary file."""

    def __init__(self, length: int, width: int) -> None:
        self.length, self.width = length, width
        self._file = tempfile.TemporaryFile(prefix="point2vec-")  # noqa: SIM115
        size = 4 * length * (width + 1)  # the last column sums the weights
        try:  # now, since a full disk under a mapped file ends the process
            for first in range(0, size, _BYTES_AT_ONCE):
                self._file.write(bytes(min(_BYTES_AT_ONCE, size - first)))
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"The temporary folder cannot take {size:,} bytes ({error.strerror}). Set TMPDIR."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, rows: np.ndarray, values: np.ndarray, weights: np.ndarray) -> None:
        self._sums()[rows] += np.c_[values * weights[:, None], weights]

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        sums = self._sums()[rows]
        return sums[:, :-1] / sums[:, -1:]

    def runs(self) -> Iterator[tuple[slice, np.ndarray]]:
        for first in range(0, self.length, POINTS_AT_ONCE):
            rows = slice(first, min(first + POINTS_AT_ONCE, self.length))
            yield rows, self[rows]

    def _sums(self) -> np.ndarray:
        """Mapped anew each time, so that the pages do not pile up."""
        sums = np.frombuffer(mmap.mmap(self._file.fileno(), 0), np.float32)
        return sums.reshape(self.length, -1)


def blend(
    spots: list[Spot],
    look: Callable[[list[Spot]], Iterable[tuple[Crop, Answer]]],
    averages: Averages,
    name: str,
    crops_at_once: int,
    most_threads: int | None = None,
) -> None:
    """`look` cuts crops and runs the network. A crop's weight falls to nothing at its rim."""

    def work(some: list[Spot]) -> list[Iterable[tuple[Queries, np.ndarray]]]:
        return [_answered(crop, answer) for crop, answer in look(some)]

    groups = [spots[first : first + crops_at_once] for first in range(0, len(spots), crops_at_once)]
    with closing(_in_threads(work, progress(groups, name), most_threads)) as results:
        for of_crops in results:
            for asked, values in (piece for pieces in of_crops for piece in pieces):
                averages.add(asked.rows, values, asked.weights)


def _answered(crop: Crop, answer: Answer) -> Iterable[tuple[Queries, np.ndarray]]:
    """A crop of a dense scan may hold millions of points, which wait until they are wanted."""
    firsts = range(0, crop.size, POINTS_AT_ONCE)
    pieces = (crop.asked(np.arange(x, min(x + POINTS_AT_ONCE, crop.size))) for x in firsts)
    answers = ((asked, answer(asked)) for asked in pieces)
    return answers if len(firsts) > 1 else list(answers)


def _in_threads(
    work: Callable[[T], R], items: Iterable[T], most: int | None
) -> Generator[R, None, None]:
    """Each core takes whole items. That is faster than all of them sharing each operation."""
    cores = torch.get_num_threads()
    threads = min(cores, most or cores)
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)  # which is also the number that new threads start with
