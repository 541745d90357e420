"""Random sampling and augmentation of training batches, and the base class for custom ones.

`draw_rows` chooses which points a view has, and `augment` moves them. Shapes are written with B for
the clouds in a batch, N for the points in a cloud, and C for the columns of the channels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec import ops
from point2vec.cloud import SIZE, Channel, first_column
from point2vec.data.clutter import with_clutter
from point2vec.data.preprocessing import frame_of
from point2vec.ops import take, with_xyz
from point2vec.utils.errors import require
from point2vec.utils.registry import Registry

DAMAGE = "jitter", "crop", "holes", "drop", "tilt", "stretch", "clutter"
_MAX_HOLES = 8
_LARGE_INTEGER = 2**62  # a draw below it, taken modulo n, is as good as uniform below n


@dataclass(frozen=True)
class AugmentConfig:
    """The random changes that training makes to each cloud."""

    name: str = "standard"
    """standard, or the import path of your own augmentation, which follows the standard one."""
    sampling: Literal["farthest", "random", "replacement"] = "farthest"
    """Farthest points from a random start, or random points without or with replacement."""
    scale: tuple[float, float] = (1.0, 1.0)
    """Range of the factor by which each axis is scaled."""
    scale_last: bool = False
    """Scale after normalising, as Point-MAE does, and not before."""
    rotate: bool = False
    """Rotate about the up axis by any angle."""
    shift: float = 0.0
    """Largest shift along each axis, after normalising."""
    mirror: bool = False
    """Mirror half of the clouds from left to right."""
    slope: float = 0.0
    """Put each cloud on a hillside of up to this gradient. What is upright stays so."""
    tumble: float = 0.0
    """Fraction of the clouds that are rotated in any way at all."""
    often: float = 0.5
    """Fraction of the clouds that get each of the next seven kinds of damage."""
    jitter: float = 0.0
    """Noise with a standard deviation of up to this, after normalising."""
    crop: float = 0.0
    """Lose up to this fraction of the points, beyond a random plane."""
    holes: float = 0.0
    """Lose up to this fraction of the points, around a few random ones."""
    drop: float = 0.0
    """Lose up to this fraction of the points, anywhere."""
    tilt: float = 0.0
    """Turn by up to about this many degrees about each axis."""
    stretch: float = 1.0
    """Stretch or squeeze each axis by up to this factor."""
    clutter: float = 0.0
    """Up to this fraction of the points become floor, wall, neighbour, clumps or haze."""
    channel_drop: float = 0.2
    """Fraction of the clouds in which a channel goes missing, drawn for each channel."""
    channel_jitter: float = 0.0
    """Scales and shifts a cloud's colour, intensity and named fields by up to about this much."""

    def __post_init__(self) -> None:
        require(
            0 < self.scale[0] <= self.scale[1],
            "model.augment.scale must be [low, high] with 0 < low <= high.",
        )
        for name in ("crop", "holes", "drop", "clutter", "channel_drop"):
            require(0 <= getattr(self, name) < 1, f"model.augment.{name} must be in [0, 1).")
        require(0 <= self.tumble <= 1, "model.augment.tumble must be in [0, 1].")
        require(0 < self.often <= 1, "model.augment.often must be in (0, 1].")
        require(self.stretch >= 1, "model.augment.stretch must be at least 1.")
        for name in ("slope", "tilt", "jitter", "channel_jitter"):
            require(getattr(self, name) >= 0, f"model.augment.{name} must not be negative.")


