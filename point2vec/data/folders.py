"""A user's own folder: the point cloud files below it, and the class and split of each."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cloud import SIZE, UNLABELLED, Cloud
from point2vec.data import label_table
from point2vec.data.catalog import SPLIT_NAMES, Catalog, Entry, Place, split_entries
from point2vec.data.config import DataConfig
from point2vec.formats import SUFFIXES, ReadOptions, is_companion, read_cloud
from point2vec.formats.decoding import open_text
from point2vec.utils.errors import UserError, require, warn

LAYOUTS = (
    "A folder of point cloud files: flat, <class>/, <class>/{train,val,test}/ or\n"
    "{train,val,test}/<class>/; or any folder with --data.labels. Or a benchmark's folder."
)
LABEL_TABLE = re.compile(r"labels?\.(csv|tsv|txt)", re.IGNORECASE)
_NOTE = re.compile(
    r"((read_?me|licen[cs]e).*|notes?|source|changelog|citation)\.txt", re.IGNORECASE
)
_NOTE_TOP = 4096  # characters
_POINT_ROW = re.compile(r"\S{0,20}?([\s,;|\"]*[-+]?\.?\d[\d.eE+-]*+){3}")
_HIDDEN = (".", "~$", "__MACOSX")  # Excel keeps ~$NAME beside a table that is open
_BENCHMARK_MARKS = ("shapenet_pc", "train_test_split", "shape_names.txt", "modelnet40_train.txt")
_ALL_PURPOSE_SUFFIXES = (".txt", ".csv", ".tsv", ".asc", ".bin")


def cloud_files(folder: Path) -> list[Path]:
    """Every point cloud file below `folder`, sorted. Hidden files and notes are passed over."""
    return cloud_files_of_each([folder])[folder]


def cloud_files_of_each(folders: Sequence[Path]) -> dict[Path, list[Path]]:
    """The same for several folders, which may overlap or link to each other.

    Links are followed last, so a file that can be reached in two ways keeps its real place.
    """
    found: dict[Path, list[Path]] = {folder: [] for folder in folders}
    seen: dict[str, Path] = {}  # by real path
    repeats = []
    waiting = deque((root, root) for root in found)
    while waiting:
        root, path = waiting.popleft()
        real = os.path.realpath(path)
        if real in seen:
            repeats.append(f"{path} is {seen[real]}")
        elif not path.is_dir():
            seen[real] = path
            found[root].append(path)
        elif path == root or not path.parent.resolve().is_relative_to(real):  # or else it loops
            seen[real] = path
            for entry in _entries(path):
                child, real_child = path / entry.name, os.path.join(real, entry.name)  # noqa: PTH118
                if entry.is_symlink():
                    if child.is_dir() or _is_cloud(child):
                        waiting.append((root, child))
                elif entry.is_dir():
                    waiting.appendleft((root, child))
                elif _is_cloud(child) and seen.setdefault(real_child, child) is child:
                    found[root].append(child)
    if repeats:
        more = f", and {len(repeats) - 3} more" if len(repeats) > 3 else ""
        warn(f"Files that can be reached twice count once: {', '.join(repeats[:3])}{more}.")
    return {root: sorted(files, key=lambda path: path.parts) for root, files in found.items()}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_cloud(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not (
        _is_note(path) or LABEL_TABLE.fullmatch(path.name) or is_companion(path)
    )


def _is_note(path: Path) -> bool:
    """The name is not enough: license_plate.txt may be a scan. Most of a note's lines are words."""
    if not _NOTE.fullmatch(path.name):
        return False
    try:
        with open_text(path) as file:
            lines = file.read(_NOTE_TOP).strip().splitlines()
    except OSError:
        return False  # reading it as a cloud reports the cause
    return 2 * sum(bool(_POINT_ROW.match(line)) for line in lines) <= len(lines)


def class_folder(path: Path) -> str:
    """The nearest folder above a file that does not name a split."""
    names = path.absolute().parent.parts[::-1]
    return next(name for name in names if name.lower() not in SPLIT_NAMES)


