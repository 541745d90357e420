"""Tells whether an embedding is unlike those of a model's training clouds.

A cloud is unknown if it lies farther from its nearest training clouds than nearly all of those lie
from theirs (Sun et al., 2022). By that measure shapeless noise looks like a tree, so a cloud is
also unknown if it is nearer to decoys, which are clouds of noise.
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.layers import without_autocast

NEIGHBOURS = 3
_KNOWN = 0.96  # the fraction of new clouds like the training clouds that is meant to pass
_SIZE_WEIGHT = 0.7  # of the logarithm of the radius, beside a spread of 1 in shape
_LEAST_LIMIT = 0.01  # well above what storing the embeddings in float16 moves them by
_MOST_LOST = 0.005  # the fraction of the training clouds that may pass for noise
_DECOY_SIZES = 8
_DECOY_DENSITIES = np.array([0.1, 0.25, 0.5, 1, 2, 8])  # as multiples of the model's num_points
_FAR = 9  # added to a cloud's distance from itself, so that it is not its own neighbour


def decoy_clouds(num_points: int, radii: np.ndarray | None) -> Iterator[np.ndarray]:
    """Clouds of noise. An encoder that sees sizes gets them across its training clouds' `radii`."""
    random = np.random.default_rng(0)
    counts = (8 + num_points * _DECOY_DENSITIES).astype(int)
    decoy_radii = np.ones(1)
    if radii is not None:
        smallest, largest = np.quantile(radii, [0.01, 0.99])
        decoy_radii = np.geomspace(smallest, largest, _DECOY_SIZES)
    for radius, count in product(decoy_radii, counts):
        for draw in (random.normal, random.normal, random.normal, random.uniform):
            points = draw(size=(count, 3))
            distances = np.linalg.norm(points - points.mean(0), axis=1)
            yield points * radius / distances.max()


class Unknown(nn.Module):
    """`embeddings` (M, D + S) end with S logarithms of sizes, and `decoys` (K, D) have none.

    `margin` widens the distance within which a cloud is known.
    """

    known: Tensor
    decoys: Tensor

    def __init__(self, embeddings: np.ndarray, decoys: np.ndarray, margin: float = 1.0) -> None:
        super().__init__()
        distinct = torch.tensor(np.unique(embeddings, axis=0)).float()
        most_neighbours = min(NEIGHBOURS, len(distinct) - 1, len(decoys))
        self.neighbours = max(most_neighbours, 1)
        self.width = decoys.shape[1]

        shapes = F.normalize(distinct[:, : self.width], dim=1)
        shape_spread = shapes.var(0, correction=0).sum().sqrt()
        self.size_weight = _SIZE_WEIGHT * shape_spread.item()
        decoy_shapes = F.normalize(torch.tensor(decoys).float(), dim=1)
        self.register_buffer("known", self._normalise(distinct), persistent=False)
        self.register_buffer("decoys", decoy_shapes, persistent=False)

        self.limit = margin * self._distance_limit()
        self.least_ratio = self._ratio_limit(shapes)

    def _distance_limit(self) -> float:
        """The distance to their neighbours within which nearly all training clouds lie."""
        count = len(self.known)
        distances = self._mean_of_nearest(_distances_to_others(self.known))
        rank = int(_KNOWN * (count + 1))
        rank = min(rank, count - 1)
        limit = distances.sort().values[rank].item()
        return max(limit, _LEAST_LIMIT)

    def _ratio_limit(self, shapes: Tensor) -> float:
        """The decoy ratio that nearly all training clouds exceed, and at most 1."""
        ratios = self._decoy_ratio(shapes, _distances_to_others(shapes))
        rank = int(_MOST_LOST * len(ratios))
        limit = ratios.sort().values[rank].item()
        return min(limit, 1.0)

    def forward(self, embeddings: Tensor) -> Tensor:
        """(B, D + S) -> bool (B,)."""
        with without_autocast(embeddings):  # half precision would round small distances away
            return self._is_unknown(embeddings)

    def _is_unknown(self, embeddings: Tensor) -> Tensor:
        normalised = self._normalise(embeddings.float())
        shapes = normalised[:, : self.width]
        known_shapes = self.known[:, : self.width]
        ratios = self._decoy_ratio(shapes, _distances(shapes, known_shapes))
        distances = self._mean_of_nearest(_distances(normalised, self.known))
        is_far = distances > self.limit
        is_noise = ratios < self.least_ratio
        return is_far | is_noise

    def _decoy_ratio(self, shapes: Tensor, to_known: Tensor) -> Tensor:
        """Under 1 for a shape that is nearer to the decoys than to the training clouds."""
        decoy_distance = self._mean_of_nearest(_distances(shapes, self.decoys))
        known_distance = self._mean_of_nearest(to_known)
        return decoy_distance / known_distance.clamp_min(1e-6)

    def _normalise(self, embeddings: Tensor) -> Tensor:
        """The shape at unit length, followed by the weighted logarithm of the radius, if any."""
        shapes = F.normalize(embeddings[:, : self.width], dim=1)
        log_radius = embeddings[:, self.width : self.width + 1]
        return torch.cat([shapes, self.size_weight * log_radius], dim=1)

    def _mean_of_nearest(self, distances: Tensor) -> Tensor:
        nearest = distances.topk(self.neighbours, largest=False).values
        return nearest.mean(1)


def _distances_to_others(rows: Tensor) -> Tensor:
    is_itself = torch.eye(len(rows))
    return _distances(rows, rows) + _FAR * is_itself


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    """As `torch.cdist`, which ONNX lacks."""
    row_squares = rows.square().sum(1, keepdim=True)
    other_squares = others.square().sum(1)
    squared_distances = row_squares + other_squares - 2 * rows @ others.T
    return squared_distances.clamp_min(0).sqrt()
