"""Standard streams that cannot stop the work, as a closed pipe would in `point2vec ... | head`."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from point2vec.utils.errors import UserError

_CLOSED_PIPE = errno.EPIPE, errno.EINVAL  # the second is Windows' code for it


class _Unfailing:
    """A stream that discards all further text once it cannot be written."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.failure: OSError | None = None

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._give_up(error)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        """Point the file at the null device, for C libraries too, and for the flush at exit."""
        self.failure = error
        with suppress(OSError), open(os.devnull, "wb") as null:  # noqa: PTH123
            os.dup2(null.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def unfailing(name: str) -> Iterator[None]:
    """For `stdout` or `stderr`. Results that were lost to a full disk are an error, at the end."""
    original = getattr(sys, name)
    if original is None:  # it was closed from the start
        yield
        return
    stream = _Unfailing(original)
    setattr(sys, name, stream)
    try:
        yield
    finally:
        stream.flush()
        setattr(sys, name, original)
    failure = stream.failure
    if name == "stdout" and failure is not None and failure.errno not in _CLOSED_PIPE:
        raise UserError(
            f"The standard output cannot be written ({failure.strerror}). All else is done."
        )
