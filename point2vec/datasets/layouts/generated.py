"""The built-in shapes, asked for as `generated` or `generated:COUNT`."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.datasets import shapes
from point2vec.datasets.catalog import Catalog, Entry
from point2vec.errors import require

_POINTS = 1024
_TRAINING_SHAPES = 200  # of each class; the test split has half as many
_NAMES = tuple(shapes.PARTS)
_FIRST_PARTS = [0, *accumulate(len(parts) for parts in shapes.PARTS.values())]


def is_meant(data_dir: str) -> bool:
    return data_dir.partition(":")[0] == "generated"


def find(data_dir: str) -> Catalog | None:
    if not is_meant(data_dir):
        return None
    count = data_dir.partition(":")[2] or str(_TRAINING_SHAPES)
    require(
        count.isdecimal() and int(count) > 1,
        f"{data_dir}: expected generated:COUNT, with at least 2 training shapes a class.",
    )
    splits = {
        split: [Entry(Path("/generated", split), label) for label in range(len(_NAMES))]
        for split in ("train", "test")
    }
    parts = tuple(tuple(range(first, end)) for first, end in pairwise(_FIRST_PARTS))
    read = partial(_generate, int(count))
    return Catalog("generated", Path("/generated"), splits, read, _NAMES, parts, version=count)


def _generate(count: int, entry: Entry) -> Iterator[Cloud]:
    is_test = entry.path.name == "test"
    for index in range(count // 2 if is_test else count):
        random = np.random.default_rng([int(is_test), entry.label, index])
        points, parts = shapes.generate(_NAMES[entry.label], _POINTS, random)
        yield Cloud(points, entry.label, parts + _FIRST_PARTS[entry.label])
