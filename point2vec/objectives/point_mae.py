"""Point-MAE (Pang et al., 2022): rebuild the points of hidden patches."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from point2vec.nn.encoder import Encoder, Patches, decoder_sizes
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
        config.mask.hidden_count(encoder.config.num_patches)
        self.position = Mlp(3, sizes.position_width, sizes.dim)
        self.decoder = Decoder(config.decoder, sizes)
        self.regressor = Linear(sizes.dim, 3 * encoder.config.patch_size)
        for layer in _linear_layers(encoder):
            nn.init.trunc_normal_(layer.weight, std=0.02)
        for layer in _linear_layers(self.decoder):
            nn.init.xavier_uniform_(layer.weight)
        for layer in _linear_layers(encoder) + _linear_layers(self.decoder):
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, encoder: Encoder, views: list[View]) -> Outcome:
        patches = encoder.group(views[0].points)
        return self.forward_loss(encoder, patches, draw_mask(patches.centres, self.config.mask))

    def forward_loss(self, encoder: Encoder, patches: Patches, mask: Mask) -> Outcome:
        tokens = encoder.tokens_at(patches, mask.visible)
        encoded = encoder.transform(tokens, encoder.positions(take(patches.centres, mask.visible)))
        decoded = self.decoder(encoded.final, self.position(patches.centres), mask)
        rebuilt = self.regressor(decoded).float().unflatten(-1, (-1, 3))  # (B, H, K, 3)
        return Outcome(chamfer(rebuilt, take(patches.offsets[..., :3], mask.hidden)))


def chamfer(first: Tensor, second: Tensor) -> Tensor:
    """The mean squared distance to the other set's nearest point, summed over both directions."""
    squared = (first[..., :, None, :] - second[..., None, :, :]).square().sum(-1)
    return squared.amin(-1).mean() + squared.amin(-2).mean()


def _linear_layers(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
