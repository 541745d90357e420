"""The shallow transformer that fills in hidden patches."""

import math
from dataclasses import dataclass

from torch import Tensor, nn

from point2vec.errors import require
from point2vec.nn.encoder import Encoder
from point2vec.nn.transformer import token
from point2vec.nn.transformer_encoder import TransformerEncoderConfig
from point2vec.objectives.masking import Mask
from point2vec.ops import take


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder. Its width, heads and dropout rates are the encoder's."""

    depth: int = 4
    """Number of blocks."""
    cross_attention: bool = False
    """Hidden patches attend to the visible ones only, never to each other."""

    def __post_init__(self) -> None:
        require(self.depth > 0, "model.objective.decoder.depth must be positive.")


def decoder_sizes(encoder: Encoder) -> TransformerEncoderConfig:
    """Our encoder's own sizes. For another kind, the paper's at its width, with up to 4 heads."""
    config = encoder.config
    if isinstance(config, TransformerEncoderConfig):
        return config
    return TransformerEncoderConfig(
        num_patches=config.num_patches,
        patch_size=config.patch_size,
        dim=encoder.width,
        heads=math.gcd(encoder.width, 4),
    )


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, sizes: TransformerEncoderConfig) -> None:
        super().__init__()
        self.cross_attention = config.cross_attention
        self.mask_token = token(sizes.dim)
        self.transformer = sizes.make_transformer(config.depth)

    def forward(self, encoded: Tensor, positions: Tensor, mask: Mask) -> Tensor:
        """The visible patches' features (B, V, dim) -> the hidden patches' (B, H, dim)."""
        blanks = self.mask_token.expand(*mask.hidden.shape, -1)
        if self.cross_attention:
            context = encoded + take(positions, mask.visible)
            return self.transformer(blanks, take(positions, mask.hidden), context=context).final
        return self.transformer(mask.merge(encoded, blanks), positions, wanted=mask.hidden).final
