"""Reads a table's column as regression targets, and checks that a column of classes is none."""

import math
import re
from collections.abc import Sequence

from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import BRACKETS
from point2vec.utils.errors import UserError

_MEASUREMENT = re.compile(
    r"[-+\u2212]?(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)? ?(?P<unit>[^\W\d]{1,3}\d?|%)?", re.I
)
_WHOLE = re.compile(r"-?\d+([.,]0+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FEW = 10  # numbers, which may be grades as well as measurements


def as_numbers(cells: Sequence[tuple[int, str]], name: str) -> list[float]:
    """Parse the column `name`. Each cell comes with its line number."""
    decimal_mark = _decimal_mark([cell for _, cell in cells], name)
    numbers = []
    for line, cell in cells:
        try:
            number = dialect.parse_number(cell, decimal_mark)
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UserError(
                f"line {line}: its {name} is {cell!r:.40}. Write a number without a unit, and with "
                "one decimal mark throughout."
            )
        numbers.append(number)
    return numbers


def _decimal_mark(cells: list[str], name: str) -> str:
    """One decimal mark holds for the whole column."""
    for cell in cells:
        if cell.rfind(".") > cell.rfind(","):
            return "."
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(_THOUSANDS.fullmatch(cell) for cell in with_comma):
        raise UserError(
            f"its {name} has numbers such as {with_comma[0]}, whose comma may be a decimal mark or "
            "may group thousands. Save them without grouping, and with a point."
        )
    return ","


def require_classes(cells: Sequence[str], title: str, is_titled_as_classes: bool) -> None:
    """Refuse measurements, and cells with several labels each."""
    names = set(cells)
    for name in sorted(names):
        if _is_several_labels(name, names):
            raise UserError(
                f"the class {name!r:.60} seems to be several labels, and a cloud can have only "
                "one. Give each kind of label a column and a model of its own, or join them with _."
            )
    if _are_measurements(names, len(cells), title, is_titled_as_classes):
        raise UserError(
            f"its column of classes has {len(names):,} different numbers, such as {min(names)}, "
            "and seems to hold measurements. To predict them, give its header as --target (in "
            "`fit`, --data.target). If they are classes, write them as c1, c2 and so on."
        )


def _is_several_labels(name: str, names: set[str]) -> bool:
    """`a;b` always is. `a/b` is only if `a` or `b` is a class too."""
    if re.search("[;|]", name):
        return True
    pieces = [piece.strip() for piece in re.split("[,+/&]", name)]
    return len(pieces) > 1 and not names.isdisjoint(pieces)


def _are_measurements(
    names: set[str], row_count: int, title: str, is_titled_as_classes: bool
) -> bool:
    numeric_count = 0
    has_fractions = False
    for name in names:
        match = _MEASUREMENT.fullmatch(name)
        if match is None:
            continue
        numeric_count += 1
        if not match["unit"] and not _WHOLE.fullmatch(name):
            has_fractions = True
    if numeric_count < 0.9 * len(names):
        return False

    hardly_repeat = len(names) > row_count / 2
    are_many = len(names) > _FEW
    if has_fractions and hardly_repeat:
        return True
    if _are_class_numbers(names):
        return False
    if are_many and hardly_repeat:
        return True
    if is_titled_as_classes:
        return False
    title_has_unit = BRACKETS.search(title) is not None
    return has_fractions or are_many or title_has_unit


def _are_class_numbers(names: set[str]) -> bool:
    """Whether the names are whole numbers that count from 0 or 1."""
    numbers = []
    for name in names:
        if not _WHOLE.fullmatch(name):
            return False
        digits = re.split("[.,]", name)[0]
        numbers.append(int(digits))
    return min(numbers) <= 1 and max(numbers) <= len(names)
