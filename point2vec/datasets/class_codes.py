"""`data.classes`: which of a scan's codes make up each class."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from point2vec.cloud import UNLABELLED
from point2vec.datasets.catalog import Parts
from point2vec.errors import require

EXAMPLE = "--data.classes '{other: [1], ground: [2], vegetation: [3, 4, 5], building: [6]}'"


def codes_of(classes: Mapping[str, int | Sequence[int]]) -> Parts:
    """In the order given, since a prediction is written as its class's first code."""
    codes = tuple((own,) if isinstance(own, int) else tuple(own) for own in classes.values())
    require(
        len(codes) > 1 and all(codes),
        f"data.classes needs two or more classes, each with its codes, as in {EXAMPLE}.",
    )
    for code, count in Counter(code for own in codes for code in own).items():
        require(0 <= code < 2**31, f"data.classes has the code {code}, which is out of range.")
        require(count == 1, f"data.classes has the code {code} twice.")
    return codes


def to_classes(codes: np.ndarray, classes: Parts) -> np.ndarray:
    """Each code's class, or -1 for a code of none."""
    labels = np.full(len(codes), UNLABELLED)
    for label, own in enumerate(classes):
        labels[np.isin(codes, own)] = label
    return labels