def find_own_files(root: Path, config: DataConfig) -> Catalog | None:
    if marks := [path for name in _BENCHMARK_MARKS for path in root.glob(f"*/{name}")]:
        raise UserError(f"{root} holds a benchmark. Point --data.data_dir at {marks[0].parent}.")
    require(config.labels or not config.target, "A target needs --labels, or data.labels in `fit`.")
    ReadOptions(config.columns)  # so that a slip is reported once, not for every file
    table = None if config.labels is None else label_table.locate(config.labels, root)
    files = _data_files(root, table, config)
    if not files:
        return None
    problems: list[str] = []
    if table is None:
        places = _places_by_folder(root, files)
        _check_unnamed_table(root, places)
    else:
        places, problems = label_table.read_labels(table, root, files, config.target)
        places = _with_split_folders(root, places)
    names = sorted({place.class_name for place in places.values() if place.class_name is not None})
    label_of = {name: label for label, name in enumerate(names)}
    splits = defaultdict(list)
    for path, (split, name, _) in places.items():
        splits[split or "train"].append(Entry(path, label_of.get(name or "", UNLABELLED)))
    is_unsplit = splits.keys() == {"train"}
    return Catalog(
        "folder",
        root,
        split_entries(splits["train"]) if is_unsplit else dict(splits),
        partial(_read, config),
        tuple(names),
        is_benchmark=False,
        version=repr((config.label_column, config.columns)),
        problems=tuple(problems),
        is_unsplit=is_unsplit,
        numbers={str(path): x.number for path, x in places.items() if x.number is not None} or None,
    )


def _data_files(root: Path, table: Path | None, config: DataConfig) -> list[Path]:
    files = cloud_files(root)
    if table is not None:
        files = label_table.without_table(files, table)
    if any(path.parent != root for path in files):
        files = [path for path in files if path.parent != root or not _is_no_cloud(path, config)]
    return files


def _check_unnamed_table(root: Path, places: dict[Path, Place]) -> None:
    """Beside a labels.csv, the folders may be sites or days, and no classes."""
    remedy = "To take the classes from it, name it with --data.labels in `fit`, or --labels."
    for table in (path for path in root.iterdir() if LABEL_TABLE.fullmatch(path.name)):
        listed: dict[Path, Place] = {}
        with suppress(UserError):  # then it is a list of another kind
            listed = label_table.read_labels(table, root, [*places])[0]
        for path, (_, name, _) in listed.items():
            require(
                places[path].class_name in (None, name),
                f"{path}: its folder says {places[path].class_name}, but {table} says {name}. "
                f"{remedy} To go by the folders, move the table away.",
            )
        warn(f"{table}: passed over. {remedy}")


def _is_no_cloud(path: Path, config: DataConfig) -> bool:
    """Beside class folders, a file such as classes.txt or model.bin is not data."""
    if path.suffix.lower() not in _ALL_PURPOSE_SUFFIXES:
        return False
    try:
        read_cloud(path, columns=config.columns, attributes=False)
    except UserError:
        warn(f"{path}: passed over, since it lies beside the data's folders and is no point cloud.")
        return True
    return False


def _places_by_folder(root: Path, files: list[Path]) -> dict[Path, Place]:
    places = dict(zip(files, _places([_folders(root, path) for path in files]), strict=True))
    kinds = {(split is None, name is None): path for path, (split, name, _) in places.items()}
    require(
        len(kinds) == 1,
        f"{root} mixes layouts, as in {' and '.join(map(str, kinds.values()))}. Either every "
        "file or none must be in a class folder, and likewise in a train, val or test folder.",
    )
    require(
        not {"train", "test"} <= {str(name).lower() for _, name, _ in places.values()},
        f"{root}: has other folders with clouds beside train and test. Move them away.",
    )
    return places


def _with_split_folders(root: Path, places: dict[Path, Place]) -> dict[Path, Place]:
    """Where a table gives no splits, the folders train, val and test still do."""
    if any(place.split for place in places.values()):
        return places
    splits = [place.split for place in _places([_folders(root, path) for path in places])]
    if not all(splits):
        folders = {name.lower() for path in places for name in _folders(root, path)}
        require(
            "test" not in map(SPLIT_NAMES.get, folders),
            f"{root}: only some of the files lie in train, val or test folders. Move the others "
            "there, or give the table of labels a column `split`.",
        )
        return places
    return {
        path: place._replace(split=split)
        for (path, place), split in zip(places.items(), splits, strict=True)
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


def _read(config: DataConfig, entry: Entry) -> list[Cloud]:
    with_channels, columns = bool({*(config.channels or ())} - {SIZE}), config.columns
    cloud = read_cloud(entry.path, config.label_column, columns=columns, attributes=with_channels)
    return [replace(cloud, label=entry.label)]
