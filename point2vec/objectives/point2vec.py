"""point2vec (Abou Zeid, Schult, Hermans and Leibe, 2023).

A student sees some patches. A decoder predicts from its outputs what a teacher, who sees them all,
computes for the others.
"""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from point2vec.augmentation import AugmentConfig
from point2vec.errors import require
from point2vec.nn.encoder import Encoder, Patches, pool
from point2vec.nn.linear import Linear
from point2vec.objectives.bootstrap import Bootstrap
from point2vec.objectives.decoder import Decoder, DecoderConfig, decoder_sizes
from point2vec.objectives.masking import Mask, MaskConfig, draw_mask
from point2vec.objectives.objective import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.targets import TargetConfig, Targets
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.transforms import take


@dataclass(frozen=True)
class DamagedViewConfig:
    """A second, damaged view that only the student sees. It must still recognise the whole."""

    weight: float = 0.0
    """Weight of BYOL's loss between that view and the teacher's whole. 0 leaves the view out."""
    cut: float = 0.7
    """As model.augment.crop, for that view."""
    jitter: float = 0.04
    """As model.augment.jitter, for that view."""
    tumble: float = 0.0
    """As model.augment.tumble, for that view."""
    share: float = 0.5
    """Share of that view's patches that the student sees."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.objective.crop.weight must not be negative.")
        require(0 < self.share <= 1, "model.objective.crop.share must be in (0, 1].")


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
    """Makes that loss and the crop's contrastive: a cloud must be told from the batch's others."""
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
        self.bootstrap = Bootstrap(dim, config.global_temperature) if self.compares_clouds else None

    def view_settings(self, usual: AugmentConfig) -> list[AugmentConfig]:
        crop = self.config.crop
        damaged = replace(usual, crop=crop.cut, jitter=crop.jitter, tumble=crop.tumble)
        return [usual, damaged] if crop.weight else [usual]

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        mask = draw_mask(self._per_mask(patches.centres), self.config.mask)
        damaged = self._encode_damaged(encoder, views[1]) if self.config.crop.weight else None
        return self.forward_loss(encoder, patches, mask, damaged)

    def forward_loss(
        self, encoder: Encoder, patches: Patches, mask: Mask, damaged: Tensor | None = None
    ) -> Outcome:
        tokens = self._tokens(encoder, patches, mask)  # (B, P, dim)
        positions = encoder.positions(patches.centres)
        targets, taught = self._teach(tokens, positions)
        targets = take(self._per_mask(targets), mask.hidden)  # (M * B, H, dim)

        tokens, positions = self._per_mask(tokens), self._per_mask(positions)
        encoded = encoder.transform(take(tokens, mask.visible), take(positions, mask.visible))
        predictions = self.regressor(self.decoder(encoded.final, positions, mask))

        loss = self.targets.loss(predictions, targets)
        if self.bootstrap is not None:
            students = [(self.config.global_weight, pool(encoded.final))]
            students += [] if damaged is None else [(self.config.crop.weight, damaged)]
            for weight, student in students:
                if weight:
                    loss = loss + weight * self.bootstrap(student, pool(taught))
        return Outcome(loss, predictions, targets)

    def teachers(self, encoder: Encoder) -> list[tuple[Teacher, nn.Module]]:
        pairs: list[tuple[Teacher, nn.Module]] = [(self.teacher, encoder.transformer)]
        if self.bootstrap is not None:
            pairs.append((self.bootstrap.teacher, self.bootstrap.projector))
        return pairs

    def _encode_damaged(self, encoder: Encoder, view: View) -> Tensor:
        """From its first patches, which farthest point sampling has spread over all of it."""
        patches = encoder.group(view.points)
        count = math.ceil(self.config.crop.share * patches.centres.shape[1])
        return pool(encoder(Patches(*(of[:, :count] for of in patches))).final)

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
