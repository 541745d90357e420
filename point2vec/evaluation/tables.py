"""Result tables, as CSV files and as aligned text."""

import csv
import math
import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from pathlib import Path

from tabulate import tabulate

from point2vec.atomic import replacing

Rows = Sequence[Sequence[object]]
_MARKUP = re.compile(
    r"[\\`*|<>\[\]~$&]|(?<![^\W_])_|_(?![^\W_])"
)  # not an underscore within a word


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


def as_markdown(rows: Rows) -> str:
    return _typeset(
        [[_MARKUP.sub(r"\\\g<0>", _one_line(cell)) for cell in row] for row in rows], "github"
    )


def as_latex(rows: Rows) -> str:
    """For the booktabs package. The braces keep a leading bracket from being read as an option."""
    table = _typeset([[*map(_one_line, row)] for row in rows], "latex_booktabs")
    return re.sub(r"^ *(?=[\[*])", " {}", table, flags=re.MULTILINE).replace("±", r"$\pm$")


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())


def _typeset(rows: list[list[str]], style: str) -> str:
    return tabulate(rows[1:], rows[0], style, disable_numparse=True)