class Augmentation:
    """Changes each training batch on its device. A subclass overrides `apply`."""

    Config: ClassVar[type[AugmentConfig]] = AugmentConfig

    def __init__(self, config: Any) -> None:
        self.config = config

    def apply(self, points: Tensor) -> Tensor:
        """Move the points (B, N, 3), which are y up and already scaled, normalised and rotated.

        Each must keep its row, since labels and views are matched by row. Draw with `torch.rand`
        and its like, so that a run repeats.
        """
        return points

    def apply_with_normals(self, points: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the place of `apply` for a model that sees normals (B, N, 3), which must follow."""
        require(
            type(self).apply is Augmentation.apply,
            f"{self.config.name} moves the points, and their normals would stay behind. "
            "Give it the method `apply_with_normals`, or leave normal out of data.channels.",
        )
        return points, normals

    def __call__(
        self, points: Tensor, unit_sphere: bool, channels: Sequence[Channel] = ()
    ) -> Tensor:
        points = augment(points, self.config, unit_sphere, channels)
        xyz = points[..., :3]
        normal_columns = _normal_columns(channels)
        if normal_columns is None:
            moved = self.apply(xyz)
        else:
            moved, normals = self.apply_with_normals(xyz, points[..., normal_columns])
            before = points[..., : normal_columns.start]
            after = points[..., normal_columns.stop :]
            points = torch.cat([before, normals, after], dim=-1)
        require(
            isinstance(moved, Tensor) and moved.shape == xyz.shape,
            f"{self.config.name}: `apply` must return a tensor of the shape that it was given.",
        )
        return with_xyz(points, moved)


AUGMENTATIONS = Registry[Augmentation](
    "model.augment.name", Augmentation, {"standard": Augmentation}
)


# Choosing the points


def draw_rows(points: Tensor, lengths: Tensor, count: int, settings: AugmentConfig) -> Tensor:
    """Crop, thin and sample padded clouds (B, N, 3) of `lengths` (B,) into rows (B, count)."""
    if not (settings.crop or settings.holes or settings.drop):
        return sample_for_training(points, lengths, count, settings.sampling)
    rows, kept_counts = _remove_points(points, lengths, settings)
    remaining = take(points, rows)
    lengths = kept_counts.clamp_min(count)
    sampled = sample_for_training(remaining, lengths, count, settings.sampling)
    return rows.gather(1, sampled)


def _remove_points(
    points: Tensor, lengths: Tensor, settings: AugmentConfig
) -> tuple[Tensor, Tensor]:
    """The rows (B, N) that survive cropping, dropping and holes, and their number (B,).

    Each kind of removal scores the points, and removes those with the highest scores. The rows
    that survive are repeated to fill the width N.
    """
    direction = torch.randn_like(points[:, :1])
    depths = (points * direction).sum(-1)
    noise = torch.rand_like(depths)
    removals = [(settings.crop, depths), (settings.drop, noise)]
    if settings.holes:
        closeness = -_squared_distance_to_holes(points, lengths)
        removals.append((settings.holes, closeness))

    batch_size, width = points.shape[:2]
    positions = torch.arange(width, device=points.device)
    rows = positions.expand(batch_size, width)
    kept_counts = lengths[:, None]
    for max_fraction, scores in removals:
        is_kept = positions < kept_counts
        scores = scores.gather(1, rows)
        scores = scores.where(is_kept, torch.inf)
        rows = rows.gather(1, scores.argsort(1))
        removed_fraction = _draw_damage(points, max_fraction, settings)
        kept_counts = kept_counts * (1 - removed_fraction)
        kept_counts = kept_counts.ceil().long()
    rows = rows.gather(1, positions % kept_counts)
    return rows, kept_counts[:, 0]


def _squared_distance_to_holes(points: Tensor, lengths: Tensor) -> Tensor:
    """Each point's squared distance (B, N) to the nearest centre of a hole."""
    centres = _draw_hole_centres(points, lengths)
    # The differences (B, N, holes, 3) are large, and stay unnamed so that they are freed at once.
    squared_distances = (points[:, :, None] - centres[:, None]).square().sum(-1)
    return squared_distances.amin(-1)


def _draw_hole_centres(points: Tensor, lengths: Tensor) -> Tensor:
    """Random points (B, _MAX_HOLES, 3) of each cloud. A cloud with fewer holes repeats some."""
    shape = len(points), 2, _MAX_HOLES
    draws = torch.randint(_LARGE_INTEGER, shape, device=points.device)
    candidates, picks = draws.unbind(1)
    hole_counts = 1 + picks[:, :1] % _MAX_HOLES
    rows = candidates.gather(1, picks % hole_counts)
    rows = rows % lengths[:, None]
    return take(points, rows)


def sample_for_training(points: Tensor, lengths: Tensor, count: int, sampling: str) -> Tensor:
    """Indices (B, count) into padded clouds (B, N, 3) with `lengths` (B,) real points."""
    batch_size, width = points.shape[:2]
    device = points.device
    if sampling == "random":
        is_padding = torch.arange(width, device=device) >= lengths[:, None]
        scores = torch.rand(batch_size, width, device=device) + is_padding
        return scores.argsort(1)[:, :count]
    draws = torch.randint(_LARGE_INTEGER, (batch_size, count), device=device)
    rows = draws % lengths[:, None]
    if sampling == "replacement":
        return rows
    start = rows[:, 0]
    return ops.farthest_point_sample(points, count, start)


# Changing the points


def augment(
    points: Tensor, settings: AugmentConfig, unit_sphere: bool, channels: Sequence[Channel] = ()
) -> Tensor:
    """Scale, normalise, rotate and shift each cloud (B, N, 3 + C), independently of the others."""
    xyz = points[..., :3]
    normal_columns = _normal_columns(channels)
    normals = xyz[:, :0]  # without normals, an empty tensor passes through the same steps
    if normal_columns is not None:
        normals = points[..., normal_columns]

    # A normal stays perpendicular to its surface, so each map acts on it as its inverse transpose.
    # The maps are written out, since autocast would round a matrix product.
    xyz, normals = _scale_and_normalise(xyz, normals, settings, unit_sphere)
    if settings.slope:
        xyz, normals = _put_on_slope(xyz, normals, settings.slope)
    xyz, normals = _rotate_at_random(xyz, normals, settings)
    xyz = _disturb(xyz, settings, unit_sphere)
    if not channels:
        return xyz

    normals = F.normalize(normals, dim=-1)
    widths = [channel.width + 1 for channel in channels]
    blocks = points[..., 3:].split(widths, dim=-1)
    columns = [xyz]
    for channel, block in zip(channels, blocks, strict=True):
        columns.append(_augment_channel(channel.name, block, normals, settings))
    return torch.cat(columns, dim=-1)


def _normal_columns(channels: Sequence[Channel]) -> slice | None:
    start = first_column(channels, "normal")
    if start is None:
        return None
    return slice(start, start + 3)


def _augment_channel(name: str, block: Tensor, normals: Tensor, settings: AugmentConfig) -> Tensor:
    """Jitter or drop a channel. The last column of its `block` says where it has values."""
    if name == SIZE:
        return block
    values = block[..., :-1]
    is_present = block[..., -1:]
    if name == "normal":
        values = normals
    elif settings.channel_jitter and name != "returns":
        gain = _draw_signed(block, settings.channel_jitter)[..., None]
        offset = _draw_signed(block, settings.channel_jitter)[..., None]
        values = values * (1 + gain) + 2 * offset * is_present
    draws = torch.rand(len(block), 1, 1, device=block.device)
    is_kept = draws >= settings.channel_drop
    return torch.cat([values, is_present], dim=-1) * is_kept


def _scale_and_normalise(
    points: Tensor, normals: Tensor, settings: AugmentConfig, unit_sphere: bool
) -> tuple[Tensor, Tensor]:
    scale = _draw_per_axis(points, *settings.scale)
    if settings.stretch > 1:
        max_log_stretch = _draw_damage(points, math.log(settings.stretch), settings)
        log_stretch = _draw_per_axis(points, -1, 1) * max_log_stretch[..., None]
        scale *= log_stretch.exp()
    if settings.mirror:
        signs = _draw_signed(points, 1.0)
        scale[..., 0] = scale[..., 0].copysign(signs)
    if not settings.scale_last:
        points = points * scale
    frame = frame_of(points, unit_sphere)
    points = frame.apply(points)
    if settings.scale_last:
        points = points * scale
    return points, normals / scale


def _put_on_slope(points: Tensor, normals: Tensor, max_slope: float) -> tuple[Tensor, Tensor]:
    """Shear each cloud, so that the ground rises along x and upright things stay upright."""
    slope = _draw_signed(points, max_slope)
    x, y, z = points.unbind(-1)
    points = torch.stack([x, y + slope * x, z], dim=-1)
    x, y, z = normals.unbind(-1)
    normals = torch.stack([x - slope * y, y, z], dim=-1)
    return points, normals


def _rotate_at_random(
    points: Tensor, normals: Tensor, settings: AugmentConfig
) -> tuple[Tensor, Tensor]:
    batch_size = len(points)
    device = points.device
    if settings.rotate:
        angle = _draw_per_cloud(points, 0, 2 * math.pi)
        points = _rotate_about_y(points, angle)
        normals = _rotate_about_y(normals, angle)
    if settings.tumble:
        # Normally distributed quaternions give every rotation equally often.
        quaternions = torch.randn(batch_size, 1, 4, device=device)
        is_tumbled = torch.rand(batch_size, 1, 1, device=device) < settings.tumble
        quaternions[..., 1:] *= is_tumbled
        points = _rotate(points, quaternions)
        normals = _rotate(normals, quaternions)
    if settings.tilt:
        half_angle = math.radians(settings.tilt) / 2
        max_half_angles = _draw_damage(points, half_angle, settings)
        vector_parts = _draw_per_axis(points, -1, 1) * max_half_angles[..., None]
        quaternions = F.pad(vector_parts, (1, 0), value=1.0)
        points = _rotate(points, quaternions)
        normals = _rotate(normals, quaternions)
    return points, normals


def _disturb(points: Tensor, settings: AugmentConfig, unit_sphere: bool) -> Tensor:
    """Add clutter, noise and a shift, none of which changes the normals."""
    if settings.clutter:
        points = with_clutter(points, settings.clutter, settings.often, unit_sphere)
    if settings.jitter:
        deviation = _draw_damage(points, settings.jitter, settings)
        points = points + torch.randn_like(points) * deviation[..., None]
    if settings.shift:
        shift = _draw_per_axis(points, -settings.shift, settings.shift)
        points = points + shift
    return points


def _rotate_about_y(vectors: Tensor, angle: Tensor) -> Tensor:
    cos = angle.cos()
    sin = angle.sin()
    x, y, z = vectors.unbind(-1)
    new_x = x * cos + z * sin
    new_z = z * cos - x * sin
    return torch.stack([new_x, y, new_z], dim=-1)


def _rotate(vectors: Tensor, quaternions: Tensor) -> Tensor:
    """Rotate vectors (B, N, 3) by quaternions (B, 1, 4) of any length, with the real part first."""
    quaternions = F.normalize(quaternions, dim=-1)
    real, axis = quaternions.split([1, 3], dim=-1)
    across = 2 * torch.linalg.cross(axis, vectors)
    return vectors + real * across + torch.linalg.cross(axis, across)


# Random numbers, in the type and on the device of the clouds


def _draw_per_cloud(clouds: Tensor, low: float, high: float) -> Tensor:
    """Uniform numbers (B, 1)."""
    draws = clouds.new_empty(len(clouds), 1)
    return draws.uniform_(low, high)


def _draw_per_axis(clouds: Tensor, low: float, high: float) -> Tensor:
    """Uniform numbers (B, 1, 3)."""
    draws = clouds.new_empty(len(clouds), 1, 3)
    return draws.uniform_(low, high)


def _draw_signed(clouds: Tensor, limit: float) -> Tensor:
    """Uniform numbers (B, 1) between -limit and limit."""
    return _draw_per_cloud(clouds, -limit, limit)


def _draw_damage(clouds: Tensor, limit: float, settings: AugmentConfig) -> Tensor:
    """Numbers (B, 1) up to `limit` for the fraction `often` of the clouds, and 0 for the others."""
    low = limit - limit / settings.often
    return _draw_per_cloud(clouds, low, limit).relu()
