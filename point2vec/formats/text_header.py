"""Finds the header of a text file among the titles and comments above its rows."""

import re
from collections import Counter
from dataclasses import dataclass

from point2vec.errors import UserError, require
from point2vec.formats.axes import AXES, REMEDY, bare, candidates, hinted_axis, words
from point2vec.formats.spelling import is_number
from point2vec.formats.text_dialect import Delimiter, is_blank, is_comment, point_count, split

_LEAD_IN = re.compile(r"^ *(#+|//|%+) *(\w+: )?")  # as in "//X" and "# columns: x"
_WORD = re.compile(r"[^\s,;|\"'(\[]+(?: ?(?:\([^()]*\)|\[[^\[\]]*\]))?")  # with any unit
# A sentence may mention the axes, and happen to have a word for each column.
_SENTENCE = re.compile(r"\w (is|are|of|the|and|with|for|from|to|by) \w", re.IGNORECASE)
_DIRECTION = re.compile(r"\b[xyz]\W{1,3}(right|left|up|down|forward|back)", re.IGNORECASE)
_DETAIL = re.compile(r"\w: |\d[-/:]\d\d")  # as in "Site: Bridge, Berlin" and "Date,2024-03-01"
_COLUMN_WORDS = {"id", "index", "time", "timestamp", "range", "azimuth", "theta", "phi", "depth"}


@dataclass(frozen=True)
class Header:
    line: int  # its index among the lines above the rows
    names: list[str]  # one for each column; "" for none


@dataclass(frozen=True)
class Shape:
    """What the first rows show of a table."""

    delimiter: Delimiter
    width: int
    filled: int  # the width without empty columns at the end
    has_row_names: bool  # whether the first column could be those that R writes


def names_axes(line: str) -> bool:
    return all(candidates(_WORD.findall(_LEAD_IN.sub("", line))))


def find_header(preamble: list[str], shape: Shape) -> Header | None:
    """The last line that has a name for each column, with x, y and z among them."""
    for index, line in reversed(list(enumerate(preamble))):
        for names in _readings(line, shape):
            if all(candidates(names)):
                return Header(index, names)
    return None


def find_any_header(preamble: list[str], shape: Shape) -> Header | None:
    """The line that has a name for each column, whatever they say. Units may follow it."""
    headers = [
        Header(index, names)
        for index, line in enumerate(preamble)
        for names in _readings(line, shape)[:1]
        if len(set(filter(None, names))) >= 3
    ]
    return headers[-1] if headers else None


def check_nothing_contradicts(preamble: list[str], shape: Shape) -> None:
    """Before the first three columns are taken, refuse a header that may say otherwise."""
    lines = [(number, line) for number, line in enumerate(preamble, 1) if re.search(r"\w", line)]
    for number, line in reversed(lines):
        listed = _WORD.findall(_LEAD_IN.sub("", line))
        if all(candidates(listed)) and not any(map(is_number, listed)) and not _is_legend(line):
            # Names with spaces outnumber the columns, and a comment need not list them all.
            axes = [found[0] for found in candidates(listed)]
            in_order = axes == (sorted(axes) if shape.filled == 3 else [0, 1, 2])
            require(
                in_order and (len(listed) > shape.filled or is_comment(line)),
                f"is ambiguous: line {number} names {len(listed)} columns, but the rows have "
                f"{shape.filled}. {REMEDY}",
            )
            return
    texts = [number for number, line in lines if point_count(line) is None]
    for number, line in lines:
        for names in _readings(line, shape)[:1]:
            if is_comment(line) and number != texts[-1] and not _has_column_words(names):
                continue  # a comment further up
            if _is_header(line, names, shape) and not _implies_order(line, names, shape):
                raise UserError(
                    f"is ambiguous: line {number} ({line.strip():.60}) does not say which "
                    f"columns are x, y and z. {REMEDY}"
                )


def label_index(column: int | str, names: list[str], width: int) -> int:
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
    if is_blank(line) or _is_legend(line):
        return []
    text = re.split(r"\s# ", _LEAD_IN.sub("", line), maxsplit=1)[0]
    by_words = _WORD.findall(text)
    readings = []
    is_prose = _SENTENCE.search(line)
    for cells in (split(text, shape.delimiter, False), split(text, "\t", False), by_words):
        if is_prose and not any(" " in cell for cell in cells):  # "Number of Returns" is a name
            continue
        names = [cell.strip("'") for cell in cells]
        if len(names) == shape.width - 1 and shape.has_row_names and not is_comment(line):
            readings.append(["", *names])
        elif len(names) >= shape.filled and not any(names[shape.width :]):
            readings.append((names + [""] * shape.width)[: shape.width])
    # In a file with spaces between its values, "x (m)" is one name and not two.
    return [names for names in readings if not any(name and not bare(name) for name in names)]


def _is_legend(line: str) -> bool:
    """Whether a line says where the axes point, as in "x right, y up, z forward"."""
    return len(_DIRECTION.findall(line)) > 1


def _is_header(line: str, names: list[str], shape: Shape) -> bool:
    """Whether a line is more likely a header than a title that happens to have as many words."""
    text = _LEAD_IN.sub("", line).strip()
    if sum(bool(name) and not is_number(name) for name in names) < 3 or _DETAIL.search(text):
        return False
    if is_comment(line) and any(map(is_number, names)):
        return False
    if len(split(text, shape.delimiter, False)) >= 3 and (
        shape.delimiter or (shape.filled > 3 and not is_comment(line))
    ):
        return not is_comment(line) or not any(name.count(" ") > 1 for name in names)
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
        return shape.filled == 3 or is_comment(line)
    # A count or an alphabet says as much as no header does.
    return first == ["a", "b", "c"] or len({re.sub(r"\d", "", name) for name in first}) == 1
