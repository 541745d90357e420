"""Works out, from the top of a text file, where its header is and how its rows are to be read."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from point2vec.formats import text_dialect as dialect
from point2vec.formats import text_header
from point2vec.formats.attributes import bare
from point2vec.formats.base import AXES, MAX_COLUMNS, ReadOptions, Units
from point2vec.formats.columns import (
    REMEDY,
    find_axes,
    number_unnamed,
    rename,
)
from point2vec.formats.text_dialect import Delimiter
from point2vec.formats.text_header import Header, Shape
from point2vec.utils.errors import UserError, require

# What follows x, y and z where the suffix says so, by the number of columns.
_IMPLIED = {
    (".xyzrgb", 6): ["red", "green", "blue"],
    (".xyzn", 6): ["nx", "ny", "nz"],
    (".pwn", 6): ["nx", "ny", "nz"],
    (".xyzi", 4): ["intensity"],
    (".pts", 4): ["intensity"],
    (".pts", 7): ["intensity", "red", "green", "blue"],
    (".pts", 10): ["intensity", "red", "green", "blue", "nx", "ny", "nz"],
}
_DECIMAL_COMMA = re.compile(r"[+-]?(0,\d+|\d+,(\d\d?|\d{4,}))")
_COLMAP_HEADER = "POINT3D_ID, X, Y, Z, R, G, B, ERROR"
_COLMAP_NAMES = ["point3d_id", "x", "y", "z", "red", "green", "blue", "error"]


@dataclass(frozen=True)
class Layout:
    delimiter: Delimiter
    width: int
    has_tail: bool  # whether rows go on beyond `width`, as COLMAP's tracks do
    decimal_mark: str
    required: list[int]  # the columns of x, y, z and any label
    fields: dict[int, str]  # further columns to read, with their names
    gaps: list[int]  # the columns before z that were passed over because they are empty
    first_line: int  # the index of the first row, which may be one without coordinates
    header_line: str | None
    units: Units
    fourth: np.ndarray | None  # the top of the next column, if nothing names x, y and z

    @property
    def wanted(self) -> list[int]:
        return [*self.required, *self.fields]


def find_layout(
    preamble: list[str], sample: list[str], file_name: str, options: ReadOptions
) -> Layout:
    """`sample` starts with the first line that has numbers, and `preamble` is all above it."""
    is_colmap = any(_COLMAP_HEADER in line for line in preamble)
    shape, rows = _measure(preamble, sample, is_colmap)
    header: Header | None
    if is_colmap:
        header = Header(len(preamble) - 1, _COLMAP_NAMES)
    else:
        header = _choose_header(preamble, rows, shape, options)

    names = [""] * shape.width
    header_line = None
    if header:
        names = header.names
        if header.line < len(preamble):
            header_line = preamble[header.line]
        else:  # a header of column numbers, which looked like the first row
            rows = rows[1:]
    if options.naming:
        names = rename(names, options.naming)

    axes = find_axes(names)
    fourth = None
    gaps = []
    if axes is None:
        axes, fourth = _unnamed_axes(rows, shape, has_index=bool(header))
        gaps = _gaps(rows, axes)
        suffix = PurePath(file_name).suffix.lower()
        implied_names = _IMPLIED.get((suffix, shape.filled))
        is_plain_table = axes == [0, 1, 2] and options.label_column is None
        if implied_names and is_plain_table:
            names = [*AXES, *implied_names]

    required = list(axes)
    if options.label_column is not None:
        label = _label_index(options.label_column, names, shape.filled)
        if label in axes:
            raise UserError(f"has a coordinate in label column {options.label_column!r}")
        required.append(label)
    if options.verbatim:
        unnamed = [""] * (shape.width - len(names))
        names = number_unnamed(names + unnamed)
    fields = {}
    if options.attributes:
        fields = _numeric_fields(names, rows, required)

    return Layout(
        delimiter=shape.delimiter,
        width=shape.width,
        has_tail=is_colmap,
        decimal_mark=_decimal_mark(rows, required, list(fields)),
        required=required,
        fields=fields,
        gaps=gaps,
        first_line=_first_line(preamble, header, shape, axes),
        header_line=header_line,
        units=text_header.find_units(preamble, header, shape, axes),
        fourth=fourth,
    )


def _choose_header(
    preamble: list[str], rows: list[list[str]], shape: Shape, options: ReadOptions
) -> Header | None:
    header = text_header.find_header(preamble, shape, text_header.has_axes)
    if header:
        return header
    if shape.delimiter == ",":
        dialect.check_commas_have_one_role(rows)
    header = text_header.numbered_header(rows, len(preamble))
    if header:
        return header
    if options.naming:  # any names will do, but not a line of units below them
        return text_header.find_header(preamble, shape, text_header.has_three_names)
    text_header.check_nothing_contradicts(preamble, shape)
    return None


def _cells(rows: list[list[str]], column: int) -> list[str]:
    return [row[column] for row in rows]


def _gaps(rows: list[list[str]], axes: list[int]) -> list[int]:
    """The empty columns before z."""
    gaps = []
    for column in range(axes[2]):
        if column not in axes and not any(_cells(rows, column)):
            gaps.append(column)
    return gaps


def _numeric_fields(names: list[str], rows: list[list[str]], required: list[int]) -> dict[int, str]:
    """The names of the further columns that hold numbers, by their index."""
    fields = {}
    for column, name in enumerate(names):
        if name and column not in required and _is_numeric(_cells(rows, column)):
            fields[column] = name
    return fields


def _measure(
    preamble: list[str], sample: list[str], is_colmap: bool
) -> tuple[Shape, list[list[str]]]:
    """The shape of the table, and the cells of those rows of the sample that have it."""
    lines = []
    for line in sample:
        if not dialect.is_blank(line) and not dialect.is_comment(line):
            lines.append(line)
    first_line = lines[0]
    delimiter = dialect.find_delimiter(first_line)
    rows = [dialect.split(line, delimiter) for line in lines]
    could_be_tabs = delimiter is None and "\t" in first_line
    if could_be_tabs and _tabs_keep_cells(preamble, lines, rows):
        delimiter = "\t"
        rows = [dialect.split(line, delimiter) for line in lines]
    if is_colmap:
        colmap_width = len(_COLMAP_NAMES)
        rows = [row[:colmap_width] for row in rows]
        require(len(rows[0]) == colmap_width, "is damaged: its first row lacks values")

    lengths = map(len, rows)
    widths = Counter(length for length in lengths if length > 1)
    width, _ = widths.most_common(1)[0]
    if not 3 <= width <= MAX_COLUMNS:
        number = len(preamble) + 1
        text = first_line.strip()
        raise UserError(
            f"line {number} ({text:.60}) has {width:,} values, but a point needs x, y and z, "
            f"and the limit is {MAX_COLUMNS:,}. Is it transposed?"
        )
    rows = [row for row in rows if len(row) == width]

    # A delimiter at the end of every row adds an empty column that nobody would count.
    filled = width
    while filled > 3 and not any(_cells(rows, filled - 1)):
        filled -= 1
    has_row_names = _could_have_row_names(first_line, rows)
    return Shape(delimiter, width, filled, has_row_names), rows


def _could_have_row_names(first_line: str, rows: list[list[str]]) -> bool:
    """R's row names count from 1, are words, or are quoted where the values are not."""
    first_cells = _cells(rows, 0)
    row_numbers = [str(number) for number, _ in enumerate(rows, start=1)]
    if first_cells == row_numbers:
        return True
    if all(cell and not dialect.is_number(cell) for cell in first_cells):
        return True
    second_cell = rows[0][1]
    is_second_quoted = f'"{second_cell}"' in first_line[1:]
    return first_line.startswith('"') and not is_second_quoted


