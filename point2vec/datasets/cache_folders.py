"""Folders that are built once from the data, and that ranks, workers and later runs share."""

import hashlib
import json
import os
import shutil
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from point2vec.errors import Point2VecWarning, UserError

_KEEP_FOR = 14 * 24 * 3600  # seconds since a cache was last opened
_OPTIONAL_READERS = ("laspy", "lazrs", "lzf", "pye57", "pyproj")


def cache_root() -> Path:
    if chosen := os.environ.get("POINT2VEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "point2vec"


def cached(
    kind: str, source: list[object], state: list[object], build: Callable[[Path], dict[str, Any]]
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` has made of `source` in this `state`, and what `build` returned.

    Its warnings are kept under `warnings`, so that later runs can show them too.
    """
    home = cache_root() / f"{kind}-{_digest(source)}"
    # A file that was left out for want of an extra becomes readable once that is installed.
    folder = home / _digest([state, [find_spec(name) is not None for name in _OPTIONAL_READERS]])
    try:
        if not _is_whole(folder):
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if not _is_whole(folder):  # another rank may have built it meanwhile
                    _clear_away(home, folder)
                    _build_draft(build, home / "draft")
                    (home / "draft").rename(folder)
        with suppress(OSError):  # a shared cache may be read-only
            os.utime(folder)
        return folder, json.loads((folder / "contents.json").read_text())
    except OSError as error:
        raise UserError(
            f"{home}: the data cache cannot be written ({error.strerror or error}). "
            "Set POINT2VEC_CACHE to a writable folder with enough space."
        ) from error


def file_state(path: Path) -> list[object]:
    if not path.exists():  # generated, or a broken link that reading will report
        return []
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, os.access(path, os.R_OK)]


def _build_draft(build: Callable[[Path], dict[str, Any]], folder: Path) -> None:
    folder.mkdir()
    with warnings.catch_warnings(record=True, action="always", category=Point2VecWarning) as caught:
        contents = build(folder)
    contents["sizes"] = {path.name: path.stat().st_size for path in folder.iterdir()}
    contents["warnings"] = [str(warning.message) for warning in caught]
    (folder / "contents.json").write_text(json.dumps(contents))


def _clear_away(home: Path, damaged: Path) -> None:
    """Remove wrecks, and outdated caches once no run can still be reading them."""
    for folder in filter(Path.is_dir, list(home.iterdir())):
        if folder in (damaged, home / "draft") or time.time() - folder.stat().st_mtime > _KEEP_FOR:
            shutil.rmtree(folder)


def _digest(description: list[object]) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / "contents.json").read_text())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False
