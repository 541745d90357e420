"""Works out how a table of labels is written: its separator, its header and its columns.

The folder's file names guide the reading: the right separator is the one that sets them apart.
"""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from point2vec.data.catalog import SPLIT_NAMES
from point2vec.data.file_names import FileNames
from point2vec.formats import SUFFIXES
from point2vec.formats.attributes import bare, letters_of
from point2vec.utils.errors import UserError, require

_SEPARATORS = ",;\t| "
_SAMPLED_ROWS = 1000
_SAMPLED_CHARACTERS = 200_000
# The last two forms are how spreadsheets keep text from becoming a formula.
_QUOTED = re.compile(r"""'(.*)'|“(.*)”|="(.*)"|'([-=+@].*)""")
# Each column's common headers, in letters only. An earlier group wins over a later one.
_FILE_HEADERS = (("file", "filename", "filepath", "path"), ("name", "id", "fileid"))
_CLASS_HEADERS = (
    ("class", "label", "classname", "labelname", "classes", "labels"),
    ("category", "target", "species", "type", "classid", "labelid"),
)
_SPLIT_HEADERS = (("split", "set", "subset", "partition"),)
_REMEDY = "Begin the table with the header `file,class` or `file,class,split`."


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        if column < len(self.cells):
            return self.cells[column]
        return ""


class Label(NamedTuple):
    line: int
    file: str
    class_name: str
    split: str | None


def parse_labels(text: str, files: FileNames, target: str | None) -> tuple[str, list[Label]]:
    """The title of the column of labels, which is empty if it has none, and the rows."""
    separator = _find_separator(text, files)
    all_rows = list(_read_rows(text, separator))
    header, rows = _header_and_body(all_rows, files)
    file_column, label_column, split_column = _find_columns(header, rows, files, target)
    labels = []
    for row in rows:
        split = None
        if split_column is not None:
            split = row.cell(split_column)
        file = row.cell(file_column)
        class_name = row.cell(label_column)
        labels.append(Label(row.line, file, class_name, split))
    title = Row(0, header).cell(label_column)
    return title, labels


def is_title_of_classes(title: str) -> bool:
    """Whether a column's title shows that it holds classes. `target` may as well head numbers."""
    word = letters_of(title)
    return word != "target" and any(word in group for group in _CLASS_HEADERS)


# Rows and cells


def _find_separator(text: str, files: FileNames) -> str:
    """Judge by the table's start, so that a large file of another kind is refused quickly."""
    start = text[:_SAMPLED_CHARACTERS]
    row_counts = dict.fromkeys(_SEPARATORS, 0)
    for separator in _SEPARATORS:
        with suppress(UserError):  # an open quote, which reading the whole table will report
            rows = _read_rows(start, separator)
            for row in islice(rows, _SAMPLED_ROWS):
                if len(row.cells) > 1 and _names_a_file(row, files):
                    row_counts[separator] += 1
    require(
        any(row_counts.values()),
        "has no row with both a class and a file of the data folder near its top. Each row needs "
        f"a file's name, such as {files.example}, or its path in that folder, and then its class.",
    )
    return max(row_counts, key=lambda separator: row_counts[separator])