def _tabs_keep_cells(preamble: list[str], lines: list[str], rows: list[list[str]]) -> bool:
    """Whether each tab ends a cell, even an empty one, as opposed to lining the columns up.

    `rows` are the `lines` split at every run of spaces and tabs.
    """
    widths_by_tabs = {len(dialect.split(line, "\t")) for line in lines}
    if len(widths_by_tabs) > 1:
        return False
    (width,) = widths_by_tabs
    if width < 3:
        return False
    widths_by_spaces = {len(row) for row in rows}
    if len(widths_by_spaces) > 1:
        return True
    has_empty_cells = len(rows[0]) < width
    tab_counts = {line.count("\t") for line in preamble}
    has_header_as_wide = width - 1 in tab_counts
    return has_empty_cells and has_header_as_wide


def _unnamed_axes(
    rows: list[list[str]], shape: Shape, has_index: bool
) -> tuple[list[int], np.ndarray | None]:
    """The first three columns of numbers, and the top of a fourth if one follows."""
    start = 1 if has_index else 0
    while start < shape.width:
        cells = _cells(rows, start)
        if any(map(dialect.is_number, cells)):
            break
        start += 1  # a spreadsheet's empty margin, or the points' names
    has_three_left = start + 3 <= shape.width
    if not has_three_left or " " in rows[0][start]:
        start = 0
    used_columns = []
    for column in range(start, shape.filled):
        if any(_cells(rows, column)):
            used_columns.append(column)
    if len(used_columns) < 3:
        return [start, start + 1, start + 2], None
    axes = used_columns[:3]
    if len(used_columns) == 3:
        return axes, None

    fourth = []
    for cell in _cells(rows, used_columns[3]):
        with suppress(ValueError):
            fourth.append(dialect.parse_number(cell.replace(",", ".")))
    is_margin_used = any(any(row[:start]) for row in rows)
    has_point_names = is_margin_used and not has_index
    if has_point_names and np.isfinite(fourth).any():
        raise UserError(f"is ambiguous: more than three numbers follow a name in a row. {REMEDY}")
    return axes, np.array(fourth)


