"""How a cloud reaches the encoder, in training and at inference alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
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
FLATTEST = 1e-3  # this fraction of the radius is added to each size, which may otherwise be 0
_WIDEST_OBJECT = 40  # metres
_HIGHEST_GROUND = 9000  # metres above sea level
_MAX_SCALE_RATIO = 200  # between an object's length and `scale`, either way
_MAX_SPREADS = 4.0  # a channel's outliers are clamped to this many spreads from its centre
_POSES = 4  # unchanged, and after half a turn about x, y or z


class Frame(NamedTuple):
    """Maps clouds to where the encoder expects them."""

    centre: Tensor  # (B, 1, 3)
    radius: Tensor  # (B, 1, 1)

    def apply(self, points: Tensor) -> Tensor:
        xyz = (points[..., :3] - self.centre) / self.radius
        return with_xyz(points, xyz)


@dataclass(frozen=True)
class Preprocessing:
    """The steps between a file and the encoder. Their settings are saved with the weights.

    There are two stages. `prepare` takes one cloud on the CPU, and a cache can hold its result.
    `sample` takes a batch on the device. Training replaces `sample` by augmentation.py.
    """

    num_points: int = 1024
    up_axis: Axis = "y"
    scale: float | None = None  # a length that becomes 1; None puts each cloud in the unit sphere
    channels: tuple[Channel, ...] = ()
    voxel_size: float | None = None  # in metres, for a model of scenes; None for one of objects
    drop_strays: bool | None = None  # None leaves a benchmark whole; see `for_own_clouds`
    las_is_z_up: bool = True  # LAS and E57 files count as z up while `up_axis` is y by default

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
        names = sorted(self.channel_names)
        drops_strays = bool(self.drop_strays)
        return [self.up_axis, self.scale, names, self.voxel_size, drops_strays, self.las_is_z_up]

    def for_own_clouds(self) -> Self:
        """A user's clouds pass the filter for stray points, unless it has been turned off."""
        if self.drop_strays is None and self.voxel_size is None:
            return replace(self, drop_strays=True)
        return self

    def up_axis_of(self, cloud: Cloud) -> Axis:
        if self.up_axis == "y" and self.las_is_z_up and _is_surveyed(cloud):
            return "z"
        return self.up_axis

    def told(self, up_axis: Axis | None) -> Self:
        """A copy with the up axis that a user has given, which holds for files of any format."""
        if up_axis is None:
            return self
        return replace(self, up_axis=up_axis, las_is_z_up=False)

    def fitted_to(self, sample: Callable[[Sequence[str]], Attributes]) -> Self:
        """A copy in which channels without a scaling get one from a `sample` of training data."""
        fitted = {}
        for name, values in sample(self.channel_names).items():
            if np.isfinite(values).any():
                centre, spread = usual_range(values)
                fitted[name] = Channel(name, tuple(centre.tolist()), tuple(spread.tolist()))
        channels = []
        for channel in self.channels:
            if not channel.width:
                channel = fitted.get(channel.name, channel)
            channels.append(channel)
        return replace(self, channels=tuple(channels))

    def require_object(self, cloud: Cloud, name: object) -> None:
        """Refuse a cloud in the wrong unit, and a whole scan, which a model of objects misreads."""
        horizontal, vertical = cloud.metres
        if horizontal is None or vertical is None:
            raise UserError(f"{name}: {NOT_PROJECTED}. Project it to metres first.")
        is_long = len(cloud.points) > MOST_POINTS
        if not self.scale and not is_long:
            return

        # The cloud is measured by its quartiles, which stray points do not move.
        stride = 1 + len(cloud.points) // 1000
        metres_per_unit = np.array([horizontal, horizontal, vertical])
        sample = cloud.points[::stride] * metres_per_unit
        low, centre, high = np.percentile(sample, [25, 50, 75], axis=0)
        _, width, length = np.sort(2 * (high - low))
        if self.scale and length:
            require(
                1 / _MAX_SCALE_RATIO < length / self.scale < _MAX_SCALE_RATIO,
                f"{name}: is about {length:.3g} long, and data.scale is {self.scale:g}, so their "
                "units differ. A file that states its unit is read in metres. Convert the cloud, "
                "or train with another data.scale.",
            )

        max_width = max(_WIDEST_OBJECT, 4 * (self.scale or 0))
        is_wide = is_long and width > max_width
        is_far_from_origin = abs(centre[:2]).max() > 100 * length
        is_on_a_map = is_far_from_origin and abs(centre[2]) < _HIGHEST_GROUND
        if is_wide and (is_on_a_map or _is_surveyed(cloud)):
            raise UserError(
                f"{name}: is a whole scan, and this model takes single objects. Cut the objects "
                "out, or train a model of scenes with -c pretrain_scenes and -c segment_scenes. If "
                f"it is one large object, thin it to {MOST_POINTS:,} points."
            )

    def prepare(self, cloud: Cloud, name: object) -> Cloud:
        """Centre a cloud, scale it and turn it y up. Every point keeps its row.

        The centring is done in float64, since map coordinates are large. The result is float32.
        """
        points = cloud.points
        channels = self.channel_names
        require_valid(cloud, channels, name)
        require(len(points), f"{name}: expected points of shape (N, 3), found {points.shape}.")
        require((points != points[0]).any(), f"{name}: all of its points are the same.")
        attributes = channel_values(cloud.attributes, channels, name)
        self.require_object(cloud, name)

        horizontal, vertical = cloud.metres
        size_matters = self.scale or SIZE in channels
        if horizontal != vertical or (size_matters and vertical != 1):
            points = points * np.array([horizontal, horizontal, vertical])

        inlier_rows: np.ndarray | slice = slice(None)
        if self.drop_strays:
            stray_rows = find_strays(points)
            if stray_rows.size:
                is_stray = np.zeros(len(points), bool)
                is_stray[stray_rows] = True
                attributes[IS_STRAY] = is_stray[:, None].astype(np.float32)
                inlier_rows = ~is_stray
        centre = points[inlier_rows].mean(0, dtype=np.float64)
        centred = points - centre
        inliers = centred[inlier_rows]

        orientation: Axis | np.ndarray = self.up_axis_of(cloud)
        if self.up_axis == "any":
            orientation = _principal_axes(inliers)
        if SIZE in channels:
            sizes = _log_sizes(turn_y_up(inliers, orientation))
            attributes[SIZE] = np.tile(sizes, (len(points), 1))
        if "normal" in attributes:
            attributes["normal"] = turn_y_up(attributes["normal"], orientation)
        centred /= self.scale or _radius(inliers) or 1
        points = turn_y_up(centred.astype(np.float32), orientation)
        return replace(cloud, points=points, attributes=attributes)

    def sample(self, points: Tensor, vote: int = 0) -> tuple[Tensor, Frame]:
        """Sample (B, num_points, 3 + C) and normalise, without regard for the points' order.

        Farthest point sampling starts at the point farthest from the centroid. Vote `v` starts
        instead at the `v`th point that such a sampling picks.
        """
        xyz = points[..., :3]
        squared_radii = xyz.square().sum(-1)
        start = squared_radii.argmax(1)
        if vote:
            steps = vote % self.num_points + 1
            start = ops.farthest_point_sample(xyz, steps, start)[:, -1]
        rows = ops.farthest_point_sample(xyz, self.num_points, start)
        sampled = take(points, rows)
        frame = frame_of(sampled, self.unit_sphere)
        sampled = frame.apply(sampled)
        if not vote:
            sampled = farthest_first(sampled)
        return sampled, frame

    def over_poses(self, compute: Callable[..., Tensor], *clouds: Tensor) -> Tensor:
        """Return `compute(*clouds)`. If any of the clouds has channels, the first one must.

        With `up_axis any`, a cloud on its principal axes may still lie in four poses. Training
        draws one of them, and this averages over all, so the pose in the file has no effect.
        """
        if self.up_axis != "any":
            return compute(*clouds)
        results = []
        for signs in pose_signs(clouds[0], self.channels):
            posed = [cloud * signs[: cloud.shape[-1]] for cloud in clouds]
            results.append(compute(*posed))
        return torch.stack(results).mean(0)

    def in_a_random_pose(self, points: Tensor) -> Tensor:
        if self.up_axis != "any":
            return points
        poses = torch.randint(_POSES, (len(points), 1), device=points.device)
        signs = pose_signs(points, self.channels)
        return points * signs[poses]


