"""Which of a data set's clouds a model may be scored on, and under which labels."""

from dataclasses import replace
from typing import Any

import numpy as np

from point2vec.cloud import Parts
from point2vec.data.corpus import Splits


def without_trained(corpus: Splits[Any], trained: np.ndarray) -> Splits[Any]:
    """Its held-out splits, less the clouds that have one of these fingerprints."""
    for name in ("val", "test"):
        split = getattr(corpus, name)
        if split is not None and (is_known := np.isin(split.fingerprints, trained)).any():
            changes: Any = {name: _only(split, ~is_known)}
            corpus = replace(corpus, **changes, left_out=corpus.left_out + int(is_known.sum()))
    return corpus


def as_in_training(corpus: Splits[Any], trained: np.ndarray, validated: np.ndarray) -> Splits[Any]:
    """Where we chose the sides, each cloud keeps the one that it had when the model was trained.

    In a folder without splits, all clouds that the model has never met are test clouds.
    """
    if (whole := corpus.unsplit) is not None:
        is_trained, is_val = (np.isin(whole.fingerprints, of) for of in (trained, validated))
        val, test = _only(whole, ~is_trained & is_val), _only(whole, ~is_trained & ~is_val)
        train = whole.subset(np.flatnonzero(is_trained))
        left_out = len(train.fingerprints) if val is None and test is None else 0
        return replace(corpus, train=train, val=val, test=test, left_out=left_out)
    if corpus.val is None and (is_val := np.isin(corpus.train.fingerprints, validated)).any():
        train = corpus.train.subset(np.flatnonzero(~is_val))
        corpus = replace(corpus, train=train, val=_only(corpus.train, is_val))
    return without_trained(corpus, trained)


def _only(split: Any, is_kept: np.ndarray) -> Any:
    return split.held_out(np.flatnonzero(is_kept)) if is_kept.any() else None


def with_classes_of(
    corpus: Splits[Any], names: tuple[str, ...], parts: Parts | None
) -> Splits[Any]:
    """Numbered as a model numbers them, where a user's folder has only some of its classes."""
    if corpus.has_numbers or corpus.is_benchmark or corpus.preprocessing.voxel_size or not names:
        return corpus
    own = corpus.class_names or (names if len(names) == 1 else ("",))
    if not set(own) <= set(names):
        return corpus
    numbers = np.array([names.index(name) for name in own])
    if parts is not None:
        pairs = zip(corpus.parts or (), numbers, strict=False)
        if corpus.parts is None or not all({*found} <= {*parts[place]} for found, place in pairs):
            return corpus
    if not corpus.class_names:
        return replace(corpus, parts=parts)
    splits: Any = {
        name: replace(split, labels=numbers[split.labels])
        for name in ("train", "val", "test", "unsplit")
        if (split := getattr(corpus, name)) is not None
    }
    return replace(corpus, **splits, class_names=names, parts=parts)
