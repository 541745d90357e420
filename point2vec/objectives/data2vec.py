"""data2vec-pc, the point2vec paper's baseline: no decoder, and mask tokens in the student."""

from dataclasses import dataclass, field

from torch import nn

from point2vec.nn.encoder import Encoder, Patches
from point2vec.nn.transformer import Mlp, token
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.masking import Mask, MaskConfig, draw_mask
from point2vec.objectives.teacher import TargetConfig, Targets, Teacher, TeacherConfig
from point2vec.ops import take


@dataclass(frozen=True)
class Data2VecConfig(ObjectiveConfig):
    """The data2vec-pc objective."""

    mask: MaskConfig = field(default_factory=MaskConfig)
    target: TargetConfig = field(default_factory=TargetConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)


class Data2Vec(Objective):
    Config = Data2VecConfig
    config: Data2VecConfig

    def __init__(self, config: Data2VecConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        dim = encoder.width
        config.mask.hidden_count(encoder.config.num_patches)
        self.mask_token = token(dim)
        self.regressor = Mlp(dim, dim, dim)
        self.teacher = Teacher(encoder.transformer)
        self.targets = Targets(config.target, len(encoder.blocks))

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        return self.forward_loss(encoder, patches, draw_mask(patches.centres, self.config.mask))

    def forward_loss(self, encoder: Encoder, patches: Patches, mask: Mask) -> Outcome:
        tokens = mask.merge(encoder.tokens_at(patches, mask.visible, detached=mask.hidden))
        positions = encoder.positions(patches.centres)
        targets = take(self.targets(self.teacher(tokens, positions)), mask.hidden)  # (B, H, dim)
        masked = mask.merge(take(tokens, mask.visible), self.mask_token.expand_as(targets))
        predictions = self.regressor(encoder.features_at(masked, positions, mask.hidden))
        return Outcome(self.targets.loss(predictions, targets), predictions, targets)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder.transformer)]
