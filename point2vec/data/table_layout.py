"""Works out how a table of labels is written: its separator, its header and its rows.

The folder's file names guide the reading: the right separator is the one that sets them apart.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePath
from typing import NamedTuple

from point2vec.data.file_names import FileNames
from point2vec.formats import SUFFIXES
from point2vec.formats.attributes import letters_of
from point2vec.utils.errors import UserError, require

_SEPARATORS = ",;\t| "
SAMPLED_ROWS = 1000
_SAMPLED_CHARACTERS = 200_000
# The last two forms are how spreadsheets keep text from becoming a formula.
_QUOTED = re.compile(r"""'(.*)'|“(.*)”|="(.*)"|'([-=+@].*)""")
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})")


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        if column < len(self.cells):
            return self.cells[column]
        return ""


@dataclass(frozen=True)
class Table:
    header: list[str]  # empty if there is none
    rows: list[Row]
    separator: str

    def cells(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def filled_columns(self) -> set[int]:
        columns = set()
        for row in self.rows:
            for column, cell in enumerate(row.cells):
                if cell:
                    columns.add(column)
        return columns

    def title(self, column: int) -> str:
        return Row(0, self.header).cell(column)

    def name_of(self, column: int) -> str:
        """For a message."""
        title = self.title(column)
        return f"{title!r:.40}" if title else f"number {column + 1}"

    def columns_titled(self, words: Sequence[str]) -> list[int]:
        return [column for column, title in enumerate(self.header) if letters_of(title) in words]

    def titled_column(self, groups: Sequence[Sequence[str]], role: str) -> int | None:
        """The column whose title is in the earliest of these groups of words."""
        for words in groups:
            columns = self.columns_titled(words)
            if len(columns) > 1:
                names = " and ".join(self.header[column] for column in columns)
                raise UserError(
                    f"the columns {names} could each be the {role}. Rename or delete all but one."
                )
            if columns:
                return columns[0]
        return None

    def suggests_decimal_commas(self) -> bool:
        """Spreadsheets separate by semicolons where the comma is the decimal mark."""
        if self.separator == ";":
            return True
        for row in self.rows[:SAMPLED_ROWS]:
            if any(_DECIMAL_COMMA.fullmatch(cell) for cell in row.cells):
                return True
        return False


def parse_table(text: str, files: FileNames) -> Table:
    separator = _find_separator(text, files)
    all_rows = list(_read_rows(text, separator))
    header, rows = _header_and_body(all_rows, files)
    return Table(header, rows, separator)


# Rows and cells


def _find_separator(text: str, files: FileNames) -> str:
    """Judge by the table's start, so that a large file of another kind is refused quickly."""
    start = text[:_SAMPLED_CHARACTERS]
    fits = {separator: _fit_of_separator(start, separator, files) for separator in _SEPARATORS}
    best = max(fits, key=lambda separator: fits[separator])
    row_count, _ = fits[best]
    require(
        row_count,
        "has no row with both a class and a file of the data folder near its top. Each row needs "
        f"a file's name, such as {files.example}, or its path in that folder, and then its class.",
    )
    return best


def _fit_of_separator(text: str, separator: str, files: FileNames) -> tuple[int, int]:
    """How many rows name a file, and how many different names there are.

    The second number breaks a tie: the digits after a decimal comma may name files too.
    """
    row_count = 0
    all_names = set()
    with suppress(UserError):  # an open quote, which reading the whole table will report
        for row in islice(_read_rows(text, separator), SAMPLED_ROWS):
            names = [cell for cell in row.cells if files.find(cell)]
            if names and len(row.cells) > 1:
                row_count += 1
                all_names.update(names)
    return row_count, len(all_names)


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
    covers_a_row = any(len(row.cells) <= width for row in body[:SAMPLED_ROWS])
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
