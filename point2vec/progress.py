"""Progress bars, on stderr so that results on stdout can be piped. Internal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track

T = TypeVar("T")


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    console = Console(stderr=True)
    hidden = len(items) < 2 or not console.is_terminal
    return track(items, escape(description), console=console, transient=True, disable=hidden)
