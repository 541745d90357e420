"""A data set from clouds that a program already holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from point2vec.channels import fit_channels, with_same_channels
from point2vec.cloud import UNLABELLED, Cloud
from point2vec.datasets.catalog import Parts
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.items import as_labelled_cloud, split_item
from point2vec.datasets.preparation import IS_STRAY, Preparation
from point2vec.errors import require


def corpus_of(
    splits: Mapping[str, Sequence[Any]],
    how: Preparation,
) -> Corpus[CloudSet]:
    """Items are those that `collate` takes, except that a label may also be a class's name."""
    items = {name: [split_item(of[i]) for i in range(len(of))] for name, of in splits.items()}
    names = sorted({x for of in items.values() for item in of for x in item[1:2] if _is_name(x)})
    clouds: dict[str, list[Cloud]] = defaultdict(list)
    for split, members in items.items():
        require(members, f"The {split} split has no clouds.")
        for index, (points, *labels) in enumerate(members):
            name = f"{split} cloud {index}"
            if names:
                require(labels and _is_name(labels[0]), f"{name}: has no class name, as others do.")
                labels[0] = names.index(labels[0])
            cloud = as_labelled_cloud((points, *labels) if labels else points, name)
            clouds[split].append(how.apply(cloud, name))

    everything = [cloud for of in clouds.values() for cloud in of]
    found = {cloud.label for cloud in everything}
    require(
        found == {UNLABELLED} or min(found) >= 0,
        "Either every cloud or none must have a label, and labels count from 0.",
    )
    class_names = tuple(map(str, names or range(max(found) + 1)))
    sets = {
        split: CloudSet.in_memory(with_same_channels(of, [*how.channels, IS_STRAY]))
        for split, of in clouds.items()
    }
    parts = _parts(everything, len(class_names))
    return Corpus(
        "arrays",
        sets["train"],
        sets.get("val"),
        sets.get("test"),
        class_names,
        parts,
        how.up_axis,
        how.scale,
        fit_channels(how.channels, sets["train"].sample_attributes(how.channels)),
        drop_strays=how.drop_strays,
    )


def _is_name(label: object) -> bool:
    return isinstance(label, str)


def _parts(clouds: list[Cloud], classes: int) -> Parts | None:
    if all(cloud.parts is None for cloud in clouds):
        return None
    seen: dict[int, set[int]] = defaultdict(set)
    for cloud in clouds:
        require(cloud.parts is not None, "Only some clouds have a label for each point.")
        seen[max(cloud.label, 0)].update(np.unique(np.asarray(cloud.parts)).tolist())
    return tuple(tuple(sorted(seen[label])) for label in range(max(classes, 1)))
