"""Tells the header of a text table from the titles and comments around it."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import bare
from point2vec.formats.base import AXES, Units
from point2vec.formats.columns import REMEDY, candidates, hinted_axis, named_units, words
from point2vec.formats.text_dialect import Delimiter
from point2vec.utils.errors import UserError, require

_LEAD_IN = re.compile(r"^ *(#+|//|%+) *(\w+: )?")  # as in "//X" and "# columns: x"
_WORD = re.compile(r"[^\s,;|\"'(\[]+(?: ?(?:\([^()]*\)|\[[^\[\]]*\]))?")  # with any unit
# "the x y z of points" and "x right y up z back" may happen to have a word for each column.
_PROSE = re.compile(
    r"\w (is|are|of|the|and|with|for|from|to|by) \w|\b[xy]\W{1,3}(right|left|down|forward|back)",
    re.IGNORECASE,
)
_COLUMN_WORDS = {"id", "index", "time", "timestamp", "range", "azimuth", "theta", "phi", "depth"}


class Header(NamedTuple):
    line: int  # its index among the lines above the rows
    names: list[str]  # one for each column; "" for none


class Shape(NamedTuple):
    """What the first rows show of a table."""

    delimiter: Delimiter
    width: int
    filled: int  # the width without empty columns at the end
    has_row_names: bool  # whether the first column could be the row names that R writes


def names_axes(line: str) -> bool:
    """Whether a line has a word for each of x, y and z."""
    return has_axes(_listed_words(line))


def has_axes(names: list[str]) -> bool:
    return all(candidates(names))


def has_three_names(names: list[str]) -> bool:
    """Whether at least three names differ, as they do not in a line of units."""
    distinct = set(names) - {""}
    return len(distinct) >= 3


def _listed_words(line: str) -> list[str]:
    text = _LEAD_IN.sub("", line)
    return _WORD.findall(text)


def find_header(
    preamble: list[str], shape: Shape, fits: Callable[[list[str]], bool]
) -> Header | None:
    """The last line that has a name for each column, and whose names fit."""
    for index in reversed(range(len(preamble))):
        for names in _readings(preamble[index], shape):
            if fits(names):
                return Header(index, names)
    return None


def numbered_header(rows: list[list[str]], line: int) -> Header | None:
    """Pandas saves unnamed columns as 0, 1, 2. Only its index in front shows that for certain."""
    first_row, *later_rows = rows
    cells = [cell for cell in first_row if cell]
    column_numbers = [str(number) for number in range(len(cells))]
    if not later_rows or len(cells) < 3 or cells != column_numbers:
        return None
    corner_cell = first_row[0]
    cell_below = later_rows[0][0]
    has_index = not corner_cell and cell_below.isdigit()
    if has_index:
        return Header(line, [""] * len(first_row))
    # If later points have whole coordinates too, then 0 1 2 is a point like them.
    second_column = [row[1] for row in later_rows]
    has_whole_values = any(cell.lstrip("-").isdigit() for cell in second_column)
    require(
        has_whole_values,
        f"is ambiguous: line {line + 1} could be a point, or a header of column numbers. "
        "Add a header that names x, y and z, or put it in this line's place.",
    )
    return None


def find_units(preamble: list[str], header: Header | None, shape: Shape, axes: list[int]) -> Units:
    """The units of x, y and z, which stand in the header's names or in a line below them."""
    if header is None:
        header = find_header(preamble, shape, lambda names: _implies_order("", names, shape))
    if header is None:
        return Units()
    names = [header.names[column] for column in axes]
    for line in preamble[header.line + 1 :]:
        without_brackets = re.sub(r"[][()]", "", line)
        readings = _readings(without_brackets, shape)
        if not readings:
            continue
        units = [readings[0][column] for column in axes]
        if units[0] == units[1]:  # x and y have the same unit
            for position, unit in enumerate(units):
                names[position] += f" ({unit})"
    return named_units(names)


def check_nothing_contradicts(preamble: list[str], shape: Shape) -> None:
    """Before the first three columns are taken, refuse a header that may say otherwise."""
    lines = {}
    for number, line in enumerate(preamble, start=1):
        if re.search(r"\w", line):
            lines[number] = line

    for number, line in reversed(lines.items()):
        names = _listed_words(line)
        has_numbers = any(map(dialect.is_number, names))
        if has_axes(names) and not has_numbers:
            require(
                _agrees_with_first_columns(line, names, shape),
                f"is ambiguous: line {number} ({line.strip():.60}) mentions x, y and z, but is no "
                f"header for rows of {shape.filled} values. {REMEDY}",
            )
            return

    last_text_number = 0
    for number, line in lines.items():
        if dialect.point_count(line) is None:
            last_text_number = number
    for number, line in lines.items():
        readings = _readings(line, shape)
        if not readings:
            continue
        names = readings[0]
        is_earlier_comment = dialect.is_comment(line) and number != last_text_number
        if is_earlier_comment and not _has_column_words(names):
            continue
        if _is_header(line, names, shape) and not _implies_order(line, names, shape):
            raise UserError(
                f"is ambiguous: line {number} ({line.strip():.60}) does not say which "
                f"columns are x, y and z. {REMEDY}"
            )


