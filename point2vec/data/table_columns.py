"""Decides which of a table's columns hold the file and the label, by their titles or contents."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

from point2vec.data.file_names import FileNames
from point2vec.data.table_layout import SAMPLED_ROWS, Row, Table
from point2vec.data.table_splits import SplitColumns, find_split_columns
from point2vec.formats import SUFFIXES
from point2vec.formats.attributes import BRACKETS, bare, letters_of
from point2vec.utils.errors import UserError, require

# Each column's common headers, in letters only. An earlier group wins over a later one.
_FILE_HEADERS = ("file", "filename", "filepath", "path")
_NAME_HEADERS = ("name", "id", "fileid")
_CLASS_HEADERS = (
    ("class", "label", "classname", "labelname", "classes", "labels"),
    ("category", "target", "species", "type", "classid", "labelid"),
)
_REMEDY = "Begin the table with the header `file,class` or `file,class,split`."


@dataclass(frozen=True)
class Columns:
    file: int
    label: int
    splits: SplitColumns
    unused: list[int]


def find_columns(table: Table, files: FileNames, target: str | None) -> Columns:
    file_column, synonyms = _file_columns(table, files)
    candidates = sorted(table.filled_columns() - {file_column})
    candidates = _without_row_numbers(candidates, table)
    if target:
        label_column: int | None = _target_column(table.header, target)
    else:
        label_column = table.titled_column(_CLASS_HEADERS, "class")

    spare_columns = []
    if label_column is not None or len(candidates) > 1:
        spare_columns = _without(candidates, [label_column, *synonyms])
    splits = find_split_columns(table, spare_columns)
    remaining = _without(candidates, splits.columns)
    if label_column is None:
        others = _without(remaining, synonyms)
        label_column = _only_column(others or remaining)  # a class may be called as its one file is
    unused = _without(remaining, [label_column, *synonyms])
    return Columns(file_column, label_column, splits, unused)


def is_title_of_classes(title: str) -> bool:
    """Whether a column's title shows that it holds classes. `target` may as well head numbers."""
    word = letters_of(title)
    return word != "target" and any(word in group for group in _CLASS_HEADERS)


def _without(columns: list[int], others: list[int | None] | list[int]) -> list[int]:
    return [column for column in columns if column not in others]


def _only_column(candidates: list[int]) -> int:
    if not candidates:
        raise UserError(f"has no column of classes. {_REMEDY}")
    if len(candidates) > 1:
        raise UserError(f"has {len(candidates)} columns that could be the class. {_REMEDY}")
    return candidates[0]


def _without_row_numbers(columns: list[int], table: Table) -> list[int]:
    """Leave out the row numbers that pandas and R write first, unless no column would remain."""
    if len(columns) < 2 or columns[0] != 0:
        return columns
    cells = table.cells(0)
    are_numbers = all(cell.isdecimal() for cell in cells)
    are_distinct = len(set(cells)) == len(cells)
    if are_numbers and are_distinct:
        return columns[1:]
    return columns


# The file


def _file_columns(table: Table, files: FileNames) -> tuple[int, list[int]]:
    """The column of the files, and any others that name the same files, as an id beside a path."""
    sample = table.rows[:SAMPLED_ROWS]
    counts = _count_named_files(sample, files)
    threshold = max(counts.values()) / 2  # a class's number can name a file by accident
    candidates = [column for column in sorted(counts) if counts[column] > threshold]
    candidates = _likeliest_file_columns(table, candidates, counts)

    first = candidates[0]
    agreeing = [first]
    for column in _without(sorted(counts), [first]):
        if _name_the_same_files(table.rows, files, first, column):
            agreeing.append(column)
        elif column in candidates:
            row = _first_disagreement(table.rows, files, first, column)
            count = len(set(candidates))
            problem = f"has {count} columns that could be the file"
            if row is not None:
                problem += f", and at line {row.line} they name different ones"
            raise UserError(f"{problem}. {_REMEDY}")
    if len(agreeing) == 1:
        return first, []
    # An id may occur in several folders, and then only the path tells its files apart.
    best = max(agreeing, key=partial(_count_clear_names, table, files))
    agreeing.remove(best)
    return best, agreeing


