"""A second, damaged view of each cloud, whose embedding must still pick out the whole's.

No head stands between the embeddings and the loss. With one, the head learns to undo the damage,
and the embedding, which is what users get, stays sensitive to it.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from point2vec.augmentation import AugmentConfig
from point2vec.errors import require
from point2vec.nn.encoder import Encoder, Patches, pool
from point2vec.objectives.contrast import contrast, rivals_of


@dataclass(frozen=True)
class DamagedViewConfig:
    """A second view, cut and noisy, whose embedding must be nearest to that of its own cloud."""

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
    share: float = 1.0
    """Share of that view's patches that the student sees."""

    def __post_init__(self) -> None:
        require(self.weight >= 0, "model.objective.crop.weight must not be negative.")
        require(self.temperature > 0, "model.objective.crop.temperature must be positive.")
        require(0 < self.share <= 1, "model.objective.crop.share must be in (0, 1].")

    def augmentation(self, usual: AugmentConfig) -> AugmentConfig:
        return replace(usual, crop=self.cut, jitter=self.jitter, tumble=self.tumble)


def damaged_view_loss(
    encoder: Encoder, points: Tensor, wholes: Tensor, config: DamagedViewConfig
) -> Tensor:
    """Between damaged clouds (B, N, 3 + C) and the embeddings (B, D) of the whole ones."""
    patches = encoder.group(points)
    count = math.ceil(config.share * patches.centres.shape[1])  # the first are evenly spread
    damaged = pool(encoder(Patches(*(of[:, :count] for of in patches))).final).float()
    # Standardised, so that each feature counts alike, as it does for a probe.
    rivals = rivals_of(wholes.float(), encoder.training)
    mean, spread = rivals.mean(0), rivals.std(0, correction=0) + 1e-4
    return contrast((damaged[None] - mean) / spread, (rivals - mean) / spread, config.temperature)
