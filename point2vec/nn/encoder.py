"""The encoder that every task shares: group, embed, add positions, transform."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from point2vec import ops
from point2vec.errors import require
from point2vec.nn.pointnet import PointNet
from point2vec.nn.transformer import Layers, Mlp, Transformer
from point2vec.transforms import take


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder. The defaults are the paper's."""

    num_patches: int = 64
    """Patches a cloud, centred on farthest point samples."""
    patch_size: int = 32
    """Points a patch."""
    radius: float | None = None
    """Group by ball query with this radius, in place of nearest neighbours."""
    pointnet_widths: tuple[int, int, int] = (128, 256, 512)
    """Widths of the patch PointNet's three inner layers."""
    position_width: int = 128
    """Inner width of the position MLP."""
    dim: int = 384
    """Width of the transformer."""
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

    def __post_init__(self) -> None:
        for name in ("num_patches", "patch_size", "position_width", "dim", "depth", "heads"):
            require(getattr(self, name) > 0, f"model.encoder.{name} must be positive.")
        for name in ("dropout", "attention_dropout", "drop_path"):
            require(0 <= getattr(self, name) < 1, f"model.encoder.{name} must be in [0, 1).")
        require(min(self.pointnet_widths) > 0, "model.encoder.pointnet_widths must be positive.")
        require(self.mlp_ratio * self.dim >= 1, "model.encoder.mlp_ratio must be positive.")
        require(self.radius is None or self.radius > 0, "model.encoder.radius must be positive.")
        require(
            self.dim % self.heads == 0,
            f"model.encoder.dim ({self.dim}) must be a multiple of "
            f"model.encoder.heads ({self.heads}).",
        )


DROPOUTS = ("dropout", "attention_dropout", "drop_path")
# The settings that give the weights their meaning. Patch counts and dropout belong to a run.
ARCHITECTURE = (
    "radius",
    "pointnet_widths",
    "position_width",
    "dim",
    "depth",
    "heads",
    "mlp_ratio",
    "position_every_block",
)


class Patches(NamedTuple):
    centres: Tensor  # (B, P, 3)
    offsets: Tensor  # (B, P, K, 3), from the centre
    centre_index: Tensor  # (B, P), into the cloud


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.pointnet = PointNet(config.pointnet_widths, config.dim)
        self.position = Mlp(3, config.position_width, config.dim)
        self.transformer = Transformer(
            config.dim,
            config.depth,
            config.heads,
            config.mlp_ratio,
            config.dropout,
            config.attention_dropout,
            config.drop_path,
            config.position_every_block,
        )

    def group(self, points: Tensor) -> Patches:
        """Cut clouds (B, N, 3) into patches. The first centre is point 0."""
        size, radius = self.config.patch_size, self.config.radius
        centre_index = ops.farthest_point_sample(points, self.config.num_patches)
        centres = take(points, centre_index)
        if radius is None:
            members = ops.knn(centres, points, size)
        else:
            members = ops.ball_query(centres, points, size, radius)
        offsets = take(points, members) - centres[:, :, None]
        return Patches(centres, offsets if radius is None else offsets / radius, centre_index)

    def forward(self, patches: Patches) -> Layers:
        return self.transformer(self.pointnet(patches.offsets), self.position(patches.centres))

    def embed(self, points: Tensor) -> Tensor:
        """Clouds (B, N, 3) -> one vector each (B, 2 * dim)."""
        return pool(self(self.group(points)).final)


def pool(features: Tensor) -> Tensor:
    """(B, P, dim) -> [max, mean] over the patches, (B, 2 * dim)."""
    return torch.cat([features.amax(1), features.mean(1)], dim=-1)