def _count_named_files(rows: list[Row], files: FileNames) -> Counter[int]:
    """For each column, how many different cells name a file.

    Numbers without their zeros count only if they must, since row numbers look just like them.
    """
    distinct_cells: set[tuple[int, str]] = set()
    for row in rows:
        distinct_cells.update(enumerate(row.cells))
    counts: Counter[int] = Counter()
    literal_counts: Counter[int] = Counter()
    for column, cell in distinct_cells:
        if files.find(cell):
            counts[column] += 1
        if files.find_literally(cell):
            literal_counts[column] += 1
    require(counts, f"names no file of the data folder in its first {SAMPLED_ROWS:,} rows.")
    most_literal = max(literal_counts.values(), default=0)
    if 2 * most_literal > max(counts.values()):
        return literal_counts
    return counts


def _likeliest_file_columns(table: Table, candidates: list[int], counts: Counter[int]) -> list[int]:
    """If there are several, they must agree."""
    for headers in (_FILE_HEADERS, _NAME_HEADERS):
        titled = [column for column in table.columns_titled(headers) if column in candidates]
        if not titled:
            continue
        best = max(titled, key=lambda column: counts[column])
        if headers is _FILE_HEADERS or _has_suffixes(table, best):
            return [best]
        # An `id` may only count the rows, beside a column of whole file names.
        with_suffixes = [column for column in candidates if _has_suffixes(table, column)]
        return [best, *with_suffixes]
    return _without_row_numbers(candidates, table)


def _has_suffixes(table: Table, column: int) -> bool:
    for row in table.rows[:SAMPLED_ROWS]:
        suffix = PurePath(row.cell(column)).suffix
        if suffix.lower() in SUFFIXES:
            return True
    return False


def _first_disagreement(rows: list[Row], files: FileNames, first: int, second: int) -> Row | None:
    for row in rows:
        first_matches = files.find(row.cell(first))
        second_matches = files.find(row.cell(second))
        if first_matches and second_matches and set(first_matches).isdisjoint(second_matches):
            return row
    return None


def _name_the_same_files(rows: list[Row], files: FileNames, first: int, second: int) -> bool:
    sample = rows[:SAMPLED_ROWS]
    named_by_both = 0
    for row in sample:
        first_matches = files.find(row.cell(first))
        second_matches = files.find(row.cell(second))
        if first_matches and second_matches:
            named_by_both += 1
    if 2 * named_by_both <= len(sample):
        return False
    return _first_disagreement(rows, files, first, second) is None


def _count_clear_names(table: Table, files: FileNames, column: int) -> int:
    """How many of its cells fit exactly one file."""
    count = 0
    for cell in table.cells(column):
        if len(files.find(cell)) == 1:
            count += 1
    return count


# The target


def _target_column(header: list[str], target: str) -> int:
    """Compare ever more loosely, so that `height` finds `Height (m)`."""
    for spell in (str, letters_of, _letters_without_unit):
        wanted = spell(target)
        columns = []
        for column, title in enumerate(header):
            if spell(title) == wanted and _has_brackets_of(target, title):
                columns.append(column)
        if len(columns) > 1:
            raise UserError(f"has {len(columns)} columns called {target}. Rename one.")
        if columns:
            return columns[0]
    if not header:
        raise UserError(f"has no column {target}. Give it a header.")
    raise UserError(f"has no column {target}. Its columns: {', '.join(header):.200}.")


def _has_brackets_of(target: str, title: str) -> bool:
    """A unit or a year that the user has asked for must be the column's."""
    wanted = _in_brackets(target)
    if not wanted:
        return True
    present = _in_brackets(title)
    if present:
        return present == wanted
    return letters_of(title) != _letters_without_unit(target)  # `height_m` will do


def _in_brackets(title: str) -> list[str]:
    """With its case and its signs: mg is not Mg, and % is not °."""
    return [text[1:-1].replace(" ", "") for text in BRACKETS.findall(title)]


def _letters_without_unit(title: str) -> str:
    return letters_of(bare(title))
