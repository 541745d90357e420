"""Each file's class, and perhaps its split, from a table such as labels.csv."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from point2vec.data.catalog import Place
from point2vec.data.file_names import FileNames
from point2vec.data.table_columns import Columns, find_columns, is_title_of_classes
from point2vec.data.table_layout import Row, Table, parse_table
from point2vec.data.targets import as_numbers, require_classes
from point2vec.formats import read_text
from point2vec.formats.base import blaming
from point2vec.utils.errors import UserError, require, warn

MAX_BYTES = 64 * 2**20
_NO_VALUE = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL")  # as R, Excel, pandas and SQL write it
_INVISIBLE = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


class Label(NamedTuple):
    line: int
    file: str
    class_name: str
    split: str | None


def locate(name: str, root: Path) -> Path:
    """A relative name is looked up in the working folder, and then in the data folder."""
    table = Path(name).expanduser()
    if not table.is_file():
        table = root / table
    require(table.is_file(), f"{name}: there is no such table of labels, here or in {root}.")
    require(table.suffix.lower() not in _WORKBOOKS, f"{table}: is a workbook. Save it as CSV.")
    require(
        table.stat().st_size <= MAX_BYTES,
        f"{table}: is over {MAX_BYTES // 2**20} MB, which is too large for a table of labels.",
    )
    return table


def without_table(files: list[Path], table: Path) -> list[Path]:
    """A table in the data folder has a cloud's suffix, so it is among the files at first."""
    clouds = []
    for path in files:
        is_table = path.name == table.name and path.resolve() == table.resolve()
        if not is_table:
            clouds.append(path)
    return clouds


def read_labels(
    table: Path, root: Path, files: list[Path], target: str | None = None
) -> tuple[dict[Path, Place], list[str]]:
    """Each file's place, and a problem for each file that only the table or the folder has.

    With a `target`, the places have that column's numbers, and no classes.
    """
    text = read_text(table)
    file_names = FileNames(root, files)
    with blaming(table):
        contents = parse_table(text, file_names)
        columns = find_columns(contents, file_names, target)
        labels, unmatched = _match_to_files(contents.rows, columns, file_names)
        places = _places(files, labels, contents, columns, target)
    _name_unused_columns(table, contents, columns)

    problems = []
    for row in unmatched:
        name = row.cell(columns.file)
        problems.append(f"{table}, line {row.line}: {name!r} is not in {root}.")
    for path in files:
        if path not in labels:
            problems.append(f"{path}: is not in {table}.")
        elif path not in places:
            line = labels[path].line
            problems.append(f"{path}: has no {target or 'class'} at line {line} of {table}.")
    return places, problems


def _name_unused_columns(table: Path, contents: Table, columns: Columns) -> None:
    if not columns.unused:
        return
    names = ", ".join(contents.name_of(column) for column in columns.unused)
    message = f"{table}: these columns are not used: {names:.300}."
    if not columns.splits.columns:
        message += " If one gives the split, call it `split`, and write train, val or test in it."
    warn(message)


def _label_in(row: Row, columns: Columns) -> Label:
    class_name = row.cell(columns.label)
    split = None
    if class_name not in _NO_VALUE:  # such a row is reported, and is in no split
        split = columns.splits.split_of(row)
    return Label(row.line, row.cell(columns.file), class_name, split)


def _match_to_files(
    rows: list[Row], columns: Columns, file_names: FileNames
) -> tuple[dict[Path, Label], list[Row]]:
    """Each file's label, and the rows that name no file."""
    labels: dict[Path, Label] = {}
    unmatched = []
    for row in rows:
        matches = file_names.find(row.cell(columns.file))
        if not matches:
            unmatched.append(row)
            continue
        label = _label_in(row, columns)
        if len(matches) > 1:
            examples = " or ".join(str(path) for path in matches[:3])
            raise UserError(
                f"line {label.line}: {label.file!r} could be {examples}. "
                "Give its path within the data folder, with the suffix."
            )
        first = labels.setdefault(matches[0], label)
        if first.class_name != label.class_name or first.split != label.split:
            raise UserError(
                f"lines {first.line} and {label.line} disagree about {label.file!r}. Delete one."
            )
    return labels, unmatched


def _places(
    files: list[Path], labels: dict[Path, Label], table: Table, columns: Columns, target: str | None
) -> dict[Path, Place]:
    """The places of the files whose label is filled in, in the order of `files`."""
    filled = {}
    for path, label in labels.items():
        if label.class_name not in _NO_VALUE:
            filled[path] = label
    require(filled, f"gives no file a {target or 'class'}.")
    places = {}
    for path in files:
        if path in filled:
            label = filled[path]
            places[path] = Place(label.split, label.class_name)
    if target is not None:
        return _with_numbers(places, filled, table, target)
    title = table.title(columns.label)
    class_names = [label.class_name for label in filled.values()]
    require_classes(class_names, title, is_title_of_classes(title))
    _check_spellings(filled.values())
    return places


def _with_numbers(
    places: dict[Path, Place], labels: dict[Path, Label], table: Table, target: str
) -> dict[Path, Place]:
    cells = []
    for path in places:
        label = labels[path]
        cells.append((label.line, label.class_name))
    numbers = as_numbers(cells, target, table.suggests_decimal_commas())
    with_numbers = {}
    for path, number in zip(places, numbers, strict=True):
        with_numbers[path] = Place(places[path].split, None, number)
    return with_numbers


def _check_spellings(labels: Iterable[Label]) -> None:
    """`Chair` beside `chair`, or `1.0` beside `1`, is likelier a slip than a second class."""
    first_uses: dict[str, Label] = {}
    for label in labels:
        name = label.class_name
        if _INVISIBLE.search(name):
            raise UserError(
                f"line {label.line}: the class {name!r} holds an invisible control character. "
                "Delete it."
            )
        first = first_uses.setdefault(_canonical(name), label)
        if first.class_name != name:
            raise UserError(
                f"the class {first.class_name!r} at line {first.line} is spelt {name!r} "
                f"at line {label.line}. Spell a class in one way."
            )


def _canonical(class_name: str) -> str:
    name = unicodedata.normalize("NFKC", class_name).casefold()
    name = " ".join(name.split())
    return re.sub(r"^(\d+)\.0+$", r"\1", name)
