"""Lists that say which files belong to a split, such as train.txt or shapes_test.json."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from point2vec.data.catalog import SPLIT_NAMES, Entry, Place, splits_named_in
from point2vec.data.file_names import FileNames
from point2vec.data.split_folders import splits_of
from point2vec.formats import SUFFIXES as CLOUD_SUFFIXES
from point2vec.formats import read_text
from point2vec.utils.errors import UserError, require, warn

if TYPE_CHECKING:
    from point2vec.data.listing import Listing

SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list", ".json")
TRAIN_OR_VAL = "trainval"
_CELL_END = re.compile(r"[,;\t]")


class SplitList(NamedTuple):
    path: Path
    split: str  # or TRAIN_OR_VAL
    files: list[Path]
    unmatched: list[str]  # the names that fit no file
    ambiguous: list[str]  # the names that fit several
    has_more_columns: bool


def read_lines(path: Path) -> list[str]:
    lines = [line.strip() for line in read_text(path).splitlines()]
    return [line for line in lines if line]


def require_files(entries: list[Entry], listing: Path) -> list[Entry]:
    require(entries, f"{listing}: lists no files.")
    missing = [entry.path for entry in entries if not entry.path.is_file()]
    if missing:
        examples = ", ".join(str(path) for path in missing[:5])
        raise UserError(
            f"{listing} lists {len(missing)} file(s) that are missing, so the data set is "
            f"incomplete: {examples}"
        )
    return entries


def read_split_lists(
    root: Path, candidates: Iterable[Path], files: dict[Path, Path]
) -> list[SplitList]:
    """The lists in these files, matched to `files`, which are keyed by the paths that name them."""
    file_names = FileNames(root, list(files))
    lists = []
    for path in candidates:
        folder = path.parent.relative_to(root).as_posix()

        def find(name: str, folder: str = folder) -> list[Path]:
            matches = file_names.find(name)
            if len(matches) > 1:  # a class's own list may leave its folder out
                matches = file_names.find(f"{folder}/{name}") or matches
            return [files[match] for match in matches]

        for split, lines in _lines_by_split(path).items():
            lists.append(_match(path, split, lines, find))
    return lists


def _lines_by_split(path: Path) -> dict[str, list[str]]:
    """A list's name gives its split, unless the list holds several."""
    try:
        is_json = path.suffix.lower() == ".json"
        contents = json.loads(read_text(path)) if is_json else read_lines(path)
    except (ValueError, RecursionError):
        contents = []  # it names no file, then
    if isinstance(contents, dict):
        return _names_in_json(contents, SPLIT_NAMES.get(path.stem.lower()))
    if not isinstance(contents, list):
        return {}
    lines = [str(line) for line in contents]
    split = _split_of(path.stem)
    lines_by_split = _by_split_column(lines)
    if split is None or len(lines_by_split) > 1:
        return lines_by_split
    return {split: lines}


def _names_in_json(contents: dict[str, Any], outer_split: str | None) -> dict[str, list[str]]:
    """As in {"train": [...], "test": [...]} at any depth, or {"a.ply": "train", ...}.

    A report of scores mentions splits too, but it mixes numbers, words and lists.
    """
    is_by_file = all(isinstance(value, str) for value in contents.values())
    if not all(map(_is_list_of_names, contents.values())):
        outer_split = None
    names: dict[str, list[str]] = defaultdict(list)
    for key, value in contents.items():
        split = _split_of(key) or outer_split
        if isinstance(value, dict):
            for inner_split, inner_names in _names_in_json(value, split).items():
                names[inner_split] += inner_names
        elif is_by_file and value.lower() in SPLIT_NAMES:
            names[SPLIT_NAMES[value.lower()]].append(key)
        elif isinstance(value, list) and split is not None:
            names[split] += [str(name) for name in value]
    return names


def _is_list_of_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _by_split_column(lines: list[str]) -> dict[str, list[str]]:
    """The rows without their split, if a column mostly names splits, as in `a.ply,test`."""
    rows = [_cells(line) for line in lines]
    counts: Counter[int] = Counter()
    for cells in rows:
        counts.update(column for column, cell in enumerate(cells) if cell.lower() in SPLIT_NAMES)
    if 2 * max(counts.values(), default=0) < max(len(rows) - 1, 1):  # one row may be a header
        return {}
    column = max(counts, key=counts.__getitem__)
    lines_by_split = defaultdict(list)
    for cells in rows:
        word = cells.pop(column).lower() if column < len(cells) else ""
        if word in SPLIT_NAMES:
            lines_by_split[SPLIT_NAMES[word]].append(",".join(cells))
    return lines_by_split


def _split_of(title: str) -> str | None:
    splits = splits_named_in(title)
    if splits == {"train", "val"}:
        return TRAIN_OR_VAL
    if len(splits) == 1:
        return splits.pop()
    return None


def _match(
    path: Path, split: str, lines: list[str], find: Callable[[str], list[Path]]
) -> SplitList:
    files = []
    unmatched = []
    ambiguous = []
    has_more_columns = False
    may_have_header = path.suffix.lower() in (".csv", ".tsv")
    for number, line in enumerate(lines):
        if line.startswith("#"):
            continue
        matches = find(line.strip('"'))
        if not matches:
            matches = find(_cell_of_file(line))
            has_more_columns |= bool(matches)
        clouds = {match.with_suffix("") for match in matches}  # one may be there in two formats
        if len(clouds) == 1:
            files += matches
        elif clouds:
            ambiguous.append(line)
        elif number or not may_have_header:
            unmatched.append(line)
    return SplitList(path, split, files, unmatched, ambiguous, has_more_columns)


