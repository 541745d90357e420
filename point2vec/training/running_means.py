"""Training metrics, averaged over the steps between two rows of the log."""

import math
import time

import torch
from torch import Tensor

from point2vec.errors import require
from point2vec.training import ranks


class RunningMeans:
    """Sums the metrics on their device, so that only a step that logs a row waits for it."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums = torch.zeros(0)
        self.batches = self.clouds = 0
        self.began = time.perf_counter()

    def add(self, metrics: dict[str, Tensor], clouds: int) -> None:
        values = torch.stack([value.detach().float() for value in metrics.values()])
        self.sums = self.sums + values if self.batches else values
        self.names = list(metrics)
        self.batches += 1
        self.clouds += clouds

    def on_this_rank(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.sums / self.batches, strict=True))

    def over_ranks(self, step: int) -> dict[str, float]:
        """Every rank must call this equally often."""
        everyone = ranks.gather([total / self.batches for total in self.sums.tolist()])
        columns = zip(self.names, zip(*everyone, strict=True), strict=True)
        means = {name: sum(column) / len(column) for name, column in columns}
        require(
            math.isfinite(means["train_loss"]),
            f"Training diverged: the loss is {means['train_loss']} by step {step}. "
            "Lower --model.optimizer.lr, or use a --trainer.precision with more range.",
        )
        seconds = time.perf_counter() - self.began
        return means | {"clouds_per_second": self.clouds * len(everyone) / seconds}
