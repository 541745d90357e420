"""A user's own folder: the point cloud files below it, and the class and split of each."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from point2vec.cloud import SIZE, UNLABELLED, Cloud
from point2vec.data import label_table
from point2vec.data.catalog import SPLIT_NAMES, Catalog, Entry, Place, split_entries
from point2vec.data.config import DataConfig
from point2vec.formats import SUFFIXES, ReadOptions, is_companion, read_cloud
from point2vec.formats.decoding import open_text
from point2vec.utils.errors import UserError, warn

LAYOUTS = (
    "A folder of point cloud files: flat, <class>/, <class>/{train,val,test}/ or\n"
    "{train,val,test}/<class>/; or any folder with --data.labels. Or a benchmark's folder."
)
LABEL_TABLE = re.compile(r"labels?\.(csv|tsv|txt)", re.IGNORECASE)
_NOTE = re.compile(
    r"((read_?me|licen[cs]e).*|notes?|source|changelog|citation)\.txt", re.IGNORECASE
)
_NOTE_SAMPLE = 4096  # characters from the top, by which a note is told from a cloud
_POINT_ROW = re.compile(r"\S{0,20}?([\s,;|\"]*[-+]?\.?\d[\d.eE+-]*+){3}")
_HIDDEN = (".", "~$", "__MACOSX")  # Excel keeps ~$NAME beside a table that is open
_BENCHMARK_MARKS = ("shapenet_pc", "train_test_split", "shape_names.txt", "modelnet40_train.txt")
_ALL_PURPOSE_SUFFIXES = (".txt", ".csv", ".tsv", ".asc", ".bin")


def cloud_files(folder: Path) -> list[Path]:
    """Every point cloud file below `folder`, sorted. Hidden files and notes are passed over."""
    return cloud_files_of_each([folder])[folder]


def cloud_files_of_each(folders: Sequence[Path]) -> dict[Path, list[Path]]:
    """`cloud_files` for several folders, which may overlap or link to each other."""
    walk = _Walk(folders)
    walk.run()
    repeats = walk.repeats
    if repeats:
        examples = ", ".join(repeats[:3])
        if len(repeats) > 3:
            examples += f", and {len(repeats) - 3} more"
        warn(f"Files that can be reached twice count once: {examples}.")
    for files in walk.files.values():
        files.sort(key=lambda path: path.parts)
    return walk.files


class _Walk:
    """Finds the point cloud files below some roots, each file once.

    Links are followed last, so a file that can be reached in two ways keeps its real place.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        self.files: dict[Path, list[Path]] = {root: [] for root in roots}
        self.repeats: list[str] = []
        self._seen: dict[str, Path] = {}  # by real path
        self._queue = deque((root, root) for root in self.files)

    def run(self) -> None:
        while self._queue:
            root, path = self._queue.popleft()
            real_path = os.path.realpath(path)
            if real_path in self._seen:
                self.repeats.append(f"{path} is {self._seen[real_path]}")
            elif not path.is_dir():
                self._add_file(root, path, real_path)
            elif path == root or not _links_to_ancestor(path, real_path):
                self._seen[real_path] = path
                self._visit_folder(root, path, real_path)

    def _visit_folder(self, root: Path, folder: Path, real_folder: str) -> None:
        for entry in _visible_entries(folder):
            path = folder / entry.name
            if entry.is_symlink():
                if path.is_dir() or _is_cloud(path):
                    self._queue.append((root, path))
            elif entry.is_dir():
                self._queue.appendleft((root, path))
            elif _is_cloud(path):
                real_path = os.path.join(real_folder, entry.name)  # noqa: PTH118
                self._add_file(root, path, real_path)

    def _add_file(self, root: Path, path: Path, real_path: str) -> None:
        if real_path not in self._seen:
            self._seen[real_path] = path
            self.files[root].append(path)


def _links_to_ancestor(path: Path, real_path: str) -> bool:
    return path.parent.resolve().is_relative_to(real_path)


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_cloud(path: Path) -> bool:
    if path.suffix.lower() not in SUFFIXES:
        return False
    if _is_note(path) or LABEL_TABLE.fullmatch(path.name):
        return False
    return not is_companion(path)


def _is_note(path: Path) -> bool:
    """The name is not enough: license_plate.txt may be a scan. Most of a note's lines are words."""
    if not _NOTE.fullmatch(path.name):
        return False
    try:
        with open_text(path) as file:
            text = file.read(_NOTE_SAMPLE)
    except OSError:
        return False  # reading it as a cloud reports the cause
    lines = text.strip().splitlines()
    point_rows = [line for line in lines if _POINT_ROW.match(line)]
    return 2 * len(point_rows) <= len(lines)


def class_folder(path: Path) -> str:
    """The nearest folder above a file that does not name a split."""
    nearest_first = reversed(path.absolute().parent.parts)
    return next(name for name in nearest_first if name.lower() not in SPLIT_NAMES)


def find_own_files(root: Path, config: DataConfig) -> Catalog | None:
    """The catalog of a user's folder, or None if it holds no point cloud files."""
    _refuse_benchmark_below(root)
    if config.target and not config.labels:
        raise UserError("A target needs --labels, or data.labels in `fit`.")
    ReadOptions(config.columns)  # so that a slip is reported once, not for every file
    table = None
    if config.labels is not None:
        table = label_table.locate(config.labels, root)
    files = _data_files(root, table, config)
    if not files:
        return None

    problems: list[str] = []
    if table is None:
        places = _places_by_folder(root, files)
        _check_unnamed_tables(root, places)
    else:
        places, problems = label_table.read_labels(table, root, files, config.target)
        places = _with_split_folders(root, places)
    return _catalog(root, places, problems, config)


