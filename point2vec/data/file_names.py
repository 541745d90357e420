"""Finds the file that a table means, however the table spells its name."""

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
        self._max_depth = 0
        root_depth = len(root.parts)
        for path in files:
            parts = path.parts[root_depth:]
            self._max_depth = max(self._max_depth, len(parts))
            name = _normalised("/".join(parts)).casefold()
            without_suffix, _, _ = name.rpartition(".")
            self._add(path, name)
            self._add(path, without_suffix)

    def _add(self, path: Path, spelling: str) -> None:
        self._by_whole_name[spelling].append(path)
        for tail in _tails(spelling)[1:]:
            self._by_tail[tail].append(path)

    def find(self, name: str) -> list[Path]:
        """The files that fit best. There are several if the name is ambiguous."""
        name = _normalised(name)
        matches = self._find_in_any_case(name.casefold())
        if len(matches) > 1:  # they may differ in letter case
            exact_matches = [path for path in matches if _is_spelt(path, name)]
            if exact_matches:
                return exact_matches
        return matches

    def _find_in_any_case(self, name: str) -> list[Path]:
        if name in self._by_whole_name:
            return self._by_whole_name[name]
        if name in self._by_tail:
            return self._by_tail[name]
        # The name may begin with folders that lie above the data folder.
        last_parts = name.rsplit("/", self._max_depth)[1:]
        for tail in _tails("/".join(last_parts)):
            if tail in self._by_whole_name:
                return self._by_whole_name[tail]
        return []


def _normalised(name: str) -> str:
    """macOS stores accents as separate characters, and Windows writes backslashes."""
    name = unicodedata.normalize("NFC", name)
    return name.replace("\\", "/").removeprefix("./")


def _tails(name: str) -> list[str]:
    """a/b/c -> a/b/c, b/c, c"""
    parts = name.split("/")
    return ["/".join(parts[first:]) for first in range(len(parts))]


def _is_spelt(path: Path, name: str) -> bool:
    """Whether the path and the name end alike, letter case included."""
    name = "/" + name
    for form in (path, path.with_suffix("")):
        spelling = "/" + _normalised(form.as_posix())
        if spelling.endswith(name) or name.endswith(spelling):
            return True
    return False
