"""Embeddings laid out on a plane, in coloured groups."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from point2vec.cli.pictures.panels import principal_axes, thinned_rows
from point2vec.utils.display import waiting

MOST_FOR_TSNE = 5000
MOST_GROUPS = 119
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
    noun = "embedding" if len(names) == 1 else "embeddings"
    title = f"{method} of {len(names):,} {noun}"
    return EmbeddingMap(title, positions, names, _rows_by_group(groups))


def _rows_by_group(groups: list[str]) -> dict[str, list[int]]:
    """The smallest groups are merged if a legend could not hold them all."""
    sizes = Counter(groups)
    largest = sorted(group for group, _ in sizes.most_common(MOST_GROUPS))
    rows: dict[str, list[int]] = {group: [] for group in largest}
    merged_group = f"{len(sizes) - MOST_GROUPS:,} more"
    for row, group in enumerate(groups):
        if group not in rows:
            group = merged_group
        rows.setdefault(group, []).append(row)
    return rows


def _flatten(embeddings: np.ndarray) -> tuple[str, np.ndarray]:
    """The name of the method, and positions (B, 2).

    t-SNE would take hours on a large set. It lays out a sample, and each other embedding goes to
    the median position of its nearest neighbours in the sample.
    """
    from sklearn.manifold import TSNE  # slow to import
    from sklearn.neighbors import NearestNeighbors

    rows = thinned_rows(len(embeddings), MOST_FOR_TSNE)
    axes = principal_axes(embeddings[rows], _COMPONENTS)
    components = embeddings @ axes
    distinct = len(np.unique(embeddings[rows], axis=0))
    if distinct < _FEWEST_FOR_TSNE:
        return "PCA", components[:, :2]
    sample = components[rows]
    perplexity = min(30, len(sample) / 4)
    tsne = TSNE(perplexity=perplexity, random_state=0)
    with waiting("Laying out the map"):
        sample_positions = tsne.fit_transform(sample)
    search = NearestNeighbors(n_neighbors=_NEIGHBOURS, algorithm="brute")
    search.fit(sample)
    neighbours = search.kneighbors(components, return_distance=False)
    positions = np.median(sample_positions[neighbours], axis=1)
    positions[rows] = sample_positions
    return "t-SNE", positions
