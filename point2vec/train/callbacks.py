"""What `fit` adds to Lightning's Trainer, beside the `Saver` and the probes."""

import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress

from point2vec.train import ranks
from point2vec.train.datamodule import DataModule, as_task
from point2vec.train.lightning_private import disable_sigterm_broadcast, rewrite_progress
from point2vec.train.logging import EvaluationListener, describe
from point2vec.train.saver import Saver, score_of
from point2vec.train.schedule import seed_from
from point2vec.train.trainer import callbacks_of
from point2vec.utils.errors import UserError, require

_REQUEUE = getattr(signal, "SIGUSR1", None)  # what the sbatch template asks for near the time limit
_SECONDS_BETWEEN_LINES = 30


class DrawsFromTheStep(Callback):
    """Derives each batch's random draws, and a resumed run's position, from the step."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def on_train_batch_start(
        self, trainer: Trainer, task: LightningModule, batch: object, batch_idx: int
    ) -> None:
        micro_batch = batch_idx % trainer.accumulate_grad_batches
        seed_from(self._seed, trainer.global_rank, trainer.global_step, micro_batch)

    def on_load_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            plan = as_task(task).plan
            rewrite_progress(checkpoint, trainer, plan.steps_per_epoch, plan.batches_per_epoch)


class ExactResume(DrawsFromTheStep):
    """Makes a resumed run end with the same weights as one that never stopped.

    Every random draw follows from the step, so there is no random state to save. It needs a
    `point2vec.DataModule`, whose order follows from the step too, and takes its seed from there.
    """

    def __init__(self) -> None:
        super().__init__(seed=0)

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, DataModule):
            raise UserError(
                "ExactResume needs datamodule=point2vec.DataModule(...), since a DataLoader cannot "
                "continue in the middle of an epoch."
            )
        self._seed = data.seed


class CountStreamsInSteps(Callback):
    """A stream has no epochs. Where it runs out it starts again, at another step on each rank."""

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        plan = as_task(task).plan
        if not plan.is_stream:
            return
        trainer.fit_loop.max_epochs = -1
        trainer.check_val_every_n_epoch = None
        if not isinstance(trainer.val_check_interval, int):
            require(
                trainer.val_check_interval == 1,
                "A stream has no length, so trainer.val_check_interval must count batches.",
            )
            trainer.val_check_interval = plan.batches_per_epoch

    def on_train_epoch_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._has_batches = False

    def on_train_batch_start(self, *_: Any) -> None:
        self._has_batches = True

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if as_task(task).plan.is_stream:
            require(getattr(self, "_has_batches", True), "The training stream gave no batch.")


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
        self._check_between_batches(trainer)

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._check_between_batches(trainer)

    def _check_between_batches(self, trainer: Trainer) -> None:
        """A loader without a length may give each rank another number of batches."""
        counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
        if trainer.world_size == 1 or float("inf") not in counts:
            self.check(trainer)

    def check(self, trainer: Trainer) -> None:
        """Every rank must call this equally often."""
        number = ranks.largest(self.received)
        if not number:
            return
        message = f"Stopped by {signal.Signals(number).name} at step {trainer.global_step}."
        if trainer.state.fn == "fit":
            message += self._save(trainer)
        if trainer.is_global_zero:
            print(message, file=sys.stderr, flush=True)
            job = ranks.slurm_job()
            if number == _REQUEUE and job:
                subprocess.run(["scontrol", "requeue", job], check=False)
        ranks.largest(0)  # an early exit would get rank 0 killed before it is done
        sys.exit(128 + number)

    def _save(self, trainer: Trainer) -> str:
        """Returns how to continue."""
        advice = ""
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, Saver):
                saver.save(trainer)
                if saver.last.exists():
                    command = shlex.join([*self.resume_command, str(saver.last)])
                    advice = f" Continue with: {command}"
        return advice

    def _listen(self) -> None:
        """Replace Lightning's handlers. It puts the original ones back afterwards."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (signal.SIGTERM, signal.SIGINT, _REQUEUE):
            if number is not None:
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


class Validations(EvaluationListener):
    """Has the final weights validated, wherever in an epoch a run ends, and keeps all results."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if is_last_step(trainer, task):
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1

    def on_evaluation(self, trainer: Trainer, row: dict[str, float]) -> None:
        self.rows.append(row)

    def best(self, metric: str | None) -> dict[str, float]:
        if not self.rows or metric is None:
            return {}
        return max(self.rows, key=lambda row: score_of(row, metric))


def is_last_step(trainer: Trainer, task: LightningModule) -> bool:
    return trainer.global_step == as_task(task).plan.total_steps or trainer.should_stop


class RunProgress(ProgressBar, EvaluationListener):
    """One bar for the whole run on a terminal, and a line now and then in a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.enabled = True
        self.bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), transient=True)
        self.printed_at = time.monotonic()

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
        self.enabled = True

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.total_steps = as_task(task).plan.total_steps
        self.row = self.bar.add_task("", total=self.total_steps, completed=trainer.global_step)
        if self.enabled and self.bar.console.is_terminal:
            self.bar.start()

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        metrics = trainer.progress_bar_metrics
        text = f"epoch {trainer.current_epoch}"
        if "loss" in metrics:
            text += f", loss {metrics['loss']:.4f}"
        if "clouds_per_second" in metrics:
            text += f", {metrics['clouds_per_second']:.0f} clouds/s"
        self.bar.update(self.row, completed=trainer.global_step, description=text)

        is_due = time.monotonic() - self.printed_at > _SECONDS_BETWEEN_LINES
        if self.enabled and is_due and not self.bar.console.is_terminal:
            print(f"step {trainer.global_step}/{self.total_steps}: {text}", flush=True)
            self.printed_at = time.monotonic()

    def on_evaluation(self, trainer: Trainer, row: dict[str, float]) -> None:
        if self.enabled and trainer.state.fn == "fit":
            print(describe(row), flush=True)

    def on_train_end(self, *_: Any) -> None:
        self.bar.live.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