def _agrees_with_first_columns(line: str, names: list[str], shape: Shape) -> bool:
    """Whether a line that mentions x, y and z allows them to be the first three columns."""
    positions = [columns[0] for columns in candidates(names)]
    expected = [0, 1, 2]
    if shape.filled == 3:  # then any positions in this order will do
        expected = sorted(positions)
    if positions != expected:
        return False
    # Names with spaces outnumber the columns, and a comment need not list them all.
    return len(names) > shape.filled or dialect.is_comment(line)


def _readings(line: str, shape: Shape) -> list[list[str]]:
    """The ways to read a line as a name for each column. Its delimiter may not be the rows'."""
    if dialect.is_blank(line):
        return []
    text = _LEAD_IN.sub("", line)
    text = re.split(r"\s# ", text, maxsplit=1)[0]
    by_delimiter = dialect.split(text, shape.delimiter, comments=False)
    by_tabs = dialect.split(text, "\t", comments=False)
    by_words = _WORD.findall(text)
    is_prose = _PROSE.search(line)
    readings = []
    for cells in (by_delimiter, by_tabs, by_words):
        if is_prose and not any(" " in cell for cell in cells):  # "Number of Returns" is a name
            continue
        names = _name_for_each_column(line, cells, shape)
        if names is None:
            continue
        # In a file with spaces between its values, "x (m)" is one name and not two.
        has_lone_unit = any(name and not bare(name) for name in names)
        if not has_lone_unit:
            readings.append(names)
    return readings


def _name_for_each_column(line: str, cells: list[str], shape: Shape) -> list[str] | None:
    """A line's cells as `shape.width` names, or None if they are too few or too many."""
    names = [cell.strip("'") for cell in cells]
    missing = shape.width - len(names)
    if missing == 1 and shape.has_row_names and not dialect.is_comment(line):
        return ["", *names]
    surplus_names = names[shape.width :]
    if len(names) < shape.filled or any(surplus_names):
        return None
    return names[: shape.width] + [""] * missing


def _is_header(line: str, names: list[str], shape: Shape) -> bool:
    """Whether a line is more likely a header than a title that happens to have as many words."""
    word_names = [name for name in names if name and not dialect.is_number(name)]
    if len(word_names) < 3:
        return False
    is_comment = dialect.is_comment(line)
    if is_comment and any(map(dialect.is_number, names)):
        return False

    text = _LEAD_IN.sub("", line).strip()
    cells = dialect.split(text, shape.delimiter, comments=False)
    if len(cells) >= 3:
        if not is_comment and (shape.delimiter or shape.filled > 3):
            return True
        if is_comment and shape.delimiter:
            has_phrases = any(name.count(" ") > 1 for name in names)
            return not has_phrases
    names_with_underscores = sum("_" in name for name in names)
    is_technical = "\t" in text or '"' in text or names_with_underscores > 1
    return is_technical or _has_column_words(names)


def _has_column_words(names: list[str]) -> bool:
    """Whether several names are typical of columns. A title may have one such word."""
    typical_count = 0
    for name in names:
        if hinted_axis(name) or _COLUMN_WORDS.intersection(words(name)):
            typical_count += 1
    if typical_count > 1:
        return True
    # Names such as "xc yc zc" differ only in their axis.
    distinct = {bare(name) for name in names}
    stems: Counter[str] = Counter()
    for name in distinct:
        stem = re.sub("[xyz]", "?", name)
        stems[stem] += 1
    return max(stems.values()) >= 3


def _implies_order(line: str, names: list[str], shape: Shape) -> bool:
    """Whether names such as "V1 V2 V3" or "xc yc zc" leave the first three columns in order."""
    if all(map(_suggests_axis, names, AXES)):
        return True
    hints = [hinted_axis(name) for name in names]
    starts_with_x_y = hints[:2] == ["x", "y"]
    has_later_hints = any(hints[2:])
    if starts_with_x_y and not has_later_hints:
        return shape.filled == 3 or dialect.is_comment(line)
    # A count or an alphabet says as much as no header does.
    first_three = [bare(name) for name in names[:3]]
    if first_three == ["a", "b", "c"]:
        return True
    stems = {re.sub(r"\d", "", name) for name in first_three}
    return len(stems) == 1


def _suggests_axis(name: str, axis: str) -> bool:
    if hinted_axis(name) == axis:
        return True
    plain = bare(name)
    return plain.startswith(axis) or plain.endswith(axis)
