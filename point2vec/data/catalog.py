"""What a folder holds before any cloud is read, and how its files are split."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts

TEST_FRACTION = 0.2
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class Entry(NamedTuple):
    path: Path
    label: int = UNLABELLED


@dataclass(frozen=True)
class Catalog:
    layout: str
    root: Path
    splits: dict[str, list[Entry]]  # "train", and any of "val" and "test"
    read: Callable[[Entry], Iterable[Cloud]]
    class_names: tuple[str, ...] = ()
    parts: Parts | None = None  # where the layout fixes them
    variant: str | None = None
    is_benchmark: bool = True  # y up, and never to be used with files left out
    version: str = ""  # anything else that the clouds depend on
    problems: tuple[str, ...] = ()  # one for each file that had to be left out of the splits
    is_unsplit: bool = False  # we chose its test files
    numbers: dict[str, float] | None = None  # by file, in place of classes
    download: str | None = None  # the name by which a benchmark is fetched


def split_in(path: PurePath) -> str | None:
    """The split that one of a relative path's folders names."""
    return next(filter(None, (SPLIT_NAMES.get(name.lower()) for name in path.parts[:-1])), None)


class Place(NamedTuple):
    """Where a user has put a file, by its folders or in a table."""

    split: str | None
    class_name: str | None
    number: float | None = None


def strata(labels: np.ndarray) -> np.ndarray:
    """The groups that are each shared out in proportion: classes, or all numbers together."""
    return np.zeros(len(labels), int) if labels.dtype.kind == "f" else labels


def choose_held_out(keys: Sequence[str], labels: Iterable[int], fraction: float) -> set[int]:
    """Indices of about `fraction` of each class: at least one of two, and never all.

    They are chosen by a hash of their key, so the choice is the same on every machine, and a new
    file moves at most one other file across.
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
    test = choose_held_out(names, labels, TEST_FRACTION)
    splits = {
        "train": [entry for index, entry in enumerate(entries) if index not in test],
        "test": [entry for index, entry in enumerate(entries) if index in test],
    }
    return {name: members for name, members in splits.items() if members}


def stratified_share(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Indices of `fraction` of each class, and at least one. A larger share includes a smaller."""
    order, labels = np.random.default_rng(seed).permutation(len(labels)), strata(labels)
    members = (order[labels[order] == label] for label in np.unique(labels))
    return np.sort(np.concatenate([own[: max(round(fraction * len(own)), 1)] for own in members]))
