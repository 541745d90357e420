"""point2vec (Abou Zeid, Schult, Hermans and Leibe, 2023).

A student sees some patches. A decoder predicts from its outputs what a teacher, who sees them all,
computes for the others.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder, Patches, decoder_sizes, pool
from point2vec.nn.fast.layers import Linear
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.byol import Bootstrap, contrast, rivals_of
from point2vec.objectives.masking import Decoder, DecoderConfig, Mask, MaskConfig, draw_mask
from point2vec.objectives.teacher import TargetConfig, Targets, Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class DamagedViewConfig:
    """A second view, damaged, whose embedding must be nearest to that of its own cloud."""

    weight: float = 0.0
    """Weight of that contrastive loss. 0 leaves the view out."""
    temperature: float = 0.15
    """Of that loss."""
    cut: float = 0.8
    """As model.augment.crop, for that view."""
    jitter: float = 0.04
    """As model.augment.jitter, for that view."""
    tumble: float = 0.0
    """As model.augment.tumble, for that view."""
    tilt: float = 0.0
    """As model.augment.tilt, for that view."""
    clutter: float = 0.0
    """As model.augment.clutter, for that view."""
    share: float = 1.0
    """Share of that view's patches that the student sees."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.objective.crop.weight must not be negative.")
        require(self.temperature > 0, "model.objective.crop.temperature must be positive.")
        require(0 < self.share <= 1, "model.objective.crop.share must be in (0, 1].")

    def augmentation(self, usual: AugmentConfig) -> AugmentConfig:
        own: dict[str, Any] = {x: getattr(self, x) for x in ("jitter", "tumble", "tilt", "clutter")}
        return replace(usual, crop=self.cut, **own)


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
        tokens, positions = self._tokens(encoder, patches, mask), encoder.positions(patches.centres)
        targets, taught = self.forward_teacher(tokens, positions, mask)
        encoded, predictions = self.forward_student(encoder, tokens, positions, mask)

        loss, crop = self.targets.loss(predictions, targets), self.config.crop
        if self.bootstrap is not None:
            loss = loss + self.config.global_weight * self.bootstrap(pool(encoded), pool(taught))
        if damaged is not None:
            with torch.no_grad():  # the student's own, since the teacher's lag behind them
                wholes = pool(encoder.transform(tokens, positions).final)
            loss = loss + crop.weight * damaged_view_loss(encoder, damaged, wholes, crop)
        return Outcome(loss, predictions, targets)

    def forward_teacher(self, tokens: Tensor, positions: Tensor, mask: Mask) -> tuple[Tensor, ...]:
        """The hidden patches' targets (M * B, H, dim), and every patch's features (B, P, dim)."""
        layers = self.teacher(tokens, positions)
        return take(self._per_mask(self.targets(layers)), mask.hidden), layers.final

    def forward_student(
        self, encoder: Encoder, tokens: Tensor, positions: Tensor, mask: Mask
    ) -> tuple[Tensor, Tensor]:
        """The visible patches' features (M * B, V, dim), and the predictions of the targets."""
        tokens, positions = self._per_mask(tokens), self._per_mask(positions)
        encoded = encoder.transform(take(tokens, mask.visible), take(positions, mask.visible)).final
        return encoded, self.regressor(self.decoder(encoded, positions, mask))

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        pairs: list[tuple[Teacher, nn.Module]] = [(self.teacher, encoder.transformer)]
        if self.bootstrap is not None:
            pairs.append((self.bootstrap.teacher, self.bootstrap.projector))
        return pairs

    def _tokens(self, encoder: Encoder, patches: Patches, mask: Mask) -> Tensor:
        """Every patch's (B, P, dim). Those that only the teacher reads get no gradient."""
        if self.config.masks_per_cloud > 1:
            return encoder.tokenize(patches)
        return mask.merge(encoder.tokens_at(patches, mask.visible, detached=mask.hidden))

    def _per_mask(self, x: Tensor) -> Tensor:
        """(B, ...) -> (M * B, ...), once for each mask."""
        masks = self.config.masks_per_cloud
        return x if masks == 1 else x.repeat(masks, 1, 1)


def damaged_view_loss(
    encoder: Encoder, points: Tensor, wholes: Tensor, config: DamagedViewConfig
) -> Tensor:
    """Between damaged clouds (B, N, 3 + C) and the embeddings (B, D) of the whole ones.

    No head stands between the embeddings and the loss. With one, the head learns to undo the
    damage, and the embedding, which is what users get, stays sensitive to it.
    """
    patches = encoder.group(points)
    count = math.ceil(config.share * patches.centres.shape[1])  # the first are evenly spread
    damaged = pool(encoder(Patches(*(of[:, :count] for of in patches))).final).float()
    # Standardised, so that each feature counts alike, as it does for a probe.
    rivals = rivals_of(wholes.float(), encoder.training)
    mean, spread = rivals.mean(0), rivals.std(0, correction=0) + 1e-4
    return contrast((damaged[None] - mean) / spread, (rivals - mean) / spread, config.temperature)
