"""The files below a folder: which are point clouds, and which are their labels or lists.

A file's neighbours are looked up among the names that have been listed, not with a system call.
"""

import os
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from point2vec.data import not_data, split_lists
from point2vec.data.catalog import SPLIT_ENDINGS, SPLIT_NAMES
from point2vec.data.split_lists import SplitList, read_split_lists
from point2vec.formats import SUFFIXES, beside, is_companion
from point2vec.utils.errors import UserError, warn

LABEL_TABLE = re.compile(r"labels?\.(csv|tsv|txt)", re.IGNORECASE)
_HIDDEN = (".", "~$", "__MACOSX")  # Excel keeps ~$NAME beside a table that is open
_OCTREE_NODE = re.compile(r"\d+-\d+-\d+-\d+(\.(?:laz|las|bin|zst))")
_OCTREE_ROOT = "0-0-0-0"
_SPLIT = "|".join([*SPLIT_NAMES, "splits?"])
_MENTIONS_SPLIT = re.compile(rf"(?i:({_SPLIT})({SPLIT_ENDINGS})?)(?![a-z])")
_ENDS_IN_SPLIT = re.compile(rf"({_SPLIT}|list|files|ids|set)\.\w+$", re.IGNORECASE)
_IS_SPLIT = re.compile(rf"^({_SPLIT}|trainval)(\D?(list|files|ids|set))?\.\w+$", re.IGNORECASE)
_MOST_LISTS = 30  # the files of one folder that are opened to see whether they are lists


@dataclass
class Listing:
    root: Path
    files: list[Path] = field(default_factory=list)  # the point clouds, sorted
    label_files: dict[Path, Path] = field(default_factory=dict)  # by cloud
    split_lists: list[SplitList] = field(default_factory=list)
    lists_without_files: list[SplitList] = field(default_factory=list)  # perhaps no lists at all
    whole_folders: set[Path] = field(default_factory=set)  # files such as coord.npy, with fields
    repeats: dict[Path, Path] = field(default_factory=dict)  # the other way to each of these paths
    names: dict[Path, list[str]] = field(default_factory=dict)  # all that each folder holds

    def named(self, path: Path) -> Path:
        """The path that names a cloud. If it fills a folder, that is the folder's name."""
        if not self.whole_folders or path not in self.whole_folders or path.parent == self.root:
            return path
        return Path(f"{path.parent}{path.suffix}")


def cloud_files(folder: Path) -> list[Path]:
    """Every point cloud file below `folder`, sorted."""
    return list_folder(folder).files


def cloud_files_of_each(folders: Sequence[Path]) -> dict[Path, list[Path]]:
    """`cloud_files` for several folders, which may overlap or link to each other."""
    return {listing.root: listing.files for listing in _list_each(folders, None)}


def list_folder(root: Path, table: Path | None = None) -> Listing:
    """`table` is the user's table of labels, which is neither a cloud nor a list of a split."""
    (listing,) = _list_each([root], table)
    return listing


def _list_each(roots: Sequence[Path], table: Path | None) -> list[Listing]:
    walk = _Walk(roots, table)
    walk.run()
    _warn_of("Files that can be reached twice count once", walk.repeats)
    _warn_of("A drive's poses and calibrations are no point clouds", walk.drive_files)
    _warn_of("Files are passed over, since their formats cannot be read", walk.unreadable)
    _warn_of("Links are passed over, since they lead nowhere", walk.broken_links)
    for root, listing in walk.listings.items():
        if not listing.files:  # the command then says what is wrong with them
            listing.files = walk.outputs[root]
        listing.files.sort(key=lambda path: path.parts)
        _find_split_lists(listing, walk.lists[root])
    _find_label_files(list(walk.listings.values()), walk.label_files)
    return list(walk.listings.values())


def _warn_of(reason: str, items: Sequence[object]) -> None:
    if not items:
        return
    examples = ", ".join(map(str, items[:3]))
    if len(items) > 3:
        examples += f", and {len(items) - 3} more"
    warn(f"{reason}: {examples}.")