# Preparing


def require_valid(cloud: Cloud, channels: Sequence[str], name: object) -> None:
    """Check the shapes and coordinates. File readers do so too, but a program may pass anything."""
    points = cloud.points
    if points.shape[1:] != (3,):
        raise UserError(f"{name}: expected points of shape (N, 3), found {points.shape}.")
    if not np.isfinite(points).all():
        raise UserError(f"{name}: has NaN or infinite coordinates.")
    for key in cloud.attributes.keys() & channels:
        if len(cloud.attributes[key]) != len(points):
            raise UserError(f"{name}: its {key} lacks a row for each point.")


def without_strays(cloud: Cloud) -> Cloud:
    """A prepared cloud without the points that `prepare` has marked as stray."""
    if IS_STRAY not in cloud.attributes:
        return cloud
    attributes = dict(cloud.attributes)
    is_stray = attributes.pop(IS_STRAY)
    cloud = replace(cloud, attributes=attributes)
    return cloud.take(is_stray[:, 0] != 1)


def _squared_lengths(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", vectors, vectors)


def _radius(centred: np.ndarray) -> float:
    return np.sqrt(_squared_lengths(centred).max())


def _log_sizes(centred: np.ndarray) -> np.ndarray:
    """The log radius, height and width of a y-up cloud. A rotation about y changes none of them."""
    x, y, z = centred.T
    squared_from_axis = x**2 + z**2
    radius = np.sqrt((squared_from_axis + y**2).max())
    height = np.ptp(y)
    width = 2 * np.sqrt(squared_from_axis.max())
    sizes = np.array([radius, height, width])
    return np.log(sizes + FLATTEST * radius).astype(np.float32)


def _is_surveyed(cloud: Cloud) -> bool:
    return cloud.name.lower().endswith((".las", ".laz", ".e57"))


def _principal_axes(centred: np.ndarray) -> np.ndarray:
    """A rotation (3, 3) that lays a cloud flat: longest along x, and thinnest along y."""
    scatter = centred.T @ centred
    thinnest, _, longest = np.linalg.eigh(scatter).eigenvectors.T
    middle = np.cross(longest, thinnest)
    rotation = np.stack([longest, thinnest, middle], axis=1)
    return rotation.astype(np.float32)


def turn_y_up(vectors: np.ndarray, orientation: str | np.ndarray) -> np.ndarray:
    """`orientation` is the name of the present up axis, or a rotation matrix."""
    if isinstance(orientation, np.ndarray):
        return vectors @ orientation
    if orientation == "y":
        return vectors
    # These are rotations. Swapping two axes would mirror the shape.
    x, y, z = vectors.T
    if orientation == "z":
        return np.stack([x, z, -y], axis=1)
    return np.stack([-y, x, z], axis=1)


def fitting_rows(points: np.ndarray, least: int) -> np.ndarray | slice:
    """Rows that bring a prepared cloud to between `least` and `MOST_POINTS` points.

    Points are sorted by their distance from the centre, and every n-th is kept. So the choice
    ignores the points' order, and padding repeats every point about equally often.
    """
    length = len(points)
    count = max(min(length, MOST_POINTS), least)
    if count == length:
        return slice(None)
    by_distance = _squared_lengths(points).argsort()[::-1]
    ranks = np.arange(count) * length // count
    return by_distance[ranks]


# Sampling


def with_channels(
    points: Tensor, attributes: Mapping[str, Tensor], channels: Sequence[Channel]
) -> Tensor:
    """Points (..., 3) and their channels (..., w) -> (..., 3 + columns).

    A channel's scaled values are followed by a 1. Where it is missing, all of these are 0.
    """
    if not channels:
        return points
    columns = [points]
    for channel in channels:
        if channel.name not in attributes:
            shape = (*points.shape[:-1], channel.width + 1)
            columns.append(points.new_zeros(shape))
            continue
        values = attributes[channel.name].to(points.device)
        require_width(channel.name, values.shape[-1], channel.width, "The data")
        is_present = reduce(torch.logical_and, values.isfinite().split(1, -1))  # `all` is slow
        centre = _constant_like(values, channel.centre)
        spread = _constant_like(values, channel.spread)
        scaled = (values - centre) / spread
        scaled = scaled.clamp(-_MAX_SPREADS, _MAX_SPREADS)
        columns.append(scaled.where(is_present, 0))
        columns.append(is_present)
    return torch.cat(columns, dim=-1)


def _constant_like(like: Tensor, numbers: Sequence[float]) -> Tensor:
    """`like.new_tensor(numbers)` would copy them from the host, which waits for a GPU."""
    scalars = [like.new_full((), number) for number in numbers]
    return torch.stack(scalars)


def frame_of(points: Tensor, unit_sphere: bool) -> Frame:
    """The frame that centres each cloud, and with `unit_sphere` also gives it a radius of 1."""
    xyz = points[..., :3]
    centre = xyz.mean(1, keepdim=True)
    distances = (xyz - centre).norm(dim=-1, keepdim=True)
    radius = distances.amax(1, keepdim=True)
    if unit_sphere:
        return Frame(centre, radius.clamp_min(1e-12))
    return Frame(centre, torch.ones_like(radius))


def farthest_first(points: Tensor) -> Tensor:
    """Roll each cloud so that it begins with the point farthest from the origin."""
    squared_radii = points[..., :3].square().sum(-1)
    first = squared_radii.argmax(1, keepdim=True)
    count = points.shape[1]
    positions = torch.arange(count, device=points.device)
    return take(points, (positions + first) % count)


def pose_signs(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    """A row (4, 3 + C) for each pose, by which to multiply points and their channels."""
    # Computed on the device, since copying a table from the host would wait for a GPU.
    poses = torch.arange(_POSES, device=points.device)[:, None]
    axes = poses[1:].T  # pose 1 is half a turn about x, which keeps the sign of x alone
    keeps_sign = (poses == 0) | (poses == axes)
    xyz_signs = 2 * keeps_sign.to(points.dtype) - 1
    columns = [xyz_signs]
    for channel in channels:
        if channel.name == "normal":
            columns.append(xyz_signs)
        else:
            columns.append(xyz_signs.new_ones(_POSES, channel.width))
        columns.append(xyz_signs.new_ones(_POSES, 1))  # the flag that the channel is present
    return torch.cat(columns, dim=1)
