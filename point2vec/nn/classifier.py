"""The classification head. Like every head and objective, it is handed the encoder to run."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from point2vec.errors import require
from point2vec.nn.encoder import Encoder
from point2vec.nn.linear import Linear
from point2vec.nn.transformer import token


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
    def __init__(self, config: ClassifierConfig, dim: int, classes: int) -> None:
        super().__init__()
        self.pooling = config.pooling.split("+")
        if "token" in self.pooling:
            self.class_token = token(dim)
            self.class_position = token(dim)
        inputs, width = dim * len(self.pooling), config.width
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
        patches = encoder.group(points)
        tokens, positions = encoder.tokenize(patches), encoder.positions(patches.centres)
        if "token" in self.pooling:
            tokens = _prepend(self.class_token, tokens)
            positions = _prepend(self.class_position, positions)
        features = encoder.transform(tokens, positions).final
        of_patches = features[:, -patches.centres.shape[1] :]
        pooled = {"token": features[:, 0], "max": of_patches.amax(1), "mean": of_patches.mean(1)}
        return self.layers(torch.cat([pooled[name] for name in self.pooling], dim=-1))


def dense(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
    return Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)


def _prepend(first: Tensor, sequence: Tensor) -> Tensor:
    return torch.cat([first.expand(sequence.shape[0], 1, -1), sequence], dim=1)
