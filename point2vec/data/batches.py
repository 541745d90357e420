"""From clouds to batches: what programs hand over, stacking, and who gets which clouds."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from point2vec.cloud import Cloud, attributes_of_each
from point2vec.data.preprocessing import Preprocessing, fitting_rows, with_channels, without_strays
from point2vec.formats import read_cloud
from point2vec.utils.errors import UserError, require

CloudLike = np.ndarray | Tensor | Cloud | str | PathLike[str]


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
    whole: Sequence[Cloud]  # with parts: the clouds before thinning and padding, to be scored
    indices: list[int] | None = None  # into a Split; empty if it only keeps a rank in step
    asked: Queries | None = None

    def inputs(self, how: Preprocessing) -> Tensor:
        """The points, each followed by its channels: (B, N, 3 + C)."""
        return with_channels(self.points, self.attributes, how.channels)

    def to(self, device: torch.device | str) -> Self:
        def moved(tensor: Tensor) -> Tensor:
            return tensor.to(device, non_blocking=torch.device(device).type == "cuda")

        return self._replace(
            points=moved(self.points),
            lengths=moved(self.lengths),
            labels=moved(self.labels),
            parts=None if self.parts is None else moved(self.parts),
            attributes={name: moved(values) for name, values in self.attributes.items()},
            asked=None if self.asked is None else Queries(*map(moved, self.asked)),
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
        _stack([cloud.points for cloud in fitted]),
        torch.tensor([len(cloud.points) for cloud in fitted]),
        torch.tensor([cloud.label for cloud in fitted]),
        _stack(parts).long() if parts else None,
        {name: _stack(of_each).float() for name, of_each in attributes_of_each(fitted).items()},
        tuple(clouds) if parts else (),
    )


def _stack(arrays: list[np.ndarray]) -> Tensor:
    """Stack, filling short arrays with copies of their first row, which sampling leaves last."""
    stacked = np.empty((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, array[0]
    return torch.from_numpy(stacked)


class Split:
    """A data set's train, val or test part. Its items are numbered, and here they are clouds."""

    is_endless = False  # True where each epoch has items of its own

    def __len__(self) -> int:
        raise NotImplementedError

    def cloud(self, index: int) -> Cloud:
        raise NotImplementedError

    @property
    def fingerprints(self) -> np.ndarray:
        """One for each cloud or tile that a user's program or files have given."""
        return np.empty(0, np.int64)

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

    def __init__(self, clouds: Split, num_points: int) -> None:
        self.clouds = clouds
        self.num_points = num_points

    def __getitem__(self, indices: list[int]) -> Batch:
        clouds = [self.clouds.cloud(index) for index in indices or [0]]
        return make_batch(clouds, self.num_points)._replace(indices=indices)


# Items, as a program hands them over


def collate(items: Iterable[Any]) -> list[Cloud]:
    """The `collate_fn` of a DataLoader that feeds a point2vec task.

    An item is a cloud, `(cloud, label)`, `(cloud, parts)` or `(cloud, label, parts)`. A cloud is an
    (N, 3) array or tensor of any size, position and scale, a file's path, or a `Cloud`. A label is
    a class's index, and parts (N,) are a whole number for each point.
    """
    return [as_labelled_cloud(item, f"item {row} of a batch") for row, item in enumerate(items)]


def prepared_batch(how: Preprocessing, items: Iterable[Any]) -> Batch:
    require(
        how.voxel_size is None,
        "This task learns from scenes, which it cuts up itself. In place of a DataLoader, give "
        "the Trainer point2vec.DataModule(folder).",
    )
    clouds = [
        how.prepare(cloud, cloud.name or f"item {row} of a batch")
        for row, cloud in enumerate(collate(items))
    ]
    return make_batch(clouds, how.num_points)


def as_cloud(cloud: CloudLike, name: str, attributes: bool = True) -> Cloud:
    if isinstance(cloud, Cloud):
        return cloud
    if isinstance(cloud, str | PathLike):
        return read_cloud(cloud, attributes=attributes)
    if isinstance(cloud, Tensor):
        cloud = cloud.detach().cpu().double().numpy()
    try:
        return Cloud(np.asarray(cloud).astype(np.float64, casting="same_kind", copy=False))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: is not an array of real numbers ({error}).") from error


