"""Which patches to hide, drawn for each cloud, and the shallow transformer that fills them in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from point2vec.nn.encoder import TransformerEncoderConfig
from point2vec.nn.transformer import token
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class MaskConfig:
    """Which patches are hidden."""

    ratio: float = 0.65
    """Share of the patches to hide, rounded down."""
    kind: Literal["random", "block", "inverse_block"] = "random"
    """Hide any patches, those around one centre, or all but those around a few centres."""
    blocks: int = 2
    """Number of centres around which inverse_block keeps patches."""

    def hidden_count(self, patches: int) -> int:
        count = int(self.ratio * patches)
        require(
            0 < count < patches,
            f"model.objective.mask.ratio {self.ratio} hides {count} of {patches} patches; "
            "it must hide some and leave some.",
        )
        require(self.blocks > 0, "model.objective.mask.blocks must be positive.")
        return count


class Mask(NamedTuple):
    """Indices, not flags, so that every shape is known in advance."""

    visible: Tensor  # (B, V)
    hidden: Tensor  # (B, P - V)

    def merge(self, *parts: Tensor) -> Tensor:
        """Put the visible patches' rows, followed by the hidden ones', back in patch order."""
        order = torch.cat([self.visible, self.hidden], dim=1).argsort(1)
        return take(torch.cat(parts, dim=1), order)


def draw_mask(centres: Tensor, config: MaskConfig) -> Mask:
    """One mask for each row of patch centres (B, P, 3)."""
    batch, patches = centres.shape[:2]
    order = torch.rand(batch, patches, device=centres.device).argsort(1)
    if config.kind != "random":
        seeds = take(centres, order[:, : 1 if config.kind == "block" else config.blocks])
        distance = (centres[:, :, None] - seeds[:, None]).square().sum(-1).amin(-1)
        order = distance.argsort(1, descending=config.kind == "block")
    shown = patches - config.hidden_count(patches)
    return Mask(order[:, :shown], order[:, shown:])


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
