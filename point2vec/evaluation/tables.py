"""Result tables, as CSV files and as aligned text."""

import csv
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path

from point2vec.atomic import replacing

Rows = Sequence[Sequence[object]]


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with (
        replacing(path) as draft,
        # A file's name may hold bytes that are not UTF-8, and they are written back as they were.
        draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def as_percentages(rows: Rows) -> Rows:
    def shown(cell: object) -> object:
        if isinstance(cell, float):
            return "-" if math.isnan(cell) else f"{100 * cell:.1f}"
        return f"{cell:,}" if isinstance(cell, Integral) else cell

    return [[shown(cell) for cell in row] for row in rows]


def aligned(rows: Rows) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
