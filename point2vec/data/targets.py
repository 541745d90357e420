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
_WHOLE = re.compile(r"[-+]?\d+([.,]0+)?")
_THOUSANDS = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
# Rows of nines, and the ends of the ranges of 16-bit and 32-bit integers.
_NO_DATA = re.compile(
    r"([-\u2212]9{2,}|9{3,}|[-\u2212]?(3276[78]|214748364[78])|65535)([.,](0+|9+|25))?"
)
_HUGE = 1e30  # as are the ends of float32's range
_FEW = 10  # numbers, which may be grades as well as measurements


def as_numbers(cells: Sequence[tuple[int, str]], name: str, expects_commas: bool) -> list[float]:
    """Parse the column `name`. Each cell comes with its line number.

    `expects_commas` says that the table seems to be from where the decimal mark is a comma.
    """
    texts = [cell for _, cell in cells]
    decimal_mark = _decimal_mark(texts, name, expects_commas)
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
    _refuse_no_data_codes(cells, numbers, name)
    return numbers


def _decimal_mark(cells: list[str], name: str, expects_commas: bool) -> str:
    """One decimal mark holds for the whole column."""
    has_points = any(cell.rfind(".") > cell.rfind(",") for cell in cells)
    mark = ","
    word = "comma"
    if has_points:
        mark = "."
        word = "point"
    marked = [cell for cell in cells if mark in cell]
    if not marked or not all(_THOUSANDS.fullmatch(cell) for cell in marked):
        return mark
    # Three decimals in every cell are the usual way to write metres to the millimetre.
    if has_points and not expects_commas and len(marked) == len(cells):
        return mark
    example = marked[0]
    raise UserError(
        f"its {name} has numbers such as {example}, whose {word} may be a decimal mark or may "
        f"group thousands. Save them without grouping. If they are decimals, write one as "
        f"{example}0."
    )


def _refuse_no_data_codes(
    cells: Sequence[tuple[int, str]], numbers: list[float], name: str
) -> None:
    """Instruments and GIS programs write a number such as -9999 where they have none."""
    suspects = []
    measured = []
    for (line, cell), number in zip(cells, numbers, strict=True):
        if _NO_DATA.fullmatch(cell) or abs(number) >= _HUGE:
            suspects.append((line, cell, number))
        else:
            measured.append(number)
    if not measured:
        return
    lowest = min(measured)
    highest = max(measured)
    for line, cell, number in suspects:
        if _stands_apart(number, lowest, highest):
            raise UserError(
                f"line {line}: its {name} is {cell!r:.40}, which seems to be a code for a missing "
                f"value, since the others lie between {lowest:g} and {highest:g}. Leave such "
                "cells empty. If it is a measurement, write it with an exponent, as in 9.99e2."
            )


def _stands_apart(number: float, lowest: float, highest: float) -> bool:
    if number > 0:
        return number > 3 * max(highest, -lowest)
    return lowest >= 0 or number < 3 * lowest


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
    """`a;b` always is. `a/b` is only if `a` or `b` is a class too. `A+` joins nothing."""
    if re.search("[;|]", name):
        return True
    pieces = []
    for piece in re.split("[,+/&]", name):
        piece = piece.strip()
        if piece:
            pieces.append(piece)
    if len(pieces) < 2:
        return False
    # One short piece may be a class by chance, as in `A/C` beside `A`, or `3/4` beside `3`.
    are_short = all(len(piece) <= 2 for piece in pieces)
    if are_short and "," not in name:
        return names.issuperset(pieces)
    return not names.isdisjoint(pieces)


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
