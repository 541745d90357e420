"""What objectives and heads may ask of an encoder, and the paper's encoder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.nn.fast.pointnet import Folding
from point2vec.nn.layout import Layout, measure_layout, weights_behind
from point2vec.nn.transformer import Layers, Mlp, Transformer
from point2vec.ops import take, with_xyz
from point2vec.utils.errors import UserError, require

# Settings that belong to a run. All others give the weights their meaning.
DROPOUTS = ("dropout", "attention_dropout", "drop_path", "patch_dropout")
FREE_SETTINGS = ("name", "num_patches", "patch_size", *DROPOUTS)


@dataclass(frozen=True)
class EncoderConfig:
    """The encoder."""

    name: str = "transformer"
    """transformer, any_pose, or the import path of your own encoder, with its own settings."""
    num_patches: int = 64
    """Patches a cloud, centred on farthest point samples."""
    patch_size: int = 32
    """Points a patch."""
    dim: int = 384
    """Width of a patch's features."""

    def __post_init__(self) -> None:
        for name in ("num_patches", "patch_size", "dim"):
            value = getattr(self, name)
            require(value > 0, f"model.encoder.{name} must be positive.")


class Patches(NamedTuple):
    centres: Tensor  # (B, P, 3)
    offsets: Tensor  # (B, P, K, 3 + C): from the centre, and then the points' channels
    centre_index: Tensor  # (B, P), into the cloud


class Encoder(nn.Module):
    """Turns clouds into features, each of which lies at a centre.

    A subclass gives `tokenize`, `positions` and the module `self.transformer`, which mixes the
    patches: it maps tokens and positions to `Layers`, and lists its layers as `blocks`. That
    module is what a teacher copies, what `frozen_epochs` freezes, and what LoRA adapts.

    To merge patches, leave `positions` out. The mixing step is then given the centres themselves,
    and says in its `Layers` where its features lie.
    """

    Config: ClassVar[type[EncoderConfig]] = EncoderConfig
    transformer: nn.Module
    channel_columns = 0  # how many values follow each point's x, y and z
    ignores_pose = False  # True if the four poses of `data.up_axis any` give the same features

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @property
    def width(self) -> int:
        """The number of channels of the final features."""
        return self.config.dim

    @property
    def blocks(self) -> list[nn.Module]:
        """The layers whose outputs `transform` returns."""
        blocks = self.transformer.get_submodule("blocks")
        return list(blocks.children())

    def group(self, points: Tensor, num_patches: int | None = None) -> Patches:
        """Cut clouds (B, N, 3 + C) into patches, by default as many as the config says.

        The first centre is point 0.
        """
        if num_patches is None:
            num_patches = self.config.num_patches
        return group_points(points, num_patches, self.config.patch_size)

    def add_channels(self, count: int) -> None:
        """Take `count` more values a point, after those taken so far, with the same outputs."""
        raise UserError(
            f"The encoder {self.config.name} takes only x, y and z. Leave data.channels out, or "
            "give it the method `add_channels`."
        )

    def tokenize(self, patches: Patches) -> Tensor:
        """A token (B, P, C) for each patch, from that patch's points alone."""
        raise NotImplementedError

    def positions(self, centres: Tensor) -> Tensor:
        """What the mixing step is told of centres (B, T, 3): an embedding, or the centres."""
        return centres

    def transform(self, tokens: Tensor, positions: Tensor) -> Layers:
        """Mix any number of tokens (B, T, C), each with its position."""
        return self.transformer(tokens, positions)

    def __call__(self, patches: Patches, *args: Any, **kwargs: Any) -> Layers:
        """The result of `forward`, with the centres of all its features."""
        layers = super().__call__(patches, *args, **kwargs)
        return layers.with_centres(patches.centres)

    def forward(self, patches: Patches) -> Layers:
        tokens = self.tokenize(patches)
        positions = self.positions(patches.centres)
        return self.transform(tokens, positions)

    def embed(self, points: Tensor) -> Tensor:
        """Clouds (B, N, 3 + C) -> one vector each (B, 2 * width)."""
        patches = self.group(points)
        features = self(patches).final
        return pool(features)

    # Internal: what our objectives and heads ask for. Our encoder computes no more than that.

    def measure_layout(self) -> Layout:
        return measure_layout(self)

    def weights_behind(self, blocks: Sequence[int]) -> set[nn.Parameter]:
        """The weights on which the outputs of these blocks depend."""
        return weights_behind(self, blocks)

    def tokens_at(self, patches: Patches, index: Tensor, detached: Tensor | None = None) -> Tensor:
        """The tokens at `index` (B, I), followed by those at `detached`, which get no gradient."""
        tokens = self.tokenize(patches)
        if detached is None:
            return take(tokens, index)
        constant_tokens = take(tokens.detach(), detached)
        trained_tokens = take(tokens, index)
        return torch.cat([trained_tokens, constant_tokens], dim=1)

    def features_at(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, index: Tensor
    ) -> Tensor:
        """The final features (B, I, width) at those of the tokens' centres that `index` picks."""
        layers = self.transform(tokens, positions)
        features = final_at_patches(layers, centres)
        return take(features, index)


