"""The head that gives every point of a scene a class.

Patches are metres wide, and a kerb or a tuft of grass is far smaller. So the head also looks at
each thinned point's nearest neighbours, and then at each of the scan's own points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from point2vec import ops
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import Linear, without_autocast
from point2vec.nn.fast.pointnet import neighbour_maximum
from point2vec.nn.transformer import dense
from point2vec.utils.errors import require

HEIGHTS = 3  # above the ground, as it is estimated at three scales
MEASURES = 7  # of a point's surroundings, which turning about y leaves alone


@dataclass(frozen=True)
class SceneHeadConfig:
    """The head for scenes."""

    width: int = 48
    """Width of each thinned point's features."""
    neighbours: int = 12
    """How many of the nearest thinned points each one looks at."""
    depth: int = 2
    """Number of layers that mix neighbours, both before and after the patches' features join."""
    dropout: float = 0.0
    """Dropout on the patches' features."""

    def __post_init__(self) -> None:
        for name in ("width", "neighbours", "depth"):
            require(getattr(self, name) > 0, f"model.head.{name} must be positive.")
        require(0 <= self.dropout < 1, "model.head.dropout must be in [0, 1).")


class Described(NamedTuple):
    """What the head knows of each thinned point. The crops lie end to end, as B * N rows."""

    positions: Tensor  # (B * N, 3), in voxels
    features: Tensor  # (B * N, width)
    slopes: Tensor  # (B * N, 2), of the plane through its neighbours
    levels: Tensor  # (B * N, HEIGHTS + 2): of the ground, that plane and the lowest neighbour


class SceneHead(nn.Module):
    """`voxel` is a voxel's side in the encoder's units, and `columns` those of the channels."""

    labels_seen: Tensor  # (classes,): how many of each training has shown
    shift: Tensor  # (classes,): added to the logits outside training; see callbacks/class_shares.py

    def __init__(
        self, config: SceneHeadConfig, dim: int, columns: int, classes: int, voxel: float
    ) -> None:
        super().__init__()
        self.config, self.voxel = config, voxel
        width, of_point = config.width, columns + HEIGHTS + 2
        self.embed = nn.Sequential(*dense(of_point + MEASURES, width))
        self.before = nn.ModuleList(EdgeBlock(width) for _ in range(config.depth))
        self.from_patches = nn.Sequential(nn.Dropout(config.dropout), Linear(dim, width))
        self.after = nn.ModuleList(EdgeBlock(width) for _ in range(config.depth))
        self.finish = nn.Sequential(nn.BatchNorm1d(width), Linear(width, width))
        self.register_buffer("labels_seen", torch.zeros(classes))
        self.register_buffer("shift", torch.zeros(classes))
        self.from_point = Linear(of_point + 2, width)
        self.decide = nn.Sequential(
            nn.ReLU(), Linear(width, width), nn.ReLU(), Linear(width, classes)
        )

    def forward(
        self, encoder: Encoder, points: Tensor, heights: Tensor, asked: Tensor, anchors: Tensor
    ) -> Tensor:
        """The logits (B, Q, classes) of points (B, Q, 3 + C), whose `anchors` are (B, Q)."""
        described = self.describe(encoder, points, heights)
        firsts = torch.arange(len(points), device=points.device)[:, None] * points.shape[1]
        logits = self.classify(described, asked.flatten(0, 1), (anchors + firsts).flatten())
        return logits.unflatten(0, anchors.shape)

    def describe(self, encoder: Encoder, points: Tensor, heights: Tensor) -> Described:
        """Thinned crops (B, N, 3 + C), with their heights (B, N, HEIGHTS) in the same unit."""
        xyz, rest, for_encoder = points[..., :3], points[..., 3:], centred(points)
        patches = encoder.group(for_encoder)
        of_patches = self.from_patches(encoder(patches).final)
        context = interpolate(patches.centres, of_patches, for_encoder[..., :3]).flatten(0, 1)

        neighbours = nearest_rows(xyz, self.config.neighbours)
        positions = xyz.flatten(0, 1) / self.voxel
        with without_autocast(points):
            shape, slopes, above = local_shape(positions, neighbours)
        above = torch.cat([heights.flatten(0, 1) / self.voxel, above], dim=1)

        features = self.embed(torch.cat([rest.flatten(0, 1), squash(above), shape], dim=1))
        for block in self.before:
            features = block(features, positions, neighbours)
        features = features + context
        for block in self.after:
            features = block(features, positions, neighbours)
        return Described(positions, self.finish(features), slopes, positions[:, 1:2] - above)

    def classify(self, described: Described, asked: Tensor, anchors: Tensor) -> Tensor:
        """Any points (Q, 3 + C), and the rows (Q,) that stand for them -> logits (Q, classes)."""
        of_anchor = Described(*(values.index_select(0, anchors) for values in described))
        positions = asked[:, :3] / self.voxel
        offsets = positions - of_anchor.positions
        rise = (offsets[:, ::2] * of_anchor.slopes).sum(1, keepdim=True)  # of the surface
        above = positions[:, 1:2] - rise - of_anchor.levels
        own = [asked[:, 3:], squash(torch.cat([above, offsets[:, 1:2], rise], dim=1))]
        return self.decide(of_anchor.features + self.from_point(torch.cat(own, dim=1)))


