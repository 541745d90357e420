"""The paper's encoder: a small PointNet on each patch, and a transformer over the patches."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.channels import Channel, count_columns
from point2vec.errors import require
from point2vec.nn.encoder import DROPOUTS, Encoder, EncoderConfig, Patches
from point2vec.nn.pointnet import PointNet
from point2vec.nn.transformer import Layers, Mlp, Transformer
from point2vec.registry import Registry


@dataclass(frozen=True)
class TransformerEncoderConfig(EncoderConfig):
    """The encoder. The defaults are the paper's."""

    radius: float | None = None
    """Group by ball query with this radius, in place of nearest neighbours."""
    pointnet_widths: tuple[int, int, int] = (128, 256, 512)
    """Widths of the patch PointNet's three inner layers."""
    position_width: int = 128
    """Inner width of the position MLP."""
    depth: int = 12
    """Number of transformer blocks."""
    heads: int = 6
    """Attention heads a block."""
    mlp_ratio: float = 4.0
    """Width of a block's MLP, as a multiple of dim."""
    position_every_block: bool = True
    """Add the positions before every block, or before the first only."""
    dropout: float = 0.0
    """Dropout in the MLPs and after attention."""
    attention_dropout: float = 0.0
    """Dropout on the attention weights."""
    drop_path: float = 0.0
    """Drop path rate of the last block; it rises linearly from 0."""
    patch_dropout: float = 0.0
    """Share of the patches that training leaves out, to save time. The rest are evenly spread."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("position_width", "depth", "heads"):
            require(getattr(self, name) > 0, f"model.encoder.{name} must be positive.")
        for name in DROPOUTS:
            require(0 <= getattr(self, name) < 1, f"model.encoder.{name} must be in [0, 1).")
        require(min(self.pointnet_widths) > 0, "model.encoder.pointnet_widths must be positive.")
        require(self.mlp_ratio * self.dim >= 1, "model.encoder.mlp_ratio must be positive.")
        require(self.radius is None or self.radius > 0, "model.encoder.radius must be positive.")
        require(
            self.dim % self.heads == 0,
            f"model.encoder.dim ({self.dim}) must be a multiple of "
            f"model.encoder.heads ({self.heads}).",
        )

    def make_transformer(self, depth: int) -> Transformer:
        return Transformer(
            self.dim,
            depth,
            self.heads,
            self.mlp_ratio,
            self.dropout,
            self.attention_dropout,
            self.drop_path,
            self.position_every_block,
        )


class TransformerEncoder(Encoder):
    Config = TransformerEncoderConfig
    config: TransformerEncoderConfig

    def __init__(self, config: TransformerEncoderConfig) -> None:
        super().__init__(config)
        self.pointnet = PointNet(config.pointnet_widths, config.dim)
        self.position = Mlp(3, config.position_width, config.dim)
        self.transformer = config.make_transformer(config.depth)

    def _patch_count(self) -> int:
        dropped = int(self.config.patch_dropout * self.config.num_patches) if self.training else 0
        return self.config.num_patches - dropped

    def _members(self, centres: Tensor, xyz: Tensor) -> Tensor:
        if self.config.radius is None:
            return super()._members(centres, xyz)
        return ops.ball_query(centres, xyz, self.config.patch_size, self.config.radius)

    def _offsets(self, members: Tensor, centres: Tensor) -> Tensor:
        offsets = super()._offsets(members, centres)
        return offsets if self.config.radius is None else offsets / self.config.radius

    def add_channels(self, count: int) -> None:
        first = self.pointnet.linear1
        first.weight = nn.Parameter(F.pad(first.weight.detach(), (0, count)))
        first.in_features += count

    def tokenize(self, patches: Patches) -> Tensor:
        return self.pointnet(patches.offsets)

    def positions(self, centres: Tensor) -> Tensor:
        return self.position(centres)

    def lazy_tokens(self, patches: Patches) -> Callable[[Tensor], Tensor]:
        return self.pointnet.begin(patches.offsets).tokens

    def features_at(self, tokens: Tensor, positions: Tensor, index: Tensor) -> Tensor:
        return self.transformer(tokens, positions, wanted=index).final


ENCODERS = Registry[Encoder]("model.encoder.name", Encoder, {"transformer": TransformerEncoder})


def build_encoder(config: EncoderConfig, channels: Sequence[Channel] = ()) -> Encoder:
    """An untrained encoder of the class that `config` names."""
    encoder = ENCODERS[config.name](config)
    if channels:
        encoder.add_channels(count_columns(channels))
        encoder.channel_columns = count_columns(channels)
    if config.name not in ENCODERS.built_in:
        _check_plugin(encoder, config.name)
    return encoder


@torch.no_grad()
def _check_plugin(encoder: Encoder, name: str) -> None:
    """Mistakes that would otherwise surface deep inside an objective or a head."""
    require(
        "transformer.blocks" in dict(encoder.named_modules()),
        f"{name} needs a module `self.transformer`, with its layers in a ModuleList `blocks`.",
    )
    tokens = torch.ones(2, encoder.config.num_patches, encoder.width)
    layers = copy.deepcopy(encoder.transformer).eval()(tokens, tokens)
    require(
        isinstance(layers, Layers) and len(layers.blocks) == len(encoder.blocks),
        f"{name}: its transformer must return Layers, with the output of each block.",
    )