def group_points(
    points: Tensor, num_patches: int, patch_size: int, radius: float | None = None
) -> Patches:
    """Patches around farthest points: their nearest neighbours, or a ball scaled to radius 1."""
    xyz = points[..., :3]
    centre_index = ops.farthest_point_sample(xyz, num_patches)
    centres = take(xyz, centre_index)
    if radius is None:
        member_index = ops.knn(centres, xyz, patch_size)
    else:
        member_index = ops.ball_query(centres, xyz, patch_size, radius)
    members = take(points, member_index)
    member_xyz = members[..., :3]
    offsets = member_xyz - centres[:, :, None]
    if radius is not None:
        offsets = offsets / radius
    offsets = with_xyz(members, offsets)  # puts the channels back
    return Patches(centres, offsets, centre_index)


def pool(features: Tensor) -> Tensor:
    """(B, P, dim) -> [max, mean] over the patches, (B, 2 * dim)."""
    maximum = features.amax(1)
    mean = features.mean(1)
    return torch.cat([maximum, mean], dim=-1)


def interpolate(centres: Tensor, features: Tensor, queries: Tensor) -> Tensor:
    """Features (B, T, C) at `centres` (B, T, 3) -> features (B, Q, C) at `queries` (B, Q, 3).

    Each query mixes its 3 nearest centres, weighted by the inverse of the squared distance. If the
    queries are the very tensor `centres`, the features are returned as they are.
    """
    if queries is centres:
        return features
    batch_size, num_centres, _ = centres.shape
    num_queries = queries.shape[1]
    num_nearest = min(3, num_centres)
    nearest = ops.knn(queries, centres, num_nearest)  # (B, Q, 3)
    nearest_centres = take(centres, nearest)
    offsets = nearest_centres - queries[:, :, None]
    squared_distances = offsets.square().sum(-1)
    epsilon = torch.finfo(torch.float32).eps
    weights = 1 / (squared_distances + epsilon)
    totals = weights.sum(-1, keepdim=True)
    weights = weights / totals
    mixing = weights.new_zeros(batch_size, num_queries, num_centres)
    mixing = mixing.scatter(2, nearest, weights)
    return mixing @ features


