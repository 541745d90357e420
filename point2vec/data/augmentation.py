"""What training draws anew for each cloud, and the base of a user's own augmentation."""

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
from point2vec.utils.settings import Registry

DAMAGE = "jitter", "crop", "holes", "drop", "tilt", "stretch", "clutter"
_HOLES = 8


@dataclass(frozen=True)
class AugmentConfig:
    """What training draws anew for each cloud."""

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
    """Share of the clouds that are rotated in any way at all."""
    often: float = 0.5
    """Share of the clouds that get each of the next seven kinds of damage."""
    jitter: float = 0.0
    """Noise with a standard deviation of up to this, after normalising."""
    crop: float = 0.0
    """Lose up to this share of the points, beyond a random plane."""
    holes: float = 0.0
    """Lose up to this share of the points, around a few random ones."""
    drop: float = 0.0
    """Lose up to this share of the points, anywhere."""
    tilt: float = 0.0
    """Turn by up to about this many degrees about each axis."""
    stretch: float = 1.0
    """Stretch or squeeze each axis by up to this factor."""
    clutter: float = 0.0
    """Up to this share of the points become floor, wall, neighbour, clumps or haze."""
    channel_drop: float = 0.2
    """Share of the clouds in which a channel goes missing, drawn for each channel."""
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
    """Changes each training batch on its device. A subclass gives `apply`."""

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
        points, at = (
            augment(points, self.config, unit_sphere, channels),
            first_column(channels, "normal"),
        )
        if at is None:
            moved = self.apply(points[..., :3])
        else:
            moved, normals = self.apply_with_normals(points[..., :3], points[..., at : at + 3])
            points = torch.cat([points[..., :at], normals, points[..., at + 3 :]], dim=-1)
        require(
            isinstance(moved, Tensor) and moved.shape == points[..., :3].shape,
            f"{self.config.name}: `apply` must return a tensor of the shape that it was given.",
        )
        return with_xyz(points, moved)


AUGMENTATIONS = Registry[Augmentation](
    "model.augment.name", Augmentation, {"standard": Augmentation}
)


def draw_rows(points: Tensor, lengths: Tensor, count: int, settings: AugmentConfig) -> Tensor:
    """Crop, thin and sample padded clouds (B, N, 3) of `lengths` (B,) into rows (B, count)."""
    if not (settings.crop or settings.holes or settings.drop):
        return sample_for_training(points, lengths, count, settings.sampling)
    places = torch.arange(points.shape[1], device=points.device)
    rows, kept = places.expand(points.shape[:2]), lengths[:, None]
    depths = (points * torch.randn_like(points[:, :1])).sum(-1)
    losses = [(settings.crop, depths), (settings.drop, torch.rand_like(depths))]
    if settings.holes:
        losses.append((settings.holes, -_to_holes(points, lengths)))
    for most, keys in losses:
        rows = rows.gather(1, keys.gather(1, rows).where(places < kept, torch.inf).argsort(1))
        kept = (kept * (1 - _for_some(points, most, settings))).ceil().long()
    rows = rows.gather(1, places % kept)  # a cloud that has become too short repeats its points
    lengths = kept[:, 0].clamp_min(count)
    return rows.gather(
        1, sample_for_training(take(points, rows), lengths, count, settings.sampling)
    )


def _to_holes(points: Tensor, lengths: Tensor) -> Tensor:
    """Each point's distance (B, N) to the nearest of up to `_HOLES` random ones."""
    drawn = torch.randint(2**62, (len(points), 2, _HOLES), device=points.device)
    rows = drawn[:, 0].gather(1, drawn[:, 1] % (1 + drawn[:, 1, :1] % _HOLES)) % lengths[:, None]
    return (points[:, :, None] - take(points, rows)[:, None]).square().sum(-1).amin(-1)


def sample_for_training(points: Tensor, lengths: Tensor, count: int, how: str) -> Tensor:
    """Indices (B, count) into padded clouds (B, N, 3) with `lengths` (B,) real points."""
    batch, width = points.shape[:2]
    if how == "random":
        padding = torch.arange(width, device=points.device) >= lengths[:, None]
        return (torch.rand(batch, width, device=points.device) + padding).argsort(1)[:, :count]
    drawn = torch.randint(2**62, (batch, count), device=points.device) % lengths[:, None]
    if how == "replacement":
        return drawn
    return ops.farthest_point_sample(points, count, drawn[:, 0])


