"""Regression targets from the teacher's layers (Baevski et al., data2vec, 2022)."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.errors import require
from point2vec.nn.transformer import Layers

Norm = Literal["layer", "instance", "group", "batch", "none"]


@dataclass(frozen=True)
class TargetConfig:
    """What the student regresses."""

    layers: tuple[int, ...] | None = None
    """Teacher blocks to average, from 0. By default the upper half: 6 to 11 of 12."""
    part: Literal["block", "mlp"] = "block"
    """Take each block's output, or its MLP's."""
    layer_norm: Norm = "layer"
    """Norm of each layer before averaging."""
    norm: Norm = "layer"
    """Norm of the average."""
    loss: Literal["smooth_l1", "mse"] = "smooth_l1"
    """Smooth L1 with beta 2, or the mean squared error."""


class Targets(nn.Module):
    def __init__(self, config: TargetConfig, depth: int) -> None:
        super().__init__()
        self.config = config
        self.layers = config.layers or range(depth // 2, depth)
        require(
            all(0 <= layer < depth for layer in self.layers),
            f"model.objective.target.layers must lie between 0 and {depth - 1}.",
        )

    def forward(self, teacher: Layers) -> Tensor:
        """A target (B, P, dim) for every patch."""
        outputs = teacher.blocks if self.config.part == "block" else teacher.mlps
        normed = [normalise(outputs[i].float(), self.config.layer_norm) for i in self.layers]
        return normalise(sum(normed[1:], normed[0]) / len(normed), self.config.norm)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        if self.config.loss == "mse":
            return F.mse_loss(predictions.float(), targets)
        return F.smooth_l1_loss(predictions.float(), targets, beta=2.0)


def normalise(x: Tensor, kind: Norm) -> Tensor:
    """Standardise (B, P, C) without parameters. `batch` sees one device's clouds."""
    if kind == "none":
        return x
    if kind == "layer":
        return F.layer_norm(x, x.shape[-1:])
    over = {"instance": (1,), "group": (1, 2), "batch": (0, 1)}[kind]
    centred = x - x.mean(over, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(over, keepdim=True) + 1e-5)
