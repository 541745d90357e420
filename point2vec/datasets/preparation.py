"""What happens to a cloud once, before it is batched: in training and at inference alike."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import require

Axis = Literal["x", "y", "z"]
MOST_POINTS = 32_768  # longer clouds are thinned before farthest point sampling


@dataclass(frozen=True)
class Preprocessing:
    """How clouds reach the encoder. It travels with the weights."""

    num_points: int = 1024
    up_axis: Axis = "y"
    scale: float | None = None  # a length that becomes 1; None puts each cloud in the unit sphere

    def __post_init__(self) -> None:
        require(
            0 < self.num_points <= MOST_POINTS, f"num_points must lie between 1 and {MOST_POINTS}."
        )
        require(self.up_axis in ("x", "y", "z"), f"up_axis is {self.up_axis!r}, not x, y or z.")
        require(self.scale is None or self.scale > 0, "data.scale must be positive.")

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
    centred = points - points.mean(0, dtype=np.float64)
    centred /= scale or np.sqrt(np.einsum("ij,ij->i", centred, centred).max())
    return _turn_y_up(centred.astype(np.float32), up_axis)


def prepare_cloud(cloud: Cloud, up_axis: Axis, scale: float | None, name: object) -> Cloud:
    """`prepare` for the whole record, whose normals turn with its points."""
    attributes = dict(cloud.attributes)
    if "normal" in attributes:
        attributes["normal"] = _turn_y_up(attributes["normal"], up_axis)
    return replace(cloud, points=prepare(cloud.points, up_axis, scale, name), attributes=attributes)


def _turn_y_up(vectors: np.ndarray, up_axis: Axis) -> np.ndarray:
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
