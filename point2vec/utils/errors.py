"""How the package tells users about their mistakes, as opposed to its own bugs."""

from __future__ import annotations

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class UserError(ValueError):
    """A mistake in a file, option or argument. The message names the cause and the remedy."""


class NoPoints(UserError):
    """A file is sound, but empty. That is no mistake in a tile at the edge of a survey."""


class Point2VecWarning(UserWarning):
    """Something that the user should know, but that does not stop the work."""


def warn(message: str) -> None:
    warnings.warn(message, Point2VecWarning, stacklevel=3)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs {error.name}, which is not installed. "
            f'In the point2vec checkout, run: pip install ".[{extra}]"'
        ) from error
