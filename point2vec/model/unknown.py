"""Tells whether an embedding is unlike those of a classifier's training clouds.

It is if its nearest ones are farther away than nearly all of them are from their own (Sun et al.,
2022). Shapeless noise looks like a tree by that measure, so it is also compared with decoys.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEIGHBOURS = 3
_KNOWN = 0.96  # the share of new clouds like the training clouds that is meant to pass
_SIZE_WEIGHT = 0.7  # of the logarithm of the radius, beside a spread of 1 in shape
_LEAST_LIMIT = 0.01  # well above what storing the embeddings in float16 moves them by
_MOST_LOST = 0.005  # the share of the training clouds that may pass for noise
_SIZES = 8  # of the decoys


def decoy_clouds(num_points: int, radii: np.ndarray | None) -> Iterator[np.ndarray]:
    """An encoder that sees sizes needs more of them, over the range of its training `radii`."""
    random = np.random.default_rng(0)
    counts = (8 + num_points * np.array([0.1, 0.25, 0.5, 1, 2, 8])).astype(int)
    least, most = (1.0, 1.0) if radii is None else np.quantile(radii, [0.01, 0.99])
    wanted = np.geomspace(least, most, 1 if radii is None else _SIZES)
    for radius, count in product(wanted, counts):
        for draw in (random.normal, random.normal, random.normal, random.uniform):
            points = draw(size=(count, 3))
            yield points * radius / np.linalg.norm(points - points.mean(0), axis=1).max()


class Unknown(nn.Module):
    """`embeddings` (M, D + S) end with S logarithms of sizes, and `decoys` (K, D) have none."""

    known: Tensor
    decoys: Tensor

    def __init__(self, embeddings: np.ndarray, decoys: np.ndarray) -> None:
        super().__init__()
        self.width = decoys.shape[1]
        distinct = torch.tensor(np.unique(embeddings, axis=0)).float()
        self.count = max(min(NEIGHBOURS, len(distinct) - 1, len(decoys)), 1)
        shapes = F.normalize(distinct[:, : self.width], dim=1)
        self.size_weight = _SIZE_WEIGHT * shapes.var(0, correction=0).sum().sqrt().item()
        self.register_buffer("known", self._placed(distinct), persistent=False)

        itself = 9 * torch.eye(len(distinct))
        to_others = self._nearest(_distances(self.known, self.known) + itself).sort().values
        self.limit = to_others[min(int(_KNOWN * (len(distinct) + 1)), len(distinct) - 1)].item()
        self.limit = max(self.limit, _LEAST_LIMIT)
        tried = F.normalize(torch.tensor(decoys).float(), dim=1)
        self.register_buffer("decoys", tried, persistent=False)
        ratios = self._decoy_ratio(shapes, _distances(shapes, shapes) + itself).sort().values
        self.least_ratio = min(ratios[int(_MOST_LOST * len(ratios))].item(), 1.0)

    def forward(self, embeddings: Tensor) -> Tensor:
        """(B, D + S) -> bool (B,)."""
        placed = self._placed(embeddings.float())
        shapes = placed[:, : self.width]
        ratios = self._decoy_ratio(shapes, _distances(shapes, self.known[:, : self.width]))
        is_far = self._nearest(_distances(placed, self.known)) > self.limit
        return is_far | (ratios < self.least_ratio)

    def _decoy_ratio(self, shapes: Tensor, to_known: Tensor) -> Tensor:
        """Under 1 for a shape that is nearer to the decoys than to the training clouds."""
        to_decoys = self._nearest(_distances(shapes, self.decoys))
        return to_decoys / self._nearest(to_known).clamp_min(1e-6)

    def _placed(self, embeddings: Tensor) -> Tensor:
        shapes, radius = embeddings[:, : self.width], embeddings[:, self.width : self.width + 1]
        return torch.cat([F.normalize(shapes, dim=1), self.size_weight * radius], dim=1)

    def _nearest(self, distances: Tensor) -> Tensor:
        return distances.topk(self.count, largest=False).values.mean(1)


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    """ONNX has no `cdist`."""
    squares = rows.square().sum(1, keepdim=True) + others.square().sum(1) - 2 * rows @ others.T
    return squares.clamp_min(0).sqrt()
