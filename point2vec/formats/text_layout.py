"""Works out, from the top of a text file, where its header is and how its rows are to be read."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import bare
from point2vec.formats.base import AXES, MAX_COLUMNS, ReadOptions, Units
from point2vec.formats.columns import (
    REMEDY,
    candidates,
    find_axes,
    hinted_axis,
    named_units,
    rename,
    words,
)
from point2vec.formats.text_dialect import Delimiter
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
_COLMAP_NAMES = ["point3d_id", "x", "y", "z", "red", "green", "blue", "error"]
_LEAD_IN = re.compile(r"^ *(#+|//|%+) *(\w+: )?")  # as in "//X" and "# columns: x"
_WORD = re.compile(r"[^\s,;|\"'(\[]+(?: ?(?:\([^()]*\)|\[[^\[\]]*\]))?")  # with any unit
# "the x y z of points" and "x right y up z back" may happen to have a word for each column.
_PROSE = re.compile(
    r"\w (is|are|of|the|and|with|for|from|to|by) \w|\b[xy]\W{1,3}(right|left|down|forward|back)",
    re.IGNORECASE,
)
_COLUMN_WORDS = {"id", "index", "time", "timestamp", "range", "azimuth", "theta", "phi", "depth"}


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


class Header(NamedTuple):
    line: int  # its index among the lines above the rows
    names: list[str]  # one for each column; "" for none


class Shape(NamedTuple):
    """What the first rows show of a table."""

    delimiter: Delimiter
    width: int
    filled: int  # the width without empty columns at the end
    has_row_names: bool  # whether the first column could be those that R writes


def find_layout(preamble: list[str], sample: list[str], name: str, options: ReadOptions) -> Layout:
    """`sample` starts with the first line that has numbers, and `name` is the file's."""
    is_colmap = any("POINT3D_ID, X, Y, Z, R, G, B, ERROR" in line for line in preamble)
    shape, rows = _measure(preamble, sample, is_colmap)
    if is_colmap:
        header: Header | None = Header(len(preamble) - 1, _COLMAP_NAMES)
    elif not (header := _find_header(preamble, shape, lambda names: all(candidates(names)))):
        if shape.delimiter == ",":
            dialect.check_commas_have_one_role(rows)
        if header := _numbered_header(rows, len(preamble)):
            rows = rows[1:]
        elif options.naming:  # any names will do, but not a line of units below them
            header = _find_header(preamble, shape, lambda names: len({*names} - {""}) >= 3)
        else:
            _check_nothing_contradicts(preamble, shape)

    given = header.names if header else [""] * shape.width
    names = rename(given, options.naming) if options.naming else given
    axes, fourth, gaps = find_axes(names), None, []
    if axes is None:
        axes, fourth = _unnamed_axes(rows, shape, bool(header))
        gaps = [i for i in range(axes[2]) if i not in axes and not any(row[i] for row in rows)]
        implied = _IMPLIED.get((PurePath(name).suffix.lower(), shape.filled))
        if implied and axes == [0, 1, 2] and options.label_column is None:
            names = [*AXES, *implied]

    required = list(axes)
    if (label := options.label_column) is not None:
        required.append(_label_index(label, names, shape.filled))
        require(required[3] not in axes, f"has a coordinate in label column {label!r}")
    if options.verbatim:
        names = [*names, *[""] * (shape.width - len(names))]
        names = [name or f"column_{i}" for i, name in enumerate(names)]
    fields = {
        i: field
        for i, field in enumerate(names if options.attributes else [])
        if field and i not in required and _is_numeric([row[i] for row in rows])
    }
    return Layout(
        shape.delimiter,
        shape.width,
        is_colmap,
        _decimal_mark(rows, required, list(fields)),
        required,
        fields,
        gaps,
        _first_line(preamble, header, shape, axes),
        preamble[header.line] if header and header.line < len(preamble) else None,
        _units(preamble, header, shape, axes),
        fourth,
    )


