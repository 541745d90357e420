"""The head's look far around a crop: a U-Net (Ronneberger et al., 2015) on a map."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.layers import Linear
from point2vec.nn.ground import MAP, MAP_LAYERS


class WideView(nn.Module):
    """The map has each cell's heights, and within the crop also the mean features of its points."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        widths = [width, 3 * width // 2, 2 * width, 2 * width]
        self.to_map, self.to_cubes = Linear(features, width), Linear(features, width)
        self.first = _convolution(MAP_LAYERS + width + 1, width, size=1)
        self.down = nn.ModuleList(
            nn.Sequential(_convolution(fine, coarse, stride=2), _convolution(coarse, coarse))
            for fine, coarse in pairwise(widths)
        )
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.up = nn.ModuleList(_convolution(fine, fine) for fine in widths[:-1])
        self.from_both = Linear(2 * width, features)

    def forward(self, features: Tensor, layers: Tensor, places: Tensor) -> Tensor:
        """Points (B * N, F), their maps (B, L, MAP, MAP) and places (B, N, 3) -> (B * N, F)."""
        batch, count, _ = places.shape
        crops = torch.arange(batch, device=places.device)[:, None]
        cells = (places[..., 0] + crops * MAP**2).flatten()
        cubes = (places[..., 1] + crops * count).flatten()

        means, is_seen = _means(self.to_map(features).relu(), cells, batch * MAP**2)
        learnt = torch.cat([means, is_seen], 1).view(batch, MAP, MAP, -1)
        levels = [
            self.first(torch.cat([layers.permute(0, 2, 3, 1), learnt], 3).permute(0, 3, 1, 2))
        ]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for narrow, up in zip(self.narrow[::-1], self.up[::-1], strict=True):
            x = up(levels.pop() + F.interpolate(narrow(x), scale_factor=2.0))

        of_cells = x.permute(0, 2, 3, 1).flatten(0, 2).index_select(0, cells)
        of_cubes = _means(self.to_cubes(features).relu(), cubes, batch * count)[0]
        return self.from_both(torch.cat([of_cells, of_cubes.index_select(0, cubes)], 1))


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2)
    nn.init.kaiming_uniform_(
        layer.weight, nonlinearity="relu"
    )  # there is no norm to make up for it
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def _means(values: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Those of each group, and whether it has any member."""
    ones = torch.ones_like(values[:, :1], dtype=torch.float32)
    sums = ones.new_zeros(count, values.shape[1] + 1).index_add(
        0, groups, torch.cat([values, ones], 1)
    )
    return sums[:, :-1] / sums[:, -1:].detach().clamp_min(1), sums[:, -1:].detach().clamp_max(1)
