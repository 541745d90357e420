"""HDF5 shards as PointNet made them: many clouds a file, with lists of each split's files."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np

from point2vec.cloud import Cloud
from point2vec.data.catalog import Catalog, Entry, splits_named_in
from point2vec.data.config import DataConfig
from point2vec.data.split_lists import read_lines, require_files
from point2vec.formats.arrays import StoredArray, open_hdf5
from point2vec.formats.base import blaming
from point2vec.formats.checks import whole_numbers
from point2vec.utils.errors import UserError, require, warn

LAYOUT = "HDF5 shards"
SUFFIXES = (".h5", ".hdf5")
_LIST_SUFFIXES = (".txt", ".lst", ".list")
_CLOUDS_AT_ONCE = 512
_MOST_LISTS = 30  # more text files than these are clouds
_PUBLISHED_NAME = re.compile(r"ply_data_(train|test)\d+\.h5")
_CLASS_LIST = re.compile(r".*(names|classes|categories).*\.txt", re.IGNORECASE)
_PARTS_ARRAYS = ("pid", "seg")


@dataclass
class Shards:
    """The shards that a folder has or lists. Those that it lists may be missing."""

    root: Path
    splits: dict[Path, str] = field(default_factory=dict)
    lists: dict[Path, Path] = field(default_factory=dict)  # the list that names each shard
    unused: list[Path] = field(default_factory=list)

    @property
    def are_named_as_published(self) -> bool:
        matches = [_PUBLISHED_NAME.fullmatch(path.name) for path in self.splits]
        return bool(matches) and all(matches)

    def parts_array(self) -> str | None:
        """The name of the array with a label for each point, if the shards have one."""
        for path in self.splits:
            shapes = _shapes_in(path)
            for name in _PARTS_ARRAYS:
                if name in shapes:
                    return name
        return None

    def entries(self, required: Sequence[str] = ()) -> dict[str, list[Entry]]:
        """Each split's shards, which must all be there."""
        for listing in dict.fromkeys(self.lists.values()):
            listed = [Entry(path) for path in self.lists if self.lists[path] == listing]
            require_files(listed, listing)
        entries = {}
        for split in ("train", "val", "test"):
            paths = [path for path in self.splits if self.splits[path] == split]
            if self.lists.keys().isdisjoint(paths) and (paths or split in required):
                self._require_no_gap(split, paths)
            if paths:
                paths.sort(key=_natural_order)
                entries[split] = [Entry(path) for path in paths]
        if self.unused:
            names = ", ".join(path.name for path in self.unused[:5])
            warn(
                f"{self.root}: {len(self.unused)} HDF5 file(s) are passed over, since no list of "
                f"a split names them: {names}."
            )
        return entries

    def _require_no_gap(self, split: str, paths: list[Path]) -> None:
        """Without a list, only the published shards' numbers can show that one is missing."""
        if not all(_PUBLISHED_NAME.fullmatch(path.name) for path in paths):
            return
        for number in range(max(len(paths), 1)):
            shard = self.root / f"ply_data_{split}{number}.h5"
            require(shard in paths, f"{shard}: this shard is missing, so the data is incomplete.")


def _natural_order(path: Path) -> str:
    """Shard 2 comes before shard 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), str(path))


def find_shards(root: Path) -> Shards | None:
    """Lists give the splits. For a split that has none, the shards' own names do."""
    names = _names_in(root)
    present = [name for name in names if name.lower().endswith(SUFFIXES)]
    listed = _listed_shards(root, names)
    candidates = [root / name for name in present[:3]]
    candidates += [path for _, _, path in listed[:3]]
    if not any(map(_is_shard, candidates)):
        return None

    shards = Shards(root)
    for listing, split, path in listed:
        first_list = shards.lists.setdefault(path, listing)
        if shards.splits.setdefault(path, split) != split:
            raise UserError(f"{path}: is in both {first_list} and {listing}. Delete it from one.")
    listed_splits = set(shards.splits.values())
    for name in present:
        path = root / name
        if path in shards.splits:
            continue
        named_splits = splits_named_in(name)
        if len(named_splits) == 1 and named_splits.isdisjoint(listed_splits):
            shards.splits[path] = named_splits.pop()
        else:
            shards.unused.append(path)
    return shards


def _names_in(root: Path) -> list[str]:
    """Those of the files that may be shards or lists."""
    try:
        all_names = os.listdir(root)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    suffixes = SUFFIXES + _LIST_SUFFIXES
    names = [name for name in all_names if name.lower().endswith(suffixes)]
    return sorted(name for name in names if not name.startswith("."))


def _listed_shards(root: Path, names: list[str]) -> list[tuple[Path, str, Path]]:
    """The list, the split and the path of each listed shard."""
    text_files = [name for name in names if name.lower().endswith(_LIST_SUFFIXES)]
    if len(text_files) > _MOST_LISTS:
        return []
    listed = []
    for name in text_files:
        splits = splits_named_in(name)
        listing = root / name
        if len(splits) != 1 or not _lists_shards(listing):
            continue
        (split,) = splits
        for line in read_lines(listing):
            listed.append((listing, split, _locate(root, line)))
    return listed


