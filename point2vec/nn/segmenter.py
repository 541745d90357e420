"""The part segmentation head: patch features are spread to the points, which are classified."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.errors import require
from point2vec.nn.classifier import dense
from point2vec.nn.encoder import Encoder, pool
from point2vec.nn.linear import Linear, linear
from point2vec.nn.stock import is_stock
from point2vec.ops import take

_CATEGORY_WIDTH = 64
QUERIES_AT_ONCE = 16_384
_ROW_MULTIPLE = 512  # oneDNN builds and keeps a kernel for each new number of rows


@dataclass(frozen=True)
class SegmenterConfig:
    """The part segmentation head."""

    layers: tuple[int, ...] | None = None
    """Blocks to average, from 0. By default the last of each third: 3, 7 and 11 of 12."""
    width: int = 512
    """Width of the first hidden layer; the second has half of it."""
    dropout: float = 0.5
    """Dropout after the first hidden layer."""

    def __post_init__(self) -> None:
        require(self.width > 1, "model.head.width must be at least 2.")
        require(0 <= self.dropout < 1, "model.head.dropout must be in [0, 1).")


class Shapes(NamedTuple):
    """What the head knows of each cloud before it looks at single points."""

    centres: Tensor  # (B, P, 3)
    features: Tensor  # (B, P, dim)
    summary: Tensor  # (B, 2 * dim + category width)


class Segmenter(nn.Module):
    """`parts` lists each category's part labels. Outputs follow `labels`, their sorted union."""

    labels: Tensor
    allowed: Tensor

    def __init__(
        self, config: SegmenterConfig, dim: int, depth: int, parts: tuple[tuple[int, ...], ...]
    ) -> None:
        super().__init__()
        self.layers = config.layers or sorted({max(depth * n // 3 - 1, 0) for n in (1, 2, 3)})
        require(
            all(0 <= layer < depth for layer in self.layers),
            f"model.head.layers must lie between 0 and {depth - 1}.",
        )
        labels = sorted({label for own in parts for label in own})
        allowed = [[label in own for label in labels] for own in parts]
        self.register_buffer("labels", torch.tensor(labels), persistent=False)
        self.register_buffer("allowed", torch.tensor(allowed), persistent=False)
        self.category = None  # one category says nothing, and BatchNorm would divide by zero
        if len(parts) > 1:
            self.category = nn.Sequential(
                nn.Linear(len(parts), _CATEGORY_WIDTH, bias=False),
                nn.BatchNorm1d(_CATEGORY_WIDTH),
                nn.LeakyReLU(0.2),
            )
        self.point_layers = nn.Sequential(*dense(3 + dim, dim), *dense(dim, dim))
        summary_width = 2 * dim + (_CATEGORY_WIDTH if self.category else 0)
        self.merge = nn.Linear(dim + summary_width, config.width, bias=False)
        self.part_layers = nn.Sequential(
            nn.BatchNorm1d(config.width),
            nn.ReLU(inplace=True),
            nn.Dropout(config.dropout),
            *dense(config.width, config.width // 2),
            Linear(config.width // 2, len(labels)),
        )

    def forward(self, encoder: Encoder, points: Tensor, categories: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) of categories (B,) -> logits (B, N, labels)."""
        return self.classify(self.describe(encoder, points, categories), points[..., :3])

    def describe(self, encoder: Encoder, points: Tensor, categories: Tensor) -> Shapes:
        patches = encoder.group(points)
        blocks = encoder(patches).blocks
        normed = [F.layer_norm(blocks[layer], blocks[layer].shape[-1:]) for layer in self.layers]
        features = torch.stack(normed).mean(0)
        summary = pool(features)
        if self.category is not None:
            one_hot = categories[:, None] == torch.arange(len(self.allowed), device=points.device)
            summary = torch.cat([summary, self.category(one_hot.to(summary.dtype))], dim=-1)
        return Shapes(patches.centres, features, summary)

    def classify(self, shapes: Shapes, queries: Tensor) -> Tensor:
        """Any points (B, Q, 3) of the described clouds -> logits (B, Q, labels)."""
        spread = interpolate(shapes.centres, shapes.features, queries)
        local = self.point_layers(torch.cat([queries, spread], dim=-1).flatten(0, 1))
        merged = self._merge(local.unflatten(0, queries.shape[:2]), shapes.summary[:, None])
        return self.part_layers(merged.flatten(0, 1)).unflatten(0, queries.shape[:2])

    def logits_of(self, encoder: Encoder, category: int, points: Tensor, queries: Tensor) -> Tensor:
        """One cloud's sample (1, N, 3 + C) -> logits (Q, labels) of any of its points (Q, 3)."""
        shape = self.describe(encoder, points, points.new_full([1], category, dtype=torch.int64))
        return in_pieces(lambda piece: self.classify(shape, piece[None])[0], queries)

    def _merge(self, local: Tensor, summary: Tensor) -> Tensor:
        if not is_stock(self.merge):
            return self.merge(torch.cat([local, summary.expand(-1, local.shape[1], -1)], dim=-1))
        dim = local.shape[-1]  # the summary's share is computed once a cloud
        return linear(local, self.merge.weight[:, :dim]) + linear(
            summary, self.merge.weight[:, dim:]
        )

    def best_labels(self, logits: Tensor, category: int) -> Tensor:
        """Logits (Q, labels) -> the likeliest label (Q,) among the category's own parts."""
        return self.labels[logits.where(self.allowed[category], -torch.inf).argmax(1)]


def interpolate(centres: Tensor, features: Tensor, queries: Tensor) -> Tensor:
    """Give each query (B, Q, 3) the features of its 3 nearest centres, by inverse square."""
    nearest = ops.knn(queries, centres, min(3, centres.shape[1]))  # (B, Q, 3)
    squared = (take(centres, nearest) - queries[:, :, None]).square().sum(-1)
    weights = 1 / (squared + torch.finfo(torch.float32).eps)
    weights = weights / weights.sum(-1, keepdim=True)
    mixing = weights.new_zeros(*queries.shape[:2], centres.shape[1]).scatter(2, nearest, weights)
    return mixing @ features


def in_pieces(of_rows: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`of_rows(*tensors)` for any number of rows, in bounded memory and with few shapes."""
    count = len(tensors[0])
    rows = torch.arange(count + -count % _ROW_MULTIPLE, device=tensors[0].device) % count
    pieces = [of_rows(*(x[piece] for x in tensors)) for piece in rows.split(QUERIES_AT_ONCE)]
    return torch.cat(pieces)[:count]
