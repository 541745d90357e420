"""The point cloud files below a folder, each of them once."""

import os
import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from point2vec.errors import UserError, warn
from point2vec.formats import SUFFIXES, is_companion

LABEL_TABLE = re.compile(r"labels?\.(csv|tsv|txt)", re.IGNORECASE)
_NOTE = re.compile(
    r"((read_?me|licen[cs]e).*|notes?|source|changelog|citation)\.txt", re.IGNORECASE
)
_HIDDEN = (".", "~$", "__MACOSX")  # Excel keeps ~$NAME beside a table that is open


def cloud_files(folder: Path) -> list[Path]:
    """Every point cloud file below `folder`, sorted. Hidden files and notes are passed over."""
    return cloud_files_of_each([folder])[folder]


def cloud_files_of_each(folders: Sequence[Path]) -> dict[Path, list[Path]]:
    """The same for several folders, which may overlap or link to each other.

    Links are followed last, so a file that can be reached in two ways keeps its real place.
    """
    found: dict[Path, list[Path]] = {folder: [] for folder in folders}
    seen: dict[str, Path] = {}  # by real path
    repeats = []
    waiting = deque((root, root) for root in found)
    while waiting:
        root, path = waiting.popleft()
        real = os.path.realpath(path)
        if real in seen:
            repeats.append(f"{path} is {seen[real]}")
        elif not path.is_dir():
            seen[real] = path
            found[root].append(path)
        elif path == root or not path.parent.resolve().is_relative_to(real):  # or else it loops
            seen[real] = path
            for entry in _entries(path):
                child, real_child = path / entry.name, os.path.join(real, entry.name)  # noqa: PTH118
                if entry.is_symlink():
                    if child.is_dir() or _is_cloud(child):
                        waiting.append((root, child))
                elif entry.is_dir():
                    waiting.appendleft((root, child))
                elif _is_cloud(child) and seen.setdefault(real_child, child) is child:
                    found[root].append(child)
    if repeats:
        more = f", and {len(repeats) - 3} more" if len(repeats) > 3 else ""
        warn(f"Files that can be reached twice count once: {', '.join(repeats[:3])}{more}.")
    return {root: sorted(files, key=lambda path: path.parts) for root, files in found.items()}


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise UserError(f"{folder}: cannot be listed ({error.strerror}).") from error
    return sorted(visible, key=lambda entry: entry.name)


def _is_cloud(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not (
        _NOTE.fullmatch(path.name) or LABEL_TABLE.fullmatch(path.name) or is_companion(path)
    )
