"""Stops all ranks together, after saving, when any one of them gets a signal."""

import os
import signal
import subprocess
import sys
import threading
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.training import ranks
from point2vec.training.lightning_private import disable_sigterm_broadcast
from point2vec.training.saving import Saver

_REQUEUE = getattr(signal, "SIGUSR1", None)  # what the sbatch template asks for near the time limit


class StopOnSignal(Callback):
    """A handler only sets a flag, which the ranks compare between optimizer steps."""

    def __init__(self, saver: Saver | None) -> None:
        self.saver = saver
        self.received = 0
        self.seen_step = 0

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.seen_step = trainer.global_step
        disable_sigterm_broadcast(trainer)
        self._listen()

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._listen()

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._listen()

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if trainer.global_step != self.seen_step:  # not while gradients accumulate
            self.seen_step = trainer.global_step
            self.check(trainer)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.check(trainer)

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.check(trainer)

    def check(self, trainer: Trainer) -> None:
        """Every rank must call this equally often."""
        (number,) = ranks.largest(self.received)
        if not number:
            return
        message = f"Stopped by {signal.Signals(number).name} at step {trainer.global_step}."
        if self.saver is not None:
            self.saver.save(trainer)
            if self.saver.last.exists():
                message += f" Continue with: point2vec fit --ckpt_path {self.saver.last}"
        if trainer.is_global_zero:
            print(message, file=sys.stderr, flush=True)
            if number == _REQUEUE and "SLURM_JOB_ID" in os.environ:
                subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]], check=False)
        ranks.largest(0)  # an early exit would get rank 0 killed before it is done
        sys.exit(128 + number)

    def _listen(self) -> None:
        """Replace Lightning's handlers. It puts the original ones back afterwards."""
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, _REQUEUE)):
                signal.signal(number, self._note)

    def _note(self, number: int, _frame: object) -> None:
        if number == self.received == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self.received = number


def stop_if_signalled(trainer: Any) -> None:
    """For long work outside Lightning's loops. Every rank must call this equally often."""
    for callback in trainer.callbacks:
        if isinstance(callback, StopOnSignal):
            callback.check(trainer)