def _units(preamble: list[str], header: Header | None, shape: Shape, axes: list[int]) -> Units:
    """They stand in the header's names, or in a line below them."""
    header = header or _find_header(preamble, shape, lambda names: _implies_order("", names, shape))
    if not header:
        return Units()
    below = [
        row
        for line in preamble[header.line + 1 :]
        for row in _readings(re.sub(r"[][()]", "", line), shape)[:1]
    ]
    rows = [row for row in below if row[axes[0]] == row[axes[1]]]
    return named_units([header.names[i] + "".join(f" ({r[i]})" for r in rows) for i in axes])


def _measure(
    preamble: list[str], sample: list[str], is_colmap: bool
) -> tuple[Shape, list[list[str]]]:
    """The shape of the table, and the cells of those rows of the sample that have it."""
    lines = [line for line in sample if not dialect.is_blank(line) and not dialect.is_comment(line)]
    delimiter = dialect.find_delimiter(lines[0])
    rows = [dialect.split(line, delimiter) for line in lines]
    if delimiter is None and "\t" in lines[0] and _tabs_keep_cells(preamble, lines, rows):
        delimiter, rows = "\t", [dialect.split(line, "\t") for line in lines]
    if is_colmap:
        rows = [row[: len(_COLMAP_NAMES)] for row in rows]
        require(len(rows[0]) == len(_COLMAP_NAMES), "is damaged: its first row lacks values")
    width = Counter(len(row) for row in rows if len(row) > 1).most_common(1)[0][0]
    require(
        3 <= width <= MAX_COLUMNS,
        f"line {len(preamble) + 1} ({lines[0].strip():.60}) has {width:,} values, but a point "
        f"needs x, y and z, and the limit is {MAX_COLUMNS:,}. Is it transposed?",
    )
    rows = [row for row in rows if len(row) == width]
    # A delimiter at the end of every row adds an empty column that nobody would count.
    filled = next((i for i in range(width, 3, -1) if any(row[i - 1] for row in rows)), 3)

    firsts = [row[0] for row in rows]
    is_count = firsts == [str(i + 1) for i in range(len(rows))]
    is_text = all(first and not dialect.is_number(first) for first in firsts)
    is_quoted_apart = lines[0].startswith('"') and f'"{rows[0][1]}"' not in lines[0][1:]
    return Shape(delimiter, width, filled, is_count or is_text or is_quoted_apart), rows


def _tabs_keep_cells(preamble: list[str], lines: list[str], rows: list[list[str]]) -> bool:
    """Whether each tab ends a cell, even an empty one, as opposed to lining the columns up."""
    widths = {len(dialect.split(line, "\t")) for line in lines}
    if len(widths) > 1 or min(widths) < 3:
        return False
    is_ragged = len(set(map(len, rows))) > 1
    return is_ragged or (
        len(rows[0]) < min(widths) and any(line.count("\t") + 1 in widths for line in preamble)
    )


def _numbered_header(rows: list[list[str]], line: int) -> Header | None:
    """Pandas saves unnamed columns as 0, 1, 2. Only its index in front shows that for certain."""
    cells = [cell for cell in rows[0] if cell]
    if len(rows) < 2 or len(cells) < 3 or cells != [str(i) for i in range(len(cells))]:
        return None
    if not rows[0][0] and rows[1][0].isdigit():
        return Header(line, [""] * len(rows[0]))
    require(
        any(row[1].lstrip("-").isdigit() for row in rows[1:]),
        f"is ambiguous: line {line + 1} could be a point, or a header of column numbers. "
        "Add a header that names x, y and z, or put it in this line's place.",
    )
    return None


