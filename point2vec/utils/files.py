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

T = TypeVar("T")
R = TypeVar("R")
_CACHE_VERSION = 10  # raise it when the same files would be packed or embedded differently
_IN_USE = 5, 32  # Windows' codes for a file that another program has open
_TRIES, _PAUSE = 150, 0.2
_KEEP_FOR = 14 * 24 * 3600  # seconds since a cache was last used
_SLACK = 24 * 3600  # for clocks that differ between the machines that share a cache
# The cache root may hold the user's files too. Nothing is removed that is not named like this.
_MARKS, _LEASES = "point2vec-marks", "point2vec-leases"
_HOME = re.compile(rf"(train|val|test|unsplit|tile|embeddings)-[0-9a-f]{{16}}|{_MARKS}")
_ENTRY = re.compile(r"[0-9a-f]{16}|draft|rows\.npz|\.rows\.\d+\.part\.npz")
_LEASE = re.compile(r"(\d+)-[0-9a-f]{32}")
_marks_to_leave: dict[Path, str] = {}


@contextmanager
def replacing(target: Path, draft: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, which replaces `target` once it is complete and on disk."""
    # Beside the target, since a move between file systems is a copy, and can stop halfway.
    draft = draft or target.with_name(f".{target.stem[:40]}.{os.getpid()}.part{target.suffix}")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        _replace(draft, target)
        if mark := _marks_to_leave.pop(target.absolute(), None):
            _leave_mark(target, mark)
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


def mark_when_written(target: Path, mark: str) -> None:
    """`replacing` leaves it at once, so a later crash cannot lose it, or a later edit gain it."""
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
    facts: list[object] = [mark, str(path.resolve()), status.st_size, status.st_mtime_ns]
    keep(entry := cache_root() / _MARKS / _digest(facts))
    return entry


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


def cache_root() -> Path:
    if chosen := os.environ.get("POINT2VEC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "point2vec"


def cache_home(kind: str, source: Sequence[object]) -> Path:
    """Where to keep what is made of `source`, which lists the files and all settings that count."""
    return cache_root() / f"{kind}-{_digest([_CACHE_VERSION, source])}"


def cached(
    home: Path,
    state: list[object],
    build: Callable[[Path], dict[str, Any]],
    still_holds: Callable[[dict[str, Any]], bool] = lambda contents: True,
) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` has made of the files in this `state`, and what `build` returned.

    Ranks, workers and later runs share it. Its warnings are kept under `warnings`, so that later
    runs can show them too. If `build` raises, nothing is kept.
    """
    folder = home / _digest(state)

    def usable() -> dict[str, Any] | None:
        contents = _contents_if_whole(folder)
        return contents if contents is not None and still_holds(contents) else None

    keep(folder)
    try:
        if (contents := usable()) is None:
            home.mkdir(parents=True, exist_ok=True)
            with FileLock(home / "lock"):
                if (contents := usable()) is None:  # another rank may have built it meanwhile
                    for wreck in filter(Path.is_dir, (folder, home / "draft")):
                        shutil.rmtree(wreck)
                    contents = _build(build, home / "draft", folder)
        return folder, contents
    except OSError as error:
        raise UserError(
            f"{home}: the data cache cannot be written ({error.strerror or error}). "
            "Set POINT2VEC_CACHE to a writable folder with enough space."
        ) from error


def file_state(path: Path) -> list[object]:
    if not path.exists():  # generated, or a broken link that reading will report
        return []
    status = path.stat()
    # Files from an archive can share size and time. The device is left out: it differs by machine.
    identity = status.st_ino, status.st_ctime_ns
    return [status.st_size, status.st_mtime_ns, *identity, os.access(path, os.R_OK)]


def _build(build: Callable[[Path], dict[str, Any]], draft: Path, folder: Path) -> dict[str, Any]:
    draft.mkdir()
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", Point2VecWarning)
            contents = build(draft)
        contents["sizes"] = {path.name: path.stat().st_size for path in draft.iterdir()}
        contents["warnings"] = [str(warning.message) for warning in seen]
        (draft / "contents.json").write_text(json.dumps(contents))
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return contents


def keep(entry: Path) -> None:
    """Call it before using an entry of a cache's home, which then outlasts this process."""
    root = entry.absolute().parents[1]
    with suppress(OSError, NotImplementedError):  # a shared cache may be read-only, or lack locks
        _lease(root).add(entry.absolute())
    for path in (entry.parent, entry):
        with suppress(OSError, NotImplementedError):
            if time.time() - path.stat().st_mtime < _KEEP_FOR - _SLACK:
                os.utime(path)
            else:  # a sweep may be just about to remove it
                with FileLock(root / _LEASES / "sweep"):
                    os.utime(path)


@cache
def _lease(root: Path) -> set[Path]:
    """One lock, named after the present time, guards all that this process uses from now on."""
    (root / _LEASES).mkdir(parents=True, exist_ok=True)
    lock, used = FileLock(root / _LEASES / f"{time.time():.0f}-{uuid.uuid4().hex}"), set[Path]()
    lock.acquire()

    @atexit.register  # and not sooner, or an old cache would go just before it is wanted
    def leave() -> None:
        for path in used:
            with suppress(OSError):
                os.utime(path)
        with suppress(OSError):
            lock.release(force=True)
            Path(lock.lock_file).unlink(missing_ok=True)
        if (root / _LEASES).is_dir():  # or else the cache has been deleted, and must not come back
            sweep(root)

    return used


def sweep(root: Path) -> None:
    """Remove the caches that have long been unused. What cannot be removed waits for next time."""
    with suppress(OSError), FileLock(root / _LEASES / "sweep", timeout=0):
        limit = min([time.time() - _KEEP_FOR, *_starts_of_long_runs(root)])
        for home in list(root.iterdir()):
            if _HOME.fullmatch(home.name) and not home.is_symlink():
                with suppress(OSError):
                    _sweep_home(home, limit)


def _starts_of_long_runs(root: Path) -> Iterator[float]:
    for lease in list((root / _LEASES).iterdir()):
        named = _LEASE.fullmatch(lease.name)
        if named and (start := int(named[1]) - _SLACK) < time.time() - _KEEP_FOR:
            try:
                with FileLock(lease, timeout=0):
                    pass
                lease.unlink(missing_ok=True)  # its process was killed
            except OSError:  # which includes the timeout
                yield start


def _sweep_home(home: Path, limit: float) -> None:
    is_unused = home.stat().st_mtime < limit
    for entry in list(home.iterdir()):
        if _ENTRY.fullmatch(entry.name) and entry.lstat().st_mtime < limit:
            (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
    if is_unused and {entry.name for entry in home.iterdir()} <= {"lock"}:
        (home / "lock").unlink(missing_ok=True)
        home.rmdir()


def _digest(description: list[object]) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:16]


def _contents_if_whole(folder: Path) -> dict[str, Any] | None:
    try:
        contents = json.loads((folder / "contents.json").read_text())
        sizes = {name: (folder / name).stat().st_size for name in contents["sizes"]}
    except (OSError, ValueError):
        return None
    return contents if sizes == contents["sizes"] else None


def each_file(
    files: Sequence[T], work: Callable[[T], R], doing: str, problems: dict[T, str]
) -> Iterator[tuple[T, R]]:
    """What `work` gives for each file. One that it refuses is entered in `problems`."""
    for file in progress(files, doing):
        try:
            result = work(file)
        except UserError as error:
            problems[file] = str(error)
        else:
            yield file, result


def list_problems(problems: Collection[str], root: Path | None = None) -> str:
    return "\n  ".join([f"{len(problems)} bad file(s){f' in {root}' if root else ''}:", *problems])


def require_no_bad_files(problems: Collection[str], skip: bool, root: Path | None = None) -> None:
    if problems:
        require(
            skip,
            f"{list_problems(problems, root)}\nFix them, or leave them out with --skip_bad_files, "
            "or in `fit` with --data.skip_bad_files true.",
        )
        warn(f"Left out {list_problems(problems, root)}")


def warn_of_first_few(notes: Iterable[str]) -> None:
    if distinct := list(dict.fromkeys(notes)):
        more = [f"and {len(distinct) - 10} more warnings"] if len(distinct) > 10 else []
        warn("\n  ".join(distinct[:10] + more))


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with (
        replacing(path) as draft,
        # A file's name may hold bytes that are not UTF-8, and they are written back as they were.
        draft.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        csv.writer(file).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd` as a formula."""
    is_formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula else cell


def write_json(path: Path, values: Any) -> None:
    write_text(path, json.dumps(values, indent=1) + "\n")
