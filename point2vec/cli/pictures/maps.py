"""Embeddings laid out on a plane, in coloured groups."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from point2vec.cli.pictures.panels import label_colours, thinned_rows
from point2vec.utils.display import waiting

MOST_FOR_TSNE, MOST_GROUPS = 5000, 119
_FEWEST_FOR_TSNE = 16
_COMPONENTS = 50  # the rest is mostly noise
_NEIGHBOURS = 10


@dataclass
class Group:
    name: str
    colour: np.ndarray  # uint8 (3,)
    positions: np.ndarray  # (members, 2)
    members: list[str]


@dataclass
class EmbeddingMap:
    title: str
    groups: list[Group]


def lay_out(embeddings: np.ndarray, names: Sequence[str], groups: Sequence[str]) -> EmbeddingMap:
    method, positions = _flatten(np.asarray(embeddings))
    rows_of = _rows_by_group(groups)
    colours = label_colours(np.arange(len(rows_of)))
    return EmbeddingMap(
        f"{method} of {len(names):,} embedding{'s' * (len(names) != 1)}",
        [
            Group(group, colour, positions[rows], [names[row] for row in rows])
            for (group, rows), colour in zip(rows_of.items(), colours, strict=True)
        ],
    )


def _rows_by_group(groups: Sequence[str]) -> dict[str, list[int]]:
    """The smallest groups are merged if a legend could not hold them all."""
    sizes = Counter(groups)
    rows_of: dict[str, list[int]] = {
        group: [] for group in sorted(dict(sizes.most_common(MOST_GROUPS)))
    }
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
    components = _principal_components(embeddings, embeddings[sampled].astype(np.float64))
    if len(np.unique(embeddings[sampled], axis=0)) < _FEWEST_FOR_TSNE:
        return "PCA", components[:, :2]
    tsne = TSNE(perplexity=min(30, len(sampled) / 4), random_state=0)
    with waiting("Laying out the map"):
        of_sample = tsne.fit_transform(components[sampled])
    search = NearestNeighbors(n_neighbors=_NEIGHBOURS, algorithm="brute").fit(components[sampled])
    positions = np.median(of_sample[search.kneighbors(components, return_distance=False)], axis=1)
    positions[sampled] = of_sample
    return "t-SNE", positions


def _principal_components(embeddings: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """At least two columns, along the sample's main axes."""
    mean = sample.mean(axis=0)
    axes = np.linalg.svd(sample - mean, full_matrices=False).Vh[:_COMPONENTS].T
    pieces = np.array_split(embeddings, len(embeddings) // len(sample))
    components = np.concatenate([(piece - mean) @ axes for piece in pieces])
    return np.pad(components, [(0, 0), (0, max(0, 2 - axes.shape[1]))])
