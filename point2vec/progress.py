"""Progress bars, on stderr so that results on stdout can be piped. Internal."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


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