def _read_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold something, without padding or empty cells at their ends."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for record in reader:
            cells = [_clean_cell(cell) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if "".join(cells).strip("-=:+`"):  # a rule under the header holds nothing either
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise UserError(f"has a quote that is not closed before line {reader.line_num}.") from error


def _clean_cell(cell: str) -> str:
    cell = unicodedata.normalize("NFC", cell)
    cell = cell.replace("\xa0", " ").strip()
    cell = cell.strip("\u200b\ufeff")  # characters without width
    quoted = _QUOTED.fullmatch(cell)
    if quoted:
        return quoted[quoted.lastindex or 0]
    return cell


def _names_a_file(row: Row, files: FileNames) -> bool:
    return any(files.find(cell) for cell in row.cells)


# The header


def _header_and_body(rows: list[Row], files: FileNames) -> tuple[list[str], list[Row]]:
    """A caption may lie above the header. Comments and repeats of the header may lie anywhere."""
    first = _first_data_row(rows, files)
    header: list[str] = []
    for row in reversed(rows[:first]):
        if len(row.cells) > 1:
            header = row.cells
            break
    body = []
    for row in rows[first:]:
        first_cell = row.cells[0]
        is_comment = first_cell.startswith("#") and not files.find(first_cell)
        if row.cells != header and not is_comment:
            body.append(row)
    return _fit_header(header, body), body


def _fit_header(header: list[str], body: list[Row]) -> list[str]:
    """Check the rows against the header's width, or add the title that R leaves out."""
    width = len(header)
    covers_a_row = any(len(row.cells) <= width for row in body[:_SAMPLED_ROWS])
    if covers_a_row:
        for row in body:
            if len(row.cells) > width:
                raise UserError(
                    f"line {row.line} has more cells than the header. Put a name that holds the "
                    "separator in double quotes."
                )
    elif header and all(row.cells[0].isdecimal() for row in body):
        return ["", *header]  # R gives its row numbers no title
    return header


def _first_data_row(rows: list[Row], files: FileNames) -> int:
    first = 0
    for index, row in enumerate(rows):
        if len(row.cells) > 1 and _names_a_file(row, files):
            first = index
            break
    # The rows above may name files that are missing. They are no header, and must be reported.
    data_cells = set()
    for row in rows[first:]:
        if _names_a_file(row, files):
            data_cells.update(row.cells)
    data_cells.discard("")
    while first and _looks_like_data(rows[first - 1], data_cells):
        first -= 1
    return first


def _looks_like_data(row: Row, data_cells: set[str]) -> bool:
    if row.cells[0].startswith("#"):
        return False
    for cell in row.cells:
        if PurePath(cell).suffix.lower() in SUFFIXES:
            return True
    return len(row.cells) > 1 and not data_cells.isdisjoint(row.cells)


# The columns


def _find_columns(
    header: list[str], rows: list[Row], files: FileNames, target: str | None
) -> tuple[int, int, int | None]:
    """The columns of the file, the label and the split, by their titles or else their contents."""
    titles = [letters_of(title) for title in header]
    file_column = _file_column(rows, files, titles)
    candidates = sorted(_filled_columns(rows) - {file_column})
    candidates = _without_row_numbers(candidates, rows)
    if target:
        label_column: int | None = _target_column(header, target)
    else:
        label_column = _titled_column(titles, _CLASS_HEADERS, "class")

    split_column = _titled_column(titles, _SPLIT_HEADERS, "split")
    has_spare_column = label_column is not None or len(candidates) > 1
    if split_column is None and has_spare_column:
        for column in reversed(candidates):
            if column != label_column and _holds_splits(rows, column):
                split_column = column
                break

    if label_column is None:
        remaining = [column for column in candidates if column != split_column]
        if not remaining:
            raise UserError(f"has no column of classes. {_REMEDY}")
        if len(remaining) > 1:
            raise UserError(f"has {len(remaining)} columns that could be the class. {_REMEDY}")
        label_column = remaining[0]
    return file_column, label_column, split_column


def _filled_columns(rows: list[Row]) -> set[int]:
    columns = set()
    for row in rows:
        for column, cell in enumerate(row.cells):
            if cell:
                columns.add(column)
    return columns


def _file_column(rows: list[Row], files: FileNames, titles: list[str]) -> int:
    """The column that names many different files. A class's number can name one by accident."""
    counts = _count_named_files(rows, files)
    require(counts, f"names no file of the data folder in its first {_SAMPLED_ROWS:,} rows.")
    threshold = max(counts.values()) / 2
    candidates = [column for column in sorted(counts) if counts[column] > threshold]
    for group in _FILE_HEADERS:
        titled = [column for column in _columns_titled(titles, group) if column in candidates]
        if titled:
            return max(titled, key=lambda column: counts[column])
    candidates = _without_row_numbers(candidates, rows)
    if len(candidates) != 1:
        raise UserError(f"has {len(candidates)} columns that could be the file. {_REMEDY}")
    return candidates[0]


def _count_named_files(rows: list[Row], files: FileNames) -> Counter[int]:
    """For each column, how many different cells near the top name a file."""
    distinct_cells: set[tuple[int, str]] = set()
    for row in rows[:_SAMPLED_ROWS]:
        distinct_cells.update(enumerate(row.cells))
    counts: Counter[int] = Counter()
    for column, cell in distinct_cells:
        if files.find(cell):
            counts[column] += 1
    return counts


def _target_column(header: list[str], target: str) -> int:
    """Compare ever more loosely, so that `height` finds `Height (m)`."""
    for spell in (str, letters_of, _letters_without_unit):
        titles = [spell(title) for title in header]
        wanted = spell(target)
        count = titles.count(wanted)
        if count > 1:
            raise UserError(f"has {count} columns called {target}. Rename one.")
        if count == 1:
            return titles.index(wanted)
    if not header:
        raise UserError(f"has no column {target}. Give it a header.")
    raise UserError(f"has no column {target}. Its columns: {', '.join(header):.200}.")


def _letters_without_unit(title: str) -> str:
    return letters_of(bare(title))


def _titled_column(titles: list[str], groups: tuple[tuple[str, ...], ...], role: str) -> int | None:
    for group in groups:
        columns = _columns_titled(titles, group)
        if len(columns) > 1:
            names = " and ".join(titles[column] for column in columns)
            raise UserError(
                f"the columns {names} could each be the {role}. Rename or delete all but one."
            )
        if columns:
            return columns[0]
    return None


def _columns_titled(titles: list[str], group: tuple[str, ...]) -> list[int]:
    return [column for column, title in enumerate(titles) if title in group]


def _without_row_numbers(columns: list[int], rows: list[Row]) -> list[int]:
    """Leave out the row numbers that pandas and R write first, unless no column would remain."""
    if len(columns) < 2 or columns[0] != 0:
        return columns
    cells = [row.cell(0) for row in rows]
    are_numbers = all(cell.isdecimal() for cell in cells)
    are_distinct = len(set(cells)) == len(cells)
    if are_numbers and are_distinct:
        return columns[1:]
    return columns


def _holds_splits(rows: list[Row], column: int) -> bool:
    return all(row.cell(column).casefold() in SPLIT_NAMES for row in rows)
