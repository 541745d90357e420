"""The head that gives every point of a scene a class.

Patches are metres wide, and a kerb or a tuft of grass is far smaller. So the head also looks at
each thinned point's nearest neighbours, and then at each of the scan's own points.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.cloud import Parts
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import Linear, without_autocast
from point2vec.nn.fast.pointnet import neighbour_maximum
from point2vec.nn.ground import HEIGHTS, WIDE_HEIGHTS, Ground
from point2vec.nn.wide_view import WideView
from point2vec.utils.errors import require

_COPIES_APART = 4  # in the encoder's unit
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
    wide_view: int = 0
    """Width of a U-Net on a map of 192 x 192 voxels around each crop, or 0 for none. With it,
    crops need not overlap, so prediction is faster."""

    def __post_init__(self) -> None:
        for name in ("width", "neighbours", "depth"):
            require(getattr(self, name) > 0, f"model.head.{name} must be positive.")
        require(0 <= self.dropout < 1, "model.head.dropout must be in [0, 1).")
        require(self.wide_view >= 0, "model.head.wide_view must not be negative.")


class Described(NamedTuple):
    """What the head knows of each thinned point. The crops lie end to end, as B * N rows."""

    positions: Tensor  # (B * N, 3), in voxels
    features: Tensor  # (B * N, width)
    slopes: Tensor  # (B * N, 2), of the plane through its neighbours
    levels: Tensor  # (B * N, H + 2): of the ground, that plane and the lowest neighbour


class SceneHead(nn.Module):
    """`voxel` is a voxel's side in the encoder's units, and `columns` those of the channels."""

    labels_seen: Tensor  # (classes,): how many of each training has shown
    shift: Tensor  # (classes,): added to the logits outside training; see EstimateClassShares

    def __init__(
        self, config: SceneHeadConfig, dim: int, columns: int, classes: int, voxel: float
    ) -> None:
        super().__init__()
        self.config, self.voxel = config, voxel
        width, self.is_wide = config.width, config.wide_view > 0
        of_point = columns + (WIDE_HEIGHTS if self.is_wide else HEIGHTS) + 2
        # A few crops of forest and town give a batch no steady statistics.
        norm = nn.LayerNorm if self.is_wide else nn.BatchNorm1d
        self.embed = nn.Sequential(
            Linear(of_point + MEASURES, width, bias=False), norm(width), nn.ReLU(inplace=True)
        )
        self.before = nn.ModuleList(EdgeBlock(width, norm) for _ in range(config.depth))
        self.from_patches = nn.Sequential(nn.Dropout(config.dropout), Linear(dim, width))
        self.wide_view = WideView(width, config.wide_view) if self.is_wide else None
        self.after = nn.ModuleList(EdgeBlock(width, norm) for _ in range(config.depth))
        self.finish = nn.Sequential(norm(width), Linear(width, width))
        self.register_buffer("labels_seen", torch.zeros(classes))
        self.register_buffer("shift", torch.zeros(classes))
        self.from_point = Linear(of_point + 2, width)
        self.decide = nn.Sequential(
            nn.ReLU(), Linear(width, width), nn.ReLU(), Linear(width, classes)
        )

    def forward(
        self, encoder: Encoder, points: Tensor, ground: Ground, asked: Tensor, anchors: Tensor
    ) -> Tensor:
        """The logits (B, Q, classes) of points (B, Q, 3 + C), whose `anchors` are (B, Q)."""
        described = self.describe(encoder, points, ground)
        firsts = torch.arange(len(points), device=points.device)[:, None] * points.shape[1]
        logits = self.classify(described, asked.flatten(0, 1), (anchors + firsts).flatten())
        return logits.unflatten(0, anchors.shape)

    def describe(self, encoder: Encoder, points: Tensor, ground: Ground) -> Described:
        """Thinned crops (B, N, 3 + C), with the ground of each."""
        xyz, rest, for_encoder = points[..., :3], points[..., 3:], centred(points)
        patches = encoder.group(for_encoder)
        of_patches = self.from_patches(encoder(patches).final)
        context = interpolate(patches.centres, of_patches, for_encoder[..., :3]).flatten(0, 1)

        # A crop with too few points repeats them. Copies are set apart, so as not to be neighbours.
        apart = xyz + _COPIES_APART * ground.places[..., 2:] if self.is_wide else xyz
        neighbours = nearest_rows(apart, self.config.neighbours)
        positions = xyz.flatten(0, 1) / self.voxel
        with without_autocast(points):
            shape, slopes, above = local_shape(positions, neighbours)
        above = torch.cat([ground.heights.flatten(0, 1) / self.voxel, above], dim=1)

        features = self.embed(torch.cat([rest.flatten(0, 1), squash(above), shape], dim=1))
        reaches = [neighbours, _farther(neighbours) if self.is_wide else neighbours]
        for index, block in enumerate(self.before):
            features = block(features, positions, reaches[index % 2])
        features = features + context
        if self.wide_view is not None:
            features = features + self.wide_view(features, squash(ground.map), ground.places)
        for index, block in enumerate(self.after):
            features = block(features, positions, reaches[(len(self.after) - 1 - index) % 2])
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


def fitted_weights(
    weights: dict[str, Tensor], had: Parts | None, wanted: Parts | None, columns: int, widened: int
) -> dict[str, Tensor]:
    """A stored head's, for other classes and further channels, which it ignores at first.

    A class starts as the stored one that has its first code, or else as the class of code 1.
    """
    by_code = {code: label for label, own in enumerate(had or ()) for code in own}
    rows = [by_code.get(own[0], by_code.get(1, 0)) for own in wanted or ()]
    fitted = {name: weights[name][rows] for name in ("head.decide.3.weight", "head.decide.3.bias")}
    fitted |= {name: torch.zeros(len(rows)) for name in ("head.labels_seen", "head.shift")}
    for name in ("head.embed.0.weight", "head.from_point.weight"):
        of_channels, rest = weights[name].tensor_split([columns], dim=1)
        fitted[name] = torch.cat([F.pad(of_channels, (0, widened - columns)), rest], dim=1)
    return weights | fitted


def centred(points: Tensor) -> Tensor:
    """Crops (B, N, 3 + C) as the encoder saw them in pretraining."""
    xyz = points[..., :3]
    return ops.with_xyz(points, xyz - xyz.mean(1, keepdim=True))


class EdgeBlock(nn.Module):
    """A residual EdgeConv (Wang et al., 2019): the maximum of a linear layer over the neighbours.

    A linear layer of (neighbour - point) is a difference of two terms that each belong to one
    point. So it runs once for each point, and not once for each pair.
    """

    def __init__(self, width: int, norm: type[nn.Module] = nn.BatchNorm1d) -> None:
        super().__init__()
        self.of_features = Linear(width, width, bias=False)
        self.of_offset = nn.Linear(3, width, bias=False)
        self.mix = nn.Sequential(norm(width), nn.ReLU(inplace=True), Linear(width, width))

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


def _farther(neighbours: Tensor) -> Tensor:
    """The farthest neighbours of each point's farthest neighbours, which cost no search."""
    return neighbours[:, -3:][neighbours[:, -4:]].flatten(1)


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
