"""A folder of point cloud files: flat, <class>/, <class>/{train,val,test}/ or
{train,val,test}/<class>/. Or a benchmark's folder as it unpacks.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.datasets.catalog import Catalog, Entry, Request
from point2vec.datasets.splitting import split_entries
from point2vec.errors import UserError, require, warn
from point2vec.formats import SUFFIXES, read_cloud

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_NOTE = re.compile(
    r"((read_?me|licen[cs]e).*|notes?|source|changelog|citation)\.txt", re.IGNORECASE
)
_BENCHMARK_MARKS = ("shapenet_pc", "train_test_split", "shape_names.txt", "modelnet40_train.txt")


def cloud_files(folder: Path) -> list[Path]:
    """Every point cloud file below `folder`, sorted. Hidden files and notes are passed over."""
    files = []
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if path.is_dir():
            if not folder.resolve().is_relative_to(path.resolve()):  # a link that loops
                files += cloud_files(path)
        elif path.suffix.lower() in SUFFIXES and not _NOTE.fullmatch(path.name):
            files.append(path)
    return files


def class_folder(path: Path) -> str:
    """The nearest folder above a file that does not name a split."""
    names = [folder.name for folder in path.absolute().parents]
    return next(name for name in names if name.lower() not in _SPLITS)


def find(root: Path, request: Request) -> Catalog | None:
    if marks := [path for name in _BENCHMARK_MARKS for path in root.glob(f"*/{name}")]:
        raise UserError(f"{root} holds a benchmark. Point --data.data_dir at {marks[0].parent}.")
    files = cloud_files(root)
    if any(path.parent != root for path in files):
        files = [path for path in files if path.parent != root or not _is_stray(path)]
    places = dict(zip(files, _places([path.relative_to(root) for path in files]), strict=True))
    if not places:
        return None
    kinds = {(split is None, name is None): path for path, (split, name) in places.items()}
    require(
        len(kinds) == 1,
        f"{root} mixes layouts, as in {' and '.join(map(str, kinds.values()))}. Either every "
        "file or none must be in a class folder, and likewise in a train, val or test folder.",
    )
    require(
        not {"train", "test"} <= {str(name).lower() for _, name in places.values()},
        f"{root}: has other folders with clouds beside train and test. Move them away.",
    )
    names = sorted({name for _, name in places.values() if name is not None})
    label_of = {name: label for label, name in enumerate(names)}
    splits = defaultdict(list)
    for path, (split, name) in places.items():
        splits[split or "train"].append(Entry(path, label_of.get(name or "", UNLABELLED)))
    require("train" in splits, f"{root}: has {' and '.join(splits)} files, but no train folder.")
    return Catalog(
        "folder",
        root,
        split_entries(splits["train"]) if len(splits) == 1 else dict(splits),
        partial(_read, request.label_column),
        tuple(names),
        is_benchmark=False,
        version=repr(request.label_column),
    )


def _is_stray(path: Path) -> bool:
    """Beside class folders, a list such as classes.txt or labels.csv is not data."""
    if path.suffix.lower() not in (".txt", ".csv", ".tsv"):
        return False
    try:
        read_cloud(path)
    except UserError:
        warn(f"{path}: passed over, since it lies beside the data's folders and is no point cloud.")
        return True
    return False


def _places(files: list[Path]) -> Iterator[tuple[str | None, str | None]]:
    """The split and the class that each file's first two folders name.

    The level of the splits is decided for all files at once, since a class may be called train.
    """
    folders = [[*path.parts[:-1], None, None][:2] for path in files]
    splits_first = all(first is None or first.lower() in _SPLITS for first, _ in folders)
    for first, second in folders:
        split, name = (first, second) if splits_first else (second, first)
        yield _SPLITS.get((split or "").lower()), name


def _read(label_column: int | str | None, entry: Entry) -> list[Cloud]:
    cloud = read_cloud(entry.path, label_column)
    return [Cloud(cloud.points, entry.label, cloud.parts)]
