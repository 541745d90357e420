"""What happens to a cloud once, before it is batched: in training and at inference alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from point2vec.channels import Channel, channel_names, channel_values
from point2vec.cloud import Cloud
from point2vec.errors import require, warn

Axis = Literal["x", "y", "z"]
MOST_POINTS = 32_768  # longer clouds are thinned before farthest point sampling
_WIDEST_OBJECT = 40  # metres
SCENE_SCALE = 20  # voxels in the length that becomes 1, so that a crop's radius is about 1


@dataclass(frozen=True)
class Preprocessing:
    """How clouds reach the encoder. It travels with the weights."""

    num_points: int = 1024
    up_axis: Axis = "y"
    scale: float | None = None  # a length that becomes 1; None puts each cloud in the unit sphere
    channels: tuple[Channel, ...] = ()
    voxel_size: float | None = None  # in metres, for a model of scenes; None for one of objects

    def __post_init__(self) -> None:
        require(
            0 < self.num_points <= MOST_POINTS, f"num_points must lie between 1 and {MOST_POINTS}."
        )
        require(self.up_axis in ("x", "y", "z"), f"up_axis is {self.up_axis!r}, not x, y or z.")
        require(self.scale is None or self.scale > 0, "data.scale must be positive.")
        require(
            self.voxel_size is None or (self.voxel_size > 0 and self.scale),
            "A model of scenes needs a positive voxel_size, and a scale.",
        )
        channel_names(self.channel_names)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def unit_sphere(self) -> bool:
        return self.scale is None


def prepare(points: np.ndarray, up_axis: Axis, scale: float | None, name: object) -> np.ndarray:
    """Centre in float64, turn y up and divide: (N, 3) -> float32 (N, 3), in the same order."""
    require(
        points.ndim == 2 and points.shape[1] == 3 and len(points) > 0,
        f"{name}: expected points of shape (N, 3), found {points.shape}.",
    )
    require(np.isfinite(points).all(), f"{name}: has NaN or infinite coordinates.")
    require((points != points[0]).any(), f"{name}: all of its points are the same.")
    centre = points.mean(0, dtype=np.float64)
    centred = points - centre
    if _looks_like_a_scene(centred, centre, name):
        warn(
            f"{name}: looks like a whole scan, and is taken as a single object. For scenes, train "
            "with -c pretrain_scenes and -c segment_scenes."
        )
    centred /= scale or np.sqrt(np.einsum("ij,ij->i", centred, centred).max())
    return turn_y_up(centred.astype(np.float32), up_axis)


def _looks_like_a_scene(centred: np.ndarray, centre: np.ndarray, name: object) -> bool:
    """Many points, spread over more ground than a building, and from a survey."""
    if len(centred) <= MOST_POINTS:
        return False
    _, width, length = np.sort(np.ptp(centred[:: len(centred) // 1000], axis=0))
    is_surveyed = str(name).lower().endswith((".las", ".laz", ".e57"))
    return bool(width > _WIDEST_OBJECT and (is_surveyed or np.abs(centre).max() > 100 * length))


def prepare_cloud(
    cloud: Cloud, up_axis: Axis, scale: float | None, name: object, channels: Sequence[str] = ()
) -> Cloud:
    """`prepare` for the whole record. Its normals turn with it, and its `channels` are scaled."""
    points = prepare(cloud.points, up_axis, scale, name)
    attributes = {key: values for key, values in cloud.attributes.items() if key not in channels}
    attributes |= channel_values(cloud.attributes, channels, name)
    for key, values in attributes.items():
        require(len(values) == len(points), f"{name}: its {key} lacks a row for each point.")
    if "normal" in attributes:
        attributes["normal"] = turn_y_up(attributes["normal"], up_axis)
    return replace(cloud, points=points, attributes=attributes)


def turn_y_up(vectors: np.ndarray, up_axis: Axis) -> np.ndarray:
    if up_axis == "y":
        return vectors
    x, y, z = vectors.T  # a rotation, not a swap, which would mirror the shape
    return np.stack([x, z, -y] if up_axis == "z" else [-y, x, z], axis=1)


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
