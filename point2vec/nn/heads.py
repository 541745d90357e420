"""The heads for classes and for parts. Like an objective, a head is handed the encoder to run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.cloud import SIZE, SIZE_WIDTH, STANDARD, Channel, sizes_in
from point2vec.nn.encoder import Encoder, interpolate, pool
from point2vec.nn.fast.layers import Linear, in_pieces, joined_linear
from point2vec.nn.transformer import dense, token
from point2vec.utils.errors import require

_CATEGORY_WIDTH = 64


@dataclass(frozen=True)
class ClassifierConfig:
    """The classification head."""

    kind: Literal["mlp", "linear"] = "mlp"
    """Two hidden layers, or one linear layer."""
    pooling: Literal["max+mean", "mean", "max", "token", "token+max+mean"] = "max+mean"
    """What the head reads: pooled patches, a learned class token, or both."""
    width: int = 256
    """Width of the hidden layers."""
    dropout: float = 0.5
    """Dropout after each hidden layer."""

    def __post_init__(self) -> None:
        require(self.width > 0, "model.head.width must be positive.")
        require(0 <= self.dropout < 1, "model.head.dropout must be in [0, 1).")


class Classifier(nn.Module):
    def __init__(
        self, config: ClassifierConfig, dim: int, classes: int, channels: Sequence[Channel] = ()
    ) -> None:
        super().__init__()
        self.pooling, self.channels = config.pooling.split("+"), channels
        self.shape_width = dim * len(self.pooling)
        if "token" in self.pooling:
            self.class_token = token(dim)
            self.class_position = token(dim)
        inputs, width = self.shape_width + SIZE_WIDTH * (STANDARD[SIZE] in channels), config.width
        if config.kind == "linear":
            self.layers = nn.Sequential(Linear(inputs, classes))
        else:
            self.layers = nn.Sequential(
                *dense(inputs, width),
                nn.Dropout(config.dropout),
                *dense(width, width),
                nn.Dropout(config.dropout),
                Linear(width, classes),
            )

    def forward(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) -> logits (B, classes)."""
        return self.layers(self.pool(encoder, points))

    def pool(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Each cloud's embedding, followed by its sizes if the model has them."""
        return self.pool_twice(encoder, points, early=False)[0]

    def pool_twice(self, encoder: Encoder, points: Tensor, early: bool) -> tuple[Tensor, Tensor]:
        """As `pool`. If `early`, the second is from the block a third of the way up."""
        patches = encoder.group(points)
        tokens, positions = encoder.tokenize(patches), encoder.positions(patches.centres)
        if "token" in self.pooling:
            tokens = _prepend(self.class_token, tokens)
            positions = _prepend(self.class_position, positions)
        layers = encoder.transform(tokens, positions)

        def pooled(features: Tensor) -> Tensor:
            of_patches = features[:, -patches.centres.shape[1] :]
            kinds = {"token": features[:, 0], "max": of_patches.amax(1), "mean": of_patches.mean(1)}
            return torch.cat([*(kinds[name] for name in self.pooling), sizes], -1)

        sizes = sizes_in(points, self.channels)
        final = pooled(layers.final)
        return final, pooled(layers.blocks[(len(layers.blocks) - 1) // 3]) if early else final


class Regressor(Classifier):
    """One number: a line through the object's sizes, and a correction for its shape."""

    of_sizes: Tensor
    centre: Tensor
    spread: Tensor  # of the corrections; 0 until it has been fitted
    is_log: Tensor

    def __init__(self, config: ClassifierConfig, dim: int, channels: Sequence[Channel]) -> None:
        super().__init__(config, dim, 1, channels)
        self.register_buffer("of_sizes", torch.zeros(SIZE_WIDTH))
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("spread", torch.zeros(()))
        self.register_buffer("is_log", torch.tensor(False))

    def start_at(self, of_sizes: Any, centre: float, is_log: bool, spread: float) -> None:
        values = of_sizes, centre, spread, is_log
        for buffer, value in zip(self.buffers(False), values, strict=True):
            buffer.copy_(torch.tensor(value))

    def forward(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) -> numbers (B, 1)."""
        values = self.on_its_scale(encoder, points)
        return torch.where(self.is_log, values.exp(), values)

    def on_its_scale(self, encoder: Encoder, points: Tensor) -> Tensor:
        line = self.centre + (sizes_in(points, self.channels) * self.of_sizes).sum(1, keepdim=True)
        return line + self.spread * super().forward(encoder, points).float()


def _prepend(first: Tensor, sequence: Tensor) -> Tensor:
    return torch.cat([first.expand(sequence.shape[0], 1, -1), sequence], dim=1)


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
    """Spreads the patches' features to the points, and classifies those.

    `parts` lists each category's part labels. Outputs follow `labels`, their sorted union.
    """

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
        local = local.unflatten(0, queries.shape[:2])
        merged = joined_linear(self.merge, local, shapes.summary[:, None])
        return self.part_layers(merged.flatten(0, 1)).unflatten(0, queries.shape[:2])

    def logits_of(self, encoder: Encoder, category: int, points: Tensor, queries: Tensor) -> Tensor:
        """One cloud's sample (1, N, 3 + C) -> logits (Q, labels) of any of its points (Q, 3)."""
        shape = self.describe(encoder, points, points.new_full([1], category, dtype=torch.int64))
        return in_pieces(lambda piece: self.classify(shape, piece[None])[0], queries)

    def best_labels(self, logits: Tensor, category: int) -> Tensor:
        """Logits (Q, labels) -> the likeliest label (Q,) among the category's own parts."""
        return self.labels[logits.where(self.allowed[category], -torch.inf).argmax(1)]
