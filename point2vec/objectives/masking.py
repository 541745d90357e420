"""Which patches to hide, drawn for each cloud, and the shallow transformer that fills them in."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from point2vec.nn.encoder import TransformerEncoderConfig
from point2vec.nn.transformer import Mlp, token
from point2vec.ops import take
from point2vec.utils.errors import require


@dataclass(frozen=True)
class MaskConfig:
    """Which patches are hidden."""

    ratio: float = 0.65
    """Fraction of the patches to hide, rounded down."""
    kind: Literal["random", "block", "inverse_block"] = "random"
    """Hide any patches, those around one centre, or all but those around a few centres."""
    blocks: int = 2
    """Number of centres around which inverse_block keeps patches."""

    def hidden_count(self, num_patches: int) -> int:
        return int(self.ratio * num_patches)

    def check(self, num_patches: int) -> None:
        """Refuse a mask that hides none of this many patches, or all of them."""
        count = self.hidden_count(num_patches)
        require(
            0 < count < num_patches,
            f"model.objective.mask.ratio {self.ratio} hides {count} of {num_patches} patches; "
            "it must hide some and leave some.",
        )
        require(self.blocks > 0, "model.objective.mask.blocks must be positive.")


class Mask(NamedTuple):
    """Which patches are hidden. These are indices, so that every shape is known in advance."""

    visible: Tensor  # (B, V)
    hidden: Tensor  # (B, P - V)

    def merge(self, *parts: Tensor) -> Tensor:
        """Undo the split into visible and hidden patches, so that row i (of P) is patch i again.

        Pass the visible rows (B, V, C) and the hidden rows (B, H, C), or both in one tensor.
        """
        rows = torch.cat(parts, dim=1)
        patch_of_row = torch.cat([self.visible, self.hidden], dim=1)
        row_of_patch = patch_of_row.argsort(1)  # the inverse permutation
        return take(rows, row_of_patch)


def draw_mask(centres: Tensor, config: MaskConfig) -> Mask:
    """One mask for each row of patch centres (B, P, 3)."""
    batch_size, num_patches, _ = centres.shape
    config.check(num_patches)

    # Sort the patches so that the visible ones come first. Sorting noise shuffles them, and the
    # block masks take the first patches of that shuffle as the seeds of their blocks.
    noise = torch.rand(batch_size, num_patches, device=centres.device)
    order = noise.argsort(1)
    if config.kind == "block":
        seed_index = order[:, :1]
        distances = _to_nearest_seed(centres, seed_index)
        order = distances.argsort(1, descending=True)
    elif config.kind == "inverse_block":
        seed_index = order[:, : config.blocks]
        distances = _to_nearest_seed(centres, seed_index)
        order = distances.argsort(1)

    num_visible = num_patches - config.hidden_count(num_patches)
    visible = order[:, :num_visible]
    hidden = order[:, num_visible:]
    return Mask(visible, hidden)


def _to_nearest_seed(centres: Tensor, seed_index: Tensor) -> Tensor:
    """Each centre's squared distance (B, P) to the nearest of the centres at `seed_index`."""
    seeds = take(centres, seed_index)
    offsets = centres[:, :, None] - seeds[:, None]
    squared_distances = offsets.square().sum(-1)  # (B, P, seeds)
    return squared_distances.amin(-1)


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
    """Predicts the hidden patches' features from those of the visible ones.

    It normally uses the encoder's position embeddings as they are. If those have another width
    than its features, as plain centres do, an MLP of its own maps them to that width.
    """

    def __init__(
        self, config: DecoderConfig, sizes: TransformerEncoderConfig, position_width: int
    ) -> None:
        super().__init__()
        self.cross_attention = config.cross_attention
        self.mask_token = token(sizes.dim)
        self.transformer = sizes.make_transformer(config.depth)
        self.position: nn.Module = nn.Identity()
        if position_width != sizes.dim:
            self.position = Mlp(position_width, sizes.position_width, sizes.dim)

    def forward(self, encoded: Tensor, positions: Tensor, mask: Mask) -> Tensor:
        """The visible patches' features (B, V, dim) -> the hidden patches' (B, H, dim)."""
        positions = self.position(positions)
        batch_size, num_hidden = mask.hidden.shape
        mask_tokens = self.mask_token.expand(batch_size, num_hidden, -1)
        if self.cross_attention:
            context = encoded + take(positions, mask.visible)
            hidden_positions = take(positions, mask.hidden)
            return self.transformer(mask_tokens, hidden_positions, context=context).final
        tokens = mask.merge(encoded, mask_tokens)
        return self.transformer(tokens, positions, wanted=mask.hidden).final
