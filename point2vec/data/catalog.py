"""What a folder holds before any cloud is read, and how its files are split."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud, Parts

TEST_FRACTION = 0.2
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
UNCLEAR_SPLITS = ("dev", "eval", "evaluation", "holdout", "heldout")  # either val or test
SPLIT_ENDINGS = "set|data|list|files|ids|split"  # as in testset and trainlist
_JOINED_WORDS = re.compile(rf"({'|'.join(SPLIT_NAMES)}|trainval)({SPLIT_ENDINGS})")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")


class Entry(NamedTuple):
    path: Path
    label: int = UNLABELLED
    label_file: Path | None = None  # with a label for each point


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
    is_unsplit: bool = False  # the folder has no splits, so `split_entries` chose the test files
    numbers: dict[str, float] | None = None  # by file, in place of classes
    download: str | None = None  # the name by which a benchmark is fetched


def words_of(name: str) -> list[str]:
    """TrainFiles_v2 -> train, files, v. Likewise testset -> test, set."""
    words: list[str] = []
    for word in _WORD.findall(name):
        word = word.lower()
        joined = _JOINED_WORDS.fullmatch(word)
        words += joined.groups() if joined else [word]
    return words


def splits_named_in(name: str) -> set[str]:
    """The splits that the words of a file's name stand for, as in shuffled_val_file_list.json."""
    splits: set[str] = set()
    for word in words_of(name):
        if word == "trainval":
            splits.update(("train", "val"))
        elif word in SPLIT_NAMES:
            splits.add(SPLIT_NAMES[word])
    return splits


class Place(NamedTuple):
    """The split and the label of a file, as its folders or a table give them."""

    split: str | None
    class_name: str | None
    number: float | None = None


def strata(labels: np.ndarray) -> np.ndarray:
    """The groups to sample in proportion: the classes, or one group for a regression's targets."""
    if labels.dtype.kind == "f":
        return np.zeros(len(labels), int)
    return labels


def choose_held_out(keys: Sequence[str], labels: Iterable[int], fraction: float) -> set[int]:
    """Indices of about `fraction` of each class: at least one of two, and never all.

    They are chosen by a hash of their key, so the choice is the same on every machine, and a new
    file moves at most one other file across.
    """

    def hash_of_key(index: int) -> bytes:
        key = keys[index].encode(errors="replace")
        return hashlib.sha256(key).digest()

    indices_by_class = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_class[label].append(index)
    held_out = set()
    for indices in indices_by_class.values():
        indices.sort(key=hash_of_key)
        count = _at_least_one(fraction, len(indices))
        count = min(count, len(indices) - 1)
        held_out.update(indices[:count])
    return held_out


def split_entries(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Hold out test files from a folder that has no splits. An empty split is left out."""
    names = [entry.path.name for entry in entries]
    labels = [entry.label for entry in entries]
    test_indices = choose_held_out(names, labels, TEST_FRACTION)
    train = []
    test = []
    for index, entry in enumerate(entries):
        if index in test_indices:
            test.append(entry)
        else:
            train.append(entry)
    splits = {}
    if train:
        splits["train"] = train
    if test:
        splits["test"] = test
    return splits


def stratified_share(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Indices of `fraction` of each class, and at least one. A larger fraction only adds some."""
    groups = strata(labels)
    random = np.random.default_rng(seed)
    order = random.permutation(len(groups))
    shuffled_groups = groups[order]
    chosen = []
    for group in np.unique(groups):
        indices = order[shuffled_groups == group]
        count = _at_least_one(fraction, len(indices))
        chosen.append(indices[:count])
    return np.sort(np.concatenate(chosen))


def _at_least_one(fraction: float, total: int) -> int:
    return max(round(fraction * total), 1)
