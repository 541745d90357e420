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
from point2vec.nn.layout import joined_width
from point2vec.nn.transformer import Layers, dense, token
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
        self.pooling = config.pooling.split("+")
        self.channels = channels
        self.shape_width = dim * len(self.pooling)
        if "token" in self.pooling:
            self.class_token = token(dim)
            self.class_position = token(dim)
        inputs = self.shape_width
        if STANDARD[SIZE] in channels:
            inputs += SIZE_WIDTH
        width = config.width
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
        embeddings = self.pool(encoder, points)
        return self.layers(embeddings)

    def answer_and_embed(
        self, encoder: Encoder, points: Tensor, early: bool
    ) -> tuple[Tensor, Tensor]:
        """`forward` and the second result of `pool_twice`, from one pass of the encoder."""
        pooled, embeddings = self.pool_twice(encoder, points, early)
        return self._answer(pooled, points), embeddings

    def _answer(self, pooled: Tensor, points: Tensor) -> Tensor:
        return self.layers(pooled)

    def pool(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Each cloud's embedding, followed by its sizes if the model has them."""
        embeddings, _ = self.pool_twice(encoder, points, early=False)
        return embeddings

    def pool_twice(self, encoder: Encoder, points: Tensor, early: bool) -> tuple[Tensor, Tensor]:
        """`pool`, twice. If `early`, the second result pools a block a third of the way up."""
        patches = encoder.group(points)
        tokens = encoder.tokenize(patches)
        positions = encoder.positions(patches.centres)
        if "token" in self.pooling:
            tokens = _prepend(self.class_token, tokens)
            positions = _prepend(self.class_position, positions)
        layers = encoder.transform(tokens, positions)

        sizes = sizes_in(points, self.channels)
        embeddings = self._pool_layer(layers.final, sizes)
        if not early:
            return embeddings, embeddings
        early_embeddings = self._pool_layer(early_features(layers), sizes)
        return embeddings, early_embeddings

    def _pool_layer(self, features: Tensor, sizes: Tensor) -> Tensor:
        parts = []
        patch_features = features
        if "token" in self.pooling:
            parts.append(features[:, 0])
            patch_features = features[:, 1:]
        if "max" in self.pooling:
            parts.append(patch_features.amax(1))
        if "mean" in self.pooling:
            parts.append(patch_features.mean(1))
        return torch.cat([*parts, sizes], dim=-1)


def check_class_token(config: ClassifierConfig, encoder: Encoder) -> None:
    """A class token has no centre, so it can only pass through layers that keep every token."""
    if "token" not in config.pooling:
        return
    layout = encoder.measure_layout()
    has_one_width = layout.token_width == layout.position_width == encoder.width
    require(
        has_one_width and not layout.merges,
        f"{encoder.config.name} needs each patch's centre or widens its patches, so it cannot "
        "carry a class token. Set model.head.pooling to max+mean.",
    )


def early_features(layers: Layers) -> Tensor:
    """The output of the first block, from a third of the way up, that has the final width."""
    depth = len(layers.blocks)
    final_width = layers.final.shape[-1]
    first = (depth - 1) // 3
    for output in layers.blocks[first:]:
        if output.shape[-1] == final_width:
            return output
    return layers.final


class Regressor(Classifier):
    """Predicts one number: a linear function of the object's sizes, corrected for its shape."""

    of_sizes: Tensor  # the linear function's weights
    centre: Tensor  # its intercept
    spread: Tensor  # of the corrections; 0 until it has been fitted
    is_log: Tensor

    def __init__(self, config: ClassifierConfig, dim: int, channels: Sequence[Channel]) -> None:
        super().__init__(config, dim, 1, channels)
        self.register_buffer("of_sizes", torch.zeros(SIZE_WIDTH))
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("spread", torch.zeros(()))
        self.register_buffer("is_log", torch.tensor(False))

    def start_at(self, size_weights: Any, centre: float, is_log: bool, spread: float) -> None:
        """Set the linear function, and the scale of the corrections."""
        self.of_sizes.copy_(torch.tensor(size_weights))
        self.centre.copy_(torch.tensor(centre))
        self.spread.copy_(torch.tensor(spread))
        self.is_log.copy_(torch.tensor(is_log))

    def forward(self, encoder: Encoder, points: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) -> numbers (B, 1)."""
        return self._answer(self.pool(encoder, points), points)

    def _answer(self, pooled: Tensor, points: Tensor) -> Tensor:
        values = self._scaled_answer(pooled, points)
        return torch.where(self.is_log, values.exp(), values)

    def on_its_scale(self, encoder: Encoder, points: Tensor) -> Tensor:
        """The numbers (B, 1) that the loss sees, which are logarithms if `is_log`."""
        return self._scaled_answer(self.pool(encoder, points), points)

    def _scaled_answer(self, pooled: Tensor, points: Tensor) -> Tensor:
        sizes = sizes_in(points, self.channels)
        size_term = (sizes * self.of_sizes).sum(1, keepdim=True)
        baseline = self.centre + size_term
        output = self.layers(pooled)
        correction = self.spread * output.float()
        return baseline + correction


def _prepend(first: Tensor, sequence: Tensor) -> Tensor:
    """Put one vector (dim,) in front of each sequence (B, T, dim)."""
    batch_size = sequence.shape[0]
    first = first.expand(batch_size, 1, -1)
    return torch.cat([first, sequence], dim=1)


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
        self, config: SegmenterConfig, block_widths: list[int], parts: tuple[tuple[int, ...], ...]
    ) -> None:
        super().__init__()
        depth = len(block_widths)
        self.layers = config.layers or _last_of_each_third(depth)
        require(
            all(0 <= layer < depth for layer in self.layers),
            f"model.head.layers must lie between 0 and {depth - 1}.",
        )
        widths = [block_widths[layer] for layer in self.layers]
        dim = joined_width(widths)
        self.averages_layers = dim == widths[0]
        all_parts = set().union(*parts)
        labels = sorted(all_parts)
        allowed = []  # (categories, labels)
        for category_parts in parts:
            allowed.append([label in category_parts for label in labels])
        self.register_buffer("labels", torch.tensor(labels), persistent=False)
        self.register_buffer("allowed", torch.tensor(allowed), persistent=False)
        self.category = None  # one category says nothing, and BatchNorm would divide by zero
        summary_width = 2 * dim
        if len(parts) > 1:
            summary_width += _CATEGORY_WIDTH
            self.category = nn.Sequential(
                nn.Linear(len(parts), _CATEGORY_WIDTH, bias=False),
                nn.BatchNorm1d(_CATEGORY_WIDTH),
                nn.LeakyReLU(0.2),
            )
        first_layer = dense(3 + dim, dim)
        second_layer = dense(dim, dim)
        self.point_layers = nn.Sequential(*first_layer, *second_layer)
        half_width = config.width // 2
        self.merge = nn.Linear(dim + summary_width, config.width, bias=False)
        self.part_layers = nn.Sequential(
            nn.BatchNorm1d(config.width),
            nn.ReLU(inplace=True),
            nn.Dropout(config.dropout),
            *dense(config.width, half_width),
            Linear(half_width, len(labels)),
        )

    def forward(self, encoder: Encoder, points: Tensor, categories: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) of categories (B,) -> logits (B, N, labels)."""
        shapes = self.describe(encoder, points, categories)
        xyz = points[..., :3]
        return self.classify(shapes, xyz)

    def describe(self, encoder: Encoder, points: Tensor, categories: Tensor) -> Shapes:
        patches = encoder.group(points)
        layers = encoder(patches)
        features = self._patch_features(layers, patches.centres)
        summary = pool(features)
        if self.category is not None:
            num_categories = len(self.allowed)
            all_categories = torch.arange(num_categories, device=points.device)
            one_hot = categories[:, None] == all_categories
            one_hot = one_hot.to(summary.dtype)
            category_features = self.category(one_hot)
            summary = torch.cat([summary, category_features], dim=-1)
        return Shapes(patches.centres, features, summary)

    def _patch_features(self, layers: Layers, patch_centres: Tensor) -> Tensor:
        """The chosen blocks' outputs at each patch, normalised and joined."""
        normed = []
        for layer in self.layers:
            output = layers.blocks[layer]
            width = output.shape[-1]
            output = F.layer_norm(output, [width])
            centres = layers.block_centres[layer]
            normed.append(interpolate(centres, output, patch_centres))
        if self.averages_layers:
            return torch.stack(normed).mean(0)
        return torch.cat(normed, dim=-1)

    def classify(self, shapes: Shapes, queries: Tensor) -> Tensor:
        """Any points (B, Q, 3) of the described clouds -> logits (B, Q, labels)."""
        batch_shape = queries.shape[:2]
        x = interpolate(shapes.centres, shapes.features, queries)
        x = torch.cat([queries, x], dim=-1)
        x = x.flatten(0, 1)  # BatchNorm takes (rows, channels)
        x = self.point_layers(x)
        x = x.unflatten(0, batch_shape)
        summary = shapes.summary[:, None]  # the same for each query
        x = joined_linear(self.merge, x, summary)
        x = x.flatten(0, 1)
        logits = self.part_layers(x)
        return logits.unflatten(0, batch_shape)

    def logits_of(self, encoder: Encoder, category: int, points: Tensor, queries: Tensor) -> Tensor:
        """One cloud's sample (1, N, 3 + C) -> logits (Q, labels) of any of its points (Q, 3)."""
        categories = points.new_full([1], category, dtype=torch.int64)
        shape = self.describe(encoder, points, categories)

        def classify_piece(piece: Tensor) -> Tensor:
            logits = self.classify(shape, piece[None])
            return logits[0]

        return in_pieces(classify_piece, queries)

    def best_labels(self, logits: Tensor, category: int) -> Tensor:
        """Logits (Q, labels) -> the likeliest label (Q,) among the category's own parts."""
        is_allowed = self.allowed[category]
        logits = logits.where(is_allowed, -torch.inf)
        best = logits.argmax(1)
        return self.labels[best]


def _last_of_each_third(depth: int) -> list[int]:
    layers = set()
    for third in (1, 2, 3):
        end = depth * third // 3
        layers.add(max(end - 1, 0))
    return sorted(layers)
