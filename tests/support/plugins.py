"""A user's own classes."""

from dataclasses import dataclass

import torch
from torch import nn

from point2vec.plugins import Augmentation, AugmentConfig, Encoder, Objective, Outcome, Teacher


@dataclass(frozen=True)
class JitterConfig(AugmentConfig):
    sigma: float = 0.0
    """Spread of the noise."""


class Jitter(Augmentation):
    Config = JitterConfig

    def apply(self, points):
        return points + self.config.sigma * torch.sin(1000 * points)


class DropsPoints(Augmentation):
    def apply(self, points):
        return points[:, ::2]


class Shrink(Objective):
    def forward(self, encoder, views):
        return Outcome(encoder.embed(views[0].points).square().mean())


class KeepsTheEncoder(Shrink):
    def __init__(self, config, encoder):
        super().__init__(config, encoder)
        self.student = encoder.transformer


class ForgetsItsTeacher(Shrink):
    def __init__(self, config, encoder):
        super().__init__(config, encoder)
        self.teacher = Teacher(nn.Linear(1, 1))


class ReturnsATensor(Shrink):
    def forward(self, encoder, views):
        return super().forward(encoder, views).loss


class LossForEachCloud(Objective):
    def forward(self, encoder, views):
        return Outcome(encoder.embed(views[0].points).square().mean(1))


class WithoutTransformer(Encoder):
    pass


class WithoutLayers(Encoder):
    def __init__(self, config):
        super().__init__(config)
        self.transformer = nn.CosineSimilarity()
        self.transformer.blocks = nn.ModuleList()

    def tokenize(self, patches):
        return patches.centres


@dataclass(frozen=True)
class UntypedConfig(AugmentConfig):
    sigma = 0.1


class Untyped(Augmentation):
    Config = UntypedConfig
