"""Runs stages in processes of their own, so that a crash or a hang costs only that stage."""

import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from gpu_check.forking import Forked, as_python
from gpu_check.machine import Machine

CHECKOUT = Path(__file__).resolve().parents[2]
Process = subprocess.Popen | Forked


class StageFailedError(Exception):
    pass


class NotApplicableError(Exception):
    """The stage needs hardware that this machine lacks."""


@dataclass
class Outcome:
    stage: str
    result: Literal["passed", "FAILED", "skipped"]
    seconds: float
    detail: str
    figures: list[dict[str, Any]]


@dataclass
class Session:
    machine: Machine
    folder: Path  # for runs and caches; it is removed afterwards
    logs: Path
    forks: bool = False  # whether the fork server runs
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run_lane(
        self, lane: Mapping[str, Callable[["Stage"], str]], deadline: float
    ) -> list[Outcome]:
        return [self._run(Stage(name, self, deadline), work) for name, work in lane.items()]

    def _run(self, stage: "Stage", work: Callable[["Stage"], str]) -> Outcome:
        began = time.monotonic()
        result: Literal["passed", "FAILED", "skipped"]
        stage.log.write_text("")
        try:
            result, detail = "passed", work(stage)
        except NotApplicableError as reason:
            result, detail = "skipped", str(reason)
        except Exception as error:  # whatever went wrong, the other stages still have a say
            kind = "" if isinstance(error, StageFailedError) else f"{type(error).__name__}: "
            result, detail = "FAILED", f"{kind}{error} (see {stage.log.name})"
        print(f"{stage.name}: {result}", file=sys.stderr, flush=True)
        return Outcome(stage.name, result, time.monotonic() - began, detail, stage.figures)


@dataclass
class Stage:
    name: str
    session: Session
    deadline: float
    figures: list[dict[str, Any]] = field(default_factory=list)

    @property
    def machine(self) -> Machine:
        return self.session.machine

    @property
    def folder(self) -> Path:
        return self.session.folder / self.name

    @property
    def log(self) -> Path:
        return self.session.logs / f"{self.name}.log"

    def python(self, *arguments: object, code: int = 0, **environment: str) -> str:
        """Run Python to its end, which must be with this exit code, and give its last line."""
        with self.started(*arguments, **environment) as process:
            return self.finish(process, code)

    @contextmanager
    def started(self, *arguments: object, **environment: str) -> Iterator[Process]:
        self._require_time()
        self.folder.mkdir(exist_ok=True)
        process = self._start([*map(str, arguments)], environment)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGKILL)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with its ranks and loader workers
            while process.poll() is None:
                time.sleep(0.01)

    def _start(self, arguments: list[str], environment: dict[str, str]) -> Process:
        with self.log.open("a") as log:
            print(f"$ {shlex.join([sys.executable, *arguments])}", file=log, flush=True)
            if self.session.forks and not environment:  # torch reads its variables on import
                work = partial(as_python, *arguments)
                return Forked(work, self.log, self.folder, self._environment())
            return subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self.folder,
                env=self._environment() | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self, process: Process, code: int = 0) -> str:
        self.wait_until(lambda: process.poll() is not None)
        last_line = self.log.read_text(errors="replace").strip().splitlines()[-1]
        if process.poll() != code:
            raise StageFailedError(f"exit code {process.poll()}: {last_line[:120]}")
        return last_line

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._require_time()
            time.sleep(0.05)

    def _require_time(self) -> None:
        if time.monotonic() > self.deadline or self.session.cancelled.is_set():
            raise StageFailedError("out of time; --minutes allows more")

    def _environment(self) -> dict[str, str]:
        ours = {"POINT2VEC_CACHE": str(self.session.folder / "cache"), "PYTHONUNBUFFERED": "1"}
        if not self.machine.has_gpu:
            ours |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        # Inside a SLURM job, Lightning would expect the job's tasks to be its ranks.
        inherited = {key: value for key, value in os.environ.items() if "SLURM_" not in key}
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        return loopback | inherited | ours
