"""Temporary files and folders, and the removal of those that a killed process has left.

A temporary name says which process owns it. A process's number means nothing on another machine or
in another container, so the name also has a tag for the place where the number holds.
"""

import hashlib
import os
import re
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_FILE = re.compile(r"\..+\.(?P<pid>\d{1,9})(-(?P<machine>[0-9a-f]{8}))?\.part(\.[^.]+)?")
_FOLDER = re.compile(r"point2vec-(?P<pid>\d{1,9})-(?P<machine>[0-9a-f]{8})-\w{8}")
_GIVE_UP_AFTER = 14 * 24 * 3600  # seconds without a change, for a process on another machine
_tidied: set[Path] = set()


def temporary_name(stem: str, suffix: str = "") -> str:
    """A hidden name for a file that this process has yet to finish."""
    return f".{stem[:40]}.{_owner()}.part{suffix}"


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    remove_leftovers(Path(tempfile.gettempdir()))
    return tempfile.TemporaryDirectory(prefix=f"point2vec-{_owner()}-")


def start_tidying() -> None:
    """At the start of a command: tidy the temporary folder now, and any other on its next use."""
    _tidied.clear()
    with suppress(FileNotFoundError):  # there may be no usable one
        remove_leftovers(Path(tempfile.gettempdir()))


def remove_leftovers(folder: Path) -> None:
    """Each folder is listed once, since thousands of outputs may be written to it."""
    folder = folder.absolute()
    if folder in _tidied:
        return
    _tidied.add(folder)
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):  # another process may be first, or it is another user's
                _remove_if_abandoned(entry)


def _remove_if_abandoned(entry: os.DirEntry[str]) -> None:
    is_folder = entry.is_dir(follow_symlinks=False)
    pattern = _FOLDER if is_folder else _FILE
    match = pattern.fullmatch(entry.name)
    if match is None:
        return
    if match["machine"] in (None, _machine()):
        is_abandoned = not _is_running(int(match["pid"]))
    else:
        is_abandoned = time.time() - entry.stat().st_mtime > _GIVE_UP_AFTER
    if not is_abandoned:
        return
    if is_folder:
        shutil.rmtree(entry)
    else:
        Path(entry).unlink()


def _is_running(pid: int) -> bool:
    if not psutil.pid_exists(pid):
        return False
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.ZombieProcess:
        return False
    except psutil.Error:  # another user's process may be hidden from us
        return True


def _owner() -> str:
    return f"{os.getpid()}-{_machine()}"


@cache
def _machine() -> str:
    place = socket.gethostname()
    with suppress(OSError):  # containers may share the host's name, but not its process numbers
        place += str(Path("/proc/self/ns/pid").readlink())
    return hashlib.sha256(os.fsencode(place)).hexdigest()[:8]
