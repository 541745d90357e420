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
        self._mean, spread = embeddings.mean(0), embeddings.std(0)
        # The floor keeps a feature that hardly varies from counting as much as the others.
        spread = np.maximum(spread, max(0.1 * spread.mean(), 1e-3 * np.abs(embeddings).mean()))
        self._spread = spread * (2 * embeddings.shape[1]) ** 0.5
        self._index = NearestNeighbors(algorithm="brute").fit(self._scaled(embeddings))

    def _scaled(self, embeddings: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(embeddings).all()
        require(is_finite, "Embeddings are not finite. Try an earlier checkpoint.")
        return (embeddings - self._mean) / self._spread

    def nearest(self, queries: np.ndarray, count: int) -> Neighbours:
        return self._search(self._scaled(queries), min(count, self._index.n_samples_fit_))

    def nearest_others(self) -> Neighbours:
        return self._search(None, min(NEIGHBOURS, self._index.n_samples_fit_ - 1))

    def _search(self, queries: np.ndarray | None, count: int) -> Neighbours:
        with waiting("Searching"):
            distances, rows = self._index.kneighbors(queries, count)
        return distances.round(6), rows  # so that a copy is at exactly 0


def close_pairs(distances: np.ndarray, rows: np.ndarray, within: float) -> list[Pair]:
    """Each pair once, the closest first."""
    pairs = {}
    for row, place in np.argwhere(distances <= within).tolist():
        other = int(rows[row, place])
        pairs[min(row, other), max(row, other)] = float(distances[row, place])
    return sorted((distance, *pair) for pair, distance in pairs.items())