def _unnamed_axes(
    rows: list[list[str]], shape: Shape, has_index: bool
) -> tuple[list[int], np.ndarray | None]:
    """The first three columns of numbers, and the top of a fourth if one follows."""
    start = int(has_index)
    while start < shape.width and not any(dialect.is_number(row[start]) for row in rows):
        start += 1  # a spreadsheet's empty margin, or the points' names
    if start + 3 > shape.width or any(row[start] and " " in row[start] for row in rows[:1]):
        start = 0
    used = [i for i in range(start, shape.filled) if any(row[i] for row in rows)]
    axes = used[:3] if len(used) >= 3 else [start, start + 1, start + 2]
    if len(used) <= 3:
        return axes, None
    fourth = []
    for row in rows:
        with suppress(ValueError):
            fourth.append(dialect.parse_number(row[used[3]].replace(",", ".")))
    if not has_index and any(any(row[:start]) for row in rows) and np.isfinite(fourth).any():
        raise UserError(f"is ambiguous: more than three numbers follow a name in a row. {REMEDY}")
    return axes, np.array(fourth)


def _decimal_mark(rows: list[list[str]], required: list[int], fields: list[int]) -> str:
    values = [row[i] for row in rows for i in required]
    if any("." in value or "," in value for value in values):
        return dialect.find_decimal_mark(values)
    # Whole coordinates say nothing, but a field's 0,5 or 12,25 does.
    return "," if any(_DECIMAL_COMMA.fullmatch(row[i]) for row in rows for i in fields) else "."


def _is_numeric(cells: Sequence[str]) -> bool:
    """Whether a column has more numbers than words. One that is empty so far may have either."""
    values = [cell for cell in cells if not dialect.is_missing(cell)]
    return sum(map(dialect.is_number, values)) >= len(values) / 2


def _first_line(preamble: list[str], header: Header | None, shape: Shape, axes: list[int]) -> int:
    """Rows without coordinates look like titles, but they count as rows."""
    first = len(preamble)
    if header and header.line == first:
        return first + 1
    for index in reversed(range(header.line + 1 if header else 0, len(preamble))):
        line = preamble[index]
        cells = dialect.split(line, shape.delimiter or ("\t" if "\t" in line else None))
        if not line.strip(" \n") or dialect.is_comment(line):
            continue
        values = [cells[i] for i in axes] if len(cells) == shape.width else ["a title"]
        is_row = all(dialect.is_missing(value) or dialect.is_number(value) for value in values)
        is_count = 0 in axes and dialect.point_count(line) is not None  # or else "7,,," is point 7
        if not is_count and (is_row or (header and any(map(dialect.is_number, values)))):
            first = index
        elif not header:
            # Below a title, an empty row only sets the table off.
            while first < len(preamble) and dialect.is_blank(preamble[first]):
                first += 1
            break
    return first


def names_axes(line: str) -> bool:
    return all(candidates(_WORD.findall(_LEAD_IN.sub("", line))))


def _find_header(
    preamble: list[str], shape: Shape, fits: Callable[[list[str]], bool]
) -> Header | None:
    """The last line that has a name for each column, and whose names fit."""
    for index, line in reversed(list(enumerate(preamble))):
        for names in filter(fits, _readings(line, shape)):
            return Header(index, names)
    return None


def _check_nothing_contradicts(preamble: list[str], shape: Shape) -> None:
    """Before the first three columns are taken, refuse a header that may say otherwise."""
    lines = [(number, line) for number, line in enumerate(preamble, 1) if re.search(r"\w", line)]
    for number, line in reversed(lines):
        listed = _WORD.findall(_LEAD_IN.sub("", line))
        if all(candidates(listed)) and not any(map(dialect.is_number, listed)):
            # Names with spaces outnumber the columns, and a comment need not list them all.
            axes = [found[0] for found in candidates(listed)]
            in_order = axes == (sorted(axes) if shape.filled == 3 else [0, 1, 2])
            require(
                in_order and (len(listed) > shape.filled or dialect.is_comment(line)),
                f"is ambiguous: line {number} ({line.strip():.60}) mentions x, y and z, but is no "
                f"header for rows of {shape.filled} values. {REMEDY}",
            )
            return
    texts = [number for number, line in lines if dialect.point_count(line) is None]
    for number, line in lines:
        for names in _readings(line, shape)[:1]:
            if dialect.is_comment(line) and number != texts[-1] and not _has_column_words(names):
                continue  # a comment further up
            require(
                not _is_header(line, names, shape) or _implies_order(line, names, shape),
                f"is ambiguous: line {number} ({line.strip():.60}) does not say which "
                f"columns are x, y and z. {REMEDY}",
            )


