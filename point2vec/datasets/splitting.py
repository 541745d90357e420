"""Splits that are stratified, and the same on every machine and in every run."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from point2vec.datasets.catalog import Entry

TEST_FRACTION = 0.2
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_in(path: PurePath) -> str | None:
    """The split that one of a relative path's folders names."""
    return next(filter(None, (SPLIT_NAMES.get(name.lower()) for name in path.parts[:-1])), None)


class Place(NamedTuple):
    """Where a user has put a file, by its folders or in a table."""

    split: str | None
    class_name: str | None


def held_out(keys: Sequence[str], labels: Iterable[int], fraction: float) -> set[int]:
    """Indices of about `fraction` of each class: at least one of two, and never all.

    They are chosen by a hash of their key, so a new file moves at most one other file across.
    """
    members = defaultdict(list)
    for index, label in enumerate(labels):
        members[label].append(index)
    chosen = set()
    for indices in members.values():
        indices.sort(key=lambda i: hashlib.sha256(keys[i].encode(errors="replace")).digest())
        count = min(max(round(fraction * len(indices)), 1), len(indices) - 1)
        chosen.update(indices[:count])
    return chosen


def split_entries(entries: list[Entry]) -> dict[str, list[Entry]]:
    names, labels = [entry.path.name for entry in entries], [entry.label for entry in entries]
    test = held_out(names, labels, TEST_FRACTION)
    splits = {
        "train": [entry for index, entry in enumerate(entries) if index not in test],
        "test": [entry for index, entry in enumerate(entries) if index in test],
    }
    return {name: members for name, members in splits.items() if members}


def stratified_share(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Indices of `fraction` of each class, and at least one. A larger share includes a smaller."""
    order = np.random.default_rng(seed).permutation(len(labels))
    members = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([own[: max(round(fraction * len(own)), 1)] for own in members]))
