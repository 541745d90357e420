"""point2vec (Abou Zeid, Schult, Hermans and Leibe, 2023).

A student sees some patches. A decoder predicts from its outputs what a teacher, who sees them all,
computes for the others.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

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

    def __post_init__(self) -> None:
        require(self.masks_per_cloud > 0, "model.objective.masks_per_cloud must be positive.")
        require(self.global_weight >= 0, "model.objective.global_weight must not be negative.")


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
        self.bootstrap = Bootstrap(dim) if config.global_weight else None
        self.compares_clouds = self.bootstrap is not None

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        return self.forward_loss(
            encoder, patches, draw_mask(self._per_mask(patches.centres), self.config.mask)
        )

    def forward_loss(self, encoder: Encoder, patches: Patches, mask: Mask) -> Outcome:
        tokens = self._tokens(encoder, patches, mask)  # (B, P, dim)
        positions = encoder.positions(patches.centres)
        targets, taught = self._teach(tokens, positions)
        targets = take(self._per_mask(targets), mask.hidden)  # (M * B, H, dim)

        tokens, positions = self._per_mask(tokens), self._per_mask(positions)
        encoded = encoder.transform(take(tokens, mask.visible), take(positions, mask.visible))
        predictions = self.regressor(self.decoder(encoded.final, positions, mask))

        loss = self.targets.loss(predictions, targets)
        if self.bootstrap is not None:
            agreement = self.bootstrap(pool(encoded.final), pool(taught))
            loss = loss + self.config.global_weight * agreement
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
