"""The head that gives every point of a scene a class.

Patches are metres wide, and a kerb or a tuft of grass is far smaller. So the head also looks at
each thinned point's nearest neighbours, and then at each of the scan's own points.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec import ops
from point2vec.cloud import Parts
from point2vec.nn.encoder import Encoder, interpolate
from point2vec.nn.fast.layers import Linear, NarrowLinear, without_autocast
from point2vec.nn.fast.pointnet import neighbour_maximum
from point2vec.nn.ground import HEIGHTS, MAP_LAYERS, Ground, Sight
from point2vec.nn.wide_view import WideView
from point2vec.utils.errors import require

_COPIES_APART = 4  # in the encoder's unit
# All other settings give the weights their meaning.
FREE_HEAD_SETTINGS = "dropout", "vegetation_heights", "bump_height"
MEASURES = 7  # numbers that describe the local shape, and do not change with a rotation about y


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
    far_view: bool = False
    """The wide view also sees the ground beyond halls of 200 voxels, and the signs of water."""
    vegetation_heights: tuple[float, float] | None = None
    """Metres above the ground at which code 3 turns into 4, and 4 into 5, in a class that has all
    three. With null, such a class is written as its first code."""
    bump_height: float | None = None
    """Metres above the sure ground nearby from which doubtful ground gets its next likeliest class.
    In a deep pit it becomes low noise. With null, the ground is not checked."""

    def __post_init__(self) -> None:
        for name in ("width", "neighbours", "depth"):
            require(getattr(self, name) > 0, f"model.head.{name} must be positive.")
        require(0 <= self.dropout < 1, "model.head.dropout must be in [0, 1).")
        require(self.wide_view >= 0, "model.head.wide_view must not be negative.")
        require(self.wide_view or not self.far_view, "model.head.far_view needs a wide_view.")
        require(
            self.bump_height is None or 0 < self.bump_height < math.inf,
            "model.head.bump_height must be a positive number of metres, or null.",
        )
        low, high = self.vegetation_heights or (0, 0)
        require(
            0 <= low <= high < math.inf,
            "The vegetation's heights must be two numbers of metres, the lower one first.",
        )

    @property
    def sight(self) -> Sight:
        if self.far_view:
            return "far"
        return "wide" if self.wide_view else "narrow"


class Described(NamedTuple):
    """What the head knows of each thinned point. The crops lie end to end, as B * N rows."""

    positions: Tensor  # (B * N, 3), in voxels
    features: Tensor  # (B * N, width)
    slopes: Tensor  # (B * N, 2), of the plane through the point's neighbours
    levels: Tensor  # (B * N, H + 2): the y of the ground, of that plane and of the lowest neighbour

    def select(self, rows: Tensor) -> "Described":
        return Described._make(field.index_select(0, rows) for field in self)


class SceneHead(nn.Module):
    """Describes the thinned points of a crop once, and then classifies any point from those.

    `voxel` is a voxel's side in the encoder's unit. `columns` is the number of input columns after
    xyz, which hold channels such as intensity.
    """

    labels_seen: Tensor  # (classes,): how many labels of each class training has used
    shift: Tensor  # (classes,): added to the logits in prediction; see scenes/callbacks.py

    def __init__(
        self, config: SceneHeadConfig, dim: int, columns: int, classes: int, voxel: float
    ) -> None:
        super().__init__()
        self.config = config
        self.voxel = voxel
        self.is_wide = config.wide_view > 0
        width = config.width
        ground_heights = HEIGHTS[config.sight]
        point_inputs = columns + ground_heights + 2  # and the two heights of `local_shape`
        # A few crops of forest and town give a batch no steady statistics.
        norm = nn.LayerNorm if self.is_wide else nn.BatchNorm1d

        self.embed = nn.Sequential(
            Linear(point_inputs + MEASURES, width, bias=False), norm(width), nn.ReLU(inplace=True)
        )
        self.before = nn.ModuleList(EdgeBlock(width, norm) for _ in range(config.depth))
        self.from_patches = nn.Sequential(nn.Dropout(config.dropout), Linear(dim, width))
        self.wide_view = None
        if self.is_wide:
            self.wide_view = WideView(width, config.wide_view, MAP_LAYERS[config.sight])
        self.after = nn.ModuleList(EdgeBlock(width, norm) for _ in range(config.depth))
        self.finish = nn.Sequential(norm(width), Linear(width, width))
        self.register_buffer("labels_seen", torch.zeros(classes))
        self.register_buffer("shift", torch.zeros(classes))
        self.from_point = Linear(point_inputs + 2, width)
        self.decide = nn.Sequential(
            nn.ReLU(inplace=True),
            Linear(width, width),
            nn.ReLU(inplace=True),
            NarrowLinear(width, classes),
        )

    def forward(
        self, encoder: Encoder, points: Tensor, ground: Ground, queries: Tensor, anchors: Tensor
    ) -> Tensor:
        """The logits (B, Q, classes) of the query points (B, Q, 3 + C).

        `anchors` (B, Q) has the index of the thinned point that stands for each query.
        """
        described = self.describe(encoder, points, ground)
        anchor_rows = anchors + _first_rows(points)[:, None]
        logits = self.classify(described, queries.flatten(0, 1), anchor_rows.flatten())
        return logits.unflatten(0, anchors.shape)

    def describe(self, encoder: Encoder, points: Tensor, ground: Ground) -> Described:
        """Compute the features of thinned crops (B, N, 3 + C), given the ground below each."""
        context = self._patch_context(encoder, points)

        xyz = points[..., :3]
        neighbours = self._neighbours(xyz, ground)
        positions = xyz.flatten(0, 1) / self.voxel
        with without_autocast(points):
            shape, slopes, local_heights = local_shape(positions, neighbours)
        ground_heights = ground.heights.flatten(0, 1) / self.voxel
        heights = torch.cat([ground_heights, local_heights], dim=1)
        channels = points[..., 3:].flatten(0, 1)
        features = self.embed(torch.cat([channels, squash(heights), shape], dim=1))

        # The blocks alternate between two neighbourhoods, and begin and end with the near one.
        far_neighbours = _farther(neighbours) if self.is_wide else neighbours
        neighbourhoods = [neighbours, far_neighbours]
        for index, block in enumerate(self.before):
            features = block(features, positions, neighbourhoods[index % 2])
        features = features + context
        if self.wide_view is not None:
            features = features + self.wide_view(features, squash(ground.map), ground.places)
        for index, block in enumerate(self.after):
            blocks_left = len(self.after) - 1 - index
            features = block(features, positions, neighbourhoods[blocks_left % 2])
        features = self.finish(features)

        levels = positions[:, 1:2] - heights
        return Described(positions, features, slopes, levels)

    def _patch_context(self, encoder: Encoder, points: Tensor) -> Tensor:
        """The encoder's patch features, interpolated at each thinned point: (B * N, width)."""
        points = centred(points)
        layers = encoder(encoder.group(points))
        patch_features = self.from_patches(layers.final)
        context = interpolate(layers.centres, patch_features, points[..., :3])
        return context.flatten(0, 1)

    def _neighbours(self, xyz: Tensor, ground: Ground) -> Tensor:
        if self.is_wide:
            # A crop with too few points repeats them. Move the copies apart, or each point's
            # nearest neighbours would be its copies.
            copy_numbers = ground.places[..., 2:]
            xyz = xyz + _COPIES_APART * copy_numbers
        return nearest_rows(xyz, self.config.neighbours)

    def classify(self, described: Described, queries: Tensor, anchors: Tensor) -> Tensor:
        """The logits (Q, classes) of any points (Q, 3 + C), given their anchors' rows (Q,)."""
        anchor = described.select(anchors)
        positions = queries[:, :3] / self.voxel
        channels = queries[:, 3:]
        heights = squash(_query_heights(positions, anchor))
        inputs = torch.cat([channels, heights], dim=1)
        features = anchor.features + self.from_point(inputs)
        return self.decide(features)


