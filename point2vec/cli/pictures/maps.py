"""Embeddings laid out on a plane, in coloured groups."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from point2vec.cli.pictures.panels import principal_axes, thinned_rows
from point2vec.utils.display import waiting

MOST_FOR_TSNE, MOST_GROUPS = 5000, 119
_FEWEST_FOR_TSNE = 16
_COMPONENTS = 50  # the rest is mostly noise
_NEIGHBOURS = 10


class EmbeddingMap(NamedTuple):
    title: str
    positions: np.ndarray  # (B, 2)
    names: list[str]
    groups: dict[str, list[int]]  # the rows of each


def lay_out(embeddings: np.ndarray, names: list[str], groups: list[str]) -> EmbeddingMap:
    method, positions = _flatten(embeddings)
    title = f"{method} of {len(names):,} embedding{'s' * (len(names) != 1)}"
    return EmbeddingMap(title, positions, names, _rows_by_group(groups))


def _rows_by_group(groups: list[str]) -> dict[str, list[int]]:
    """The smallest groups are merged if a legend could not hold them all."""
    sizes = Counter(groups)
    largest = sorted(group for group, _ in sizes.most_common(MOST_GROUPS))
    rows_of: dict[str, list[int]] = {group: [] for group in largest}
    rest = f"{len(sizes) - MOST_GROUPS:,} more"
    for row, group in enumerate(groups):
        rows_of.setdefault(group if group in rows_of else rest, []).append(row)
    return rows_of


def _flatten(embeddings: np.ndarray) -> tuple[str, np.ndarray]:
    """The name of the method, and positions (B, 2).

    t-SNE would take hours on a large set. It lays out a sample, and each other embedding goes to
    the median position of its nearest neighbours in the sample.
    """
    from sklearn.manifold import TSNE  # slow to import
    from sklearn.neighbors import NearestNeighbors

    sampled = thinned_rows(len(embeddings), MOST_FOR_TSNE)
    components = embeddings @ principal_axes(embeddings[sampled], _COMPONENTS)
    if len(np.unique(embeddings[sampled], axis=0)) < _FEWEST_FOR_TSNE:
        return "PCA", components[:, :2]
    tsne = TSNE(perplexity=min(30, len(sampled) / 4), random_state=0)
    with waiting("Laying out the map"):
        of_sample = tsne.fit_transform(components[sampled])
    search = NearestNeighbors(n_neighbors=_NEIGHBOURS, algorithm="brute").fit(components[sampled])
    positions = np.median(of_sample[search.kneighbors(components, return_distance=False)], axis=1)
    positions[sampled] = of_sample
    return "t-SNE", positions