def _decimal_mark(rows: list[list[str]], required: list[int], fields: list[int]) -> str:
    values = []
    for row in rows:
        values += [row[column] for column in required]
    if any("." in value or "," in value for value in values):
        return dialect.find_decimal_mark(values)
    # Whole coordinates say nothing, but a field's 0,5 or 12,25 does.
    for column in fields:
        for cell in _cells(rows, column):
            if _DECIMAL_COMMA.fullmatch(cell):
                return ","
    return "."


def _is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column has more numbers than words. One that is empty so far may have either."""
    values = [cell for cell in cells if not dialect.is_missing(cell)]
    number_count = sum(map(dialect.is_number, values))
    return number_count >= len(values) / 2


def _first_line(preamble: list[str], header: Header | None, shape: Shape, axes: list[int]) -> int:
    """The index of the first row. Rows without coordinates look like titles, but they count."""
    first = len(preamble)
    if header and header.line == first:
        return first + 1
    below_header = header.line + 1 if header else 0
    for index in reversed(range(below_header, len(preamble))):
        line = preamble[index]
        if not line.strip(" \n") or dialect.is_comment(line):
            continue
        if _is_incomplete_row(line, shape, axes, has_header=bool(header)):
            first = index
        elif not header:
            # Below a title, an empty row only sets the table off.
            while first < len(preamble) and dialect.is_blank(preamble[first]):
                first += 1
            break
    return first


def _is_incomplete_row(line: str, shape: Shape, axes: list[int], has_header: bool) -> bool:
    """Whether a line above the first row of numbers is a row too, with coordinates missing."""
    # A lone number counts the points. If the first column is no axis, "7,,," is point 7.
    if 0 in axes and dialect.point_count(line) is not None:
        return False
    delimiter = shape.delimiter
    if delimiter is None and "\t" in line:
        delimiter = "\t"
    cells = dialect.split(line, delimiter)
    if len(cells) != shape.width:
        return False
    values = [cells[column] for column in axes]
    if has_header and any(map(dialect.is_number, values)):
        return True
    present = [value for value in values if not dialect.is_missing(value)]
    return all(map(dialect.is_number, present))


def _label_index(column: int | str, names: list[str], width: int) -> int:
    """`width` leaves out empty columns at the end, which nobody would count."""
    if isinstance(column, int):
        if not -width <= column < width:
            raise UserError(f"has no label column {column}: it has {width} columns")
        return column % width
    names = [bare(name) for name in names]
    wanted = bare(column)
    if not any(names):
        raise UserError(f"has no header that names a label column {column!r}. Give an index.")
    if names.count(wanted) != 1:
        raise UserError(f"needs one label column {column!r}, but has {names}")
    return names.index(wanted)
