"""What a scan's class codes mean: which are noise, which are kept, and which are no label at all.

The numbers are those of the LAS specification (ASPRS, 2019).
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from point2vec.cloud import UNLABELLED, Parts
from point2vec.data.config import REST, Classes
from point2vec.utils.errors import require

UNCLASSIFIED = UNLABELLED, 0, 1  # an empty cell, and the two codes that LAS has for it
GROUND, NOISE = 2, (7, 18)
_LAST_STANDARD = 22
_MAY_BE_GROUND = 8, 9, 10, 11, 12, 20  # key points, water, rails, roads, overlap, ignored ground


def to_classes(codes: np.ndarray, classes: Parts) -> np.ndarray:
    """Each code's class, or -1 for a code of none."""
    labels = np.full(len(codes), UNLABELLED)
    for label, own in enumerate(classes):
        labels[np.isin(codes, own)] = label
    return labels


def count_codes(codes: np.ndarray) -> Counter[int]:
    found, counts = np.unique(codes, return_counts=True)
    return Counter(dict(zip(found.tolist(), counts.tolist(), strict=True)))


def count_pairs(first: np.ndarray, second: np.ndarray) -> Counter[tuple[int, int]]:
    """Each pair is viewed as one number, since those sort far faster than rows."""
    pairs = np.stack([first, second], axis=1).astype(np.int32)
    found, counts = np.unique(pairs.view(np.int64), return_counts=True)
    keys = [(one, other) for one, other in found.view(np.int32).reshape(-1, 2).tolist()]
    return Counter(dict(zip(keys, counts.tolist(), strict=True)))


def is_noise(class_name: str) -> bool:
    return "noise" in class_name.lower()


def noise_codes(classes: Classes | None, learns: bool = False) -> tuple[int, ...]:
    """Those whose points the model must not see. A user may have given them another meaning."""
    taken = [own for name, own in (classes or {}).items() if learns or not is_noise(name)]
    return tuple(code for code in NOISE if not any(code in own for own in taken))


def rest_codes(found: Collection[int], classes: Classes, is_standard: bool) -> list[int]:
    """Those of `found` that are in no class, and whose points are surely of none.

    They are taught as the class of code 1. Where that is one of the user's, it may mean anything
    unless the codes are the standard ones.
    """
    listed = {code for own in classes.values() for code in own}
    rest = [code for code in found if code not in (*listed, *UNCLASSIFIED, *NOISE)]
    if is_standard:
        return [code for code in rest if code not in _MAY_BE_GROUND and code <= _LAST_STANDARD]
    return rest if REST in classes else []


@dataclass(frozen=True)
class Keeping:
    """Which of a file's own codes outlast a model's opinion."""

    classes: Classes
    also: tuple[int, ...] = ()
    reclassify: bool = False

    def __post_init__(self) -> None:
        require(not (self.also and self.reclassify), "Keep codes or reclassify all, but not both.")

    @property
    def hidden(self) -> tuple[int, ...]:
        return () if self.reclassify else noise_codes(self.classes)

    def keeps(self, codes: np.ndarray) -> np.ndarray:
        if self.reclassify:
            return np.zeros(len(codes), bool)
        known = [*UNCLASSIFIED, *(code for own in self.classes.values() for code in own)]
        return np.isin(codes, [code for code in known if code not in self.also], invert=True)
