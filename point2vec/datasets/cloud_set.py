"""A set of prepared clouds, and the batches made from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from point2vec.datasets.preparation import fitting_rows, stack


class Storage(NamedTuple):
    """All clouds of a split, end to end."""

    points: np.ndarray  # float32 (total, 3)
    parts: np.ndarray | None  # int32 (total,)


@dataclass
class CloudSet:
    open: Callable[[], Storage]
    spans: np.ndarray  # (clouds, 2): each one's first row in the storage, and one past its last
    labels: np.ndarray  # (clouds,)

    @cached_property
    def _storage(self) -> Storage:
        return self.open()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the files again; pickling a memory map would copy it.
        return {key: value for key, value in vars(self).items() if key != "_storage"}

    def __len__(self) -> int:
        return len(self.labels)

    def cloud(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """One cloud's points, and their parts if it has any."""
        rows, (points, parts) = slice(*self.spans[index]), self._storage
        return np.array(points[rows]), None if parts is None else parts[rows].astype(np.int64)

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        return replace(self, spans=self.spans[indices], labels=self.labels[indices])


class Batch(NamedTuple):
    points: Tensor  # (B, N, 3), padded to the longest cloud
    lengths: Tensor  # (B,)
    labels: Tensor  # (B,)
    parts: Tensor | None  # (B, N)
    indices: list[int]  # into the set; none for a batch that only keeps a rank in step


class Batches(Dataset[Batch]):
    """Maps a list of indices to a batch whose clouds have at least `num_points` points."""

    def __init__(self, clouds: CloudSet, num_points: int) -> None:
        self.clouds = clouds
        self.num_points = num_points

    def __getitem__(self, indices: list[int]) -> Batch:
        points, parts = [], []
        for index in indices or [0]:
            cloud, labels = self.clouds.cloud(index)
            rows = fitting_rows(cloud, self.num_points)
            points.append(cloud[rows])
            if labels is not None:
                parts.append(labels[rows])
        return Batch(
            torch.from_numpy(stack(points)),
            torch.tensor([len(cloud) for cloud in points]),
            torch.from_numpy(self.clouds.labels[indices or [0]]),
            torch.from_numpy(stack(parts)) if parts else None,
            indices,
        )