def augment(
    points: Tensor, settings: AugmentConfig, unit_sphere: bool, channels: Sequence[Channel] = ()
) -> Tensor:
    """Scale, normalise, turn and shift each cloud (B, N, 3 + C) by its own draws."""
    at = first_column(channels, "normal")
    normals = None if at is None else points[..., at : at + 3]
    xyz, normals = _move(points[..., :3], normals, settings, unit_sphere)
    if not channels:
        return xyz
    columns = points[..., 3:].split([channel.width + 1 for channel in channels], dim=-1)
    changed = []
    for channel, own in zip(channels, columns, strict=True):
        values, is_there = normals if channel.name == "normal" else own[..., :-1], own[..., -1:]
        if channel.name == SIZE:
            changed.append(own)
            continue
        if settings.channel_jitter and channel.name not in ("normal", "returns"):
            gain, level = (_draw(xyz, settings.channel_jitter)[..., None] for _ in range(2))
            values = values * (1 + gain) + 2 * level * is_there
        is_kept = torch.rand(len(xyz), 1, 1, device=xyz.device) >= settings.channel_drop
        changed.append(torch.cat([values, is_there], dim=-1) * is_kept)
    return torch.cat([xyz, *changed], dim=-1)


def _move(
    points: Tensor, normals: Tensor | None, settings: AugmentConfig, unit_sphere: bool
) -> tuple[Tensor, Tensor]:
    """A normal stays perpendicular to its surface, so each map acts on it as its inverse transpose.

    The maps are written out, since autocast would round a matrix product.
    """
    normals = points[:, :0] if normals is None else normals
    scale = points.new_empty(len(points), 1, 3).uniform_(*settings.scale)
    if settings.stretch > 1:
        most = _for_some(points, math.log(settings.stretch), settings)[..., None]
        scale *= (torch.empty_like(scale).uniform_(-1, 1) * most).exp()
    if settings.mirror:
        scale[..., 0] = scale[..., 0].copysign(_draw(points, 1.0))
    if not settings.scale_last:
        points = points * scale
    points = frame_of(points, unit_sphere).apply(points)
    if settings.scale_last:
        points = points * scale
    normals = normals / scale
    if settings.slope:
        slope, (x, y, z), (a, b, c) = (
            _draw(points, settings.slope),
            points.unbind(-1),
            normals.unbind(-1),
        )
        points = torch.stack([x, y + slope * x, z], dim=-1)
        normals = torch.stack([a - slope * b, b, c], dim=-1)
    if settings.rotate:
        angle = points.new_empty(len(points), 1).uniform_(0, 2 * math.pi)
        points, normals = _turn(points, angle), _turn(normals, angle)
    if settings.tumble:
        quaternions = torch.randn(len(points), 1, 4, device=points.device)
        is_tumbled = torch.rand(len(points), 1, 1, device=points.device) < settings.tumble
        quaternions[..., 1:] *= is_tumbled
        points, normals = _rotate(points, quaternions), _rotate(normals, quaternions)
    if settings.tilt:
        most = _for_some(points, math.radians(settings.tilt) / 2, settings)[..., None]
        quaternions = F.pad(torch.empty_like(scale).uniform_(-1, 1) * most, (1, 0), value=1.0)
        points, normals = _rotate(points, quaternions), _rotate(normals, quaternions)
    if settings.clutter:
        points = with_clutter(points, settings.clutter, settings.often, unit_sphere)
    if settings.jitter:
        deviation = _for_some(points, settings.jitter, settings)[..., None]
        points = points + torch.randn_like(points) * deviation
    if settings.shift:
        points = points + torch.empty_like(scale).uniform_(-settings.shift, settings.shift)
    return points, F.normalize(normals, dim=-1)


def _turn(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([x * cos + z * sin, y, z * cos - x * sin], dim=-1)


def _rotate(vectors: Tensor, quaternions: Tensor) -> Tensor:
    """A quaternion (B, 1, 4) of normal draws gives every rotation equally often."""
    w, axis = F.normalize(quaternions, dim=-1).split([1, 3], dim=-1)
    across = 2 * torch.linalg.cross(axis, vectors)
    return vectors + w * across + torch.linalg.cross(axis, across)


def _for_some(clouds: Tensor, most: float, settings: AugmentConfig) -> Tensor:
    """A number (B, 1) up to `most` for the share `often` of the clouds, and 0 for the others."""
    return clouds.new_empty(len(clouds), 1).uniform_(most - most / settings.often, most).relu()


def _draw(clouds: Tensor, most: float) -> Tensor:
    """A number (B, 1) for each cloud, between -most and most."""
    return clouds.new_empty(len(clouds), 1).uniform_(-most, most)
