"""In a user's data, the copies of a cloud count once, and stay on one side of a split."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from point2vec.cloud import SIZE, Cloud
from point2vec.data.catalog import Catalog, split_entries
from point2vec.data.fingerprints import (
    Fingerprints,
    first_connected,
    first_of_equal,
    pairs_of_equal,
)
from point2vec.data.packing import CloudSet
from point2vec.utils.errors import warn

_CHANNEL_STEP = 1 / 255  # to which a conversion may round colours


def counted_once(catalog: Catalog, cloud_sets: Mapping[str, CloudSet]) -> dict[str, CloudSet]:
    """A folder's splits without repeated clouds. A benchmark stays as it was published."""
    if catalog.is_benchmark:
        return dict(cloud_sets)
    if "unsplit" in cloud_sets:
        return _split_apart(catalog, cloud_sets)
    distinct = {}
    for split, clouds in cloud_sets.items():
        kept = _first_of_each(clouds, clouds.fingerprints.originals())
        distinct[split] = clouds.subset(kept)
    if "val" in distinct and "test" in distinct:
        _keep_val_apart(distinct)
    return distinct


def groups_of(sets: Sequence[CloudSet]) -> np.ndarray:
    """For each cloud of these sets, end to end, the index of the first that it must stay with."""
    fingerprints = Fingerprints.joined([clouds.fingerprints for clouds in sets])
    return _with_namesakes(sets, fingerprints.originals())


def warn_of_repeats(repeats: Sequence[tuple[object, object]]) -> None:
    """`repeats` are the names of each file that is passed over, and of its original."""
    if repeats:
        copy, original = repeats[0]
        warn(
            f"Copies count once, so {len(repeats):,} file(s) are passed over, such as {copy}, "
            f"which has the points of {original}."
        )


def _split_apart(catalog: Catalog, cloud_sets: Mapping[str, CloudSet]) -> dict[str, CloudSet]:
    """Split the folder as if it held only the first of each group. The others follow that one."""
    clouds = cloud_sets["unsplit"]
    originals = clouds.fingerprints.originals()
    groups = _with_namesakes([clouds], originals)
    if _are_all_first(groups):
        return dict(cloud_sets)
    kept = _first_of_each(clouds, originals)
    leading_paths = np.array([clouds.source(index)[0] for index in groups[kept]])
    distinct_paths = set(leading_paths.tolist())
    leaders = []
    for entries in catalog.splits.values():
        leaders += [entry for entry in entries if str(entry.path) in distinct_paths]
    leaders.sort(key=lambda entry: entry.path.parts)

    distinct = {"unsplit": clouds.subset(kept)}
    for split, entries in split_entries(leaders).items():
        paths = [str(entry.path) for entry in entries]
        is_in_split = np.isin(leading_paths, paths)
        distinct[split] = clouds.subset(kept[is_in_split])
    return distinct


def _first_of_each(clouds: CloudSet, originals: np.ndarray) -> np.ndarray:
    """The indices of the clouds that count. A copy with other labels or channels counts too."""
    indices = np.arange(len(clouds))
    if _are_all_first(originals):
        return indices
    label_numbers = first_of_equal(clouds.labels)
    firsts = first_of_equal(originals * len(clouds) + label_numbers)
    is_kept = firsts == indices
    repeats = []
    for index in indices[~is_kept]:
        first = firsts[index]
        if _have_same_values(clouds.cloud(index), clouds.cloud(first)):
            repeats.append((_name(clouds, index), _name(clouds, first)))
        else:
            is_kept[index] = True
    warn_of_repeats(repeats)

    conflicts = indices[(firsts == indices) & (originals != indices)]
    if len(conflicts):
        copy = _name(clouds, conflicts[0])
        original = _name(clouds, originals[conflicts[0]])
        warn(
            f"{len(conflicts):,} cloud(s) have the points of another but not its label, such as "
            f"{copy} and {original}. They stay on one side of a split."
        )
    return indices[is_kept]


def _have_same_values(cloud: Cloud, other: Cloud) -> bool:
    """Whether two copies' part labels and channels agree, in any order of the points."""
    pairs = []
    if cloud.parts is not None and other.parts is not None:
        pairs.append((cloud.parts, other.parts))
    for name, values in cloud.attributes.items():
        if name != SIZE:
            pairs.append((values, other.attributes[name]))
    for values, other_values in pairs:
        means = values.mean(0)
        if not np.allclose(means, other_values.mean(0), atol=_CHANNEL_STEP, equal_nan=True):
            return False
    return True


def _keep_val_apart(cloud_sets: dict[str, CloudSet]) -> None:
    """A model is chosen on the val split, so that must hold no test cloud."""
    val = cloud_sets["val"]
    is_copy = val.fingerprints.are_among(cloud_sets["test"].fingerprints)
    if not is_copy.any():
        return
    example = _name(val, int(is_copy.argmax()))
    warn(f"{is_copy.sum():,} val cloud(s) are in test too, and count only there, as {example}.")
    if is_copy.all():
        del cloud_sets["val"]
    else:
        cloud_sets["val"] = val.subset(np.flatnonzero(~is_copy))


def _with_namesakes(sets: Sequence[CloudSet], originals: np.ndarray) -> np.ndarray:
    """Join files that differ only in their suffix too, such as a mesh and a sample of it."""
    first_by_name: dict[tuple[str, int], int] = {}
    namesakes: list[int] = []
    for clouds in sets:
        stems = [os.path.splitext(path)[0] for path in clouds.files]  # noqa: PTH122
        for file, position in clouds.sources.tolist():
            first = len(namesakes)
            if stems[file]:  # a program's arrays have no names
                first = first_by_name.setdefault((stems[file], position), first)
            namesakes.append(first)
    pairs = np.concatenate([pairs_of_equal(originals), pairs_of_equal(np.array(namesakes))])
    return first_connected(pairs, len(originals))


def _are_all_first(firsts: np.ndarray) -> bool:
    return np.array_equal(firsts, np.arange(len(firsts)))


def _name(clouds: CloudSet, index: int) -> str:
    path, position = clouds.source(index)
    return f"{path}, cloud {position}" if position else path
