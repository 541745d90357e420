"""Which shapes are alike, by the distance between their standardised embeddings."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from point2vec.utils.display import waiting
from point2vec.utils.errors import require

NEIGHBOURS = 5  # by which a shape is odd, and among which its duplicates are looked for
Neighbours = tuple[np.ndarray, np.ndarray]  # distances and rows, both (queries, k), nearest first
Pair = tuple[float, int, int]  # a distance and two rows


class ShapeIndex:
    """Distances are scaled so that two unrelated shapes of the collection are about 1 apart."""

    def __init__(self, embeddings: np.ndarray) -> None:
        width = embeddings.shape[1]
        spread = embeddings.std(0)
        magnitude = np.abs(embeddings).mean()
        # The floor keeps a feature that hardly varies from counting as much as the others.
        floor = max(0.1 * spread.mean(), 1e-3 * magnitude)
        unrelated_distance = (2 * width) ** 0.5  # between two standardised embeddings
        self._mean = embeddings.mean(0)
        self._spread = np.maximum(spread, floor) * unrelated_distance
        self._count = len(embeddings)
        self._index = NearestNeighbors(algorithm="brute")
        self._index.fit(self._scaled(embeddings))

    def _scaled(self, embeddings: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(embeddings).all()
        require(is_finite, "Embeddings are not finite. Try an earlier checkpoint.")
        return (embeddings - self._mean) / self._spread

    def nearest(self, queries: np.ndarray, count: int) -> Neighbours:
        count = min(count, self._count)
        return self._search(self._scaled(queries), count)

    def nearest_others(self) -> Neighbours:
        """The neighbours of each shape of the collection, without the shape itself."""
        count = min(NEIGHBOURS, self._count - 1)
        return self._search(None, count)

    def _search(self, queries: np.ndarray | None, count: int) -> Neighbours:
        with waiting("Searching"):
            distances, rows = self._index.kneighbors(queries, count)
        return distances.round(6), rows  # so that a copy is at exactly 0


def close_pairs(distances: np.ndarray, rows: np.ndarray, within: float) -> list[Pair]:
    """Each pair once, the closest first."""
    is_close = distances <= within
    distance_by_pair = {}
    for row, rank in np.argwhere(is_close).tolist():
        neighbour = int(rows[row, rank])
        first, second = sorted([row, neighbour])
        distance_by_pair[first, second] = float(distances[row, rank])
    pairs = []
    for (first, second), distance in distance_by_pair.items():
        pairs.append((distance, first, second))
    return sorted(pairs)
