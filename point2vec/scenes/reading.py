"""From a file or a cloud to a `Tile`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import require
from point2vec.formats import Columns, ReadOptions, read_scan
from point2vec.scenes.building import build_tile
from point2vec.scenes.tile import Tile


@dataclass(frozen=True)
class TileRecipe:
    """All that decides what tile a scan becomes."""

    voxel_size: float
    up_axis: str = "z"
    channels: tuple[str, ...] = ()
    columns: Columns = None
    label_column: int | str | None = None

    def pieces(self, path: Path) -> Iterator[Cloud]:
        return read_scan(path, ReadOptions(self.columns, self.label_column))

    def build(self, pieces: Iterable[Cloud], folder: Path, name: str) -> Tile:
        """`folder` must be empty."""
        upright = (self._upright(piece, name) for piece in pieces)
        return build_tile(upright, folder, name, self.voxel_size, self.channels)

    def _upright(self, cloud: Cloud, name: str) -> Cloud:
        points, attributes = cloud.points, dict(cloud.attributes)
        require(
            points.ndim == 2 and points.shape[1] == 3,
            f"{name}: expected points of shape (N, 3), found {points.shape}.",
        )
        require(np.isfinite(points).all(), f"{name}: has NaN or infinite coordinates.")
        for key in attributes.keys() & self.channels:
            require(
                len(attributes[key]) == len(points),
                f"{name}: its {key} lacks a row for each point.",
            )
        across, up = cloud.metres
        require(across and up, f"{name}: has x and y in degrees. Project it to metres first.")
        if (across, up) != (1, 1):
            points = points * np.array([across, across, up])
        if self.up_axis == "z":
            return replace(cloud, points=points)
        turns = 2 - "xyz".index(self.up_axis)  # cycling the axes is a rotation
        if "normal" in attributes:
            attributes["normal"] = np.roll(attributes["normal"], turns, axis=1)
        return replace(cloud, points=np.roll(points, turns, axis=1), attributes=attributes)
