"""Embeddings laid out on a plane, in coloured groups."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from point2vec.inference.pictures.colours import label_colours

_FEWEST_FOR_TSNE = 16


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
    method, positions = _flatten(np.asarray(embeddings, np.float64))
    rows_of: dict[str, list[int]] = {group: [] for group in sorted(set(groups))}
    for row, group in enumerate(groups):
        rows_of[group].append(row)
    colours = label_colours(np.arange(len(rows_of)))
    return EmbeddingMap(
        f"{method} of {len(names):,} embedding{'s' * (len(names) != 1)}",
        [
            Group(group, colour, positions[rows], [names[row] for row in rows])
            for (group, rows), colour in zip(rows_of.items(), colours, strict=True)
        ],
    )


def _flatten(embeddings: np.ndarray) -> tuple[str, np.ndarray]:
    """The name of the method, and positions (B, 2)."""
    centred = embeddings - embeddings.mean(axis=0)
    left, strengths, _ = np.linalg.svd(centred, full_matrices=False)
    components = np.pad(left * strengths, [(0, 0), (0, 1)])  # at least two columns
    if len(np.unique(embeddings, axis=0)) < _FEWEST_FOR_TSNE:
        return "PCA", components[:, :2]

    from sklearn.manifold import TSNE  # slow to import

    tsne = TSNE(perplexity=min(30, len(embeddings) / 4), random_state=0)
    return "t-SNE", tsne.fit_transform(components[:, :50])  # the rest is mostly noise
