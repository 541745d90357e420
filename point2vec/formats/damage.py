"""Turns a parser's complaints about a file into our own error."""

from collections.abc import Iterator
from contextlib import contextmanager

from point2vec.errors import UserError


def damage_message(format_name: str, error: BaseException) -> str:
    cause = f"{type(error).__name__}: {error}"
    return f"is truncated, damaged or not {format_name} ({cause:.200})"


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Blame the file for any failure: parsers raise errors of every type on damaged input."""
    try:
        yield
    except (UserError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in lazrs's Rust code is not an Exception
        raise UserError(damage_message(format_name, error)) from error
