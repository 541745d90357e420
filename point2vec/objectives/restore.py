"""A student embeds a damaged cloud as its teacher embeds the whole one.

The teacher has to know something already, so this continues from a pretrained model.
"""

from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import nn

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder, pool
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
        # So that each feature counts alike, as it does for a probe.
        embedding_width = 2 * encoder.width
        self.statistics = nn.BatchNorm1d(embedding_width, momentum=0.02, affine=False)

    def view_settings(self, augment: AugmentConfig) -> list[AugmentConfig]:
        undamaged = AugmentConfig(sampling=augment.sampling, channel_drop=0.0)
        return [undamaged, augment]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        whole, damaged = views
        patches = encoder.group(whole.points)
        teacher_features = self.teacher(patches).final
        targets = pool(teacher_features).float()

        self.statistics(targets)  # updates the running variance
        variance = self.statistics.get_buffer("running_var")
        std = (variance + 1e-6).sqrt()

        embeddings = encoder.embed(damaged.points).float()
        predictions = embeddings / std
        targets = targets / std
        loss = F.smooth_l1_loss(predictions, targets)
        return Outcome(loss, predictions, targets)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder)]