class _Walk:
    """Finds the files below some roots, each file once.

    Links are followed last, so a file that can be reached in two ways keeps its real place.
    """

    def __init__(self, roots: Sequence[Path], table: Path | None) -> None:
        self.listings = {root: Listing(root) for root in roots}
        self.lists: dict[Path, list[Path]] = {root: [] for root in roots}  # of splits, perhaps
        self.outputs: dict[Path, list[Path]] = {root: [] for root in roots}  # of our commands
        self.label_files: list[Path] = []
        self.drive_files: list[Path] = []
        self.unreadable: list[Path] = []
        self.broken_links: list[Path] = []
        self.repeats: list[str] = []
        self._table = table
        self._seen: dict[str, Path] = {}  # by real path
        self._queue = deque((root, root) for root in self.listings)

    def run(self) -> None:
        while self._queue:
            root, path = self._queue.popleft()
            real_path = os.path.realpath(path)
            if real_path in self._seen:
                self.repeats.append(f"{path} is {self._seen[real_path]}")
                self.listings[root].repeats[path] = self._seen[real_path]
            elif not path.is_dir():
                self._add_file(root, path, real_path)
            elif path == root or not _links_to_ancestor(path, real_path):
                self._seen[real_path] = path
                self._visit_folder(root, path, real_path)

    def _visit_folder(self, root: Path, folder: Path, real_folder: str) -> None:
        entries = _visible_entries(folder)
        names = [entry.name for entry in entries]
        if folder != root and not_data.is_our_folder(folder.name, names):
            return
        self.listings[root].names[folder] = names
        set_aside = self._set_aside(root, folder, names)
        for entry in entries:
            if entry.name in set_aside:
                continue
            path = folder / entry.name
            if entry.is_symlink():
                if path.is_dir() or self._is_cloud(path):
                    self._queue.append((root, path))
                elif not path.exists():
                    self.broken_links.append(path)
            elif entry.is_dir():
                self._queue.appendleft((root, path))
            elif self._is_cloud(path):
                real_path = os.path.join(real_folder, entry.name)  # noqa: PTH118
                self._add_file(root, path, real_path)

    def _set_aside(self, root: Path, folder: Path, names: list[str]) -> set[str]:
        """The names that their neighbours, or their contents, show to be no clouds."""
        for name in names:
            if name.startswith(_OCTREE_ROOT):
                refuse_octree_node(folder / name)
        drive_files = not_data.files_of_a_drive(folder, names)
        self.drive_files += drive_files
        outputs = not_data.our_outputs(folder, names)
        self.outputs[root] += outputs
        fields = self._field_files(root, folder, names)
        tables = self._tables(folder, names)
        for path in _possible_lists(folder, names):
            if path not in tables and path not in outputs:
                self.lists[root].append(path)
        return {path.name for path in drive_files + outputs + fields + tables}

    def _field_files(self, root: Path, folder: Path, names: list[str]) -> list[Path]:
        fields = []
        for name in sorted(beside.POINT_ARRAYS.intersection(names)):
            files = beside.field_files(folder / name)
            if files:
                self.listings[root].whole_folders.add(folder / name)
            fields += files
        self.label_files += [file for file in fields if file.name in beside.LABEL_ARRAYS]
        return fields

    def _tables(self, folder: Path, names: list[str]) -> list[Path]:
        table = self._table
        if table is None or table.name not in names:
            return []
        path = folder / table.name
        return [path] if path.resolve() == table.resolve() else []

    def _is_cloud(self, path: Path) -> bool:
        """A label file, or a cloud that we cannot read, is noted on the way."""
        suffix = path.suffix.lower()
        if suffix in SUFFIXES:
            if LABEL_TABLE.fullmatch(path.name) or not_data.is_note_or_model(path, suffix):
                return False
            return not is_companion(path)
        if suffix in beside.LABEL_SUFFIXES:
            self.label_files.append(path)
        elif not_data.is_unreadable_cloud(path):
            self.unreadable.append(path)
        return False

    def _add_file(self, root: Path, path: Path, real_path: str) -> None:
        if real_path not in self._seen:
            self._seen[real_path] = path
            self.listings[root].files.append(path)


def _links_to_ancestor(path: Path, real_path: str) -> bool:
    return path.parent.resolve().is_relative_to(real_path)


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def refuse_octree_node(path: Path) -> None:
    """Such a node is a thinned part of a cube, which may hold roofs but no ground."""
    node = _OCTREE_NODE.fullmatch(path.name)
    if node and path.with_name(_OCTREE_ROOT + node[1]).exists():
        description = path.absolute().parent.parent / "ept.json"
        raise UserError(
            f"{path.parent}: holds the nodes of an Entwine (EPT) octree. They are thinned parts "
            "of one scan, and not tiles or objects. Join them first, as with "
            f"`pdal translate {description} scan.laz`."
        )


def _possible_lists(folder: Path, names: list[str]) -> list[Path]:
    """Text whose name mentions a split, and whose rows are not points."""
    text_files = [name for name in names if name.lower().endswith(split_lists.SUFFIXES)]
    candidates = list(filter(_MENTIONS_SPLIT.search, text_files))
    for pattern in (_ENDS_IN_SPLIT, _IS_SPLIT):
        if len(candidates) > _MOST_LISTS:  # so most are clouds, as test_001.txt may be
            candidates = list(filter(pattern.search, candidates))
    paths = [folder / name for name in candidates]
    return [path for path in paths if path.suffix.lower() == ".json" or not_data.holds_words(path)]


def _find_split_lists(listing: Listing, candidates: list[Path]) -> None:
    """A file is a list once it names a cloud. Any other stays among the clouds, to be reported."""
    if not candidates:
        return
    excluded = set(candidates)
    clouds = {}
    for path in listing.files:
        if path not in excluded:
            clouds[listing.named(path)] = path
    list_files = set()
    for split_list in read_split_lists(listing.root, candidates, clouds):
        if split_list.files or split_list.ambiguous:
            listing.split_lists.append(split_list)
            list_files.add(split_list.path)
        else:
            listing.lists_without_files.append(split_list)
    listing.files = [path for path in listing.files if path not in list_files]


def _find_label_files(listings: list[Listing], label_files: list[Path]) -> None:
    if not label_files:
        return
    by_absolute_path = {os.path.abspath(file): file for file in label_files}  # noqa: PTH100
    claimed = set()
    for listing in listings:
        for path in listing.files:
            match = beside.find_label_file(path, by_absolute_path.__contains__)
            if match is None:
                continue
            label_file = by_absolute_path[str(match)]
            listing.label_files[path] = label_file
            claimed.add(label_file)
    unclaimed = [file for file in label_files if file not in claimed]
    _warn_of("Label files are passed over, since no points beside them have their name", unclaimed)
