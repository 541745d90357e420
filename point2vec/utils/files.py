"""Files that are whole or absent, the cache, and the loop over files that may be bad."""

import atexit
import csv
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from point2vec.utils.display import progress
from point2vec.utils.errors import Point2VecWarning, UserError, require, warn
from point2vec.utils.leftovers import remove_leftovers, temporary_name

T = TypeVar("T")
R = TypeVar("R")
_CACHE_VERSION = 12  # raise it when the same files would be packed or embedded differently
_IN_USE = 5, 32  # Windows' codes for a file that another program has open
_TRIES = 150
_PAUSE = 0.2  # seconds
_KEEP_FOR = 14 * 24 * 3600  # seconds since a cache was last used
_SLACK = 24 * 3600  # for clocks that differ between the machines that share a cache
# The cache root may hold the user's files too. Nothing is removed that is not named like this.
_MARKS = "point2vec-marks"
_LEASES = "point2vec-leases"
_CACHE_DIR = re.compile(rf"(train|val|test|unsplit|tile|embeddings)-[0-9a-f]{{16}}|{_MARKS}")
_ENTRY = re.compile(r"[0-9a-f]{16}|draft|rows\.npz|\.rows\.[-0-9a-f]+\.part\.npz")
_LEASE = re.compile(r"(\d+)-[0-9a-f]{32}")
_MAX_WARNINGS = 10
_FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r"
_marks_to_leave: dict[Path, str] = {}


