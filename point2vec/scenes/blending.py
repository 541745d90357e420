"""Runs a tile's crops in threads, and averages their outputs for each point, in bounded memory."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Self

import numpy as np

from point2vec.scenes.covering import Spot
from point2vec.scenes.crops import Crop, Queries
from point2vec.scenes.threads import in_threads
from point2vec.utils.display import progress
from point2vec.utils.errors import UserError

Predictor = Callable[[Queries], np.ndarray]  # the outputs (Q, C) for any of one crop's points
Prediction = tuple[Queries, np.ndarray]
Recorder = Callable[[Queries, np.ndarray], None]
POINTS_AT_ONCE = 65_536
_BYTES_AT_ONCE = 1 << 24


class Averages:
    """Weighted means (N, C), which lie in a temporary file."""

    def __init__(self, length: int, width: int) -> None:
        self.length = length
        self.width = width
        self._file = tempfile.TemporaryFile(prefix="point2vec-")  # noqa: SIM115
        size = 4 * length * (width + 1)  # the last column sums the weights
        try:  # fill the file at once, since a full disk under a mapped file ends the process
            for start in range(0, size, _BYTES_AT_ONCE):
                byte_count = min(_BYTES_AT_ONCE, size - start)
                self._file.write(bytes(byte_count))
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"The temporary folder cannot take {size:,} bytes ({error.strerror}). Set TMPDIR."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, queries: Queries, values: np.ndarray) -> None:
        weights = queries.weights[:, None]
        terms = np.hstack([values * weights, weights])
        self._sums()[queries.rows] += terms

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        sums = self._sums()[rows]
        weighted_values = sums[:, :-1]
        weights = sums[:, -1:]
        with np.errstate(invalid="ignore"):  # a row that no crop has reached gives NaN
            return weighted_values / weights

    def runs(self) -> Iterator[tuple[slice, np.ndarray]]:
        """All the means, as runs of consecutive rows."""
        for start in range(0, self.length, POINTS_AT_ONCE):
            end = min(start + POINTS_AT_ONCE, self.length)
            rows = slice(start, end)
            yield rows, self[rows]

    def _sums(self) -> np.ndarray:
        """Map the file anew each time, so that its pages do not pile up in memory."""
        mapping = mmap.mmap(self._file.fileno(), 0)
        sums = np.frombuffer(mapping, np.float32)
        return sums.reshape(self.length, -1)


def blend(
    spots: list[Spot],
    run_crops: Callable[[list[Spot]], Iterable[tuple[Crop, Predictor]]],
    record: Recorder,
    name: str,
    crops_at_once: int,
    max_threads: int | None = None,
) -> None:
    """Record the outputs of the crops at all spots.

    `run_crops` cuts a batch of crops and runs the network on them. Blocks share no point, so each
    thread records its own. Discs overlap, and are recorded in order, so that their sums repeat.
    """

    def predict_batch(batch: list[Spot]) -> Iterable[Prediction]:
        waiting: list[Iterable[Prediction]] = []
        for spot, (crop, predictor) in zip(batch, run_crops(batch), strict=True):
            predictions = _predictions(crop, predictor)
            if spot.is_block:
                record_all(predictions)
            elif crop.size > POINTS_AT_ONCE:  # too many to wait in memory
                waiting.append(predictions)
            else:
                waiting.append(list(predictions))
        return chain.from_iterable(waiting)

    def record_all(predictions: Iterable[Prediction]) -> None:
        for queries, values in predictions:
            record(queries, values)

    batches = []
    for start in range(0, len(spots), crops_at_once):
        batches.append(spots[start : start + crops_at_once])
    results = in_threads(predict_batch, progress(batches, name), max_threads)
    with closing(results):
        for predictions in results:
            record_all(predictions)


def _predictions(crop: Crop, predictor: Predictor) -> Iterator[Prediction]:
    """Lazily and in pieces, since a crop of a dense scan may hold millions of points."""
    size = crop.size
    for start in range(0, size, POINTS_AT_ONCE):
        end = min(start + POINTS_AT_ONCE, size)
        queries = crop.queries(np.arange(start, end))
        yield queries, predictor(queries)
