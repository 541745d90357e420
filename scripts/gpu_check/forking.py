"""Processes forked from a server that has made the imports, which take longer than a tiny run."""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

_LOCK = threading.Lock()  # of two threads that ask for an exit code at once, one would get 255


def start_server(*modules: str) -> None:
    """Unless it runs already. Importing `modules` must start no thread, and open no GPU."""
    forkserver.set_forkserver_preload(list(modules))
    # The server passes over a module that it cannot find, and it does not inherit our path.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        forkserver.ensure_running()


def as_python(*arguments: object) -> None:
    """Do what `python -m MODULE ...` or `python SCRIPT ...` does."""
    words = [str(word) for word in arguments]
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


class Forked:
    """Like a `Popen` in a new session, of one thread, whose output is appended to `log`."""

    def __init__(
        self, work: Callable[[], object], log: Path, cwd: Path, environment: Mapping[str, str]
    ) -> None:
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_enter, args=(work, log.resolve(), cwd.resolve(), dict(environment))
        )
        with _LOCK:
            self._process.start()
        assert self._process.pid is not None
        self.pid = self._process.pid

    def poll(self) -> int | None:
        with _LOCK:
            return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def _enter(work: Callable[[], object], log: Path, cwd: Path, environment: dict[str, str]) -> None:
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    multiprocessing.set_start_method(None, force=True)  # the platform's own, as in a new process
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    work()
