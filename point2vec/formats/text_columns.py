"""Which columns of a text file hold the coordinates and the labels."""

import re

from point2vec.errors import UserError, require
from point2vec.formats.arrays import AXES
from point2vec.formats.text_dialect import Delimiter, is_filler, point_count, split

_SYNONYMS = {
    "easting": "x",
    "northing": "y",
    "elevation": "z",
    "points:0": "x",  # ParaView
    "points:1": "y",
    "points:2": "z",
}
_LEAD_IN = re.compile(r"^ *(#+|//|%+) *(\w+: )?")  # as in "//X" and "# columns: x"
_UNIT = re.compile(r" ?(\([^()]*\)|\[[^\[\]]*\])")  # as in "x (m)"


def find_names(preamble: list[str], delimiter: Delimiter, width: int) -> list[str] | None:
    """The column names among the lines above the rows, which may also be titles and comments."""
    for number, line in reversed(list(enumerate(preamble, start=1))):
        text = _UNIT.sub("", _LEAD_IN.sub("", line.lower()))
        words = re.findall(r"[^\s,;\"']+", text)
        for names in (split(text, delimiter), split(text, "\t"), words):
            if len(names) >= width and not any(names[width:]) and _has_axes(names):
                return names[:width]
        if _has_axes(words):
            # Names with spaces outnumber the columns, and a comment need not list them all.
            trusted = len(words) > width or is_filler(line)
            axes = [word for word in _canonical(words) if width > 3 or word in AXES]
            require(
                trusted and tuple(axes[:3]) == AXES,
                f"line {number} names {len(words)} columns, but the rows have {width}",
            )
            return None
    _check_no_other_header(preamble, delimiter, width)
    return None


def axis_columns(names: list[str] | None) -> list[int]:
    if names is None:
        return [0, 1, 2]
    names = _canonical(names)
    require(
        all(names.count(axis) == 1 for axis in AXES),
        "is ambiguous: its header names x, y or z more than once",
    )
    return [names.index(axis) for axis in AXES]


def label_index(column: int | str, names: list[str] | None, width: int) -> int:
    if isinstance(column, int):
        require(-width <= column < width, f"has no label column {column}: it has {width} columns")
        index = column % width
    elif names is None:
        raise UserError(f"has no header that names a label column {column!r}. Give an index.")
    else:
        name = _UNIT.sub("", column.lower())
        require(names.count(name) == 1, f"needs one label column {column!r}, but has {names}")
        index = names.index(name)
    require(index not in axis_columns(names), f"has a coordinate in label column {column!r}")
    return index


def _check_no_other_header(preamble: list[str], delimiter: Delimiter, width: int) -> None:
    """Refuse a header without x, y and z, unless it leaves no doubt about the columns."""
    for number, line in enumerate(preamble, start=1):
        if is_filler(line) or point_count(line) is not None:
            continue
        names = _canonical(split(_UNIT.sub("", line.lower()), delimiter))
        is_header = len(names) == width and any(names[1:])
        in_order = all(name not in AXES or AXES.index(name) == i for i, name in enumerate(names))
        require(
            not is_header or (width == 3 and in_order),
            f"is ambiguous: line {number} ({line.strip():.60}) does not say which columns are "
            "x, y and z. Name them so, or start the line with # if they are the first three.",
        )


def _canonical(names: list[str]) -> list[str]:
    """Replace a synonym by its axis, unless another column has that name already."""
    return [name if _SYNONYMS.get(name) in names else _SYNONYMS.get(name, name) for name in names]


def _has_axes(names: list[str]) -> bool:
    return set(AXES) <= set(_canonical(names))
