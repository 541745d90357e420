"""An optional loss of point2vec, which makes the embedding robust to damage to the cloud."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from point2vec.data.augmentation import AugmentConfig
from point2vec.nn.encoder import Encoder, Patches, pool
from point2vec.objectives.contrastive import gather_from_ranks, info_nce
from point2vec.utils.errors import require


@dataclass(frozen=True)
class DamagedViewConfig:
    """A second view, damaged, whose embedding must be nearest to that of its own cloud."""

    weight: float = 0.0
    """Weight of that contrastive loss. 0 leaves the view out."""
    temperature: float = 0.15
    """Temperature of that loss."""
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
    """Fraction of that view's patches that the student sees."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.objective.crop.weight must not be negative.")
        require(self.temperature > 0, "model.objective.crop.temperature must be positive.")
        require(0 < self.share <= 1, "model.objective.crop.share must be in (0, 1].")

    def augmentation(self, augment: AugmentConfig) -> AugmentConfig:
        """The run's augmentation, with this view's damage."""
        return replace(
            augment,
            crop=self.cut,
            jitter=self.jitter,
            tumble=self.tumble,
            tilt=self.tilt,
            clutter=self.clutter,
        )


def damaged_view_loss(
    encoder: Encoder, points: Tensor, targets: Tensor, config: DamagedViewConfig
) -> Tensor:
    """InfoNCE between damaged clouds (B, N, 3 + C) and the embeddings (B, D) of the whole ones.

    No head stands between the embeddings and the loss. With one, the head learns to undo the
    damage, and the embedding, which is what users get, stays sensitive to it.
    """
    centres, offsets, centre_index = encoder.group(points)
    num_patches = centres.shape[1]
    count = math.ceil(config.share * num_patches)  # the first patches are evenly spread
    centres = centres[:, :count]
    offsets = offsets[:, :count]
    centre_index = centre_index[:, :count]
    patches = Patches(centres, offsets, centre_index)
    features = encoder(patches).final
    embeddings = pool(features).float()

    # Standardised, so that each feature counts alike, as it does for a probe.
    candidates = gather_from_ranks(targets.float(), encoder.training)
    mean = candidates.mean(0)
    std = candidates.std(0, correction=0) + 1e-4
    predictions = (embeddings[None] - mean) / std
    candidates = (candidates - mean) / std
    return info_nce(predictions, candidates, config.temperature)
