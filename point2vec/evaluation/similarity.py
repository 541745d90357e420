"""Which shapes are alike, by the distance between their standardised embeddings."""

from typing import NamedTuple

import numpy as np
import torch

from point2vec.utils.display import progress

_DISTANCES_AT_ONCE = 2**25
NEIGHBOURS = 5  # by which a shape is odd, and among which its duplicates are looked for


class Neighbours(NamedTuple):
    distances: np.ndarray  # (queries, k), nearest first
    rows: np.ndarray  # (queries, k)


class ShapeIndex:
    """Distances are scaled so that two unrelated shapes of the collection are about 1 apart."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self._mean, spread = embeddings.mean(0), embeddings.std(0)
        # The floor keeps a feature that hardly varies from counting as much as the others.
        spread = np.maximum(spread, max(0.1 * spread.mean(), 1e-3 * np.abs(embeddings).mean()))
        self._spread = spread * (2 * embeddings.shape[1]) ** 0.5
        self._points = self._scaled(embeddings)

    def _scaled(self, embeddings: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((embeddings - self._mean) / self._spread)

    def nearest(self, queries: np.ndarray, count: int) -> Neighbours:
        return self._search(self._scaled(queries), min(count, len(self._points)), is_own=False)

    def nearest_others(self) -> Neighbours:
        return self._search(self._points, min(NEIGHBOURS, len(self._points) - 1), is_own=True)

    def _search(self, queries: torch.Tensor, count: int, is_own: bool) -> Neighbours:
        points, step = self._points, max(1, _DISTANCES_AT_ONCE // len(self._points))
        squares = points.square().sum(1)
        found = Neighbours(*(np.empty((len(queries), count), kind) for kind in (np.float32, int)))
        for first in progress(range(0, len(queries), step), "Searching"):
            some = queries[first : first + step]
            order = torch.addmm(squares, some, points.T, alpha=-2)
            if is_own:
                order.diagonal(first).fill_(torch.inf)
            rows = order.topk(count, largest=False).indices
            distances, places = (points[rows] - some[:, None]).norm(dim=2).sort(stable=True)
            found.distances[first : first + step] = distances  # exact, also near zero
            found.rows[first : first + step] = rows.gather(1, places)
        return found


def close_pairs(others: Neighbours, within: float) -> list[tuple[float, int, int]]:
    """Each pair once, the closest first."""
    pairs = {}
    for row, place in np.argwhere(others.distances <= within).tolist():
        other = int(others.rows[row, place])
        pairs[min(row, other), max(row, other)] = float(others.distances[row, place])
    return sorted((distance, *pair) for pair, distance in pairs.items())
