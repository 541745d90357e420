"""The processes of a run, and their SLURM job.

Their small agreements go over the CPU, so that they never wait for a GPU.
"""

import hashlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import rank_zero_only

from point2vec.utils.errors import UserError

T = TypeVar("T")
_LAUNCHER = "_POINT2VEC_LAUNCHER"


def is_main_process() -> bool:
    """Whether this will be global rank 0, known before any process group exists."""
    return vars(rank_zero_only)["rank"] == 0


def say(message: str) -> None:
    if is_main_process():
        print(message, flush=True)


@cache
def _cpu_group(world: Any) -> Any:
    try:
        return world if dist.get_backend() == "gloo" else dist.new_group(backend="gloo")
    except RuntimeError as error:
        raise UserError(
            f"The ranks cannot reach each other over gloo ({error}). Set GLOO_SOCKET_IFNAME to "
            "the network interface that connects the machines."
        ) from error


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_cpu_group(dist.group.WORLD))
    return values


def gather_in_order(by_index: dict[int, T]) -> list[T]:
    """Join the ranks' results for single clouds, in the data set's order."""
    joined: dict[int, T] = {}
    for rank_results in gather(by_index):
        joined |= rank_results
    return [joined[index] for index in sorted(joined)]


def largest(value: int) -> int:
    """The maximum over the ranks."""
    if not dist.is_initialized():
        return value
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_cpu_group(dist.group.WORLD))
    return int(tensor)


def run_shared(jobs: Mapping[str, Callable[[], T]], heartbeat: Callable[[], None]) -> dict[str, T]:
    """Deal long jobs out to the ranks, and give every rank all results.

    A launcher may bind each rank to a part of the cores. The ranks keep meeting while they work, so
    that none times out.
    """
    names = list(jobs)
    if dist.is_initialized():
        names = names[dist.get_rank() :: dist.get_world_size()]
    outcome: Future[dict[str, T]] = Future()

    def run() -> None:
        try:
            outcome.set_result({name: jobs[name]() for name in names})
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while largest(not outcome.done()):
        heartbeat()
        wait([outcome], timeout=0.2)
    results: dict[str, T] = {}
    for rank_results in gather(outcome.result()):
        results |= rank_results
    return results


@contextmanager
def dying_with_launcher() -> Iterator[None]:
    """Nothing else would end the ranks that Lightning starts, if their launcher were killed."""
    if os.environ.get("LOCAL_RANK", "0") != "0":
        if _LAUNCHER in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ:
            _watch_launcher(int(os.environ[_LAUNCHER]))
        yield
        return
    os.environ[_LAUNCHER] = str(os.getpid())
    try:
        yield
    finally:  # or the ranks of a job that this program starts later would take it for theirs
        os.environ.pop(_LAUNCHER, None)


@cache
def _watch_launcher(pid: int) -> None:
    """It need not be our parent: on Windows, a venv's python.exe stands between the two."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(pid)  # which is not fooled when the number is reused
            while launcher.is_running() and launcher.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    threading.Thread(target=watch, daemon=True).start()


def slurm_job() -> str | None:
    """This job's ID. An array's tasks go by their index, since one has the whole array's ID."""
    if "SLURM_ARRAY_JOB_ID" in os.environ and "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def job_tag(arguments: Sequence[str]) -> str:
    """Marks the runs of this SLURM job and this command, since a job may run several."""
    if slurm_job() is None:
        return ""
    command = "\0".join(arguments).encode(errors="surrogateescape")
    digest = hashlib.sha256(command).hexdigest()[:6]
    return f"-job{slurm_job()}-{digest}"


def requeued_checkpoint(root: Path, tag: str) -> Path | None:
    """What this job saved before SLURM requeued it."""
    if not tag or int(os.environ.get("SLURM_RESTART_COUNT", "0")) == 0:
        return None
    return max(root.glob(f"*{tag}/checkpoints/last.ckpt"), default=None)
