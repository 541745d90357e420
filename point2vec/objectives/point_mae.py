"""Point-MAE (Pang et al., 2022): rebuild the points of hidden patches."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from point2vec.nn.encoder import Encoder, Patches, decoder_sizes, final_at_patches
from point2vec.nn.fast.layers import Linear
from point2vec.nn.transformer import Mlp
from point2vec.objectives.base import Objective, ObjectiveConfig, Outcome, View
from point2vec.objectives.masking import Decoder, DecoderConfig, Mask, MaskConfig, draw_mask
from point2vec.ops import take


@dataclass(frozen=True)
class PointMaeConfig(ObjectiveConfig):
    """The Point-MAE objective."""

    mask: MaskConfig = field(default_factory=lambda: MaskConfig(ratio=0.6))
    decoder: DecoderConfig = field(default_factory=DecoderConfig)


class PointMae(Objective):
    Config = PointMaeConfig
    config: PointMaeConfig

    def __init__(self, config: PointMaeConfig, encoder: Encoder) -> None:
        super().__init__(config, encoder)
        sizes = decoder_sizes(encoder)
        config.mask.check(encoder.config.num_patches)
        self.position = Mlp(3, sizes.position_width, sizes.dim)
        self.decoder = Decoder(config.decoder, sizes, position_width=sizes.dim)
        num_coordinates = 3 * encoder.config.patch_size
        self.regressor = Linear(sizes.dim, num_coordinates)
        self._initialise_weights(encoder)

    def _initialise_weights(self, encoder: Encoder) -> None:
        encoder_layers = _linear_layers(encoder)
        decoder_layers = _linear_layers(self.decoder)
        for layer in encoder_layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
        for layer in decoder_layers:
            nn.init.xavier_uniform_(layer.weight)
        for layer in encoder_layers + decoder_layers:
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        mask = draw_mask(patches.centres, self.config.mask)
        return self.forward_loss(encoder, patches, mask)

    def forward_loss(self, encoder: Encoder, patches: Patches, mask: Mask) -> Outcome:
        tokens = encoder.tokens_at(patches, mask.visible)
        centres = take(patches.centres, mask.visible)
        positions = encoder.positions(centres)
        layers = encoder.transform(tokens, positions)
        features = final_at_patches(layers, centres)

        decoder_positions = self.position(patches.centres)
        decoded = self.decoder(features, decoder_positions, mask)
        predictions = self.regressor(decoded).float()
        predictions = predictions.unflatten(-1, (-1, 3))  # (B, H, K, 3)

        offsets = patches.offsets[..., :3]
        targets = take(offsets, mask.hidden)
        loss = chamfer(predictions, targets)
        return Outcome(loss)


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance to the other set's nearest point, summed over both directions."""
    first = first.unsqueeze(-2)  # (..., K, 1, 3)
    second = second.unsqueeze(-3)  # (..., 1, K, 3)
    offsets = first - second
    squared_distances = offsets.square().sum(-1)
    first_to_second = squared_distances.amin(-1).mean()
    second_to_first = squared_distances.amin(-2).mean()
    return first_to_second + second_to_first


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    layers = []
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layers.append(layer)
    return layers
