"""point2vec (Abou Zeid, Schult, Hermans and Leibe, 2023).

A mask hides most of a cloud's patches. The teacher, an exponential moving average of the student,
sees all patches, and its features are the targets. The student sees the visible patches only, and
a shallow decoder predicts the hidden patches' targets from the student's features.

Shapes: B clouds, M masks for each cloud, and P patches, of which V are visible and H are hidden.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder, Patches, decoder_sizes, final_at_patches, pool
from point2vec.nn.fast.layers import Linear
from point2vec.nn.transformer import Layers
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.contrastive import Bootstrap
from point2vec.objectives.damaged_view import DamagedViewConfig, damaged_view_loss
from point2vec.objectives.masking import Decoder, DecoderConfig, Mask, MaskConfig, draw_mask
from point2vec.objectives.teacher import TargetConfig, Targets, Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class Point2VecConfig(ObjectiveConfig):
    """The point2vec objective. The defaults are the paper's."""

    mask: MaskConfig = field(default_factory=MaskConfig)
    decoder: DecoderConfig = field(default_factory=DecoderConfig)
    target: TargetConfig = field(default_factory=TargetConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    masks_per_cloud: int = 1
    """Train on this many masks for each pass of the PointNet and the teacher."""
    global_weight: float = 0.0
    """Weight of BYOL's loss between the pooled visible patches and the teacher's pooled whole."""
    global_temperature: float | None = None
    """If set, each cloud must also be told apart from the others in its batch."""
    crop: DamagedViewConfig = field(default_factory=DamagedViewConfig)

    def __post_init__(self) -> None:
        require(self.masks_per_cloud > 0, "model.objective.masks_per_cloud must be positive.")
        require(self.global_weight >= 0, "model.objective.global_weight must not be negative.")
        if self.global_temperature is not None:
            require(
                self.global_temperature > 0,
                "model.objective.global_temperature must be positive, or null.",
            )


class Inputs(NamedTuple):
    """What the student and the teacher share."""

    tokens: Tensor  # (B, P, dim)
    positions: Tensor  # (B, P, dim)
    centres: Tensor  # (B, P, 3)


class Point2Vec(Objective):
    Config = Point2VecConfig
    config: Point2VecConfig

    def __init__(self, config: Point2VecConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        config.mask.check(encoder.config.num_patches)
        dim = encoder.width
        layout = encoder.measure_layout()
        self.targets = Targets(config.target, layout)
        sizes = decoder_sizes(encoder)
        self.decoder = Decoder(config.decoder, sizes, layout.position_width)
        self.regressor = Linear(dim, self.targets.width)
        self.teacher = Teacher(encoder.transformer)

        # The paper has no losses on whole clouds. `Bootstrap` holds the heads of the global loss.
        self.bootstrap = None
        if config.global_weight:
            self.bootstrap = Bootstrap(dim, config.global_temperature)
        self.compares_clouds = bool(config.global_weight or config.crop.weight)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        centres = self._repeat_for_masks(patches.centres)
        mask = draw_mask(centres, self.config.mask)
        damaged_points = None
        if self.config.crop.weight:
            damaged_points = views[1].points
        return self.forward_loss(encoder, patches, mask, damaged_points)

    def forward_loss(
        self, encoder: Encoder, patches: Patches, mask: Mask, damaged_points: Tensor | None = None
    ) -> Outcome:
        """One step of the method, for these patches and this mask."""
        tokens = self._tokenize(encoder, patches, mask)
        positions = encoder.positions(patches.centres)
        inputs = Inputs(tokens, positions, patches.centres)

        targets, teacher_features = self.forward_teacher(inputs, mask)
        predictions, student_features = self.forward_student(encoder, inputs, mask)
        loss = self.targets.loss(predictions, targets)

        # The paper's loss ends here. These two terms are off by default.
        if self.bootstrap is not None:
            loss = loss + self._global_loss(self.bootstrap, student_features, teacher_features)
        if damaged_points is not None:
            loss = loss + self._crop_loss(encoder, inputs, damaged_points)
        return Outcome(loss, predictions, targets)

    def forward_teacher(self, inputs: Inputs, mask: Mask) -> tuple[Tensor, Tensor]:
        """The hidden patches' targets (M * B, H, dim), and the teacher's final features."""
        layers = self.teacher(inputs.tokens, inputs.positions)
        targets = self.targets(layers, inputs.centres)  # the normalised mean of the upper blocks
        targets = self._repeat_for_masks(targets)
        return take(targets, mask.hidden), layers.final

    def forward_student(
        self, encoder: Encoder, inputs: Inputs, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """The predictions of the targets (M * B, H, dim), and the student's final features."""
        tokens = self._repeat_for_masks(inputs.tokens)
        positions = self._repeat_for_masks(inputs.positions)
        visible_tokens = take(tokens, mask.visible)
        visible_positions = take(positions, mask.visible)
        layers = encoder.transform(visible_tokens, visible_positions)

        features = self._visible_features(layers, inputs, mask)
        decoded = self.decoder(features, positions, mask)
        predictions = self.regressor(decoded)
        return predictions, layers.final

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        pairs: list[tuple[Teacher, nn.Module]] = [(self.teacher, encoder.transformer)]
        if self.bootstrap is not None:
            head = self.bootstrap
            pairs.append((head.teacher, head.projector))
        return pairs

    def view_settings(self, augment: AugmentConfig) -> list[AugmentConfig]:
        if self.config.crop.weight:
            return [augment, self.config.crop.augmentation(augment)]
        return [augment]

    def _tokenize(self, encoder: Encoder, patches: Patches, mask: Mask) -> Tensor:
        """A token (B, P, dim) for every patch.

        With one mask, only the teacher reads the hidden patches, so their gradient is skipped to
        save time. With several masks, any patch may be visible in one, so all keep their gradient.
        """
        if self.config.masks_per_cloud > 1:
            return encoder.tokenize(patches)
        tokens = encoder.tokens_at(patches, mask.visible, detached=mask.hidden)
        return mask.merge(tokens)

    def _visible_features(self, layers: Layers, inputs: Inputs, mask: Mask) -> Tensor:
        """The student's feature (M * B, V, dim) for each visible patch.

        If the encoder has merged patches, its fewer features are interpolated back to them.
        """
        has_merged_patches = layers.centres is not None
        if not has_merged_patches:
            return layers.final
        centres = self._repeat_for_masks(inputs.centres)
        visible_centres = take(centres, mask.visible)
        return final_at_patches(layers, visible_centres)

    def _global_loss(
        self, bootstrap: Bootstrap, student_features: Tensor, teacher_features: Tensor
    ) -> Tensor:
        """The weighted loss between the student's and the teacher's embeddings of each cloud."""
        student_embeddings = pool(student_features)
        teacher_embeddings = pool(teacher_features)
        loss = bootstrap(student_embeddings, teacher_embeddings)
        return self.config.global_weight * loss

    def _crop_loss(self, encoder: Encoder, inputs: Inputs, damaged_points: Tensor) -> Tensor:
        """The weighted loss of matching each damaged copy to its original."""
        crop = self.config.crop
        with torch.no_grad():  # from the student, since the teacher's embeddings lag behind
            whole_features = encoder.transform(inputs.tokens, inputs.positions).final
            embeddings = pool(whole_features)
        loss = damaged_view_loss(encoder, damaged_points, embeddings, crop)
        return crop.weight * loss

    def _repeat_for_masks(self, x: Tensor) -> Tensor:
        """One copy of the batch for each mask: (B, P, C) -> (M * B, P, C)."""
        num_masks = self.config.masks_per_cloud
        if num_masks == 1:
            return x
        return x.repeat(num_masks, 1, 1)
