"""Finds the file that a table means, however the table spells its name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

# A number after any folders, and then any suffix, or the .0 with which pandas may write it.
_NUMBERED = re.compile(r"(?P<folders>.*/)?(?P<number>\d+)(\.0+|(?P<suffix>\.[a-zA-Z]\w*))?")


class FileNames:
    """`chairs/1.ply` answers to `1.ply`, `1`, `chairs/1` and `C:\\scans\\Chairs\\1.PLY`.

    `007.ply` also answers to `7`, since a spreadsheet drops a number's leading zeros.
    """

    def __init__(self, root: Path, files: Sequence[Path]) -> None:
        self.example = files[0].name if files else ""
        self._by_whole_name: dict[str, list[Path]] = defaultdict(list)
        self._by_tail: dict[str, list[Path]] = defaultdict(list)
        self._stems_by_number: dict[str, set[str]] = defaultdict(set)
        self._max_depth = 0
        root_depth = len(root.parts)
        for path in files:
            parts = path.parts[root_depth:]
            self._max_depth = max(self._max_depth, len(parts))
            name = _normalised("/".join(parts)).casefold()
            without_suffix, _, _ = name.rpartition(".")
            self._add(path, name)
            self._add(path, without_suffix)
            self._add_number(without_suffix)

    def _add(self, path: Path, spelling: str) -> None:
        self._by_whole_name[spelling].append(path)
        for tail in _tails(spelling)[1:]:
            self._by_tail[tail].append(path)

    def _add_number(self, without_suffix: str) -> None:
        _, _, stem = without_suffix.rpartition("/")
        if stem.isdecimal():
            number = stem.lstrip("0")
            self._stems_by_number[number].add(stem)

    def find(self, name: str) -> list[Path]:
        """The files that fit best. There are several if the name is ambiguous."""
        matches = self.find_literally(name)
        if matches or not self._stems_by_number:
            return matches
        return self._find_by_number(name)

    def _find_by_number(self, name: str) -> list[Path]:
        numbered = _NUMBERED.fullmatch(_normalised(name))
        if numbered is None:
            return []
        folders = numbered["folders"] or ""
        suffix = numbered["suffix"] or ""
        number = numbered["number"].lstrip("0")
        matches = []
        for stem in self._stems_by_number.get(number, ()):
            matches += self.find_literally(folders + stem + suffix)
        return sorted(matches)

    def find_literally(self, name: str) -> list[Path]:
        """As `find`, but a number must have all of its zeros."""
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
