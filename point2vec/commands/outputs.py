"""Checks a command's outputs before its work starts, so that no file and no work is lost."""

import mmap
import os
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from pathlib import Path

from point2vec.atomic import require_writable
from point2vec.checkpoints.manifest import MANIFEST_KEY
from point2vec.errors import UserError, require

IsOwn = Callable[[Path], bool]  # whether the command would itself have written an existing file

_OUR_JSON = re.compile(rb'\{\r?\n "(split|settings|duplicates)": |\[\r?\n \{\r?\n  "path": ')


class Outputs:
    """The files that one command is going to write, given the files and folders that it reads."""

    def __init__(self, inputs: Iterable[str | Path | None]) -> None:
        self._inputs = [Path(path).expanduser() for path in inputs if path is not None]
        self._claimed: set[str] = set()

    def claim(self, path: Path, is_own: IsOwn) -> None:
        """Refuse `path` unless it can be written, and is new, empty or an earlier output."""
        require_writable(path)
        real = os.path.realpath(path)
        require(real not in self._claimed, f"{path}: is named for two outputs. Choose another.")
        self._claimed.add(real)
        if path.exists():
            require(
                _identity(path) not in self._input_identities,
                f"{path}: is an input, and would be overwritten. Choose another output.",
            )
            require(
                _is_replaceable(path, is_own),
                f"{path}: is not an earlier output of this command, and would be overwritten. "
                "Choose another output, or delete that file first.",
            )

    def claim_unmarked(self, path: Path, overwrite: bool) -> None:
        """For a file, such as a scan, that does not show who wrote it or has corrected it."""
        self.claim(path, lambda path: True)
        require(
            overwrite or not path.exists() or not path.stat().st_size,
            f"{path}: exists. Choose another output, or add --overwrite.",
        )

    def claim_json(self, path: Path | None) -> None:
        """Results may have any suffix, and may replace a .json file outside the data."""
        if path is not None:
            self.claim(path, lambda path: holds_results(path) or self._is_loose_json(path))

    def _is_loose_json(self, path: Path) -> bool:
        above = map(_identity, path.resolve().parents)
        return path.suffix.lower() == ".json" and self._input_identities.isdisjoint(above)

    @cached_property
    def _input_identities(self) -> set[tuple[int, int]]:
        return {_identity(path) for path in self._inputs if path.exists()}


def require_suffix(path: Path, suffixes: Collection[str]) -> None:
    require(
        path.suffix.lower() in suffixes,
        f"{path}: the output's name must end in {' or '.join(sorted(suffixes))}.",
    )


def earlier_outputs(targets: Iterable[tuple[Path | None, IsOwn]]) -> Callable[[Path], bool]:
    """Recognises them in a folder that is both read and written to."""
    named = {path: is_own for path, is_own in targets if path and os.path.isfile(path)}  # noqa: PTH113
    own = {path.resolve() for path, is_own in named.items() if _is_replaceable(path, is_own)}
    names = {path.name for path in own}
    return lambda path: path.name in names and path.resolve() in own


def holds_results(path: Path) -> bool:
    """Whether a command's --json wrote the file."""
    with path.open("rb") as file:
        return bool(_OUR_JSON.match(file.read(100)))


def is_export(path: Path) -> bool:
    """Both formats keep the manifest's key as plain text, which other programs' models lack."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        is_checkpoint = contents[:4] == b"PK\x03\x04"  # which has a manifest too
        return not is_checkpoint and contents.find(MANIFEST_KEY.encode()) >= 0


def _is_replaceable(path: Path, is_own: IsOwn) -> bool:
    try:
        return path.stat().st_size == 0 or is_own(path)
    except OSError as error:
        raise UserError(
            f"{path}: exists and cannot be read ({error.strerror}). Choose another output."
        ) from error


def _identity(path: Path) -> tuple[int, int]:
    """The same under every name that links, or letter case, give a file."""
    status = path.stat()
    return status.st_dev, status.st_ino
