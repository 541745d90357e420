"""The teacher, and the targets that it sets (Baevski et al., data2vec, 2022)."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.encoder import interpolate
from point2vec.nn.layout import Layout, joined_width
from point2vec.nn.transformer import Layers
from point2vec.utils.errors import require

Norm = Literal["layer", "instance", "group", "batch", "none"]
_NORMALISED_DIMS = {"instance": (1,), "group": (1, 2), "batch": (0, 1)}  # of (B, P, C)


@dataclass(frozen=True)
class TeacherConfig:
    """The teacher's decay, which rises linearly and then stays."""

    decay_start: float = 0.9998
    """Decay at the start."""
    decay_end: float = 0.99999
    """Decay after the ramp."""
    ramp_epochs: float | None = None
    """Length of the ramp. When null or longer than the run, a quarter of the run."""

    def __post_init__(self) -> None:
        for decay in (self.decay_start, self.decay_end):
            require(0 <= decay <= 1, "The teacher's decays must lie between 0 and 1.")


class Teacher(nn.Module):
    """An exponential moving average of a student module."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.average = copy.deepcopy(student)
        self.average.requires_grad_(False)
        self.train()  # turns dropout off, as `train` below explains

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.average(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        """Dropout stays off. BatchNorm follows the mode, and keeps statistics of its own."""
        super().train(False)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d | nn.SyncBatchNorm):
                module.train(mode)
        return self

    @torch.no_grad()
    def follow(self, student: nn.Module, decay: float) -> None:
        """Set each weight to decay * weight + (1 - decay) * the student's weight."""
        weights: list[Tensor] = list(self.average.parameters())
        student_weights: list[Tensor] = list(student.parameters())
        torch._foreach_lerp_(weights, student_weights, 1 - decay)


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
    """Turns the teacher's layers into regression targets, and scores predictions of them."""

    def __init__(self, config: TargetConfig, layout: Layout) -> None:
        super().__init__()
        self.config = config
        depth = len(layout.block_widths)
        upper_half = range(depth // 2, depth)
        self.layers = config.layers or upper_half
        for layer in self.layers:
            require(
                0 <= layer < depth,
                f"model.objective.target.layers must lie between 0 and {depth - 1}.",
            )
        all_widths = layout.block_widths
        if config.part == "mlp":
            all_widths = layout.mlp_widths
        require(
            len(all_widths) == depth,
            "model.objective.target.part is mlp, but this encoder's Layers have no `mlps`.",
        )
        widths = [all_widths[layer] for layer in self.layers]
        self.width = joined_width(widths)
        self.averages_layers = self.width == widths[0]  # false if the layers differ in width

    def forward(self, teacher: Layers, patch_centres: Tensor) -> Tensor:
        """A target (B, P, width) for every patch: normalise each layer, average, and normalise."""
        teacher = teacher.with_centres(patch_centres)
        outputs = teacher.blocks
        if self.config.part == "mlp":
            outputs = teacher.mlps

        normed = []
        for layer in self.layers:
            output = outputs[layer].float()
            centres = teacher.block_centres[layer]
            # This changes nothing, unless the encoder has merged patches into fewer features.
            output = interpolate(centres, output, patch_centres)
            output = normalise(output.float(), self.config.layer_norm)
            normed.append(output)

        if self.averages_layers:
            first, *others = normed
            targets = sum(others, first) / len(normed)
        else:  # layers of different widths cannot be averaged
            targets = torch.cat(normed, dim=-1)
        return normalise(targets, self.config.norm)

    def loss(self, predictions: Tensor, targets: Tensor) -> Tensor:
        predictions = predictions.float()
        if self.config.loss == "mse":
            return F.mse_loss(predictions, targets)
        return F.smooth_l1_loss(predictions, targets, beta=2.0)


def normalise(x: Tensor, kind: Norm) -> Tensor:
    """Standardise (B, P, C) without parameters. `batch` sees one device's clouds."""
    if kind == "none":
        return x
    if kind == "layer":
        width = x.shape[-1]
        return F.layer_norm(x, [width])
    dims = _NORMALISED_DIMS[kind]
    centred = x - x.mean(dims, keepdim=True)
    variance = centred.square().mean(dims, keepdim=True)
    inverse_std = torch.rsqrt(variance + 1e-5)
    return centred * inverse_std
