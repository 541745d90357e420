"""Runs a model over a tile's overlapping crops, and averages their results without seams.

A crop's weight falls to nothing at its rim. Crops run from south to north, which is also the order
of the tile's points, so only a band of the tile has sums in memory.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from point2vec.progress import progress
from point2vec.scenes import crops, grid
from point2vec.scenes.covering import Spot, cover
from point2vec.scenes.crops import Crop
from point2vec.scenes.tile import Tile

OVERLAP = 2.5
T = TypeVar("T")
R = TypeVar("R")
Compute = Callable[[Tile, list[Crop]], Iterable[np.ndarray]]  # (Q, C) for each crop's asked points


def blend(
    tile: Tile, count: int, compute: Compute, crops_at_once: int, most_threads: int | None = None
) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of the tile's points in its own order, each with its values (n, C)."""
    runs = _blend(tile, count, compute, crops_at_once, most_threads)
    tile.readers.add(runs)
    return runs


def _blend(
    tile: Tile, count: int, compute: Compute, crops_at_once: int, most_threads: int | None
) -> Generator[tuple[slice, np.ndarray], None, None]:
    def work(spots: list[Spot]) -> list[tuple[Crop, np.ndarray]]:
        cut = [crops.cut(tile, spot.centre, count, spot.covering) for spot in spots]
        return list(zip(cut, compute(tile, cut), strict=True))

    spots = cover(tile, count, OVERLAP)
    groups = [spots[first : first + crops_at_once] for first in range(0, len(spots), crops_at_once)]
    start, sums = 0, np.zeros((0, 1), np.float32)  # the last column sums the weights
    for results in _in_threads(work, progress(groups, tile.name), most_threads):
        for crop, values in results:
            if (end := crop.asked.max() + 1) > start + len(sums):
                done = _first_point_in_reach(tile, crop.centre, count)
                finished, rest = np.split(sums, [done - start])
                yield from _averages(start, finished)
                length = min(2 * (end - done), tile.point_count - done)
                start, sums = done, np.zeros((length, values.shape[1] + 1), np.float32)
                sums[: len(rest)] = rest
            sums[crop.asked - start] += np.c_[values * crop.weights[:, None], crop.weights]
    yield from _averages(start, sums)


def _averages(start: int, sums: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    if len(sums):
        yield slice(start, start + len(sums)), sums[:, :-1] / sums[:, -1:]


def _first_point_in_reach(tile: Tile, centre: np.ndarray, count: int) -> int:
    """No crop at or north of `centre` holds an earlier point."""
    row = grid.cell_of(centre - crops.reach(tile, count), tile.voxel_size)[1] - 3
    cell = tile.array("cell_keys").searchsorted(grid.key_of(-grid.MOST_CELLS, row))
    return int(tile.array("voxel_starts")[tile.array("cell_starts")[cell]])


def _in_threads(work: Callable[[T], R], items: Iterable[T], most: int | None) -> Iterator[R]:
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
