"""What the pretraining task expects of an objective."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder
from point2vec.nn.features import LayerNumbers
from point2vec.objectives.teacher import Teacher


@dataclass(frozen=True)
class ObjectiveConfig:
    """The objective."""

    name: str = "point2vec"
    """point2vec, data2vec, point_mae, byol, dino, maskfeat, restore, or an import path."""


class View(NamedTuple):
    points: Tensor  # (B, N, 3 + C), sampled and augmented; any channels follow x, y and z
    source: Tensor  # (B, N, 3), where the same points were before augmenting
    extras: Mapping[str, Tensor] = MappingProxyType({})  # the items' further tensors, each (B, ...)


class Outcome(NamedTuple):
    loss: Tensor
    predictions: Tensor | None = None  # (B, patches, C), watched for collapse
    targets: Tensor | None = None
    metrics: Mapping[str, Tensor] | None = None  # single numbers, logged as train_ and val_<name>


class Objective(nn.Module):
    """Owns whatever pretraining needs beside the encoder: decoders, heads and teachers.

    It is handed the encoder, and must not keep it as an attribute.
    """

    Config: ClassVar[type[ObjectiveConfig]] = ObjectiveConfig
    views: int = 1  # how many differently augmented copies of the batch it gets
    compares_clouds = False  # True where BatchNorm runs over whole clouds, and so needs two
    # The task sets these before each step. Under model.compile they are tensors of one number.
    step: Any = 0  # optimizer steps so far
    progress: Any = 0.0  # from 0 to 1 over the run

    def __init__(self, config: Any, encoder: Encoder) -> None:
        super().__init__()
        self.config = config

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        """The loss on one batch."""
        raise NotImplementedError

    def view_settings(self, augment: AugmentConfig) -> list[AugmentConfig]:
        """How each view is augmented, given the run's `model.augment`. Internal."""
        return [augment] * self.views

    def embed_layers(self, encoder: Encoder, numbers: LayerNumbers) -> None:
        """Told before training which layers the model's embedding pools. Internal."""

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        """Each teacher, with the student that it follows after every optimizer step."""
        return []
