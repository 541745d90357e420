"""Folders that name a split, such as test, or test_tiles beside train_tiles."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePath

from point2vec.data.catalog import SPLIT_NAMES, UNCLEAR_SPLITS, words_of

Folders = tuple[str, ...]  # those between the data folder and a file
HELD_OUT = "holdout"  # stands for any of UNCLEAR_SPLITS
_SPLIT_WORDS = SPLIT_NAMES | dict.fromkeys(UNCLEAR_SPLITS, HELD_OUT)


def splits_of(paths: Sequence[PurePath]) -> list[str | None]:
    """For each relative path of a data folder, the split that one of its folders names."""
    folders = [path.parts[:-1] for path in paths]
    plain_folders = with_plain_splits(folders)
    return [_first_split(plain_folders[names]) for names in folders]


def _first_split(names: Folders) -> str | None:
    for name in names:
        if name.lower() in SPLIT_NAMES:
            return SPLIT_NAMES[name.lower()]
    return None


def with_plain_splits(folders: Iterable[Folders]) -> dict[Folders, Folders]:
    """Each distinct chain of folders, with train_set renamed to train, and so on."""
    distinct = list(dict.fromkeys(folders))
    subfolders = defaultdict(set)
    for names in distinct:
        for level, name in enumerate(names):
            subfolders[names[:level]].add(name)
    plain_names: dict[str, str] = {}
    for siblings in subfolders.values():
        if len(siblings) > 1:
            plain_names |= _splits_among(siblings)
    if not plain_names:
        return {names: names for names in distinct}
    renamed = {}
    for names in distinct:
        renamed[names] = tuple(plain_names.get(name, name) for name in names)
    return renamed


def _splits_among(siblings: Collection[str]) -> dict[str, str]:
    """One name cannot tell, since test_tube may be a class.

    Folders are splits if all of them mention one, or if their names differ in that word alone.
    """
    splits = {}
    namesakes: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in siblings:
        words = words_of(name)
        mentioned = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
        if len(mentioned) == 1:
            splits[name] = mentioned.pop()
            other_words = tuple(word for word in words if word not in _SPLIT_WORDS)
            namesakes[other_words][name] = splits[name]
    groups = [splits] if len(splits) == len(siblings) else list(namesakes.values())
    plain_names: dict[str, str] = {}
    for group in groups:
        kinds = set(group.values())
        if len(kinds) > 1:
            plain_names |= group
    return plain_names


def has_train_and_held_out(names: Iterable[str]) -> bool:
    """For the names that `with_plain_splits` gives."""
    splits = {_SPLIT_WORDS.get(name.lower()) for name in names}
    return "train" in splits and not splits.isdisjoint(("val", "test", HELD_OUT))
