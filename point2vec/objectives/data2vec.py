"""data2vec-pc, the point2vec paper's baseline: no decoder, and mask tokens in the student."""

from dataclasses import dataclass, field

from torch import Tensor, nn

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
        config.mask.check(encoder.config.num_patches)
        layout = encoder.measure_layout()
        self.targets = Targets(config.target, layout)
        self.mask_token = token(layout.token_width)
        self.regressor = Mlp(dim, dim, self.targets.width)
        self.teacher = Teacher(encoder.transformer)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        mask = draw_mask(patches.centres, self.config.mask)
        return self.forward_loss(encoder, patches, mask)

    def forward_loss(self, encoder: Encoder, patches: Patches, mask: Mask) -> Outcome:
        tokens = encoder.tokens_at(patches, mask.visible, detached=mask.hidden)
        tokens = mask.merge(tokens)
        positions = encoder.positions(patches.centres)

        targets = self.forward_teacher(tokens, positions, patches.centres)
        targets = take(targets, mask.hidden)  # (B, H, dim)

        visible_tokens = take(tokens, mask.visible)
        batch_size, num_hidden = mask.hidden.shape
        mask_tokens = self.mask_token.expand(batch_size, num_hidden, -1)
        masked = mask.merge(visible_tokens, mask_tokens)
        features = encoder.features_at(masked, positions, patches.centres, mask.hidden)
        predictions = self.regressor(features)

        loss = self.targets.loss(predictions, targets)
        return Outcome(loss, predictions, targets)

    def forward_teacher(self, tokens: Tensor, positions: Tensor, centres: Tensor) -> Tensor:
        """A target for every patch."""
        layers = self.teacher(tokens, positions)
        return self.targets(layers, centres)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        return [(self.teacher, encoder.transformer)]
