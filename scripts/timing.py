"""Clocks for benchmark.py: for a function, for the unit of cost, and inside a real `fit`."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def medians(works: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Seconds for each, after a warm-up. They take turns, so that noise hits them alike."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(1 + repeats):
        for name, work in works.items():
            began = now()
            work()
            seconds[name].append(now() - began)
    return {name: statistics.median(taken[1:]) for name, taken in seconds.items()}


def gflops(device: torch.device) -> float:
    """What a 2048 x 2048 float32 matrix product reaches."""
    matrix = torch.randn(2048, 2048, device=device)
    return 2 * 2048**3 / 1e9 / medians({"": lambda: matrix @ matrix}, 7)[""]


class StepClock(Callback):
    """Times the steps after a warm-up. All the time between two steps counts as waiting."""

    def __init__(self, report: str, warmup: int = 2, onednn: bool = True) -> None:
        self.report, self.warmup = Path(report), warmup
        self.starts: list[float] = []
        self.ends: list[float] = []
        self.private: list[int] = []
        torch.backends.mkldnn.set_flags(onednn)

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.gflops = gflops(task.device)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.starts.append(now())

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.ends.append(now())
        if sys.platform == "linux":
            status = Path("/proc/self/status").read_text()
            self.private.append(1024 * int(status.split("RssAnon:")[1].split()[0]))

    def on_fit_end(self, trainer: Trainer, task: LightningModule) -> None:
        steps = range(self.warmup, len(self.ends))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        figures = {
            "seconds": statistics.median(self.ends[i] - self.ends[i - 1] for i in steps),
            "waiting": statistics.median(self.starts[i] - self.ends[i - 1] for i in steps),
            "gflops": (self.gflops + gflops(trainer.strategy.root_device)) / 2,
            "peak_bytes": peak * (1024 if sys.platform == "linux" else 1),
            "private_bytes": statistics.median(self.private[self.warmup :] or [0]),
        }
        self.report.write_text(json.dumps(figures))