def centred(points: Tensor) -> Tensor:
    """Crops (B, N, 3 + C) as the encoder saw them in pretraining."""
    xyz = points[..., :3]
    return ops.with_xyz(points, xyz - xyz.mean(1, keepdim=True))


class EdgeBlock(nn.Module):
    """A residual EdgeConv (Wang et al., 2019): the maximum of a linear layer over the neighbours.

    A linear layer of (neighbour - point) is a difference of two terms that each belong to one
    point. So it runs once for each point, and not once for each pair.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.of_features = Linear(width, width, bias=False)
        self.of_offset = nn.Linear(3, width, bias=False)
        self.mix = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(inplace=True), Linear(width, width))

    def forward(self, features: Tensor, positions: Tensor, neighbours: Tensor) -> Tensor:
        of_features = self.of_features(features)
        with without_autocast(positions):  # a difference of large numbers
            of_position = self.of_offset(positions / 2)
            peaks = neighbour_maximum(of_features + of_position, neighbours)
        return features + self.mix(peaks - of_position)


def nearest_rows(xyz: Tensor, count: int) -> Tensor:
    """Clouds (B, N, 3) -> each point's neighbours (B * N, count), among all clouds end to end."""
    firsts = torch.arange(len(xyz), device=xyz.device)[:, None, None] * xyz.shape[1]
    return (ops.knn(xyz, xyz, count) + firsts).flatten(0, 1)


def local_shape(positions: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a plane to each point's neighbours (M, K) among the positions (M, 3), which are y up.

    Their unit should be about the spacing of the points, such as a voxel.

    Returns measures of their shape (M, MEASURES), the plane's slopes along x and z (M, 2), and the
    point's height above the plane and above the lowest neighbour (M, 2).
    """
    x, y, z = (axis[neighbours.T] - axis for axis in positions.T.contiguous())  # each (K, M)
    lowest, highest = y.amin(0), y.amax(0)
    mean_x, mean_y, mean_z = x.mean(0), y.mean(0), z.mean(0)
    x, y, z = x - mean_x, y - mean_y, z - mean_z
    pairs = (x, x), (z, z), (x, z), (x, y), (z, y), (y, y)
    xx, zz, xz, xy, zy, yy = ((first * second).mean(0) for first, second in pairs)
    across = xx + zz
    narrow = (across - ((xx - zz) ** 2 + 4 * xz**2).sqrt()) / 2  # next to nothing on a wall
    xx, zz = xx + 0.01 * across + 1e-4, zz + 0.01 * across + 1e-4  # or a wall has no slope
    slopes = torch.stack([xy * zz - zy * xz, zy * xx - xy * xz], 1) / (xx * zz - xz**2)[:, None]
    rough = yy - slopes[:, 0] * xy - slopes[:, 1] * zy
    over_plane = slopes[:, 0] * mean_x + slopes[:, 1] * mean_z - mean_y
    squares = [rough, yy, across, narrow, mean_x**2 + mean_z**2, slopes.square().sum(1)]
    shape = torch.cat([torch.stack(squares, 1).clamp_min(0).sqrt(), highest[:, None]], dim=1)
    return squash(shape), slopes.clamp(-1, 1), torch.stack([over_plane, -lowest], 1)


def squash(voxels: Tensor) -> Tensor:
    """Tells a tenth of a voxel from two tenths as well as ten voxels from twenty."""
    return (10 * voxels).abs().log1p().copysign(voxels).clamp(-8, 8) / 2
