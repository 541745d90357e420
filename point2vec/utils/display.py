"""What a terminal shows: tables, and progress bars, on stderr so that results can be piped."""

import math
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")
Rows = Sequence[Sequence[object]]
# An underscore within a word is no markup.
_MARKUP = re.compile(r"[\\`*|<>\[\]~$&]|(?<![^\W_])_|_(?![^\W_])")


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    console = Console(stderr=True)
    in_background = threading.current_thread() is not threading.main_thread()  # under another bar
    if len(items) < 2 or in_background or not console.is_terminal:
        yield from items
        return
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        yield from bar.track(items, description=description)


def waiting(description: str) -> AbstractContextManager[object]:
    """A spinner, for a library's call that cannot tell how far it is."""
    console = Console(stderr=True)
    return console.status(description) if console.is_terminal else nullcontext()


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
    escaped = [[_MARKUP.sub(r"\\\g<0>", _one_line(cell)) for cell in row] for row in rows]
    return _typeset(escaped, "github")


def as_latex(rows: Rows) -> str:
    """For the booktabs package. The braces keep a leading bracket from being read as an option."""
    table = _typeset([[*map(_one_line, row)] for row in rows], "latex_booktabs")
    return re.sub(r"^ *(?=[\[*])", " {}", table, flags=re.MULTILINE).replace("±", r"$\pm$")


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())


def _typeset(rows: list[list[str]], style: str) -> str:
    from tabulate import tabulate  # slow to import

    return tabulate(rows[1:], rows[0], style, disable_numparse=True)
