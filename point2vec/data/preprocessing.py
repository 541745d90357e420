"""How a cloud reaches the encoder, in training and at inference alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from point2vec import ops
from point2vec.cloud import (
    NOT_PROJECTED,
    SIZE,
    Attributes,
    Channel,
    Cloud,
    channel_names,
    channel_values,
    require_width,
    usual_range,
)
from point2vec.data.strays import find_strays
from point2vec.ops import take, with_xyz
from point2vec.utils.errors import UserError, require

Axis = Literal["x", "y", "z", "any"]
MOST_POINTS = 32_768  # longer clouds are thinned before farthest point sampling
SCENE_SCALE = 20  # voxels in the length that becomes 1, so that a crop's radius is about 1
IS_STRAY = "is_stray"  # an attribute (N, 1) of a prepared cloud that has such points
_WIDEST_OBJECT, _HIGHEST_GROUND = 40, 9000  # metres
FLATTEST = 1e-3  # of the radius, which is added to each size, since it may be 0
_MOST_SCALES = 200  # between an object's length and `scale`, either way
_MOST_SPREADS = 4.0  # a wild value counts as this far from the usual ones
_POSES = 4  # as it is, and after half a turn about x, y or z


class Frame(NamedTuple):
    """Maps clouds to where the encoder expects them."""

    centre: Tensor  # (B, 1, 3)
    radius: Tensor  # (B, 1, 1)

    def apply(self, points: Tensor) -> Tensor:
        return with_xyz(points, (points[..., :3] - self.centre) / self.radius)


@dataclass(frozen=True)
class Preprocessing:
    """It travels with the weights, and has two stages.

    `prepare` takes one cloud on the CPU, and a cache can hold its result. `sample` takes a batch on
    the device. Training has its own second stage, in augmentation.py.
    """

    num_points: int = 1024
    up_axis: Axis = "y"
    scale: float | None = None  # a length that becomes 1; None puts each cloud in the unit sphere
    channels: tuple[Channel, ...] = ()
    voxel_size: float | None = None  # in metres, for a model of scenes; None for one of objects
    drop_strays: bool | None = None  # None leaves a benchmark whole; see `for_own_clouds`
    las_is_z_up: bool = True  # as are E57 files, although `up_axis` is y, since nobody chose that

    def __post_init__(self) -> None:
        require(
            0 < self.num_points <= MOST_POINTS, f"num_points must lie between 1 and {MOST_POINTS}."
        )
        require(self.up_axis in get_args(Axis), f"up_axis is {self.up_axis!r}, not x, y, z or any.")
        require(self.scale is None or self.scale > 0, "data.scale must be positive.")
        if self.voxel_size is not None:
            require(self.voxel_size > 0 and self.scale, "Scenes need a voxel_size and a scale.")
            require(self.up_axis != "any", "A scene must have an up axis: x, y or z.")
            require(not self.drop_strays, "drop_strays is for objects. Scenes always hide noise.")
        channel_names(self.channel_names)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def unit_sphere(self) -> bool:
        return self.scale is None

    @property
    def shows_size(self) -> bool:
        return not self.unit_sphere or SIZE in self.channel_names

    @property
    def cache_key(self) -> list[object]:
        """All that decides what a file is packed as."""
        names, drops = sorted(self.channel_names), bool(self.drop_strays)
        return [self.up_axis, self.scale, names, self.voxel_size, drops, self.las_is_z_up]

    def for_own_clouds(self) -> Self:
        """A user's clouds pass the filter for stray points, unless it has been turned off."""
        is_open = self.drop_strays is None and self.voxel_size is None
        return replace(self, drop_strays=True) if is_open else self

    def up_axis_of(self, cloud: Cloud) -> Axis:
        is_z_up = self.up_axis == "y" and self.las_is_z_up and _is_surveyed(cloud)
        return "z" if is_z_up else self.up_axis

    def told(self, up_axis: Axis | None) -> Self:
        """With the up axis that a user has given, which holds for files of any format."""
        return self if up_axis is None else replace(self, up_axis=up_axis, las_is_z_up=False)

    def fitted_to(self, sample: Callable[[Sequence[str]], Attributes]) -> Self:
        """With a scaling for each channel that lacks one, from a `sample` of the training data."""
        fitted = {
            name: Channel(name, *(tuple(row.tolist()) for row in usual_range(values)))
            for name, values in sample(self.channel_names).items()
            if np.isfinite(values).any()
        }
        channels = [one if one.width else fitted.get(one.name, one) for one in self.channels]
        return replace(self, channels=tuple(channels))

    def require_object(self, cloud: Cloud, name: object) -> None:
        """Refuse what a model of objects could only get wrong."""
        (across, up), points = cloud.metres, cloud.points
        if across is None or up is None:
            raise UserError(f"{name}: {NOT_PROJECTED}. Project it to metres first.")
        if not self.scale and len(points) <= MOST_POINTS:
            return
        # By the quartiles, which stray points do not move.
        some = points[:: 1 + len(points) // 1000] * np.array([across, across, up])
        low, centre, high = np.percentile(some, [25, 50, 75], axis=0)
        _, width, length = np.sort(2 * (high - low))
        if self.scale and length:
            require(
                1 / _MOST_SCALES < length / self.scale < _MOST_SCALES,
                f"{name}: is about {length:.3g} long, and data.scale is {self.scale:g}, so their "
                "units differ. A file that states its unit is read in metres. Convert the cloud, "
                "or train with another data.scale.",
            )
        is_on_a_map = abs(centre[:2]).max() > 100 * length and abs(centre[2]) < _HIGHEST_GROUND
        is_wide = len(points) > MOST_POINTS and width > max(_WIDEST_OBJECT, 4 * (self.scale or 0))
        require(
            not is_wide or not (is_on_a_map or _is_surveyed(cloud)),
            f"{name}: is a whole scan, and this model takes single objects. Cut the objects out, "
            "or train a model of scenes with -c pretrain_scenes and -c segment_scenes. If it is "
            f"one large object, thin it to {MOST_POINTS:,} points.",
        )

    def prepare(self, cloud: Cloud, name: object) -> Cloud:
        """Centre in float64, turn y up and divide, into float32. Every point keeps its row."""
        points, names = cloud.points, self.channel_names
        require_valid(cloud, names, name)
        require(len(points), f"{name}: expected points of shape (N, 3), found {points.shape}.")
        require((points != points[0]).any(), f"{name}: all of its points are the same.")
        attributes = channel_values(cloud.attributes, names, name)
        self.require_object(cloud, name)
        across, up = cloud.metres
        if across != up or ((self.scale or SIZE in names) and up != 1):
            points = points * np.array([across, across, up])

        kept: np.ndarray | slice = slice(None)
        if self.drop_strays and (strays := find_strays(points)).size:
            kept = np.isin(np.arange(len(points)), strays, invert=True)
            attributes[IS_STRAY] = (~kept[:, None]).astype(np.float32)
        centre = points[kept].mean(0, dtype=np.float64)
        centred = points - centre
        body = centred[kept]
        turn = _principal_axes(body) if self.up_axis == "any" else self.up_axis_of(cloud)
        if SIZE in names:
            attributes[SIZE] = np.tile(_sizes(turn_y_up(body, turn)), (len(points), 1))
        centred /= self.scale or np.sqrt(np.einsum("ij,ij->i", body, body).max()) or 1
        if "normal" in attributes:
            attributes["normal"] = turn_y_up(attributes["normal"], turn)
        points = turn_y_up(centred.astype(np.float32), turn)
        return replace(cloud, points=points, attributes=attributes)

    def sample(self, points: Tensor, vote: int = 0) -> tuple[Tensor, Frame]:
        """Sample (B, num_points, 3 + C) and normalise, without regard for the points' order.

        It starts at the point farthest from the centroid. Vote `v` starts at that run's `v`th.
        """
        xyz, count = points[..., :3], self.num_points
        start = xyz.square().sum(-1).argmax(1)
        if vote:
            start = ops.farthest_point_sample(xyz, vote % count + 1, start)[:, -1]
        sampled = take(points, ops.farthest_point_sample(xyz, count, start))
        frame = frame_of(sampled, self.unit_sphere)
        sampled = frame.apply(sampled)
        return (sampled if vote else farthest_first(sampled)), frame

    def over_poses(self, compute: Callable[..., Tensor], *clouds: Tensor) -> Tensor:
        """`compute(*clouds)`, of which the first has the channels, if any has.

        With `up_axis any`, a cloud on its principal axes may still lie in four ways. Training draws
        one of them, and this averages over all, so the pose in the file has no effect.
        """
        if self.up_axis != "any":
            return compute(*clouds)
        poses = pose_signs(clouds[0], self.channels)
        results = [compute(*(one * signs[: one.shape[-1]] for one in clouds)) for signs in poses]
        return torch.stack(results).mean(0)

    def in_a_random_pose(self, points: Tensor) -> Tensor:
        if self.up_axis != "any":
            return points
        drawn = torch.randint(_POSES, (len(points), 1), device=points.device)
        return points * pose_signs(points, self.channels)[drawn]


# Preparing


def require_valid(cloud: Cloud, channels: Sequence[str], name: object) -> None:
    """A file's reader has seen to this, but a program may hand over anything."""
    points = cloud.points
    if points.shape[1:] != (3,):
        raise UserError(f"{name}: expected points of shape (N, 3), found {points.shape}.")
    require(np.isfinite(points).all(), f"{name}: has NaN or infinite coordinates.")
    for key in cloud.attributes.keys() & channels:
        if len(cloud.attributes[key]) != len(points):
            raise UserError(f"{name}: its {key} lacks a row for each point.")


def without_strays(cloud: Cloud) -> Cloud:
    """What the encoder may see of a prepared cloud."""
    attributes = dict(cloud.attributes)
    if (is_stray := attributes.pop(IS_STRAY, None)) is None:
        return cloud
    return replace(cloud, attributes=attributes).take(is_stray[:, 0] != 1)


def _sizes(centred: np.ndarray) -> np.ndarray:
    """Of points that are y up. None changes when the object turns about that axis."""
    across = centred[:, 0] ** 2 + centred[:, 2] ** 2
    radius = np.sqrt((across + centred[:, 1] ** 2).max())
    sizes = np.array([radius, np.ptp(centred[:, 1]), 2 * np.sqrt(across.max())])
    return np.log(sizes + FLATTEST * radius).astype(np.float32)


def _is_surveyed(cloud: Cloud) -> bool:
    return cloud.name.lower().endswith((".las", ".laz", ".e57"))


def _principal_axes(centred: np.ndarray) -> np.ndarray:
    """A rotation (3, 3) that lays a cloud flat: longest along x, and thinnest along y."""
    thinnest, _, longest = np.linalg.eigh(centred.T @ centred).eigenvectors.T
    return np.stack([longest, thinnest, np.cross(longest, thinnest)], axis=1).astype(np.float32)


def turn_y_up(vectors: np.ndarray, turn: str | np.ndarray) -> np.ndarray:
    """`turn` is the up axis, or a rotation."""
    if isinstance(turn, np.ndarray):
        return vectors @ turn
    if turn == "y":
        return vectors
    x, y, z = vectors.T  # a rotation, not a swap, which would mirror the shape
    return np.stack([x, z, -y] if turn == "z" else [-y, x, z], axis=1)


def fitting_rows(points: np.ndarray, least: int) -> np.ndarray | slice:
    """Rows that bring a prepared cloud to between `least` and `MOST_POINTS` points.

    They are evenly spaced among the points ranked by distance from the centre, so the choice
    ignores the points' order, and padding repeats every point about equally often.
    """
    count = max(min(len(points), MOST_POINTS), least)
    if count == len(points):
        return slice(None)
    ranked = np.einsum("ij,ij->i", points, points).argsort()[::-1]
    return ranked[np.arange(count) * len(points) // count]


# Sampling


def with_channels(
    points: Tensor, attributes: Mapping[str, Tensor], channels: Sequence[Channel]
) -> Tensor:
    """Points (..., 3) and their channels (..., w) -> (..., 3 + columns).

    A channel's scaled values are followed by a 1. Where it is missing, all of these are 0.
    """
    columns = [points]
    for channel in channels:
        if channel.name not in attributes:
            columns.append(points.new_zeros(*points.shape[:-1], channel.width + 1))
            continue
        values = attributes[channel.name].to(points.device)
        require_width(channel.name, values.shape[-1], channel.width, "The data")
        is_there = values.isfinite().all(-1, keepdim=True)
        scaled = (values - _filled(values, channel.centre)) / _filled(values, channel.spread)
        columns += [scaled.clamp(-_MOST_SPREADS, _MOST_SPREADS).where(is_there, 0), is_there]
    return torch.cat(columns, dim=-1) if channels else points


def _filled(like: Tensor, numbers: Sequence[float]) -> Tensor:
    """`like.new_tensor(numbers)` would copy them from the host, which waits for a GPU."""
    return torch.stack([like.new_full((), number) for number in numbers])


def frame_of(points: Tensor, unit_sphere: bool) -> Frame:
    points = points[..., :3]
    centre = points.mean(1, keepdim=True)
    radius = (points - centre).norm(dim=-1, keepdim=True).amax(1, keepdim=True)
    return Frame(centre, radius.clamp_min(1e-12) if unit_sphere else torch.ones_like(radius))


def farthest_first(points: Tensor) -> Tensor:
    """Roll each cloud so that it begins with the point farthest from the origin."""
    first = points[..., :3].square().sum(-1).argmax(1, keepdim=True)
    count = points.shape[1]
    return take(points, (torch.arange(count, device=points.device) + first) % count)


def pose_signs(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    """A row (4, 3 + C) for each pose, by which to multiply points and their channels."""
    # Computed on the device, since copying a table from the host would wait for a GPU.
    poses = torch.arange(_POSES, device=points.device)[:, None]
    turns = 2 * ((poses == 0) | (poses == poses[1:].T)).to(points.dtype) - 1
    columns = [turns]
    for channel in channels:
        own = turns if channel.name == "normal" else turns.new_ones(_POSES, channel.width)
        columns += [own, turns.new_ones(_POSES, 1)]
    return torch.cat(columns, dim=1)