def _label_index(column: int | str, names: list[str], width: int) -> int:
    """`width` leaves out empty columns at the end, which nobody would count."""
    if isinstance(column, int):
        require(-width <= column < width, f"has no label column {column}: it has {width} columns")
        return column % width
    known = [bare(name) for name in names]
    require(any(known), f"has no header that names a label column {column!r}. Give an index.")
    require(known.count(bare(column)) == 1, f"needs one label column {column!r}, but has {known}")
    return known.index(bare(column))


def _readings(line: str, shape: Shape) -> list[list[str]]:
    """The ways to read a line as a name for each column. Its delimiter may be another."""
    if dialect.is_blank(line):
        return []
    text = re.split(r"\s# ", _LEAD_IN.sub("", line), maxsplit=1)[0]
    readings = []
    is_prose = _PROSE.search(line)
    by_marks = [dialect.split(text, mark, False) for mark in (shape.delimiter, "\t")]
    for cells in (*by_marks, _WORD.findall(text)):
        if is_prose and not any(" " in cell for cell in cells):  # "Number of Returns" is a name
            continue
        names = [cell.strip("'") for cell in cells]
        if len(names) == shape.width - 1 and shape.has_row_names and not dialect.is_comment(line):
            readings.append(["", *names])
        elif len(names) >= shape.filled and not any(names[shape.width :]):
            readings.append((names + [""] * shape.width)[: shape.width])
    # In a file with spaces between its values, "x (m)" is one name and not two.
    return [names for names in readings if not any(name and not bare(name) for name in names)]


def _is_header(line: str, names: list[str], shape: Shape) -> bool:
    """Whether a line is more likely a header than a title that happens to have as many words."""
    text = _LEAD_IN.sub("", line).strip()
    if sum(bool(name) and not dialect.is_number(name) for name in names) < 3:
        return False
    if dialect.is_comment(line) and any(map(dialect.is_number, names)):
        return False
    if len(dialect.split(text, shape.delimiter, False)) >= 3 and (
        shape.delimiter or (shape.filled > 3 and not dialect.is_comment(line))
    ):
        return not dialect.is_comment(line) or not any(name.count(" ") > 1 for name in names)
    is_technical = "\t" in text or '"' in text or sum("_" in name for name in names) > 1
    return is_technical or _has_column_words(names)


def _has_column_words(names: list[str]) -> bool:
    """A title may have one such word. Names such as "xc yc zc" differ only in their axis."""
    known = [name for name in names if hinted_axis(name) or _COLUMN_WORDS & set(words(name))]
    stems = Counter(re.sub("[xyz]", "?", name) for name in set(map(bare, names)))
    return len(known) > 1 or max(stems.values()) >= 3


def _implies_order(line: str, names: list[str], shape: Shape) -> bool:
    """Whether names such as "V1 V2 V3" or "xc yc zc" leave the first three columns in order."""
    first = [bare(name) for name in names[:3]]
    hints = [hinted_axis(name) for name in names]
    if all(hint == axis or name.startswith(axis) or name.endswith(axis)
           for name, hint, axis in zip(first, hints, AXES, strict=False)):  # fmt: skip
        return True
    if hints[:2] == ["x", "y"] and not any(hints[2:]):
        return shape.filled == 3 or dialect.is_comment(line)
    # A count or an alphabet says as much as no header does.
    return first == ["a", "b", "c"] or len({re.sub(r"\d", "", name) for name in first}) == 1
