"""Which of a data set's clouds a model may be scored on, and under which labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from point2vec.cloud import Parts
from point2vec.data.corpus import Splits
from point2vec.data.fingerprints import Fingerprints


def without_trained(splits: Splits[Any], trained: Fingerprints) -> Splits[Any]:
    """Remove from the held-out splits the `trained` clouds, their copies, and their ground."""
    for name in ("val", "test"):
        split = getattr(splits, name)
        if split is None:
            continue
        is_trained = split.are_among(trained)
        if is_trained.any():
            split = _held_out_subset(split, ~is_trained)
        changes: Any = {name: _without_ground_of(split, trained)}
        left_out = splits.left_out + int(is_trained.sum())
        splits = replace(splits, **changes, left_out=left_out)
    return splits


def as_in_training(
    splits: Splits[Any], trained: Fingerprints, validated: Fingerprints
) -> Splits[Any]:
    """Put each cloud into the split that it was in when the model was trained.

    This concerns only splits that point2vec chose.
    """
    if splits.unsplit is not None:
        return _split_by_fingerprints(splits, trained, validated)
    if splits.val is None:
        is_val = splits.train.are_among(validated)
        if is_val.any():
            train = splits.train.subset(np.flatnonzero(~is_val))
            val = _held_out_subset(splits.train, is_val)
            splits = replace(splits, train=train, val=val)
    return without_trained(splits, trained)


def _split_by_fingerprints(
    splits: Splits[Any], trained: Fingerprints, validated: Fingerprints
) -> Splits[Any]:
    """In a folder without splits, all clouds that the model has never met are test clouds."""
    clouds = splits.unsplit
    assert clouds is not None
    is_trained = clouds.are_among(trained)
    is_val = clouds.are_among(validated)
    val = _held_out_subset(clouds, ~is_trained & is_val)
    test = _held_out_subset(clouds, ~is_trained & ~is_val)
    train = clouds.subset(np.flatnonzero(is_trained))
    left_out = 0
    if val is None and test is None:
        left_out = len(train.fingerprints)
    val = _without_ground_of(val, trained)
    test = _without_ground_of(test, trained)
    return replace(splits, train=train, val=val, test=test, left_out=left_out)


def _without_ground_of(split: Any, trained: Fingerprints) -> Any:
    if split is None:
        return None
    return split.without_ground_of(trained)


def _held_out_subset(split: Any, is_kept: np.ndarray) -> Any:
    if not is_kept.any():
        return None
    return split.held_out(np.flatnonzero(is_kept))


def with_classes_of(
    splits: Splits[Any], names: tuple[str, ...], parts: Parts | None
) -> Splits[Any]:
    """Number the classes as a model does, if a user's folder has only some of the model's classes.

    `names` and `parts` are the model's. Data that does not fit them is returned unchanged.
    """
    if splits.has_numbers or splits.is_benchmark or splits.preprocessing.voxel_size or not names:
        return splits
    data_names = splits.class_names
    if not data_names:  # a flat folder fits only a model with a single class
        data_names = names if len(names) == 1 else ("",)
    if not set(data_names) <= set(names):
        return splits
    model_labels = np.array([names.index(name) for name in data_names])
    if parts is not None and not _parts_fit(splits.parts, parts, model_labels):
        return splits
    if not splits.class_names:
        return replace(splits, parts=parts)

    relabelled: Any = {}
    for name in ("train", "val", "test", "unsplit"):
        split = getattr(splits, name)
        if split is not None:
            relabelled[name] = replace(split, labels=model_labels[split.labels])
    return replace(splits, **relabelled, class_names=names, parts=parts)


def _parts_fit(data_parts: Parts | None, model_parts: Parts, model_labels: np.ndarray) -> bool:
    """Whether the model knows every part label that each class has in the data."""
    if data_parts is None:
        return False
    for part_labels, label in zip(data_parts, model_labels, strict=False):
        if not set(part_labels) <= set(model_parts[label]):
            return False
    return True
