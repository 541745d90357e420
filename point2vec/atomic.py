"""Files that are either whole or absent. Internal."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from point2vec.errors import UserError, require

_IN_USE = 5, 32  # Windows' codes for a file that another program has open
_TRIES, _PAUSE = 150, 0.2


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` once it is complete and on disk."""
    # Beside the target, since a move between file systems is a copy, and can stop halfway.
    draft = target.with_name(f".{target.stem[:40]}.{os.getpid()}.part{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(draft, target)
    except OSError as error:
        raise UserError(
            f"{target}: cannot be written ({error.strerror or error}). Any earlier file there is "
            "unchanged. Free some space, or choose a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _replace(draft: Path, target: Path) -> None:
    """On Windows, a virus scanner or a reader of last.ckpt stands in the way for a moment."""
    for tries_left in reversed(range(_TRIES)):
        try:
            draft.replace(target)
            return
        except PermissionError as error:
            if not tries_left or getattr(error, "winerror", None) not in _IN_USE:
                raise
            time.sleep(_PAUSE)


def require_writable(target: Path) -> None:
    """Find out before the work what `replacing` would find out after it. Nothing is left behind."""
    try:
        if target.exists():
            require(target.is_file(), f"{target}: is a folder or a device. Name a file to write.")
            require(os.access(target, os.W_OK), f"{target}: is read-only. Choose another output.")
        folder = next(above for above in target.absolute().parents if os.path.lexists(above))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{target}: cannot be written ({error.strerror or error}). Choose a writable folder."
        ) from error


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")
