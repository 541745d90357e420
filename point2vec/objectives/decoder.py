"""The shallow transformer that fills in hidden patches."""

from dataclasses import dataclass

from torch import Tensor, nn

from point2vec.errors import require
from point2vec.nn.encoder import EncoderConfig
from point2vec.nn.transformer import Transformer, token
from point2vec.objectives.masking import Mask
from point2vec.transforms import take


@dataclass(frozen=True)
class DecoderConfig:
    """The decoder. Its width, heads and dropout rates are the encoder's."""

    depth: int = 4
    """Number of blocks."""
    cross_attention: bool = False
    """Hidden patches attend to the visible ones only, never to each other."""

    def __post_init__(self) -> None:
        require(self.depth > 0, "model.objective.decoder.depth must be positive.")


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, encoder: EncoderConfig) -> None:
        super().__init__()
        self.cross_attention = config.cross_attention
        self.mask_token = token(encoder.dim)
        self.transformer = Transformer(
            encoder.dim,
            config.depth,
            encoder.heads,
            encoder.mlp_ratio,
            encoder.dropout,
            encoder.attention_dropout,
            encoder.drop_path,
            encoder.position_every_block,
        )

    def forward(self, encoded: Tensor, positions: Tensor, mask: Mask) -> Tensor:
        """The visible patches' features (B, V, dim) -> the hidden patches' (B, H, dim)."""
        blanks = self.mask_token.expand(*mask.hidden.shape, -1)
        if self.cross_attention:
            context = encoded + take(positions, mask.visible)
            return self.transformer(blanks, take(positions, mask.hidden), context=context).final
        return self.transformer(mask.merge(encoded, blanks), positions, wanted=mask.hidden).final
