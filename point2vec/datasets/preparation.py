"""What happens to a cloud once, before it is batched: in training and at inference alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from torch import Tensor

from point2vec.channels import Channel, channel_names, channel_values
from point2vec.cloud import Cloud
from point2vec.datasets.strays import find_strays
from point2vec.errors import require, warn
from point2vec.poses import mean_over_poses

Axis = Literal["x", "y", "z", "any"]
MOST_POINTS = 32_768  # longer clouds are thinned before farthest point sampling
SCENE_SCALE = 20  # voxels in the length that becomes 1, so that a crop's radius is about 1
IS_STRAY = "is_stray"  # an attribute (N, 1) of a prepared cloud that has such points
_WIDEST_OBJECT = 40  # metres


@dataclass(frozen=True)
class Preprocessing:
    """How clouds reach the encoder. It travels with the weights."""

    num_points: int = 1024
    up_axis: Axis = "y"
    scale: float | None = None  # a length that becomes 1; None puts each cloud in the unit sphere
    channels: tuple[Channel, ...] = ()
    voxel_size: float | None = None  # in metres, for a model of scenes; None for one of objects
    drop_strays: bool = False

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

    def over_poses(self, compute: Callable[..., Tensor], *clouds: Tensor) -> Tensor:
        """`compute(*clouds)`. With no up axis, its mean over the ways in which they may lie."""
        if self.up_axis != "any":
            return compute(*clouds)
        return mean_over_poses(compute, self.channels, *clouds)

    @property
    def preparation(self) -> "Preparation":
        return Preparation(self.up_axis, self.scale, self.channel_names, self.drop_strays)


@dataclass(frozen=True)
class Preparation:
    """The part of the preprocessing that a cache can hold."""

    up_axis: Axis = "y"
    scale: float | None = None
    channels: tuple[str, ...] = ()
    drop_strays: bool = False

    def apply(self, cloud: Cloud, name: object) -> Cloud:
        """Centre in float64, turn y up and divide, into float32. Every point keeps its row."""
        points = cloud.points
        require(
            points.ndim == 2 and points.shape[1] == 3 and len(points) > 0,
            f"{name}: expected points of shape (N, 3), found {points.shape}.",
        )
        require(np.isfinite(points).all(), f"{name}: has NaN or infinite coordinates.")
        require((points != points[0]).any(), f"{name}: all of its points are the same.")
        attributes = {k: v for k, v in cloud.attributes.items() if k not in self.channels}
        attributes |= channel_values(cloud.attributes, self.channels, name)
        for key, values in attributes.items():
            require(len(values) == len(points), f"{name}: its {key} lacks a row for each point.")

        kept: np.ndarray | slice = slice(None)
        if self.drop_strays and (strays := find_strays(points)).size:
            kept = np.isin(np.arange(len(points)), strays, invert=True)
            attributes[IS_STRAY] = (~kept[:, None]).astype(np.float32)
        centre = points[kept].mean(0, dtype=np.float64)
        centred = points - centre
        body = centred[kept]
        if _looks_like_a_scene(body, centre, name):
            warn(
                f"{name}: looks like a whole scan, and is taken as a single object. For scenes, "
                "train with -c pretrain_scenes and -c segment_scenes."
            )
        turn = _principal_axes(body) if self.up_axis == "any" else self.up_axis
        centred /= self.scale or np.sqrt(np.einsum("ij,ij->i", body, body).max()) or 1
        if "normal" in attributes:
            attributes["normal"] = turn_y_up(attributes["normal"], turn)
        points = turn_y_up(centred.astype(np.float32), turn)
        return replace(cloud, points=points, attributes=attributes)


def prepare(points: np.ndarray, up_axis: Axis, scale: float | None, name: object) -> np.ndarray:
    return Preparation(up_axis, scale).apply(Cloud(points), name).points


def without_strays(cloud: Cloud) -> Cloud:
    """What the encoder may see of a prepared cloud."""
    attributes = dict(cloud.attributes)
    if (is_stray := attributes.pop(IS_STRAY, None)) is None:
        return cloud
    return replace(cloud, attributes=attributes).take(is_stray[:, 0] != 1)


def _looks_like_a_scene(centred: np.ndarray, centre: np.ndarray, name: object) -> bool:
    """Many points, spread over more ground than a building, and from a survey."""
    if len(centred) <= MOST_POINTS:
        return False
    _, width, length = np.sort(np.ptp(centred[:: len(centred) // 1000], axis=0))
    is_surveyed = str(name).lower().endswith((".las", ".laz", ".e57"))
    return bool(width > _WIDEST_OBJECT and (is_surveyed or np.abs(centre).max() > 100 * length))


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


def stack(arrays: list[np.ndarray]) -> np.ndarray:
    """Stack, filling short arrays with copies of their first row, which sampling leaves last."""
    stacked = np.empty((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, array[0]
    return stacked
