"""One bar for the whole run on a terminal, and a line now and then in a log file."""

import time
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress

_SECONDS_BETWEEN_LINES = 30


class RunProgress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True)
        self.printed_at = time.monotonic()

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def print(self, *args: Any, **kwargs: Any) -> None:
        print(*args, **kwargs)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.row = self.bar.add_task("", total=task.plan.total_steps, completed=trainer.global_step)
        if self.enabled and self.bar.console.is_terminal:
            self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        figures, text = trainer.callback_metrics, f"epoch {trainer.current_epoch}"
        if "train_loss" in figures:
            text += f", loss {figures['train_loss']:.4f}"
            text += f", {figures['clouds_per_second']:.0f} clouds/s"
        self.bar.update(self.row, completed=trainer.global_step, description=text)
        is_due = time.monotonic() - self.printed_at > _SECONDS_BETWEEN_LINES
        if self.enabled and is_due and not self.bar.console.is_terminal:
            print(f"step {trainer.global_step}/{task.plan.total_steps}: {text}", flush=True)
            self.printed_at = time.monotonic()

    def on_train_end(self, *_: Any) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
