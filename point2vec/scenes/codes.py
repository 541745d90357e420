"""What a scan's class codes mean: which are noise, which are kept, and which are no label at all.

The numbers are those of the LAS specification (ASPRS, 2019).
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from point2vec.cloud import UNLABELLED, Parts
from point2vec.data.config import REST, Classes
from point2vec.utils.errors import require, warn

UNCLASSIFIED = UNLABELLED, 0, 1  # an empty cell, and the two codes that LAS has for it
GROUND = 2
LOW_NOISE = 7
HIGH_NOISE = 18
NOISE = LOW_NOISE, HIGH_NOISE
_LAST_STANDARD = 22
_MAY_BE_GROUND = 8, 9, 10, 11, 12, 20  # key points, water, rails, roads, overlap, ignored ground


def to_classes(codes: np.ndarray, classes: Parts) -> np.ndarray:
    """Each code's class, or -1 for a code that belongs to no class."""
    labels = np.full(len(codes), UNLABELLED)
    for label, class_codes in enumerate(classes):
        is_member = np.isin(codes, class_codes)
        labels[is_member] = label
    return labels


def count_codes(codes: np.ndarray) -> Counter[int]:
    distinct, counts = np.unique(codes, return_counts=True)
    items = zip(distinct.tolist(), counts.tolist(), strict=True)
    return Counter(dict(items))


def count_pairs(first: np.ndarray, second: np.ndarray) -> Counter[tuple[int, int]]:
    """Each pair is viewed as one number, since numbers sort far faster than rows."""
    pairs = np.stack([first, second], axis=1)
    pairs = pairs.astype(np.int32)
    numbers = pairs.view(np.int64)
    numbers, counts = np.unique(numbers, return_counts=True)
    halves = numbers.view(np.int32)
    pairs = halves.reshape(-1, 2)
    firsts, seconds = pairs.T.tolist()
    keys = zip(firsts, seconds, strict=True)
    items = zip(keys, counts.tolist(), strict=True)
    return Counter(dict(items))


def is_noise(class_name: str) -> bool:
    return "noise" in class_name.lower()


def noise_codes(classes: Classes | None, learns: bool = False) -> tuple[int, ...]:
    """The codes whose points the model must not see.

    A code that the user has put into a class is no noise, unless that class is named as noise.
    While the model `learns`, it sees even such a class.
    """
    visible: set[int] = set()
    for name, class_codes in (classes or {}).items():
        if learns or not is_noise(name):
            visible.update(class_codes)
    return tuple(code for code in NOISE if code not in visible)


def _codes_of(classes: Classes) -> set[int]:
    codes: set[int] = set()
    for class_codes in classes.values():
        codes.update(class_codes)
    return codes


def rest_codes(present: Collection[int], classes: Classes, is_standard: bool) -> list[int]:
    """The `present` codes that are in no class, and whose points surely belong to no class.

    They are trained as the class of code 1. Where that is one of the user's classes, it may mean
    anything unless the codes are the standard ones.
    """
    accounted_for = _codes_of(classes).union(UNCLASSIFIED, NOISE)
    rest = [code for code in present if code not in accounted_for]
    if is_standard:
        return [code for code in rest if code not in _MAY_BE_GROUND and code <= _LAST_STANDARD]
    if REST in classes:
        return rest
    return []


@dataclass(frozen=True)
class Keeping:
    """Which of the codes in a file are kept, whatever the model predicts."""

    classes: Classes
    also: tuple[int, ...] = ()
    reclassify: bool = False

    def __post_init__(self) -> None:
        require(not (self.also and self.reclassify), "Keep codes or reclassify all, but not both.")
        require(
            not self.also or not self.closed_classes.all(),
            "All of the model's classes are kept, so it has none left to give. Keep fewer codes.",
        )
        needless = set(self.also) - self._replaceable
        if needless:
            listed = ",".join(map(str, sorted(needless)))
            warn(
                f"--keep {listed} has no effect: the model changes only the codes 0 and 1, and "
                "those of its classes."
            )

    @property
    def _replaceable(self) -> set[int]:
        return _codes_of(self.classes).union(UNCLASSIFIED)

    @property
    def closed_classes(self) -> np.ndarray:
        """For each class, whether it is written as a kept code, which no further point may get."""
        first_codes = [class_codes[0] for class_codes in self.classes.values()]
        return np.isin(first_codes, self.also)

    @property
    def hidden(self) -> tuple[int, ...]:
        if self.reclassify:
            return ()
        return noise_codes(self.classes)

    def keeps(self, codes: np.ndarray) -> np.ndarray:
        if self.reclassify:
            return np.zeros(len(codes), bool)
        replaceable = self._replaceable.difference(self.also)
        return np.isin(codes, list(replaceable), invert=True)

    def copied(self, present: Collection[int]) -> list[int]:
        """Those of a scan's codes that reach the output without the model's say."""
        codes = np.array(sorted(present), int)
        is_copied = self.keeps(codes) | np.isin(codes, self.hidden)
        return codes[is_copied].tolist()
