"""The forms in which a program hands over a cloud, each turned into the one record."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor

from point2vec.channels import with_same_channels
from point2vec.cloud import Cloud
from point2vec.datasets.batch import Batch, make_batch
from point2vec.datasets.preparation import Preprocessing
from point2vec.errors import UserError, require
from point2vec.formats import read_cloud

CloudLike = np.ndarray | Tensor | Cloud | str | PathLike[str]


def collate(items: Iterable[Any]) -> list[Cloud]:
    """The `collate_fn` of a DataLoader that feeds a point2vec task.

    An item is a cloud, `(cloud, label)`, `(cloud, parts)` or `(cloud, label, parts)`. A cloud is an
    (N, 3) array or tensor of any size, position and scale, a file's path, or a `Cloud`. A label is
    a class's index, and parts (N,) are a whole number for each point.
    """
    return [as_labelled_cloud(item, f"item {row} of a batch") for row, item in enumerate(items)]


def prepared_batch(preprocessing: Preprocessing, items: Iterable[Any]) -> Batch:
    how = preprocessing
    require(
        how.voxel_size is None,
        "This task learns from scenes, which it cuts up itself. In place of a DataLoader, give "
        "the Trainer point2vec.DataModule(folder).",
    )
    clouds = [
        how.preparation.apply(cloud, cloud.name or f"item {row} of a batch")
        for row, cloud in enumerate(collate(items))
    ]
    return make_batch(with_same_channels(clouds, how.channel_names), how.num_points)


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
