"""Each file's class, and perhaps its split, from a table such as labels.csv."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from point2vec.datasets.layouts.file_names import FileNames
from point2vec.datasets.layouts.label_columns import Label, parse_labels
from point2vec.datasets.splitting import SPLIT_NAMES, Place
from point2vec.errors import UserError, require
from point2vec.formats import read_text

MAX_BYTES = 64 * 2**20
_NO_VALUE = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")  # as R, Excel, pandas and SQL write it
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


class Labelled(NamedTuple):
    places: dict[Path, Place]
    problems: list[str]  # one for each file that only the table or only the folder has


def locate(name: str, root: Path) -> Path:
    """A relative name is looked up in the working folder, and then in the data folder."""
    given = Path(name).expanduser()
    table = given if given.is_file() else root / given
    require(table.is_file(), f"{name}: there is no such table of labels, here or in {root}.")
    require(table.suffix.lower() not in _WORKBOOKS, f"{table}: is a workbook. Save it as CSV.")
    require(
        table.stat().st_size <= MAX_BYTES,
        f"{table}: is over {MAX_BYTES // 2**20} MB, which is too large for a table of labels.",
    )
    return table


def without_table(files: list[Path], table: Path) -> list[Path]:
    """A table in the data folder has a cloud's suffix."""
    return [path for path in files if path.name != table.name or path.resolve() != table.resolve()]


def read_labels(table: Path, root: Path, files: list[Path]) -> Labelled:
    text, names = read_text(table), FileNames(root, files)
    labels: dict[Path, Label] = {}
    problems = []
    try:
        for label in parse_labels(text, names):
            if path := _file_of(label, names):
                _check_repeat(labels.setdefault(path, label), label)
            else:
                problems.append(f"{table}, line {label.line}: {label.file!r} is not in {root}.")
        classed = {path: one for path, one in labels.items() if one.class_name not in _NO_VALUE}
        _check_spellings(list(classed.values()))
        places = {path: _place(classed[path]) for path in files if path in classed}
        require(places, "gives no file a class.")
    except UserError as error:
        raise UserError(f"{table}: {error}") from error
    problems += [
        f"{path}: has no class at line {labels[path].line} of {table}."
        if path in labels
        else f"{path}: is not in {table}."
        for path in files
        if path not in places
    ]
    return Labelled(places, problems)


def _file_of(label: Label, names: FileNames) -> Path | None:
    found = names.find(label.file)
    require(
        len(found) < 2,
        f"line {label.line}: {label.file!r} could be {' or '.join(map(str, found[:3]))}. "
        "Give its path within the data folder, with the suffix.",
    )
    return found[0] if found else None


def _check_repeat(first: Label, label: Label) -> None:
    require(
        (first.class_name, first.split) == (label.class_name, label.split),
        f"lines {first.line} and {label.line} disagree about {label.file!r}. Delete one.",
    )


def _check_spellings(labels: list[Label]) -> None:
    """`Chair` beside `chair`, or `1.0` beside `1`, is likelier a slip than a second class."""
    seen: dict[str, Label] = {}
    for label in labels:
        require(
            not _INVISIBLE.search(label.class_name),
            f"line {label.line}: the class {label.class_name!r} holds an invisible control "
            "character. Delete it.",
        )
        words = unicodedata.normalize("NFKC", label.class_name).casefold().split()
        first = seen.setdefault(re.sub(r"^(\d+)\.0+$", r"\1", " ".join(words)), label)
        require(
            first.class_name == label.class_name,
            f"the class {first.class_name!r} at line {first.line} is spelt {label.class_name!r} "
            f"at line {label.line}. Spell a class in one way.",
        )


def _place(label: Label) -> Place:
    if label.split is None:
        return Place(None, label.class_name)
    require(
        label.split.casefold() in SPLIT_NAMES,
        f"line {label.line}: the split is {label.split!r}, and must be train, val or test.",
    )
    return Place(SPLIT_NAMES[label.split.casefold()], label.class_name)
