"""A folder of point cloud files: flat, <class>/, <class>/{train,val,test}/ or
{train,val,test}/<class>/; or any folder with --data.labels. Or a benchmark's folder as it unpacks.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.datasets.catalog import Catalog, Entry, Request
from point2vec.datasets.layouts import label_table
from point2vec.datasets.layouts.listing import LABEL_TABLE, cloud_files
from point2vec.datasets.splitting import SPLIT_NAMES, Place, split_entries
from point2vec.errors import Point2VecWarning, UserError, require, warn
from point2vec.formats import ReadOptions, read_cloud

_BENCHMARK_MARKS = ("shapenet_pc", "train_test_split", "shape_names.txt", "modelnet40_train.txt")
_SAMPLED_FILES = 25
_ALL_PURPOSE_SUFFIXES = (".txt", ".csv", ".tsv", ".asc", ".bin")


def class_folder(path: Path) -> str:
    """The nearest folder above a file that does not name a split."""
    names = path.absolute().parent.parts[::-1]
    return next(name for name in names if name.lower() not in SPLIT_NAMES)


def find(root: Path, request: Request) -> Catalog | None:
    if marks := [path for name in _BENCHMARK_MARKS for path in root.glob(f"*/{name}")]:
        raise UserError(f"{root} holds a benchmark. Point --data.data_dir at {marks[0].parent}.")
    ReadOptions(request.columns)  # so that a slip is reported once, not for every file
    table = None if request.labels is None else label_table.locate(request.labels, root)
    files = _data_files(root, table, request)
    if not files:
        return None
    problems: list[str] = []
    if table is None:
        places = _places_by_folder(root, files)
    else:
        places, problems = label_table.read_labels(table, root, files)
        places = _with_split_folders(root, places)
    names = sorted({name for _, name in places.values() if name is not None})
    label_of = {name: label for label, name in enumerate(names)}
    splits = defaultdict(list)
    for path, (split, name) in places.items():
        splits[split or "train"].append(Entry(path, label_of.get(name or "", UNLABELLED)))
    require("train" in splits, f"{table or root}: has {' and '.join(splits)} files, but no train.")
    return Catalog(
        "folder",
        root,
        split_entries(splits["train"]) if len(splits) == 1 else dict(splits),
        partial(_read, request),
        tuple(names),
        is_benchmark=False,
        version=repr((request.label_column, request.columns)),
        problems=tuple(problems),
    )


def sample_attributes(catalog: Catalog, request: Request) -> list[list[str]]:
    """The attributes' names in each of a few evenly picked files. Packing reports bad files."""
    paths = sorted(str(entry.path) for entries in catalog.splits.values() for entry in entries)
    names = []
    for path in paths[:: math.ceil(len(paths) / _SAMPLED_FILES)]:
        with (
            suppress(UserError),
            warnings.catch_warnings(action="ignore", category=Point2VecWarning),
        ):
            cloud = read_cloud(path, request.label_column, columns=request.columns)
            names.append(list(cloud.attributes))
    return names


def _data_files(root: Path, table: Path | None, request: Request) -> list[Path]:
    files = cloud_files(root)
    if table is not None:
        files = label_table.without_table(files, table)
    elif unused := [path for path in root.iterdir() if LABEL_TABLE.fullmatch(path.name)]:
        warn(
            f"{unused[0]}: passed over. To take the classes from it, name it with --data.labels "
            "in `fit`, and with --labels elsewhere."
        )
    if any(path.parent != root for path in files):
        files = [path for path in files if path.parent != root or not _is_stray(path, request)]
    return files


def _is_stray(path: Path, request: Request) -> bool:
    """Beside class folders, a file such as classes.txt or model.bin is not data."""
    if path.suffix.lower() not in _ALL_PURPOSE_SUFFIXES:
        return False
    try:
        read_cloud(path, columns=request.columns, attributes=False)
    except UserError:
        warn(f"{path}: passed over, since it lies beside the data's folders and is no point cloud.")
        return True
    return False


def _places_by_folder(root: Path, files: list[Path]) -> dict[Path, Place]:
    places = dict(zip(files, _places([_folders(root, path) for path in files]), strict=True))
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
    return places


def _with_split_folders(root: Path, places: dict[Path, Place]) -> dict[Path, Place]:
    """Where a table gives no splits, the folders train, val and test still do."""
    if any(place.split for place in places.values()):
        return places
    splits = [split for split, _ in _places([_folders(root, path) for path in places])]
    if not all(splits):
        folders = {name.lower() for path in places for name in _folders(root, path)}
        require(
            "test" not in map(SPLIT_NAMES.get, folders),
            f"{root}: only some of the files lie in train, val or test folders. Move the others "
            "there, or give the table of labels a column `split`.",
        )
        return places
    return {
        path: Place(split, name)
        for (path, (_, name)), split in zip(places.items(), splits, strict=True)
    }


def _folders(root: Path, path: Path) -> tuple[str, ...]:
    return path.parts[len(root.parts) : -1]


def _places(folders: list[tuple[str, ...]]) -> Iterator[Place]:
    """The split and the class that each file's first two folders name.

    The level of the splits is decided for all files at once, since a class may be called train.
    """
    splits_first = all(not names or names[0].lower() in SPLIT_NAMES for names in folders)
    for names in folders:
        first, second = [*names, None, None][:2]
        split, name = (first, second) if splits_first else (second, first)
        yield Place(SPLIT_NAMES.get((split or "").lower()), name)


def _read(request: Request, entry: Entry) -> list[Cloud]:
    with_channels, columns = bool(request.channels), request.columns
    cloud = read_cloud(entry.path, request.label_column, columns=columns, attributes=with_channels)
    return [replace(cloud, label=entry.label)]
