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
_OUR_COUNT = "_POINT2VEC_NUM_THREADS"  # tells child processes that the count is not the user's
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_USERS_CHOICE = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")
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
    count, visible = usable_cpus(), len(os.sched_getaffinity(0))
    if count < visible:
        from threadpoolctl import threadpool_limits

        os.environ["OMP_NUM_THREADS"] = os.environ[_OUR_COUNT] = str(count)
        threadpool_limits(count, "blas")  # NumPy has read the variable already
        torch = sys.modules.get("torch")
        # torch starts with a thread for each physical core. Fewer than that is the user's choice.
        if torch is not None and torch.get_num_threads() >= max(count, visible // 2):
            torch.set_num_threads(count)


def share_cpu(processes: int = 1) -> None:
    """Finish the set-up when training starts, in one of `processes` on this machine."""
    torch = sys.modules["torch"]
    if os.environ.get(_OUR_COUNT) == str(torch.get_num_threads()):
        torch.set_num_threads(max(1, usable_cpus() // processes))


def usable_cpus() -> int:
    """How many cores this process may keep busy, by its affinity and its container's quota."""
    import joblib  # too slow for `point2vec --help`

    return joblib.cpu_count()


def keep_freed_memory() -> None:
    """A CPU step needs again what the last one freed, and the kernel would zero it all anew."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it takes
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
    if sys.platform == "linux" and threads > 1 and not any(map(os.getenv, _USERS_CHOICE)):
        _watch(os.getpid()).update(threads)


class LoadWatch:
    def __init__(self) -> None:
        self._latest = read_usage()
        self._team: IdleTeam | None = None

    def update(self, threads: int) -> None:
        before = self._latest
        if time.monotonic() - before.wall < _SHORTEST_WINDOW:
            return
        now = self._latest = read_usage()
        taken = (now.by_others - before.by_others) / (now.wall - before.wall)
        spare = len(os.sched_getaffinity(0)) - threads
        if taken > spare + _TOLERATED_CORES:
            self._team = self._team or IdleTeam()
        elif self._team is not None:
            self._team.dismiss()
            self._team = None


@cache
def _watch(process_id: int) -> LoadWatch:
    """One for each process, because threads do not survive a fork."""
    return LoadWatch()


def read_usage(statistics: Path = Path("/proc/stat")) -> Usage:
    ours = {f"cpu{index}" for index in os.sched_getaffinity(0)}
    rows = map(str.split, statistics.read_text().splitlines() if statistics.exists() else [])
    ticks = sum(int(x) for row in rows if row[0] in ours for x in row[1:4])  # user, nice, system
    return Usage(time.monotonic(), ticks / os.sysconf("SC_CLK_TCK") - time.process_time())


class IdleTeam:
    """More OpenMP threads than there are CPUs, all asleep.

    By its manual, GNU OpenMP spins only 100 times while it has that many. There is no other way to
    change its spinning once it has started.
    """

    def __init__(self) -> None:
        self._formed, self._dismissed = threading.Event(), threading.Event()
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
