"""A small hierarchical encoder after Point-M2AE (Zhang et al., 2022), as a plug-in.

point2vec fit -c demo -c examples/point_m2ae.yaml

Each stage after the first merges the patches into half as many, and doubles their width. The
encoder has no `positions`, so its mixing step is given the patches' centres themselves. Unlike the
paper's, its attention is not limited to a radius.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from point2vec import UserError, ops
from point2vec.plugins import Encoder, EncoderConfig, Layers, Patches, Transformer, take


@dataclass(frozen=True)
class PointM2aeConfig(EncoderConfig):
    stages: int = 3
    """Number of stages. The last has `dim` channels, and each earlier one half of the next."""
    heads: int = 4
    """Attention heads of each stage."""
    neighbours: int = 4
    """Tokens that are merged into one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.stages, self.heads, self.neighbours) < 1:
            raise UserError("model.encoder.stages, heads and neighbours must be positive.")
        multiple = self.heads * 2 ** (self.stages - 1)
        if self.dim % multiple:
            raise UserError(f"model.encoder.dim must be a multiple of {multiple}.")


class PointNet(nn.Module):
    """Groups of items (B, T, K, inputs) -> one vector for each group (B, T, outputs)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(inputs, outputs, bias=False),
            nn.BatchNorm1d(outputs),
            nn.ReLU(),
            nn.Linear(outputs, outputs),
        )

    def forward(self, groups: Tensor) -> Tensor:
        features = self.mlp(groups.flatten(0, 2))
        features = features.unflatten(0, groups.shape[:3])
        return features.amax(2)


class Merge(nn.Module):
    """Keeps every second centre, and pools the tokens around each into a wider one."""

    def __init__(self, inputs: int, outputs: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.pointnet = PointNet(inputs + 3, outputs)

    def forward(self, tokens: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
        count = centres.shape[1]  # a masked student may see as few as one
        kept = ops.farthest_point_sample(centres, (count + 1) // 2)
        new_centres = take(centres, kept)
        members = ops.knn(new_centres, centres, min(self.neighbours, count))
        offsets = take(centres, members) - new_centres[:, :, None]
        groups = torch.cat([take(tokens, members), offsets], dim=-1)
        return self.pointnet(groups), new_centres


class Stage(nn.Module):
    def __init__(self, width: int, config: PointM2aeConfig, merges: bool) -> None:
        super().__init__()
        self.merge = None
        if merges:
            self.merge = Merge(width // 2, width, config.neighbours)
        self.position = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, width))
        self.transformer = Transformer(width, depth=1, heads=config.heads, mlp_ratio=2.0)

    def forward(self, tokens: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
        if self.merge is not None:
            tokens, centres = self.merge(tokens, centres)
        layers = self.transformer(tokens, self.position(centres))
        return layers.final, centres


class Pyramid(nn.Module):
    """Mixes and merges the patches, and says where each stage's features lie."""

    def __init__(self, first_width: int, config: PointM2aeConfig) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        for index in range(config.stages):
            width = first_width * 2**index
            self.blocks.append(Stage(width, config, merges=index > 0))

    def forward(self, tokens: Tensor, centres: Tensor) -> Layers:
        outputs = []
        output_centres = []
        for stage in self.blocks:
            tokens, centres = stage(tokens, centres)
            outputs.append(tokens)
            output_centres.append(centres)
        return Layers(tokens, outputs, mlps=[], centres=centres, block_centres=output_centres)


class PointM2ae(Encoder):
    Config = PointM2aeConfig

    def __init__(self, config: PointM2aeConfig) -> None:
        super().__init__(config)
        first_width = config.dim // 2 ** (config.stages - 1)
        self.pointnet = PointNet(3, first_width)
        self.transformer = Pyramid(first_width, config)

    def tokenize(self, patches: Patches) -> Tensor:
        return self.pointnet(patches.offsets)
