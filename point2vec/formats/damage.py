"""Turns a parser's complaints about a file into our own error."""

from collections.abc import Iterator
from contextlib import contextmanager

from point2vec.errors import UserError


def damage_message(format_name: str) -> str:
    """A library's own words are left to the exception's cause: they speak to its programmers."""
    return f"is truncated, damaged or not {format_name}. Copy or export it again."


@contextmanager
def parsing(format_name: str) -> Iterator[None]:
    """Blame the file for any failure: parsers raise errors of every type on damaged input."""
    try:
        yield
    except (UserError, PermissionError, Warning, KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except MemoryError as error:
        raise UserError("needs more memory than there is, or is damaged. Thin it.") from error
    except BaseException as error:  # a panic in lazrs's Rust code is not an Exception
        raise UserError(damage_message(format_name)) from error
