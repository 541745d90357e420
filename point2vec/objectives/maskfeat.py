"""MaskFeat (Wei et al., 2022) for points: predict measures of each patch's shape.

On scenes, a teacher's features are mostly a patch's position, which the student is told anyway.
Roughness, slope and height above the surroundings cannot be read off the position.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec import ops
from point2vec.nn.encoder import Encoder, Patches, decoder_sizes
from point2vec.nn.fast.layers import Linear, without_autocast
from point2vec.nn.scene_head import MEASURES, local_shape, nearest_rows, squash
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.masking import Decoder, DecoderConfig, MaskConfig, draw_mask
from point2vec.objectives.teacher import normalise
from point2vec.ops import take

_SPACING = 0.05  # about that of the points, in a crop and in the unit sphere alike
_NEIGHBOURS = 12
_REACHES = (0.2, 0.5, 1.5)  # within which the lowest point is looked for
_OF_GEOMETRY = 2 * (MEASURES + 2) + len(_REACHES)


@dataclass(frozen=True)
class MaskFeatConfig(ObjectiveConfig):
    """The MaskFeat objective."""

    mask: MaskConfig = field(default_factory=lambda: MaskConfig(ratio=0.4))
    decoder: DecoderConfig = field(default_factory=lambda: DecoderConfig(1, cross_attention=True))


class MaskFeat(Objective):
    Config = MaskFeatConfig
    config: MaskFeatConfig

    def __init__(self, config: MaskFeatConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        config.mask.hidden_count(encoder.config.num_patches)
        self.decoder = Decoder(config.decoder, decoder_sizes(encoder))
        outputs = _OF_GEOMETRY + encoder.channel_columns
        self.of_visible = Linear(encoder.width, outputs)
        self.of_hidden = Linear(encoder.width, outputs)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        mask = draw_mask(patches.centres, self.config.mask)
        positions = encoder.positions(patches.centres)
        tokens = encoder.tokens_at(patches, mask.visible)
        encoded = encoder.transform(tokens, take(positions, mask.visible)).final
        decoded = self.decoder(encoded, positions, mask)
        predictions = mask.merge(self.of_visible(encoded), self.of_hidden(decoded)).float()
        with without_autocast(predictions):
            targets = normalise(describe_patches(views[0].points[..., :3], patches), "batch")
        return Outcome(F.smooth_l1_loss(predictions, targets), predictions, targets)


def describe_patches(xyz: Tensor, patches: Patches) -> Tensor:
    """The mean and spread of the points' local shapes, each patch's heights, and its channels."""
    neighbours = nearest_rows(xyz, min(_NEIGHBOURS, xyz.shape[1]))
    shape, _, above = local_shape(xyz.flatten(0, 1) / _SPACING, neighbours)
    of_points = torch.cat([shape, squash(above)], dim=1).unflatten(0, xyz.shape[:2])
    members = take(of_points, ops.knn(patches.centres, xyz, patches.offsets.shape[2]))
    means = members.mean(2)  # (B, P, measures)
    spreads = (members - means[:, :, None]).square().mean(2).sqrt()

    (x, y, z), (at_x, at_y, at_z) = xyz[:, None].unbind(-1), patches.centres[:, :, None].unbind(-1)
    across = (x - at_x).square() + (z - at_z).square()  # (B, P, N)
    lows = [y.where(across < reach**2, torch.inf).amin(2, keepdim=True) for reach in _REACHES]
    heights = squash((at_y - torch.cat(lows, dim=2)) / _SPACING)
    return torch.cat([means, spreads, heights, patches.offsets[..., 3:].mean(2)], dim=-1)
