"""A small DGCNN (Wang et al., 2019) as a plug-in encoder.

point2vec fit -c demo --model.encoder.name examples.dgcnn.Dgcnn
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from point2vec.plugins import Encoder, EncoderConfig, Layers, Patches, take


class EdgeConv(nn.Module):
    """Each item pools an MLP's output over the edges to its nearest neighbours in feature space."""

    def __init__(self, inputs: int, outputs: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.own = nn.Linear(inputs, outputs)
        self.edge = nn.Linear(inputs, outputs, bias=False)
        self.activate = nn.Sequential(nn.LayerNorm(outputs), nn.LeakyReLU(0.2))

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, inputs) -> (B, T, outputs)."""
        count = min(self.neighbours, x.shape[1])  # a student may see very few patches
        distances = torch.cdist(x.detach(), x.detach())
        nearest = distances.topk(count, largest=False).indices
        ends = self.edge(x)
        edges = take(ends, nearest) - ends[:, :, None]  # (B, T, count, outputs)
        messages = self.own(x)[:, :, None] + edges
        return self.activate(messages).amax(2)


class Graph(nn.Module):
    """Mixes the patches, and so takes the transformer's place."""

    def __init__(self, dim: int, depth: int, neighbours: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(EdgeConv(dim, dim, neighbours) for _ in range(depth))
        self.norm = nn.LayerNorm(dim)

    def forward(self, tokens: Tensor, positions: Tensor) -> Layers:
        x = tokens + positions
        outputs = []
        updates = []
        for block in self.blocks:
            update = block(x)
            x = x + update
            updates.append(update)
            outputs.append(x)
        return Layers(self.norm(x), outputs, updates)


@dataclass(frozen=True)
class DgcnnConfig(EncoderConfig):
    depth: int = 4
    """Number of edge convolutions over the patches."""
    neighbours: int = 8
    """Edges from each point or patch."""


class Dgcnn(Encoder):
    Config = DgcnnConfig

    def __init__(self, config: DgcnnConfig) -> None:
        super().__init__(config)
        self.local = nn.Sequential(EdgeConv(3, 32, config.neighbours), nn.Linear(32, config.dim))
        self.position = nn.Sequential(nn.Linear(3, 64), nn.GELU(), nn.Linear(64, config.dim))
        self.transformer = Graph(config.dim, config.depth, config.neighbours)

    def tokenize(self, patches: Patches) -> Tensor:
        features = self.local(patches.offsets.flatten(0, 1))  # (B * P, K, dim)
        return features.amax(1).unflatten(0, patches.centres.shape[:2])

    def positions(self, centres: Tensor) -> Tensor:
        return self.position(centres)