def _cells(line: str) -> list[str]:
    cells = _CELL_END.split(line)
    if len(cells) == 1 and line.strip():
        cells = line.rsplit(maxsplit=1)
    return [cell.strip(' "') for cell in cells]


def _cell_of_file(line: str) -> str:
    """The first, unless another has a cloud's suffix. Row numbers may name files by accident."""
    cells = _cells(line)
    for cell in cells:
        if cell.lower().endswith(tuple(CLOUD_SUFFIXES)):
            return cell
    return cells[0]


def with_listed_splits(
    listing: Listing, places: dict[Path, Place]
) -> tuple[dict[Path, Place], list[str]]:
    """The places with the splits of the folder's lists, and a problem for each that is left out.

    If only the held-out files are listed, the rest are for training.
    """
    _refuse_lists_without_files(listing, places)
    lists = listing.split_lists
    if not lists:
        _refuse_splits_of_links(listing, places)
        return places, []
    problems = []
    for split_list in lists:
        _check(split_list, places)
        for name in split_list.unmatched:
            problems.append(f"{split_list.path}: {name!r} is not in {listing.root}.")

    list_of_file = _list_of_each_file(lists)
    lists_training = any(split_list.split in ("train", TRAIN_OR_VAL) for split_list in lists)
    listed_places = {}
    for path, place in places.items():
        if path in list_of_file:
            split = _listed_split(path, place, list_of_file[path])
        elif place.split or not lists_training:
            split = place.split or "train"
        else:
            problems.append(f"{path}: is in no list of a split, such as {lists[0].path}.")
            continue
        listed_places[path] = place._replace(split=split)
    return listed_places, problems


def _refuse_lists_without_files(listing: Listing, places: dict[Path, Place]) -> None:
    """If their names are spelt in a way that we do not know, their test files would be trained on.

    A lone file such as test_results.txt is no list.
    """
    unusable = listing.lists_without_files
    if not unusable or any(place.split for place in places.values()):
        return
    splits = {split_list.split for split_list in unusable + listing.split_lists}
    for split_list in unusable:
        is_plain_name = split_list.path.stem.lower() in SPLIT_NAMES
        is_held_out = split_list.split in ("val", "test")
        if is_held_out and split_list.unmatched and (is_plain_name or len(splits) > 1):
            raise UserError(
                f"{split_list.path}: seems to list a split, but names no file of {listing.root}: "
                f"its first entry is {split_list.unmatched[0]!r:.80}. Write a file's name or "
                "path on each line, or move it away."
            )


def _refuse_splits_of_links(listing: Listing, places: dict[Path, Place]) -> None:
    """A linked file counts where it really lies, so its link's split would be lost."""
    if not listing.repeats or any(place.split for place in places.values()):
        return
    links = list(listing.repeats)
    paths = [link.relative_to(listing.root) / "file" for link in links]  # a link may be a folder
    for link, split in zip(links, splits_of(paths), strict=True):
        if split in ("val", "test"):
            raise UserError(
                f"{link}: is for {split}, but leads to {listing.repeats[link]}, which is in no "
                f"split. Move the files that the links lead to out of {listing.root}."
            )


def _check(split_list: SplitList, places: dict[Path, Place]) -> None:
    if split_list.ambiguous:
        raise UserError(
            f"{split_list.path}: {split_list.ambiguous[0]!r} fits several files. "
            "Give its path within the data folder."
        )
    is_unlabelled = all(place[1:] == (None, None) for place in places.values())
    if split_list.has_more_columns and is_unlabelled:
        warn(
            f"{split_list.path}: only its files and splits are read. Classes come from folders, or "
            "from one table that is named with --labels, or data.labels in `fit`."
        )


def _list_of_each_file(lists: list[SplitList]) -> dict[Path, SplitList]:
    """A list of both train and val counts only for the files that no other list has."""
    list_of_file: dict[Path, SplitList] = {}
    for split_list in sorted(lists, key=lambda split_list: split_list.split == TRAIN_OR_VAL):
        agreeing = {split_list.split}
        if split_list.split == TRAIN_OR_VAL:
            agreeing.update(("train", "val"))
        for path in split_list.files:
            first = list_of_file.setdefault(path, split_list)
            if first.split not in agreeing:
                raise UserError(
                    f"{path}: is listed for {first.split} in {first.path}, and for "
                    f"{split_list.split} in {split_list.path}. Keep one set of lists, with each "
                    "file in one split."
                )
    return list_of_file


def _listed_split(path: Path, place: Place, split_list: SplitList) -> str:
    """A list may hold out a file of the training folder, but never train on a held-out one."""
    split = split_list.split
    if split == TRAIN_OR_VAL:
        split = "val" if place.split == "val" else "train"
    if place.split not in (None, "train", split):
        raise UserError(
            f"{path}: its folder or its table says {place.split}, but {split_list.path} says "
            f"{split}. Correct the list, or move it away."
        )
    return split
