"""A student embeds a damaged cloud as its teacher embeds the whole one.

The teacher has to know something already, so this continues from a pretrained model.
"""

from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import nn

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder
from point2vec.nn.features import LayerNumbers, embed_clouds, total_width
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.teacher import Teacher, TeacherConfig


@dataclass(frozen=True)
class RestoreConfig(ObjectiveConfig):
    """Seeing through the damage that model.augment does. With decays of 1, the teacher stays."""

    teacher: TeacherConfig = field(default_factory=lambda: TeacherConfig(1.0, 1.0))


class Restore(Objective):
    Config = RestoreConfig
    compares_clouds = True

    def __init__(self, config: RestoreConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        self.teacher = Teacher(encoder)
        self.embed_layers(encoder, None)

    def embed_layers(self, encoder: Encoder, numbers: LayerNumbers) -> None:
        self.layers = numbers
        # So that each feature counts alike, as it does for a probe.
        embedding_width = 2 * total_width(encoder, numbers)
        self.statistics = nn.BatchNorm1d(embedding_width, momentum=0.02, affine=False)

    def view_settings(self, augment: AugmentConfig) -> list[AugmentConfig]:
        undamaged = AugmentConfig(sampling=augment.sampling, channel_drop=0.0)
        return [undamaged, augment]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        whole, damaged = views
        teacher = cast(Encoder, self.teacher.average)
        with torch.no_grad():
            targets = embed_clouds(teacher, self.layers, whole.points).float()

        self.statistics(targets)  # updates the running variance
        variance = self.statistics.get_buffer("running_var")
        std = (variance + 1e-6).sqrt()

        embeddings = embed_clouds(encoder, self.layers, damaged.points).float()
        predictions = embeddings / std
        targets = targets / std
        loss = F.smooth_l1_loss(predictions, targets)
        return Outcome(loss, predictions, targets)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder)]
