"""The callback inside a `PacedFit`."""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from measuring.timing import now

REPORT_MARK = "turn: "
SETTLING_SECONDS = 0.25  # untimed at a turn's start: caches refill, and threads adapt to the load


class StepClock(Callback):
    """Runs as many steps as a line of standard input asks for, prints their times, and waits."""

    def __init__(self, onednn: bool = True) -> None:
        torch.backends.mkldnn.set_flags(onednn)
        self.steps = self.done = 0  # of this turn
        self.began = self.ended = self.waiting = 0.0
        self.settled = False

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._report({})

    def on_train_batch_start(self, *_: Any) -> None:
        self.waiting += time.perf_counter() - self.ended

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        self.done += 1
        # Within a turn the host may run ahead of the GPU, as it does in training.
        is_within_turn = self.settled and self.done < self.steps
        self.ended = time.perf_counter() if is_within_turn else now()
        if not self.settled:
            if self.ended - self.began >= SETTLING_SECONDS:
                self.settled, self.began, self.done, self.waiting = True, self.ended, 0, 0.0
        elif self.done == self.steps:
            seconds = (self.ended - self.began) / self.steps
            times = {"seconds": seconds, "waiting": self.waiting / self.steps}
            self._report(times | _memory(task.device))

    def _report(self, figures: dict[str, float]) -> None:
        print(REPORT_MARK + json.dumps(figures), flush=True)
        request = sys.stdin.readline()
        if not request:
            sys.exit()
        self.steps, self.settled = int(request), False
        self.began = self.ended = now()


def _memory(device: torch.device) -> dict[str, float]:
    if sys.platform == "linux":  # where `getrusage` would count the parent's peak too
        status = Path("/proc/self/status").read_text()
        peak, private = (1024 * int(status.split(x)[1].split()[0]) for x in ("VmHWM:", "RssAnon:"))
    else:
        peak, private = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
    return {"peak_bytes": peak, "private_bytes": private}
