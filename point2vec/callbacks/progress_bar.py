"""One bar for the whole run on a terminal, and a line now and then in a log file."""

import time
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress

from point2vec.training.logging import describe, evaluation_metrics
from point2vec.training.planning import plan_of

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

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.total_steps = plan_of(trainer).total_steps
        self.row = self.bar.add_task("", total=self.total_steps, completed=trainer.global_step)
        if self.enabled and self.bar.console.is_terminal:
            self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        shown, text = trainer.progress_bar_metrics, f"epoch {trainer.current_epoch}"
        if "loss" in shown:
            text += f", loss {shown['loss']:.4f}"
            text += f", {shown['clouds_per_second']:.0f} clouds/s"
        self.bar.update(self.row, completed=trainer.global_step, description=text)
        is_due = time.monotonic() - self.printed_at > _SECONDS_BETWEEN_LINES
        if self.enabled and is_due and not self.bar.console.is_terminal:
            print(f"step {trainer.global_step}/{self.total_steps}: {text}", flush=True)
            self.printed_at = time.monotonic()

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if self.enabled and trainer.state.fn == "fit" and not trainer.sanity_checking:
            position = {"epoch": trainer.current_epoch, "step": trainer.global_step}
            print(describe(position | evaluation_metrics(trainer.callback_metrics)), flush=True)

    def on_train_end(self, *_: Any) -> None:
        if self.bar.live.is_started:
            self.bar.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