def _refuse_benchmark_below(root: Path) -> None:
    for name in _BENCHMARK_MARKS:
        for path in root.glob(f"*/{name}"):
            raise UserError(f"{root} holds a benchmark. Point --data.data_dir at {path.parent}.")


def _catalog(
    root: Path, places: dict[Path, Place], problems: list[str], config: DataConfig
) -> Catalog:
    names = {place.class_name for place in places.values() if place.class_name is not None}
    class_names = tuple(sorted(names))
    labels = {name: label for label, name in enumerate(class_names)}
    splits: dict[str, list[Entry]] = defaultdict(list)
    numbers = {}
    for path, place in places.items():
        label = UNLABELLED
        if place.class_name is not None:
            label = labels[place.class_name]
        split = place.split or "train"
        splits[split].append(Entry(path, label))
        if place.number is not None:
            numbers[str(path)] = place.number
    is_unsplit = splits.keys() == {"train"}
    if is_unsplit:
        splits = split_entries(splits["train"])
    return Catalog(
        "folder",
        root,
        dict(splits),
        partial(_read, config),
        class_names,
        is_benchmark=False,
        version=repr((config.label_column, config.columns)),
        problems=tuple(problems),
        is_unsplit=is_unsplit,
        numbers=numbers or None,
    )


def _data_files(root: Path, table: Path | None, config: DataConfig) -> list[Path]:
    files = cloud_files(root)
    if table is not None:
        files = label_table.without_table(files, table)
    is_flat = all(path.parent == root for path in files)
    if is_flat:
        return files
    data_files = []
    for path in files:
        if path.parent == root and _is_no_cloud(path, config):
            continue
        data_files.append(path)
    return data_files


def _check_unnamed_tables(root: Path, places: dict[Path, Place]) -> None:
    """Beside a labels.csv that the user has not named, the folders may be sites, not classes."""
    remedy = "To take the classes from it, name it with --data.labels in `fit`, or --labels."
    for table in root.iterdir():
        if not LABEL_TABLE.fullmatch(table.name):
            continue
        try:
            table_places, _ = label_table.read_labels(table, root, list(places))
        except UserError:  # it is a list of another kind
            table_places = {}
        for path, place in table_places.items():
            folder_class = places[path].class_name
            if folder_class not in (None, place.class_name):
                raise UserError(
                    f"{path}: its folder says {folder_class}, but {table} says {place.class_name}. "
                    f"{remedy} To go by the folders, move the table away."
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
    places = {}
    example_of_layout = {}
    class_names = set()
    for path, place in zip(files, _read_folder_names(root, files), strict=True):
        places[path] = place
        layout = place.split is None, place.class_name is None
        example_of_layout[layout] = path
        if place.class_name is not None:
            class_names.add(place.class_name.lower())
    if len(example_of_layout) != 1:
        examples = " and ".join(str(path) for path in example_of_layout.values())
        raise UserError(
            f"{root} mixes layouts, as in {examples}. Either every file or none must be in a class "
            "folder, and likewise in a train, val or test folder."
        )
    if {"train", "test"} <= class_names:
        raise UserError(
            f"{root}: has other folders with clouds beside train and test. Move them away."
        )
    return places


def _with_split_folders(root: Path, places: dict[Path, Place]) -> dict[Path, Place]:
    """Where a table gives no splits, the folders train, val and test still do."""
    if any(place.split for place in places.values()):
        return places
    files = list(places)
    splits = [place.split for place in _read_folder_names(root, files)]
    if not all(splits):
        _refuse_test_folder(root, files)
        return places
    with_splits = {}
    for path, split in zip(files, splits, strict=True):
        with_splits[path] = places[path]._replace(split=split)
    return with_splits


def _refuse_test_folder(root: Path, files: list[Path]) -> None:
    """If the folders' splits are ignored, the files in a test folder would be trained on."""
    for path in files:
        for name in _folder_names(root, path):
            if SPLIT_NAMES.get(name.lower()) == "test":
                raise UserError(
                    f"{root}: only some of the files lie in train, val or test folders. Move the "
                    "others there, or give the table of labels a column `split`."
                )


def _folder_names(root: Path, path: Path) -> tuple[str, ...]:
    return path.parts[len(root.parts) : -1]


def _read_folder_names(root: Path, files: list[Path]) -> Iterator[Place]:
    """The split and the class that each file's first two folders name.

    The level of the splits is decided for all files at once, since a class may be called train.
    """
    folders = [_folder_names(root, path) for path in files]
    top_folders = {names[0].lower() for names in folders if names}
    splits_come_first = top_folders <= SPLIT_NAMES.keys()
    for names in folders:
        outer = names[0] if names else None
        inner = names[1] if len(names) > 1 else None
        if splits_come_first:
            split_folder = outer
            class_name = inner
        else:
            class_name = outer
            split_folder = inner
        split = None
        if split_folder is not None:
            split = SPLIT_NAMES.get(split_folder.lower())
        yield Place(split, class_name)


def _read(config: DataConfig, entry: Entry) -> list[Cloud]:
    channels = config.channels or ()
    needs_attributes = any(name != SIZE for name in channels)  # the size is computed, not read
    cloud = read_cloud(
        entry.path, config.label_column, columns=config.columns, attributes=needs_attributes
    )
    return [replace(cloud, label=entry.label)]
