"""The items that a program hands over: arrays, paths, tuples with labels, and dictionaries."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from point2vec.cloud import Cloud
from point2vec.data.batches import Batch, make_batch, stack_padded
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import read_cloud
from point2vec.utils.errors import UserError, require

CloudLike = np.ndarray | Tensor | Cloud | str | PathLike[str]
_KEYS = ("points", "label", "parts")  # of a dictionary, in the order of a tuple's members


@dataclass(frozen=True, eq=False)
class Item(Cloud):
    """A cloud with further arrays, which only a pretraining objective can use."""

    extras: dict[str, np.ndarray] = field(default_factory=dict)
    label_problem: str = ""  # why a supervised task must refuse its labels


def collate(items: Iterable[Any]) -> list[Cloud]:
    """The `collate_fn` of a DataLoader that feeds a point2vec task.

    An item is a cloud, `(cloud, label)`, `(cloud, parts)` or `(cloud, label, parts)`, or a
    dictionary with `points` and perhaps `label` and `parts`. A cloud is an (N, 3) array or tensor
    of any size, position and scale, a file's path, or a `Cloud`. A label is a class's index, and
    parts (N,) are a whole number for each point. In pretraining, a dictionary's other tensors reach
    the objective, and so does anything else beside a cloud, under the name `targets`.
    """
    return [_as_item(item, f"item {row} of a batch") for row, item in enumerate(items)]


def _as_item(item: Any, name: str) -> Cloud:
    if isinstance(item, Cloud):
        return item
    points, *labels = split_item(item, name, keeps_extras=True)
    cloud = as_cloud(points, name)
    extras = {}
    if isinstance(item, Mapping):
        extras = _arrays_in(item)
    elif labels:
        names = ["targets"] if len(labels) == 1 else _KEYS[1:]
        extras = _arrays_in(dict(zip(names, labels, strict=True)))
    try:
        cloud = _with_labels(cloud, labels, name)
    except UserError as error:
        return Item(**vars(cloud), extras=extras, label_problem=str(error))
    if cloud.parts is not None:
        extras = {key: values for key, values in extras.items() if key not in ("targets", "parts")}
    return Item(**vars(cloud), extras=extras) if extras else cloud


def _arrays_in(item: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Its numbers, beside the points. Text, such as WebDataset's `__key__`, is left out."""
    arrays = {}
    for key, value in item.items():
        if key == "points" or not isinstance(value, Tensor | np.ndarray | np.generic | int | float):
            continue
        array = _as_numpy(value)
        if array.dtype.kind in "biuf":
            arrays[key] = array.astype(np.float32) if array.dtype.kind == "f" else array
    return arrays


def _as_numpy(values: Any) -> np.ndarray:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def prepared_batch(
    preprocessing: Preprocessing, items: Iterable[Any], keep_whole: bool = False
) -> Batch:
    require(
        preprocessing.voxel_size is None,
        "This task learns from scenes, which it cuts up itself. In place of a DataLoader, give "
        "the Trainer point2vec.DataModule(folder).",
    )
    clouds = collate(items)
    prepared = []
    for row, cloud in enumerate(clouds):
        prepared.append(preprocessing.prepare(cloud, cloud.name or f"item {row} of a batch"))
    batch = make_batch(prepared, preprocessing.num_points, keep_whole=keep_whole)
    return _with_extras(batch, prepared, preprocessing.num_points)


def _with_extras(batch: Batch, clouds: Sequence[Cloud], num_points: int) -> Batch:
    items = [cloud for cloud in clouds if isinstance(cloud, Item)]
    if not items:
        return batch
    problems = [item.label_problem for item in items if item.label_problem]
    batch = batch._replace(label_problem=problems[0] if problems else "")

    extras = {}
    point_extras = {}
    for name in items[0].extras:
        arrays = [item.extras[name] for item in items if name in item.extras]
        if len(arrays) < len(clouds):  # such as a label that only some clouds have
            continue
        if all(_is_of_points(array, item) for array, item in zip(arrays, items, strict=True)):
            point_extras[name] = _in_the_batchs_order(arrays, items, num_points)
        elif len({array.shape for array in arrays}) == 1:
            extras[name] = torch.from_numpy(np.stack(arrays))
        else:
            require(
                problems,
                f"The items' {name} differ in shape. Values for each point must be (N, C).",
            )
    return batch._replace(extras=extras, point_extras=point_extras)


def _is_of_points(array: np.ndarray, cloud: Cloud) -> bool:
    """A vector is never, since an embedding may be as long as its cloud by chance."""
    return array.ndim > 1 and len(array) == len(cloud.points)


def _in_the_batchs_order(arrays: list[np.ndarray], items: list[Item], num_points: int) -> Tensor:
    """Batching drops strays and thins or repeats points. Row numbers show which ones stay."""
    numbered = [replace(item, parts=np.arange(len(item.points))) for item in items]
    rows = make_batch(numbered, num_points).parts
    assert rows is not None
    return stack_padded([array[row] for array, row in zip(arrays, rows.numpy(), strict=True)])


def as_cloud(cloud: CloudLike, name: str, attributes: bool = True) -> Cloud:
    if isinstance(cloud, Cloud):
        return cloud
    if isinstance(cloud, str | PathLike):
        return read_cloud(cloud, attributes=attributes)
    try:
        return Cloud(_as_numpy(cloud).astype(np.float64, casting="same_kind", copy=False))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name}: is not an array of real numbers ({error}).") from error


def split_item(item: Any, name: str = "An item", keeps_extras: bool = False) -> tuple[Any, ...]:
    """The cloud and its labels. A bare cloud may itself be a list, of rows."""
    if isinstance(item, Mapping):
        keys = ", ".join(str(key) for key in item)
        require("points" in item, f"{name}: has no key `points`, only {keys}.")
        require(
            keeps_extras or _arrays_in(item).keys() <= set(_KEYS),
            f"{name}: has the keys {keys}, and a DataModule of arrays keeps only points, label "
            "and parts. Use a DataLoader with collate_fn=point2vec.collate.",
        )
        return tuple(item[key] for key in _KEYS if key in item)
    if isinstance(item, tuple | list) and 0 < len(item) <= len(_KEYS):
        first = item[0]
        if isinstance(first, Cloud | str | PathLike) or np.ndim(first) == 2:
            return tuple(item)
    return (item,)


def as_labelled_cloud(item: Any, name: str) -> Cloud:
    points, *labels = split_item(item, name)
    return _with_labels(as_cloud(points, name), labels, name)


def _with_labels(cloud: Cloud, labels: Sequence[Any], name: str) -> Cloud:
    arrays = [_whole_numbers(values, name) for values in labels]
    if arrays and arrays[0].size == 1:
        cloud = replace(cloud, label=arrays.pop(0).item())
    if not arrays:
        return cloud
    parts = arrays[0]
    require(
        len(arrays) == 1 and parts.shape == cloud.points.shape[:1],
        f"{name}: expected one label, or one for each of its {len(cloud.points)} points, "
        f"and found shape {parts.shape}.",
    )
    return replace(cloud, parts=parts)


def _whole_numbers(labels: Any, name: str) -> np.ndarray:
    values = _as_numpy(labels)
    if values.dtype.kind not in "biuf" or (values % 1).any():
        raise UserError(
            f"{name}: labels must be whole numbers, such as a class's index; found {values!s:.40}."
        )
    return values.astype(np.int64)
