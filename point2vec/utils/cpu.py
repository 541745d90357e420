"""Suits PyTorch's CPU threads, and the allocator, to the machine. It does not import torch."""

import ctypes
import os
import platform
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_AUTOMATIC_COUNT = "_POINT2VEC_NUM_THREADS"  # tells child processes that no user set the count
_M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_SPIN_VARIABLES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
_SHORTEST_WINDOW = 0.2  # seconds; the kernel counts in hundredths
_TOLERATED_CORES = 0.3


@cache
def configure_threads() -> None:
    """Fit the threads to a container's quota, best before torch is imported.

    A container may show many cores and allow only a few. A thread for each would use up the quota
    on waiting. What the user has set stays.
    """
    if sys.platform != "linux" or any(name in os.environ for name in _COUNT_VARIABLES):
        return
    usable = usable_cpus()
    visible = len(os.sched_getaffinity(0))
    if usable >= visible:
        return
    from threadpoolctl import threadpool_limits

    os.environ["OMP_NUM_THREADS"] = str(usable)
    os.environ[_AUTOMATIC_COUNT] = str(usable)
    threadpool_limits(usable, "blas")  # NumPy has read the variable already
    torch = sys.modules.get("torch")
    # torch starts with a thread for each physical core. Fewer than that is the user's choice.
    physical_cores = visible // 2
    if torch is not None and torch.get_num_threads() >= max(usable, physical_cores):
        torch.set_num_threads(usable)


def share_cpu(processes: int = 1) -> None:
    """Finish the set-up when training starts, in one of `processes` on this machine."""
    torch = sys.modules["torch"]
    if os.environ.get(_AUTOMATIC_COUNT) == str(torch.get_num_threads()):
        threads = cpus_per_process(processes)
        torch.set_num_threads(max(1, threads))


def cpus_per_process(processes: int) -> int:
    """This process's part of the cores, if it is one of `processes` on this machine."""
    usable = usable_cpus()
    # `srun` may have bound each task to its own part already, which must not be divided again.
    job_cpus = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if job_cpus.isdecimal():
        return min(usable, int(job_cpus) // processes)
    return usable // processes


def usable_cpus() -> int:
    """How many cores this process may keep busy, by its affinity and its container's quota."""
    import joblib  # too slow for `point2vec --help`

    return joblib.cpu_count()


def keep_freed_memory() -> None:
    """Keep freed memory in the process: the next step needs it, and the kernel would zero it."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the largest value that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class Usage(NamedTuple):
    """Clocks, in seconds."""

    wall: float
    by_others: float  # on the cores that this process may use


def adapt_spinning(threads: int) -> None:
    """Let torch's threads sleep while others need the cores. Call it between batches.

    GNU OpenMP's threads spin for milliseconds as they wait. On a quiet machine that is fastest. But
    if another program has taken one thread's core, the others burn their turn waiting for it, and
    training runs up to ten times slower. No fixed amount of spinning suits both, so it follows the
    load. The way of waiting changes no result.
    """
    if sys.platform != "linux" or threads <= 1:
        return
    is_set_by_user = any(os.getenv(name) for name in _SPIN_VARIABLES)
    if not is_set_by_user:
        _watch(os.getpid()).update(threads)


class LoadWatch:
    """Keeps an `IdleTeam` for as long as other programs compete for the cores."""

    def __init__(self) -> None:
        self._latest = read_usage()
        self._team: IdleTeam | None = None

    def update(self, threads: int) -> None:
        previous = self._latest
        if time.monotonic() - previous.wall < _SHORTEST_WINDOW:
            return
        current = read_usage()
        self._latest = current
        elapsed = current.wall - previous.wall
        cores_taken = (current.by_others - previous.by_others) / elapsed
        cores_spare = len(os.sched_getaffinity(0)) - threads
        if cores_taken > cores_spare + _TOLERATED_CORES:
            if self._team is None:
                self._team = IdleTeam()
        elif self._team is not None:
            self._team.dismiss()
            self._team = None


@cache
def _watch(process_id: int) -> LoadWatch:
    """One for each process, because threads do not survive a fork."""
    return LoadWatch()


def read_usage(statistics: Path = Path("/proc/stat")) -> Usage:
    allowed_cpus = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    ticks = 0
    if statistics.exists():
        for line in statistics.read_text().splitlines():
            name, *counters = line.split()
            if name in allowed_cpus:
                ticks += sum(int(counter) for counter in counters[:3])  # user, nice, system
    busy_seconds = ticks / os.sysconf("SC_CLK_TCK")
    return Usage(time.monotonic(), busy_seconds - time.process_time())


class IdleTeam:
    """More OpenMP threads than there are CPUs, all asleep.

    By its manual, GNU OpenMP spins only 100 times while it has that many. There is no other way to
    change its spinning once it has started.
    """

    def __init__(self) -> None:
        self._formed = threading.Event()
        self._dismissed = threading.Event()
        self._leader = threading.Thread(target=self._lead, name="point2vec-idle", daemon=True)
        self._leader.start()
        self._formed.wait()

    def dismiss(self) -> None:
        self._dismissed.set()
        self._leader.join()

    def _lead(self) -> None:
        try:
            openmp = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
            size = len(os.sched_getaffinity(0)) + 1
            openmp.GOMP_parallel(openmp.omp_get_thread_num, None, size, 0)
        except OSError:  # this torch is built on another OpenMP, with rules of its own
            return
        finally:
            self._formed.set()
        self._dismissed.wait()  # the team ends with this thread
