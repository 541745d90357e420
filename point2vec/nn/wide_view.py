"""The scene head's view far beyond a crop: a U-Net (Ronneberger et al., 2015) on a height map."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.layers import Linear
from point2vec.nn.ground import MAP


class WideView(nn.Module):
    """The map has each cell's heights, and within the crop also the mean features of its points.

    Each point gets the U-Net's output at its cell, and the mean features of its cube. A cube is as
    wide as a cell, and just as high.
    """

    def __init__(self, features: int, width: int, map_layers: int) -> None:
        super().__init__()
        widths = [width, 3 * width // 2, 2 * width, 2 * width]
        self.to_map = Linear(features, width)
        self.to_cubes = Linear(features, width)
        self.first = _convolution(map_layers + width + 1, width, size=1)
        self.down = nn.ModuleList()
        for fine, coarse in pairwise(widths):
            halve = _convolution(fine, coarse, stride=2)
            mix = _convolution(coarse, coarse)
            self.down.append(nn.Sequential(halve, mix))
        self.narrow = nn.ModuleList()
        for fine, coarse in pairwise(widths):
            self.narrow.append(nn.Conv2d(coarse, fine, 1))
        self.up = nn.ModuleList(_convolution(fine, fine) for fine in widths[:-1])
        self.from_both = Linear(2 * width, features)

    def forward(self, features: Tensor, layers: Tensor, places: Tensor) -> Tensor:
        """Points (B * N, F), their maps (B, L, MAP, MAP) and places (B, N, 3) -> (B * N, F)."""
        cells, cubes, _ = places.unbind(-1)
        point_count = places.shape[1]
        cells = _number_through_batch(cells, MAP**2)
        cubes = _number_through_batch(cubes, point_count)

        image = self._draw_map(features, layers, cells)
        image = self._u_net(image)
        pixels = image.permute(0, 2, 3, 1).flatten(0, 2)
        cell_features = pixels.index_select(0, cells)

        cube_features = self._cube_features(features, cubes)
        both = torch.cat([cell_features, cube_features], 1)
        return self.from_both(both)

    def _cube_features(self, features: Tensor, cubes: Tensor) -> Tensor:
        """For each point, the mean features of all the points in its cube."""
        features = self.to_cubes(features).relu()
        means, _ = _group_means(features, cubes, len(cubes))
        return means.index_select(0, cubes)

    def _draw_map(self, features: Tensor, layers: Tensor, cells: Tensor) -> Tensor:
        """Join the map's layers with the mean features of each cell: (B, width, MAP, MAP)."""
        batch_size = len(layers)
        cell_count = batch_size * MAP**2
        means, is_filled = _group_means(self.to_map(features).relu(), cells, cell_count)
        learnt_layers = torch.cat([means, is_filled], 1).view(batch_size, MAP, MAP, -1)
        channels_last = torch.cat([layers.permute(0, 2, 3, 1), learnt_layers], 3)
        return self.first(channels_last.permute(0, 3, 1, 2))

    def _u_net(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(x)
            x = down(x)
        for narrow, up in zip(self.narrow[::-1], self.up[::-1], strict=True):
            x = F.interpolate(narrow(x), scale_factor=2.0)
            x = skips.pop() + x
            x = up(x)
        return x


def _number_through_batch(numbers: Tensor, per_crop: int) -> Tensor:
    """Numbers (B, N) that each crop counts from 0 -> numbers (B * N,) that no two crops share."""
    crops = torch.arange(len(numbers), device=numbers.device)
    offsets = crops[:, None] * per_crop
    return (numbers + offsets).flatten()


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2)
    # No normalisation follows, so the initial weights must keep the scale themselves.
    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
    return nn.Sequential(layer, nn.ReLU(inplace=True))


def _group_means(values: Tensor, groups: Tensor, group_count: int) -> tuple[Tensor, Tensor]:
    """The mean (G, F) of each group's values, and whether the group has any member (G, 1)."""
    # A column of ones counts the members in the same pass.
    ones = torch.ones_like(values[:, :1], dtype=torch.float32)
    totals = ones.new_zeros(group_count, values.shape[1] + 1)
    totals = totals.index_add(0, groups, torch.cat([values, ones], 1))
    sums = totals[:, :-1]
    counts = totals[:, -1:].detach()
    return sums / counts.clamp_min(1), counts.clamp_max(1)