def split_item(item: Any) -> tuple[Any, ...]:
    """The cloud and its labels. A bare cloud may itself be a list, of rows."""
    is_tuple = isinstance(item, tuple | list) and 0 < len(item) <= 3
    if is_tuple and (isinstance(item[0], Cloud | str | PathLike) or np.ndim(item[0]) == 2):
        return tuple(item)
    return (item,)


def as_labelled_cloud(item: Any, name: str) -> Cloud:
    points, *labels = split_item(item)
    cloud = as_cloud(points, name)
    labels = [_whole_numbers(values, name) for values in labels]
    if labels and labels[0].size == 1:
        cloud = replace(cloud, label=labels.pop(0).item())
    if labels:
        require(
            len(labels) == 1 and labels[0].shape == cloud.points.shape[:1],
            f"{name}: expected one label, or one for each of its {len(cloud.points)} points, "
            f"and found shape {labels[0].shape}.",
        )
        cloud = replace(cloud, parts=labels[0])
    return cloud


def _whole_numbers(labels: Any, name: str) -> np.ndarray:
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    require(
        values.dtype.kind in "biuf" and (values % 1 == 0).all(),
        f"{name}: labels must be whole numbers, such as a class's index; found {values!s:.40}.",
    )
    return values.astype(np.int64)


# Samplers yield lists of indices. They are DistributedSamplers so that a stock Trainer does not
# divide their work once more.


@dataclass
class TrainingSampler(DistributedSampler[list[int]]):
    """Cuts each shuffled epoch into global batches, and those into the ranks' shares.

    The order follows from the seed and the optimizer step alone. So a resumed run continues
    where it stopped, and every step sees the same clouds on any number of devices.
    """

    length: int
    batch_size: int
    batches: int  # an epoch, on each rank
    accumulation: int
    rank: int
    world_size: int
    seed: int
    position: Callable[[], tuple[int, int]]  # the epoch, and the optimizer step within it
    is_endless: bool = False  # each epoch has items of its own, which are numbered on
    labels: np.ndarray | None = None  # given if every class is to come equally often

    def __len__(self) -> int:
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        epoch, step = self.position()
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(self.length)
        if self.labels is not None:
            order = random.permutation(_balanced(order, self.labels))
        order += epoch * self.length * self.is_endless
        for batch in range(step * self.accumulation, len(self)):
            first = (batch * self.world_size + self.rank) * self.batch_size
            yield order[first : first + self.batch_size].tolist()


def _balanced(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As many clouds again. A rare class repeats its own, and a common one leaves some out."""
    classes = np.unique(labels)
    share = -(-len(order) // len(classes))
    return np.concatenate([np.resize(order[labels[order] == label], share) for label in classes])


@dataclass
class EvaluationSampler(DistributedSampler[list[int]]):
    batches: list[list[int]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def evaluation_batches(length: int, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """Deal out the same batches whatever the number of ranks, so that each cloud counts once.

    A rank that comes up short gets an empty batch, and so stays in step with the others.
    """
    batches = [list(range(i, min(i + batch_size, length))) for i in range(0, length, batch_size)]
    batches += [[] for _ in range(-len(batches) % world_size)]
    return batches[rank::world_size]


def make_loader(
    batches: Dataset[Any], sampler: Iterable[list[int]], workers: int = 0, pinned: bool = False
) -> DataLoader[Batch]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=sampler,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        worker_init_fn=_obey_parent_only,
        pin_memory=pinned,
        # Not Python 3.14's default: a scheduler's signal would kill the fork server, and torch
        # ends every worker whose parent has gone.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )


def stop_workers(loader: DataLoader[Batch]) -> None:
    """Left to the garbage collector, persistent workers linger, and then take 5 seconds each."""
    if shut_down := getattr(loader._iterator, "_shutdown_workers", None):
        shut_down()
    loader._iterator = None


def _unchanged(batch: Any) -> Batch:
    return batch


def _obey_parent_only(_worker: int) -> None:
    """Schedulers and Ctrl-C signal every process, but training needs its workers until it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    parent = os.getppid()

    def exit_when_parent_asks() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait([signal.SIGTERM], 0.5)
            if received is not None and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=exit_when_parent_asks, daemon=True).start()
