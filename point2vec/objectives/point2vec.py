"""point2vec (Abou Zeid, Schult, Hermans and Leibe, 2023).

A student sees some patches. A decoder predicts from its outputs what a teacher, who sees them all,
computes for the others.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from point2vec.augmentation import AugmentConfig
from point2vec.errors import require
from point2vec.nn.encoder import Encoder, Patches, pool
from point2vec.nn.linear import Linear
from point2vec.objectives.bootstrap import Bootstrap
from point2vec.objectives.damaged_view import DamagedViewConfig, damaged_view_loss
from point2vec.objectives.decoder import Decoder, DecoderConfig, decoder_sizes
from point2vec.objectives.masking import Mask, MaskConfig, draw_mask
from point2vec.objectives.objective import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.targets import TargetConfig, Targets
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take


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
    """Makes that loss contrastive: a cloud must be told from the batch's others."""
    crop: DamagedViewConfig = field(default_factory=DamagedViewConfig)

    def __post_init__(self) -> None:
        require(self.masks_per_cloud > 0, "model.objective.masks_per_cloud must be positive.")
        require(self.global_weight >= 0, "model.objective.global_weight must not be negative.")
        require(
            self.global_temperature is None or self.global_temperature > 0,
            "model.objective.global_temperature must be positive, or null.",
        )


class Point2Vec(Objective):
    Config = Point2VecConfig
    config: Point2VecConfig

    def __init__(self, config: Point2VecConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        dim = encoder.width
        config.mask.hidden_count(encoder.config.num_patches)
        self.decoder = Decoder(config.decoder, decoder_sizes(encoder))
        self.regressor = Linear(dim, dim)
        self.teacher = Teacher(encoder.transformer)
        self.targets = Targets(config.target, len(encoder.blocks))
        self.compares_clouds = bool(config.global_weight or config.crop.weight)
        self.bootstrap = Bootstrap(dim, config.global_temperature) if config.global_weight else None

    def view_settings(self, usual: AugmentConfig) -> list[AugmentConfig]:
        crop = self.config.crop
        return [usual, crop.augmentation(usual)] if crop.weight else [usual]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        mask = draw_mask(self._per_mask(patches.centres), self.config.mask)
        damaged = views[1].points if self.config.crop.weight else None
        return self.forward_loss(encoder, patches, mask, damaged)

    def forward_loss(
        self, encoder: Encoder, patches: Patches, mask: Mask, damaged: Tensor | None = None
    ) -> Outcome:
        tokens = self._tokens(encoder, patches, mask)  # (B, P, dim)
        positions = encoder.positions(patches.centres)
        targets, taught = self._teach(tokens, positions)
        targets = take(self._per_mask(targets), mask.hidden)  # (M * B, H, dim)

        repeated = self._per_mask(tokens), self._per_mask(positions)
        encoded = encoder.transform(*(take(of, mask.visible) for of in repeated)).final
        predictions = self.regressor(self.decoder(encoded, repeated[1], mask))

        loss, crop = self.targets.loss(predictions, targets), self.config.crop
        if self.bootstrap is not None:
            loss = loss + self.config.global_weight * self.bootstrap(pool(encoded), pool(taught))
        if damaged is not None:
            with torch.no_grad():  # the student's own, since the teacher's lag behind them
                wholes = pool(encoder.transform(tokens, positions).final)
            loss = loss + crop.weight * damaged_view_loss(encoder, damaged, wholes, crop)
        return Outcome(loss, predictions, targets)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        pairs: list[tuple[Teacher, nn.Module]] = [(self.teacher, encoder.transformer)]
        if self.bootstrap is not None:
            pairs.append((self.bootstrap.teacher, self.bootstrap.projector))
        return pairs

    def _tokens(self, encoder: Encoder, patches: Patches, mask: Mask) -> Tensor:
        if self.config.masks_per_cloud > 1:
            return encoder.tokenize(patches)
        tokens_at = encoder.lazy_tokens(patches)
        with torch.no_grad():  # only the teacher reads these
            hidden = tokens_at(mask.hidden)
        return mask.merge(tokens_at(mask.visible), hidden)

    def _teach(self, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's target and final features for each patch. Its other layers are freed."""
        layers = self.teacher(tokens, positions)
        return self.targets(layers), layers.final

    def _per_mask(self, x: Tensor) -> Tensor:
        """(B, ...) -> (M * B, ...), once for each mask."""
        masks = self.config.masks_per_cloud
        return x if masks == 1 else x.repeat(masks, 1, 1)
