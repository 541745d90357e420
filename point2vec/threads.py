"""Fits the number of PyTorch's CPU threads to a container's quota.

A container may show many cores and allow only a few. A thread for each would use up the quota on
waiting. What the user has set stays. This module does not import torch.
"""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_OUR_COUNT = "_POINT2VEC_NUM_THREADS"  # tells child processes that the count is not the user's


def configure_threads() -> None:
    """Set the default that OpenMP reads when torch is imported. `import point2vec` calls this."""
    if sys.platform != "linux":
        return
    torch = sys.modules.get("torch")
    count, visible = usable_cpus(), _visible_cpus()
    if count < visible and not any(name in os.environ for name in _COUNT_VARIABLES):
        os.environ["OMP_NUM_THREADS"] = os.environ[_OUR_COUNT] = str(count)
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
    quota = cpu_quota()
    return _visible_cpus() if quota is None else min(_visible_cpus(), math.ceil(quota))


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The tightest limit, in cores, of this process's control group and those above it."""
    mount, quotas = root / "sys/fs/cgroup", []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container mounts its own group at the top, whatever path the host knows it by.
        own = Path(group.lstrip("/"))
        for folder in (mount / controllers / path for path in (own, *own.parents)):
            version_1 = _read(folder / "cpu.cfs_quota_us"), _read(folder / "cpu.cfs_period_us")
            allowed, period = _read(folder / "cpu.max").split() or version_1
            if allowed.isdigit() and period.isdigit():  # no limit reads "max" or "-1"
                quotas.append(int(allowed) / int(period))
    return min(quotas, default=None)


def _visible_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