def _lists_shards(listing: Path) -> bool:
    """Only its top is read, since it may be a large cloud."""
    if not listing.is_file():
        return False
    with listing.open("rb") as file:
        top = file.read(1024).replace(b"\0", b"").lower()  # UTF-16 pads ASCII with zeros
    return b".h5" in top or b".hdf5" in top


def _locate(root: Path, line: str) -> Path:
    """A list's first folders are those of the machine on which it was made."""
    parts = PureWindowsPath(line).parts  # which knows both kinds of slash
    for count in range(1, len(parts) + 1):
        path = root.joinpath(*parts[-count:])
        if path.is_file():
            return path
    return root / parts[-1]


def _is_shard(path: Path) -> bool:
    """A file that is named like a published shard is one, even if it is damaged or missing."""
    if path.name.startswith("ply_data_"):
        return True
    shapes = _shapes_in(path)
    if "data" not in shapes or "label" not in shapes:
        return False
    label_shape = shapes["label"]
    return len(shapes["data"]) == 3 and label_shape[1:] in ((), (1,)) and label_shape != ()


def _shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    try:
        with open_hdf5(path) as arrays:
            return {name: array.shape for name, array in arrays.items()}
    except (UserError, OSError):
        return {}  # reading it reports the cause


def find_own_shards(root: Path, config: DataConfig) -> Catalog | None:
    shards = find_shards(root)
    if shards is None:
        return None
    for option in ("columns", "labels", "target"):
        require(getattr(config, option) is None, f"data.{option} does not apply to {LAYOUT}.")
    require(
        shards.splits,
        f"{root}: holds shards, but neither their names nor a list gives their splits. List them "
        "in train_files.txt and test_files.txt.",
    )
    splits = shards.entries()
    parts_array = shards.parts_array()
    if config.label_column is not None:
        parts_array = str(config.label_column)
    read = partial(read_shard, parts_array=parts_array)
    class_names = _class_names(shards)
    return Catalog(
        LAYOUT, root, splits, read, class_names, is_benchmark=False, version=repr(parts_array)
    )


def _class_names(shards: Shards) -> tuple[str, ...]:
    """From a list such as shape_names.txt. Without one, the classes are named by number."""
    root = shards.root
    lists = [root / name for name in _names_in(root) if _CLASS_LIST.fullmatch(name)]
    lists = [path for path in lists if path not in shards.lists.values()]
    if len(lists) > 1:
        raise UserError(f"{lists[0]} and {lists[1]} may both name the classes. Move one away.")
    if lists:
        return tuple(read_lines(lists[0]))
    highest_label = 0
    for path in shards.splits:
        with blaming(path), open_hdf5(path) as arrays:
            highest_label = max(highest_label, int(_labels(arrays).max()))
    require(highest_label < 100_000, f"{root}: its shards have the label {highest_label}.")
    return tuple(str(label) for label in range(highest_label + 1))


def read_shard(entry: Entry, parts_array: str | None = None) -> Iterator[Cloud]:
    """An HDF5 file with `data` (n, N, 3), `label` (n,) or (n, 1), and perhaps parts (n, N)."""
    with blaming(entry.path), open_hdf5(entry.path) as arrays:
        labels = _labels(arrays)
        data = arrays["data"]
        assert data.load_part
        for start in range(0, len(labels), _CLOUDS_AT_ONCE):
            rows = slice(start, start + _CLOUDS_AT_ONCE)
            clouds = data.load_part([], rows)
            parts = _parts(arrays, parts_array, rows) if parts_array else None
            for index, label in enumerate(labels[rows]):
                cloud_parts = None if parts is None else parts[index]
                yield Cloud(clouds[index], int(label), cloud_parts)


def cloud_at(path: str, position: int) -> Cloud:
    """One cloud of a shard that has been read whole before."""
    with blaming(path), open_hdf5(Path(path)) as arrays:
        load_part = arrays["data"].load_part
        assert load_part
        (points,) = load_part([], slice(position, position + 1))
        return Cloud(points, name=f"{path}, cloud {position}")


def _labels(arrays: dict[str, StoredArray]) -> np.ndarray:
    require("data" in arrays and "label" in arrays, "lacks `data` or `label`.")
    shape = arrays["data"].shape
    label_array = arrays["label"]
    labels = np.empty(0)
    if label_array.shape and label_array.nbytes:
        labels = label_array.load().ravel()
    count = len(labels)
    has_shape = len(shape) == 3 and shape[0] == count > 0
    is_numeric = labels.dtype.kind in "biuf"
    if not (has_shape and is_numeric and (labels % 1 == 0).all()):
        raise UserError(
            "expected `data` (n, points, 3) and n whole labels, "
            f"found {shape} and {count} labels of type {label_array.dtype}."
        )
    return labels


def _parts(arrays: dict[str, StoredArray], name: str, rows: slice) -> np.ndarray:
    shape = arrays["data"].shape[:2]
    problem = f"needs `{name}` of shape {shape}, with a label for each point."
    require(name in arrays, problem)
    array = arrays[name]
    has_shape = array.shape in (shape, (*shape, 1))
    is_numeric = array.dtype.kind in "biuf"
    require(has_shape and is_numeric, problem)
    assert array.load_part
    values = array.load_part([], rows)
    return whole_numbers(values.reshape(-1, shape[1]))
