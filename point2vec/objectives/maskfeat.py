"""MaskFeat (Wei et al., 2022) for points: predict measures of each patch's shape.

On scenes, a teacher's features are mostly a patch's position, which the student is told anyway.
Roughness, slope and height above the surroundings cannot be read off the position.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec import ops
from point2vec.nn.encoder import Encoder, Patches, decoder_sizes, final_at_patches
from point2vec.nn.fast.layers import Linear, without_autocast
from point2vec.nn.scene_head import MEASURES, local_shape, nearest_rows, squash
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.masking import Decoder, DecoderConfig, MaskConfig, draw_mask
from point2vec.objectives.teacher import normalise
from point2vec.ops import take

_SPACING = 0.05  # about that of the points, in a crop and in the unit sphere alike
_NEIGHBOURS = 12
_REACHES = (0.2, 0.5, 1.5)  # within which the lowest point is looked for
_GEOMETRY_WIDTH = 2 * (MEASURES + 2) + len(_REACHES)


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
        config.mask.check(encoder.config.num_patches)
        layout = encoder.measure_layout()
        sizes = decoder_sizes(encoder)
        self.decoder = Decoder(config.decoder, sizes, layout.position_width)
        outputs = _GEOMETRY_WIDTH + encoder.channel_columns
        self.of_visible = Linear(encoder.width, outputs)
        self.of_hidden = Linear(encoder.width, outputs)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        points = views[0].points
        patches = encoder.group(points)
        mask = draw_mask(patches.centres, self.config.mask)
        positions = encoder.positions(patches.centres)
        tokens = encoder.tokens_at(patches, mask.visible)
        visible_positions = take(positions, mask.visible)
        visible_centres = take(patches.centres, mask.visible)
        layers = encoder.transform(tokens, visible_positions)
        encoded = final_at_patches(layers, visible_centres)
        decoded = self.decoder(encoded, positions, mask)

        visible_predictions = self.of_visible(encoded)
        hidden_predictions = self.of_hidden(decoded)
        predictions = mask.merge(visible_predictions, hidden_predictions)
        predictions = predictions.float()
        with without_autocast(predictions):
            xyz = points[..., :3]
            measures = describe_patches(xyz, patches)
            targets = normalise(measures, "batch")
        loss = F.smooth_l1_loss(predictions, targets)
        return Outcome(loss, predictions, targets)


def describe_patches(xyz: Tensor, patches: Patches) -> Tensor:
    """The mean and spread of the points' local shapes, each patch's heights, and its channels."""
    heights = _heights_above_lowest(xyz, patches.centres)

    patch_size = patches.offsets.shape[2]
    point_measures = _describe_points(xyz)
    members = ops.knn(patches.centres, xyz, patch_size)
    member_measures = take(point_measures, members)  # (B, P, K, measures)
    means = member_measures.mean(2)
    deviations = member_measures - means[:, :, None]
    spreads = deviations.square().mean(2).sqrt()
    member_channels = patches.offsets[..., 3:]
    channels = member_channels.mean(2)
    return torch.cat([means, spreads, heights, channels], dim=-1)


def _describe_points(xyz: Tensor) -> Tensor:
    """Measures (B, N, measures) of the shape around each point."""
    batch_size, num_points, _ = xyz.shape
    num_neighbours = min(_NEIGHBOURS, num_points)
    neighbours = nearest_rows(xyz, num_neighbours)
    positions = xyz.flatten(0, 1) / _SPACING
    shape, _, heights = local_shape(positions, neighbours)
    heights = squash(heights)
    measures = torch.cat([shape, heights], dim=1)
    return measures.unflatten(0, (batch_size, num_points))


def _heights_above_lowest(xyz: Tensor, centres: Tensor) -> Tensor:
    """Each centre's height (B, P, reaches) above the lowest point within each reach."""
    x, y, z = xyz[:, None].unbind(-1)
    centre_x, centre_y, centre_z = centres[:, :, None].unbind(-1)
    squared_distances = (x - centre_x).square()  # (B, P, N), in the horizontal plane
    squared_distances += (z - centre_z).square()
    lowest = []
    for reach in _REACHES:
        is_near = squared_distances < reach**2
        lowest.append(_masked_minimum(y, is_near))
    heights = centre_y - torch.cat(lowest, dim=2)
    return squash(heights / _SPACING)


def _masked_minimum(values: Tensor, is_counted: Tensor) -> Tensor:
    counted = values.where(is_counted, torch.inf)
    return counted.amin(-1, keepdim=True)
