"""Logs how training goes, and says when it has gone wrong."""

import math
import time

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from point2vec.errors import require
from point2vec.training import ranks


def record(trainer: Trainer, figures: dict[str, float]) -> None:
    """Hand figures that all ranks agree on to the loggers and to callbacks."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in figures.items()})
    if trainer.is_global_zero:
        epoch = {"epoch": trainer.current_epoch} if trainer.state.fn == "fit" else {}
        for logger in trainer.loggers:
            logger.log_metrics({**epoch, **figures}, step=trainer.global_step)


class Window:
    """Sums figures on their device between two log rows, so that steps do not wait for it."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.counts: dict[str, int] = {}
        self.clouds = 0
        self.began = time.perf_counter()

    def add(self, figures: dict[str, Tensor], clouds: int) -> None:
        self.clouds += clouds
        for name, value in figures.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach().float()
            self.counts[name] = self.counts.get(name, 0) + 1

    def close(self, step: int) -> dict[str, float]:
        """The means over the window and the ranks."""
        own = {name: total.item() / self.counts[name] for name, total in self.sums.items()}
        everyone = ranks.gather(own)
        means = {name: sum(some[name] for some in everyone) / len(everyone) for name in own}
        require(
            math.isfinite(means["train_loss"]),
            f"Training diverged: the loss is {means['train_loss']} by step {step}. "
            "Lower --model.optimizer.lr, or use a --trainer.precision with more range.",
        )
        means["clouds_per_second"] = (
            self.clouds * len(everyone) / (time.perf_counter() - self.began)
        )
        self.restart()
        return means