@contextmanager
def replacing(target: Path, temp_path: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` once it is complete and on disk."""
    # Beside the target, since a move between file systems is a copy, and can stop halfway.
    if temp_path is None:
        temp_path = target.with_name(temporary_name(target.stem, target.suffix))
    remove_leftovers(temp_path.parent)
    try:
        temp_path.parent.mkdir(parents=True, exist_ok=True)
        yield temp_path
        with temp_path.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(temp_path, target)
        mark = _marks_to_leave.pop(target.absolute(), None)
        if mark:
            _leave_mark(target, mark)
    except OSError as error:
        raise UserError(
            f"{target}: cannot be written ({error.strerror or error}). Any earlier file there is "
            "unchanged. Free some space, or choose a writable folder."
        ) from error
    finally:
        with suppress(OSError):
            temp_path.unlink()


def _replace(temp_path: Path, target: Path) -> None:
    """On Windows, a virus scanner or a reader of last.ckpt stands in the way for a moment."""
    for tries_left in reversed(range(_TRIES)):
        try:
            temp_path.replace(target)
            return
        except PermissionError as error:
            is_in_use = getattr(error, "winerror", None) in _IN_USE
            if not is_in_use or tries_left == 0:
                raise
            time.sleep(_PAUSE)


def mark_when_written(target: Path, mark: str) -> None:
    """Have `replacing` mark the file as soon as it is written.

    A later crash then cannot lose the mark, and a file that was edited meanwhile cannot gain it.
    """
    _marks_to_leave[target.absolute()] = mark


def has_mark(path: Path, mark: str) -> bool:
    """Whether the file was written with this mark, and has not changed since."""
    try:
        return _mark_entry(path, mark).exists()
    except (OSError, RuntimeError):  # the second is for a user without a home folder
        return False


def _leave_mark(path: Path, mark: str) -> None:
    try:
        entry = _mark_entry(path, mark)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()
    except (OSError, RuntimeError):
        warn(
            "The cache cannot be written, so replacing this output later will need --overwrite. "
            "To avoid that, set POINT2VEC_CACHE to a writable folder."
        )


def _mark_entry(path: Path, mark: str) -> Path:
    status = path.stat()
    return cache_note([mark, str(path.resolve()), status.st_size, status.st_mtime_ns])


def cache_note(facts: list[object]) -> Path:
    """Where the cache keeps a small file about whatever these facts name."""
    entry = cache_root() / _MARKS / _digest(facts)
    keep(entry)
    return entry


def require_writable(target: Path) -> None:
    """Find out before the work what `replacing` would find out after it. Nothing is left behind."""
    try:
        if target.exists():
            require(target.is_file(), f"{target}: is a folder or a device. Name a file to write.")
            require(os.access(target, os.W_OK), f"{target}: is read-only. Choose another output.")
        parents = target.absolute().parents
        folder = next(parent for parent in parents if os.path.lexists(parent))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{target}: cannot be written ({error.strerror or error}). Choose a writable folder."
        ) from error


def write_text(target: Path, text: str) -> None:
    with replacing(target) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def user_path(name: str | os.PathLike[str]) -> Path:
    """No shell expands a ~ in a config, in quotes or after `--flag=`.

    Unlike `Path.expanduser`, this takes a name such as ~notes.csv as it is.
    """
    return Path(os.path.expanduser(name))  # noqa: PTH111


def cache_root() -> Path:
    chosen_root = os.environ.get("POINT2VEC_CACHE")
    if chosen_root:
        return user_path(chosen_root)
    user_cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return user_path(user_cache) / "point2vec"


def cache_home(kind: str, source: Sequence[object]) -> Path:
    """Where to keep what is made of `source`, which lists the files and all settings that count."""
    digest = _digest([_CACHE_VERSION, source])
    return cache_root() / f"{kind}-{digest}"


def cached(
    cache_dir: Path,
    state: list[object],
    build: Callable[[Path], dict[str, Any]],
    still_holds: Callable[[dict[str, Any]], bool] = lambda contents: True,
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` has made of the files in this `state`, and what `build` returned.

    Ranks, workers and later runs share it. Its warnings are kept under `warnings`, so that later
    runs can show them too. If `build` raises, nothing is kept.
    """
    folder = cache_dir / _digest(state)
    keep(folder)
    try:
        contents = _usable_contents(folder, still_holds)
        if contents is not None:
            return folder, contents
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(cache_dir / "lock"):
            contents = _usable_contents(folder, still_holds)  # another rank may have been first
            if contents is None:
                temp_path = cache_dir / "draft"
                for leftover in (folder, temp_path):
                    if leftover.is_dir():
                        shutil.rmtree(leftover)
                contents = _build(build, temp_path, folder)
        return folder, contents
    except OSError as error:
        raise UserError(
            f"{cache_dir}: the data cache cannot be written ({error.strerror or error}). "
            "Set POINT2VEC_CACHE to a writable folder with enough space."
        ) from error


def file_state(path: Path) -> list[object]:
    if not path.exists():  # generated, or a broken link that reading will report
        return []
    status = path.stat()
    # Files from an archive can share size and time. The device is left out: it differs by machine.
    identity = status.st_ino, status.st_ctime_ns
    return [status.st_size, status.st_mtime_ns, *identity, os.access(path, os.R_OK)]


def _build(
    build: Callable[[Path], dict[str, Any]], temp_path: Path, folder: Path
) -> dict[str, Any]:
    temp_path.mkdir()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", Point2VecWarning)
            contents = build(temp_path)
        sizes = {}
        for path in temp_path.iterdir():
            sizes[path.name] = path.stat().st_size
        contents["sizes"] = sizes
        contents["warnings"] = [str(warning.message) for warning in caught]
        (temp_path / "contents.json").write_text(json.dumps(contents))
        temp_path.rename(folder)
    finally:
        shutil.rmtree(temp_path, ignore_errors=True)
    return contents


def keep(entry: Path) -> None:
    """Call it before using an entry of the cache, so that no sweep removes the entry meanwhile."""
    root = entry.absolute().parents[1]
    with suppress(OSError, NotImplementedError):  # a shared cache may be read-only, or lack locks
        _lease(root).add(entry.absolute())
    for path in (entry.parent, entry):
        with suppress(OSError, NotImplementedError):
            age = time.time() - path.stat().st_mtime
            if age < _KEEP_FOR - _SLACK:
                os.utime(path)
            else:  # a sweep may be just about to remove it
                with FileLock(root / _LEASES / "sweep"):
                    os.utime(path)


@cache
def _lease(root: Path) -> set[Path]:
    """One lock, named after the present time, guards all that this process uses from now on."""
    leases_dir = root / _LEASES
    leases_dir.mkdir(parents=True, exist_ok=True)
    name = f"{time.time():.0f}-{uuid.uuid4().hex}"
    lock = FileLock(leases_dir / name)
    lock.acquire()
    used: set[Path] = set()

    @atexit.register  # and not sooner, or an old cache would go just before it is wanted
    def leave() -> None:
        for path in used:
            with suppress(OSError):
                os.utime(path)
        with suppress(OSError):
            lock.release(force=True)
            Path(lock.lock_file).unlink(missing_ok=True)
        if leases_dir.is_dir():  # or else the cache has been deleted, and must not come back
            sweep(root)

    return used


def sweep(root: Path) -> None:
    """Remove the caches that have long been unused. What cannot be removed waits for next time."""
    with suppress(OSError), FileLock(root / _LEASES / "sweep", timeout=0):
        cutoff = time.time() - _KEEP_FOR
        for start in _starts_of_long_runs(root):
            cutoff = min(cutoff, start)
        for cache_dir in list(root.iterdir()):
            if _CACHE_DIR.fullmatch(cache_dir.name) and not cache_dir.is_symlink():
                with suppress(OSError):
                    _sweep_cache_dir(cache_dir, cutoff)


def _starts_of_long_runs(root: Path) -> Iterator[float]:
    """The start times of the processes that still run, and are older than a cache is kept."""
    leases_dir = root / _LEASES
    for lease in list(leases_dir.iterdir()):
        match = _LEASE.fullmatch(lease.name)
        if match is None:
            continue
        start = int(match[1]) - _SLACK
        if start >= time.time() - _KEEP_FOR:
            continue
        try:
            with FileLock(lease, timeout=0):
                pass
            lease.unlink(missing_ok=True)  # its process was killed
        except OSError:  # which includes the timeout
            yield start


def _sweep_cache_dir(cache_dir: Path, cutoff: float) -> None:
    is_unused = cache_dir.stat().st_mtime < cutoff
    for entry in list(cache_dir.iterdir()):
        if not _ENTRY.fullmatch(entry.name) or entry.lstat().st_mtime >= cutoff:
            continue
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    if not is_unused:
        return
    remaining = {entry.name for entry in cache_dir.iterdir()}
    if remaining <= {"lock"}:
        (cache_dir / "lock").unlink(missing_ok=True)
        cache_dir.rmdir()


def _digest(description: list[object]) -> str:
    text = json.dumps(description)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _usable_contents(
    folder: Path, still_holds: Callable[[dict[str, Any]], bool]
) -> dict[str, Any] | None:
    """A cached folder's table of contents, if all its files are whole and it still holds."""
    try:
        text = (folder / "contents.json").read_text()
        contents = json.loads(text)
        for name, size in contents["sizes"].items():
            if (folder / name).stat().st_size != size:
                return None
    except (OSError, ValueError):
        return None
    if not still_holds(contents):
        return None
    return contents


def each_file(
    files: Sequence[T], work: Callable[[T], R], description: str, problems: dict[T, str]
) -> Iterator[tuple[T, R]]:
    """Yield each file with the result of `work`. A file that it refuses goes into `problems`."""
    for file in progress(files, description):
        try:
            result = work(file)
        except UserError as error:
            problems[file] = str(error)
        else:
            yield file, result


def list_problems(problems: Collection[str], root: Path | None = None) -> str:
    heading = f"{len(problems)} bad file(s)"
    if root:
        heading += f" in {root}"
    return "\n  ".join([f"{heading}:", *problems])


def require_no_bad_files(problems: Collection[str], skip: bool, root: Path | None = None) -> None:
    if not problems:
        return
    listing = list_problems(problems, root)
    if not skip:
        raise UserError(
            f"{listing}\nFix them, or leave them out with --skip_bad_files, "
            "or in `fit` with --data.skip_bad_files true."
        )
    warn(f"Left out {listing}")


def warn_of_first_few(notes: Iterable[str]) -> None:
    distinct = list(dict.fromkeys(notes))
    if not distinct:
        return
    lines = distinct[:_MAX_WARNINGS]
    omitted = len(distinct) - len(lines)
    if omitted:
        lines.append(f"and {omitted} more warnings")
    warn("\n  ".join(lines))


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with (
        replacing(path) as temp_path,
        # A file's name may hold bytes that are not UTF-8, and they are written back as they were.
        temp_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file)
        for row in rows:
            writer.writerow(map(_as_text, row))


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def write_json(path: Path, values: Any) -> None:
    write_text(path, json.dumps(values, indent=1) + "\n")
