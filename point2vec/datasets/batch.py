"""Prepared clouds, stacked into tensors. A batch carries all that a step needs."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from point2vec.cloud import Cloud, shared_attributes
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.preparation import fitting_rows, stack, without_strays
from point2vec.datasets.procedural.shape_set import ProceduralSet
from point2vec.errors import require


class Asked(NamedTuple):
    """Labelled points of a scene. They are the last Q of their crop's points in the batch."""

    heights: Tensor  # (B, N, H), above the ground, of the points before them
    anchors: Tensor  # (B, Q): which of those stands for each
    labels: Tensor  # (B, Q), or -1 where a crop has too few


class Batch(NamedTuple):
    points: Tensor  # (B, N, 3), padded to the longest cloud
    lengths: Tensor  # (B,)
    labels: Tensor  # (B,)
    parts: Tensor | None  # (B, N)
    attributes: dict[str, Tensor]  # float32 (B, N, ...)
    whole: Sequence[Cloud]  # with parts: the clouds before thinning and padding, to be scored
    indices: list[int] | None = None  # into a CloudSet; empty if it only keeps a rank in step
    asked: Asked | None = None

    def to(self, device: torch.device | str) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=torch.device(device).type == "cuda")

        return self._replace(
            points=moved(self.points),
            lengths=moved(self.lengths),
            labels=moved(self.labels),
            parts=None if self.parts is None else moved(self.parts),
            attributes={name: moved(values) for name, values in self.attributes.items()},
            asked=None if self.asked is None else Asked(*map(moved, self.asked)),
        )


def make_batch(clouds: Sequence[Cloud], num_points: int, is_fitted: bool = False) -> Batch:
    """Stack prepared clouds, each brought to at least `num_points` points."""
    fitted = [
        cloud if is_fitted else cloud.take(fitting_rows(cloud.points, num_points))
        for cloud in map(without_strays, clouds)
    ]
    parts = [cloud.parts for cloud in fitted if cloud.parts is not None]
    require(len(parts) in (0, len(clouds)), "Only some clouds have a label for each point.")
    return Batch(
        torch.from_numpy(stack([cloud.points for cloud in fitted])),
        torch.tensor([len(cloud.points) for cloud in fitted]),
        torch.tensor([cloud.label for cloud in fitted]),
        torch.from_numpy(stack(parts)).long() if parts else None,
        {
            name: torch.from_numpy(stack([values.astype(np.float32) for values in of_each]))
            for name, of_each in shared_attributes(fitted).items()
        },
        tuple(clouds) if parts else (),
    )


class Batches(Dataset[Batch]):
    """Maps a list of indices to a batch."""

    def __init__(self, clouds: CloudSet | ProceduralSet, num_points: int) -> None:
        self.clouds = clouds
        self.num_points = num_points

    def __getitem__(self, indices: list[int]) -> Batch:
        clouds = [self.clouds.cloud(index) for index in indices or [0]]
        return make_batch(clouds, self.num_points)._replace(indices=indices)
