"""From prepared clouds to a batch of tensors, and the splits that give such batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from point2vec.cloud import Cloud, attributes_of_each
from point2vec.data.fingerprints import Fingerprints
from point2vec.data.preprocessing import Preprocessing, fitting_rows, with_channels, without_strays
from point2vec.ops import take
from point2vec.utils.errors import require


class Queries(NamedTuple):
    """Labelled points of a scene. They are the last Q of their crop's points in the batch."""

    anchors: Tensor  # (B, Q): which of the points before them stands for each
    labels: Tensor  # (B, Q), or -1 where a crop has too few
    heights: Tensor  # and the rest of the crops' `Ground`
    map: Tensor
    places: Tensor


class Batch(NamedTuple):
    points: Tensor  # (B, N, 3), padded to the longest cloud
    lengths: Tensor  # (B,)
    labels: Tensor  # (B,)
    parts: Tensor | None  # (B, N)
    attributes: dict[str, Tensor]  # float32 (B, N, ...)
    whole: Sequence[Cloud]  # for parts: the clouds before thinning and padding
    indices: list[int] | None = None  # into a Split; empty if it only keeps a rank in step
    queries: Queries | None = None
    extras: dict[str, Tensor] | None = None  # the further tensors of a user's items, (B, ...)
    point_extras: dict[str, Tensor] | None = None  # those with a row for each point, (B, N, ...)
    label_problem: str = ""  # why an item's labels are neither a class nor parts

    def inputs(self, preprocessing: Preprocessing) -> Tensor:
        """The points, each followed by its channels: (B, N, 3 + C)."""
        return with_channels(self.points, self.attributes, preprocessing.channels)

    def extras_at(self, rows: Tensor) -> dict[str, Tensor]:
        """The items' further tensors. Those of the points follow the sampled `rows` (B, n)."""
        extras = dict(self.extras or {})
        for name, values in (self.point_extras or {}).items():
            extras[name] = take(values, rows)
        return extras

    def to(self, device: torch.device | str) -> Self:
        non_blocking = torch.device(device).type == "cuda"

        def moved(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.to(device, non_blocking=non_blocking)
            if isinstance(value, dict):
                return {name: moved(tensor) for name, tensor in value.items()}
            if isinstance(value, Queries):
                return Queries._make(moved(tensor) for tensor in value)
            return value

        return self._replace(**moved(self._asdict()))


def make_batch(
    clouds: Sequence[Cloud], num_points: int, is_fitted: bool = False, keep_whole: bool = False
) -> Batch:
    """Stack prepared clouds, each brought to at least `num_points` points."""
    fitted = []
    for cloud in clouds:
        cloud = without_strays(cloud)
        if not is_fitted:
            cloud = cloud.take(fitting_rows(cloud.points, num_points))
        fitted.append(cloud)
    parts = [cloud.parts for cloud in fitted if cloud.parts is not None]
    require(len(parts) in (0, len(clouds)), "Only some clouds have a label for each point.")
    attributes = attributes_of_each(fitted)
    return Batch(
        points=stack_padded([cloud.points for cloud in fitted]),
        lengths=torch.tensor([len(cloud.points) for cloud in fitted]),
        labels=torch.tensor([cloud.label for cloud in fitted]),
        parts=stack_padded(parts).long() if parts else None,
        attributes={name: stack_padded(arrays).float() for name, arrays in attributes.items()},
        whole=tuple(clouds) if parts or keep_whole else (),
    )


def stack_padded(arrays: list[np.ndarray]) -> Tensor:
    """Short arrays are filled with copies of their first row, which sampling leaves last."""
    first = arrays[0]
    longest = max(len(array) for array in arrays)
    stacked = np.empty((len(arrays), longest, *first.shape[1:]), first.dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
        row[len(array) :] = array[0]
    return torch.from_numpy(stacked)


class Split:
    """A data set's train, val or test part. Its items are numbered, and here they are clouds."""

    is_endless = False  # True where each epoch has items of its own

    def __len__(self) -> int:
        raise NotImplementedError

    def cloud(self, index: int) -> Cloud:
        raise NotImplementedError

    @property
    def fingerprints(self) -> Fingerprints:
        """One for each cloud or tile that a user's program or files have given."""
        return Fingerprints()

    def are_among(self, known: Fingerprints) -> np.ndarray:
        """Whether each cloud or tile is a known one, a copy of one, or has nothing but theirs."""
        return self.fingerprints.are_among(known)

    def without_ground_of(self, trained: Fingerprints) -> Self:
        """To be scored. Unlike objects, tiles may be known in part."""
        return self

    def check_for_training(self, class_names: tuple[str, ...]) -> None:
        require(len(self), "The data has nothing to train on, only held-out files.")

    def describe(self, name: str) -> str:
        return f"{len(self):,} {name}"

    def batches(self, num_points: int, seed: int = 0) -> Dataset[Batch]:
        return Batches(self, num_points)

    def for_evaluation(self, num_points: int, batch_size: int) -> tuple[Dataset[Any], int]:
        """Its batches, and how many items each takes."""
        return self.batches(num_points), batch_size


class Batches(Dataset[Batch]):
    """Maps a list of indices to a batch."""

    def __init__(self, clouds: Split, num_points: int, keep_whole: bool = False) -> None:
        self.clouds = clouds
        self.num_points = num_points
        self.keep_whole = keep_whole

    def __getitem__(self, indices: list[int]) -> Batch:
        clouds = [self.clouds.cloud(index) for index in indices or [0]]
        batch = make_batch(clouds, self.num_points, keep_whole=self.keep_whole)
        return batch._replace(indices=indices)