def _query_heights(positions: Tensor, anchor: Described) -> Tensor:
    """Each query's heights above its anchor's levels and above the anchor, and the plane's rise."""
    offsets = positions - anchor.positions
    horizontal = offsets[:, ::2]
    vertical = offsets[:, 1:2]
    # How far the anchor's plane rises on the way to the query
    rise = (horizontal * anchor.slopes).sum(1, keepdim=True)
    y = positions[:, 1:2]
    above_levels = y - rise - anchor.levels
    return torch.cat([above_levels, vertical, rise], dim=1)


def fitted_weights(
    weights: dict[str, Tensor],
    old_classes: Parts | None,
    new_classes: Parts | None,
    old_columns: int,
    new_columns: int,
) -> dict[str, Tensor]:
    """Fit a stored head's weights to other classes, and to further input channels.

    A new class starts as the stored class that has its first code, or else as the class of code 1.
    The weights of the further channels start at zero, so the head ignores those at first.
    """
    old_label_by_code = {}
    for label, codes in enumerate(old_classes or ()):
        for code in codes:
            old_label_by_code[code] = label
    fallback = old_label_by_code.get(1, 0)
    rows = [old_label_by_code.get(codes[0], fallback) for codes in new_classes or ()]

    fitted = dict(weights)
    for name in ("head.decide.3.weight", "head.decide.3.bias", "head.shift"):
        fitted[name] = weights[name][rows]
    fitted["head.labels_seen"] = torch.zeros(len(rows))
    for name in ("head.embed.0.weight", "head.from_point.weight"):
        channel_weights, other_weights = weights[name].tensor_split([old_columns], dim=1)
        channel_weights = F.pad(channel_weights, (0, new_columns - old_columns))
        fitted[name] = torch.cat([channel_weights, other_weights], dim=1)
    return fitted