def final_at_patches(layers: Layers, patch_centres: Tensor) -> Tensor:
    """One final feature (B, P, width) for each patch that went in, even if they were merged."""
    layers = layers.with_centres(patch_centres)
    return interpolate(layers.centres, layers.final, patch_centres)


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
    """Fraction of the patches that training leaves out, for speed. The rest are evenly spread."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("position_width", "depth", "heads"):
            value = getattr(self, name)
            require(value > 0, f"model.encoder.{name} must be positive.")
        for name in DROPOUTS:
            rate = getattr(self, name)
            require(0 <= rate < 1, f"model.encoder.{name} must be in [0, 1).")
        require(min(self.pointnet_widths) > 0, "model.encoder.pointnet_widths must be positive.")
        mlp_width = self.mlp_ratio * self.dim
        require(mlp_width >= 1, "model.encoder.mlp_ratio must be positive.")
        if self.radius is not None:
            require(self.radius > 0, "model.encoder.radius must be positive.")
        require(
            self.dim % self.heads == 0,
            f"model.encoder.dim ({self.dim}) must be a multiple of "
            f"model.encoder.heads ({self.heads}).",
        )

    def patches_in(self, training: bool) -> int:
        left_out = int(self.patch_dropout * self.num_patches) if training else 0
        return self.num_patches - left_out

    @property
    def block_settings(self) -> dict[str, Any]:
        """The arguments of a `Transformer`, beside its width and depth."""
        return {
            "heads": self.heads,
            "mlp_ratio": self.mlp_ratio,
            "dropout": self.dropout,
            "attention_dropout": self.attention_dropout,
            "drop_path": self.drop_path,
            "position_every_block": self.position_every_block,
        }

    def make_transformer(self, depth: int) -> Transformer:
        return Transformer(self.dim, depth, **self.block_settings)


class PointNet(Folding):
    """Turns each patch into a token. Calling it gives the result of `plain`."""

    def __init__(self, widths: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        hidden, features, wide = widths
        self.linear1 = nn.Linear(3, hidden, bias=False)
        self.norm1 = nn.BatchNorm1d(hidden)
        self.linear2 = nn.Linear(hidden, features)
        self.linear3 = nn.Linear(2 * features, wide, bias=False)
        self.norm2 = nn.BatchNorm1d(wide)
        self.linear4 = nn.Linear(wide, dim)

    def add_inputs(self, count: int) -> None:
        """Take `count` more values a point, which have no effect at first."""
        layer = self.linear1
        weight = layer.weight.detach()
        padded = F.pad(weight, (0, count))
        layer.weight = nn.Parameter(padded)
        layer.in_features += count

    def plain(self, offsets: Tensor) -> Tensor:
        """(B, P, K, 3 + C) -> (B, P, dim), calling every layer on every point."""
        x = self.linear1(offsets)
        x = _norm_over_points(self.norm1, x).relu()
        x = self.linear2(x)

        patch_maximum = x.amax(2, keepdim=True)
        patch_maximum = patch_maximum.expand_as(x)  # in front of each point's features
        x = torch.cat([patch_maximum, x], dim=-1)
        x = self.linear3(x)
        x = _norm_over_points(self.norm2, x).relu()
        x = self.linear4(x)
        return x.amax(2)


def _norm_over_points(norm: nn.Module, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    return norm(rows).view(x.shape)


class TransformerEncoder(Encoder):
    Config = TransformerEncoderConfig
    config: TransformerEncoderConfig

    def __init__(self, config: TransformerEncoderConfig) -> None:
        super().__init__(config)
        self.pointnet = PointNet(config.pointnet_widths, config.dim)
        self.position = Mlp(3, config.position_width, config.dim)
        self.transformer = config.make_transformer(config.depth)

    def group(self, points: Tensor, num_patches: int | None = None) -> Patches:
        config = self.config
        if num_patches is None:
            num_patches = config.patches_in(self.training)
        return group_points(points, num_patches, config.patch_size, config.radius)

    def add_channels(self, count: int) -> None:
        self.pointnet.add_inputs(count)

    def tokenize(self, patches: Patches) -> Tensor:
        return self.pointnet(patches.offsets)

    def positions(self, centres: Tensor) -> Tensor:
        return self.position(centres)

    def tokens_at(self, patches: Patches, index: Tensor, detached: Tensor | None = None) -> Tensor:
        return self.pointnet.tokens_at(patches.offsets, index, detached)

    def measure_layout(self) -> Layout:
        dim = self.config.dim
        widths = [dim] * self.config.depth
        return Layout(dim, dim, widths, widths, merges=False)

    def weights_behind(self, blocks: Sequence[int]) -> set[nn.Parameter]:
        depth = max(blocks) + 1
        weights: set[nn.Parameter] = set()
        for module in (self.pointnet, self.position, *self.blocks[:depth]):
            weights.update(module.parameters())
        return weights

    def features_at(
        self, tokens: Tensor, positions: Tensor, centres: Tensor, index: Tensor
    ) -> Tensor:
        return self.transformer(tokens, positions, wanted=index).final


def decoder_sizes(encoder: Encoder) -> TransformerEncoderConfig:
    """Our encoder's own sizes, or for another encoder the paper's at that encoder's width."""
    if isinstance(encoder.config, TransformerEncoderConfig):
        return encoder.config
    heads = math.gcd(encoder.width, 4)
    return TransformerEncoderConfig(dim=encoder.width, heads=heads)
