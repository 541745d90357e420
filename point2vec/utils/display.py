"""What a terminal shows: tables, and progress bars, on stderr so that results can be piped."""

import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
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
    redirect_stdout = sys.stdout.isatty()
    with Progress(console=console, transient=True, redirect_stdout=redirect_stdout) as bar:
        yield from bar.track(items, description=description)


def waiting(description: str) -> AbstractContextManager[object]:
    """A spinner, for a library's call that cannot tell how far it is."""
    console = Console(stderr=True)
    if console.is_terminal:
        return console.status(description)
    return nullcontext()


def as_percentages(rows: Rows) -> Rows:
    """Write floats as percentages, and group the digits of integers."""
    return _map_cells(_as_percentage, rows)


def _as_percentage(cell: object) -> object:
    if isinstance(cell, Integral):
        return f"{cell:,}"
    if not isinstance(cell, float):
        return cell
    if math.isnan(cell):
        return "-"
    return f"{100 * cell:.1f}"


def aligned(rows: Rows) -> str:
    text_rows = _map_cells(str, rows)
    widths = []
    for column in zip(*text_rows, strict=True):
        widths.append(max(len(cell) for cell in column))
    lines = []
    for row in text_rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


def as_markdown(rows: Rows) -> str:
    escaped = _map_cells(_escape_markup, rows)
    return _typeset(escaped, "github")


def as_latex(rows: Rows) -> str:
    """A table for the booktabs package."""
    table = _typeset(_map_cells(_one_line, rows), "latex_booktabs")
    # The braces keep a leading bracket or star from being read as an option of the row above.
    table = re.sub(r"^ *(?=[\[*])", " {}", table, flags=re.MULTILINE)
    return table.replace("±", r"$\pm$")


def _map_cells(convert: Callable[[object], T], rows: Rows) -> list[list[T]]:
    converted = []
    for row in rows:
        converted.append([convert(cell) for cell in row])
    return converted


def _escape_markup(cell: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", _one_line(cell))


def _one_line(cell: object) -> str:
    return " ".join(str(cell).split())


def _typeset(rows: list[list[str]], style: str) -> str:
    from tabulate import tabulate  # slow to import

    header, *body = rows
    return tabulate(body, header, style, disable_numparse=True)
