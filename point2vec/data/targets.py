"""A table's column as numbers to predict, and the check that a column of classes is not that."""

import math
import re
from collections.abc import Sequence

from point2vec.formats import text_dialect as dialect
from point2vec.formats.attributes import BRACKETS
from point2vec.utils.errors import UserError, require

_MEASUREMENT = re.compile(
    r"[-+\u2212]?(\d[\d.,' ]*|[.,]\d+)(e[-+]?\d+)? ?(?P<unit>[^\W\d]{1,3}\d?|%)?", re.I
)
_WHOLE = re.compile(r"-?\d+([.,]0+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_FEW = 10  # numbers, which may be grades as well as measurements


def as_numbers(cells: Sequence[tuple[int, str]], name: str) -> list[float]:
    """Each cell comes with its line. One decimal mark holds for the whole column."""
    with_comma = [cell for _, cell in cells if "," in cell]
    has_point = any(cell.rfind(".") > cell.rfind(",") for _, cell in cells)
    require(
        has_point or not with_comma or not all(map(_THOUSANDS.fullmatch, with_comma)),
        f"its {name} has numbers such as {with_comma[:1] and with_comma[0]}, whose comma may be a "
        "decimal mark or may group thousands. Save them without grouping, and with a point.",
    )
    numbers = []
    for line, cell in cells:
        try:
            numbers.append(dialect.parse_number(cell, "." if has_point else ","))
        except ValueError:
            numbers.append(math.nan)
        require(
            math.isfinite(numbers[-1]),
            f"line {line}: its {name} is {cell!r:.40}. Write a number without a unit, and with one "
            "decimal mark throughout.",
        )
    return numbers


def require_classes(cells: Sequence[str], title: str, is_titled_as_classes: bool) -> None:
    """Refuse measurements, and cells with several labels each."""
    names = set(cells)
    for name in sorted(names):
        parts = [part.strip() for part in re.split("[,+/&]", name)]
        require(
            not re.search("[;|]", name) and (len(parts) == 1 or names.isdisjoint(parts)),
            f"the class {name!r:.60} seems to be several labels, and a cloud can have only one. "
            "Give each kind of label a column and a model of its own, or join them with _.",
        )
    found = [match for name in names if (match := _MEASUREMENT.fullmatch(name))]
    if len(found) < 0.9 * len(names):
        return
    hardly_repeat = len(names) > max(_FEW, len(cells) / 2)
    wholes = [int(re.split("[.,]", name)[0]) for name in names if _WHOLE.fullmatch(name)]
    are_numbered = len(wholes) == len(names) and min(wholes) <= 1 and max(wholes) <= len(names)
    has_fractions = any(not one["unit"] and not _WHOLE.fullmatch(one[0]) for one in found)
    looks_measured = has_fractions or len(names) > _FEW or BRACKETS.search(title)
    if (has_fractions and len(names) > len(cells) / 2) or (
        not are_numbered and (hardly_repeat or (looks_measured and not is_titled_as_classes))
    ):
        raise UserError(
            f"its column of classes has {len(names):,} different numbers, such as {min(names)}, "
            "and seems to hold measurements. To predict them, give its header as --target (in "
            "`fit`, --data.target). If they are classes, write them as c1, c2 and so on."
        )
