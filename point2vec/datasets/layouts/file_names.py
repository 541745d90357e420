"""Finds the files that a table names, however much of their paths it spells out."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path


class FileNames:
    """`chairs/1.ply` answers to `1.ply`, `1`, `chairs/1` and `C:\\scans\\Chairs\\1.PLY`."""

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.example = files[0].name if files else ""
        self._by_whole_name: dict[str, list[Path]] = defaultdict(list)
        self._by_tail: dict[str, list[Path]] = defaultdict(list)
        depth = len(root.parts)
        self._deepest = max((len(path.parts) - depth for path in files), default=0)
        for path in files:
            name = _plain("/".join(path.parts[depth:])).casefold()
            for spelling in (name, name.rpartition(".")[0]):
                self._by_whole_name[spelling].append(path)
                for tail in _tails(spelling)[1:]:
                    self._by_tail[tail].append(path)

    def find(self, name: str) -> list[Path]:
        """The files that fit best. There are several if the name is ambiguous."""
        name = _plain(name)
        whole = name.casefold()
        found = self._by_whole_name.get(whole) or self._by_tail.get(whole)
        for tail in _tails("/".join(whole.rsplit("/", self._deepest)[1:])):
            found = found or self._by_whole_name.get(tail)
        if found and len(found) > 1:  # they may differ in letter case
            return [path for path in found if _is_spelt(path, name)] or found
        return found or []


def _plain(name: str) -> str:
    """macOS stores accents as separate characters, and Windows writes backslashes."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _tails(name: str) -> list[str]:
    """a/b/c -> a/b/c, b/c, c"""
    parts = name.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _is_spelt(path: Path, name: str) -> bool:
    spellings = (f"/{_plain(form.as_posix())}" for form in (path, path.with_suffix("")))
    return any(own.endswith(f"/{name}") or f"/{name}".endswith(own) for own in spellings)