def centred(points: Tensor) -> Tensor:
    """Centre crops (B, N, 3 + C) on their means, as the encoder saw them in pretraining."""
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
        feature_term = self.of_features(features)
        with without_autocast(positions):  # a difference of large numbers needs full precision
            position_term = self.of_offset(positions / 2)
            maxima = neighbour_maximum(feature_term + position_term, neighbours)
        return features + self.mix(maxima.sub_(position_term))


def nearest_rows(xyz: Tensor, count: int) -> Tensor:
    """Clouds (B, N, 3) -> each point's neighbours (B * N, count), among all clouds end to end."""
    rows = ops.knn(xyz, xyz, count) + _first_rows(xyz)[:, None, None]
    return rows.flatten(0, 1)


def _first_rows(clouds: Tensor) -> Tensor:
    """The row (B,) at which each of the clouds (B, N, C) starts, when they lie end to end."""
    batch_size, point_count, _ = clouds.shape
    return torch.arange(batch_size, device=clouds.device) * point_count


def _farther(neighbours: Tensor) -> Tensor:
    """The farthest neighbours of each point's farthest neighbours, which cost no search."""
    first_hop = neighbours[:, -4:]
    second_hop = neighbours[:, -3:]
    rows = second_hop.contiguous().index_select(0, first_hop.flatten())
    return rows.view(len(neighbours), -1)


def local_shape(positions: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Fit a plane to each point's neighbours (M, K) among the positions (M, 3), which are y up.

    The unit of the positions should be about the spacing of the points, such as a voxel.

    Returns measures of the neighbours' shape (M, MEASURES), the plane's slopes along x and z
    (M, 2), and the point's height above the plane and above the lowest neighbour (M, 2).
    """
    # The offsets from each point to its neighbours, each (K, M)
    axes = positions.T.contiguous()
    rows = neighbours.T.flatten()
    x, y, z = (axis.index_select(0, rows).view(-1, len(axis)) - axis for axis in axes)
    lowest = y.amin(0)
    highest = y.amax(0)

    # Their mean and covariance, each entry (M,)
    mean_x = x.mean(0)
    mean_y = y.mean(0)
    mean_z = z.mean(0)
    x = x - mean_x
    y = y - mean_y
    z = z - mean_z
    xx = (x * x).mean(0)
    yy = (y * y).mean(0)
    zz = (z * z).mean(0)
    xy = (x * y).mean(0)
    xz = (x * z).mean(0)
    zy = (z * y).mean(0)

    # Seen from above: the sum of the two eigenvalues, and the smaller, which is near 0 on a wall
    spread = xx + zz
    eigenvalue_gap = ((xx - zz) ** 2 + 4 * xz**2).sqrt()
    thickness = (spread - eigenvalue_gap) / 2

    # Least squares for y = slope_x * x + slope_z * z. A wall has a solution only with the ridge.
    ridge = 0.01 * spread
    xx = xx + ridge + 1e-4
    zz = zz + ridge + 1e-4
    determinant = xx * zz - xz**2
    slope_x = (xy * zz - zy * xz) / determinant
    slope_z = (zy * xx - xy * xz) / determinant
    slopes = torch.stack([slope_x, slope_z], 1)
    residual = yy - slope_x * xy - slope_z * zy
    above_plane = slope_x * mean_x + slope_z * mean_z - mean_y

    off_centre = mean_x**2 + mean_z**2
    steepness = slopes.square().sum(1)
    squares = torch.stack([residual, yy, spread, thickness, off_centre, steepness], 1)
    roots = squares.clamp_min(0).sqrt()
    shape = torch.cat([roots, highest[:, None]], dim=1)
    heights = torch.stack([above_plane, -lowest], 1)
    return squash(shape), slopes.clamp(-1, 1), heights


def squash(voxels: Tensor) -> Tensor:
    """A signed logarithm, on which 0.1 and 0.2 voxels are about as far apart as 10 and 20."""
    magnitude = voxels.abs().mul_(10).add_(1)
    magnitude.log_().clamp_max_(8)
    return magnitude.copysign_(voxels) / 2
