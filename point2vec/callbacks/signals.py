"""Stops all ranks together, after saving, when any one of them gets a signal."""

import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.callbacks.saver import Saver
from point2vec.training import ranks
from point2vec.training.lightning_private import callbacks_of, disable_sigterm_broadcast
from point2vec.training.run_folder import slurm_job

_REQUEUE = getattr(signal, "SIGUSR1", None)  # what the sbatch template asks for near the time limit


class StopOnSignal(Callback):
    """On SIGTERM, Ctrl-C or SIGUSR1 to any rank, has the `Saver` save, and exits on all ranks.

    A handler only sets a flag, which the ranks compare between optimizer steps. After SIGUSR1 a
    SLURM job requeues itself.
    """

    resume_command: Sequence[str] = ()  # what to print before the checkpoint's path

    def __init__(self) -> None:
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
        for saver in trainer.checkpoint_callbacks if trainer.state.fn == "fit" else []:
            if isinstance(saver, Saver):
                saver.save(trainer)
                if saver.last.exists():
                    message += " Continue with: "
                    message += shlex.join([*self.resume_command, str(saver.last)])
        if trainer.is_global_zero:
            print(message, file=sys.stderr, flush=True)
            if number == _REQUEUE and (job := slurm_job()):
                subprocess.run(["scontrol", "requeue", job], check=False)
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


def stop_if_signalled(trainer: Trainer) -> None:
    """For long work outside Lightning's loops. Every rank must call this equally often."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, StopOnSignal):
            callback.check(trainer)
