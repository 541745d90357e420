"""What `fit` adds to Lightning's Trainer, beside the `Saver`."""

import math
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress
from torch import nn

from point2vec.data.batches import Batch
from point2vec.data.config import DataConfig
from point2vec.data.corpus import open_objects
from point2vec.data.packing import CloudSet
from point2vec.evaluation import probes
from point2vec.model.model import run_in_batches
from point2vec.train import ranks
from point2vec.train.datamodule import DataModule, as_task, evaluation_loader
from point2vec.train.logging import describe, is_validating_in_fit, latest_validation, log_agreed
from point2vec.train.saver import Saver, merit
from point2vec.train.schedule import rewrite_progress, seed_from
from point2vec.train.trainer import callbacks_of, disable_sigterm_broadcast
from point2vec.utils.errors import UserError, require

_REQUEUE = getattr(signal, "SIGUSR1", None)  # what the sbatch template asks for near the time limit
_SECONDS_BETWEEN_LINES = 30


class ExactResume(Callback):
    """Derives each batch's random draws, and a resumed run's position, from the step.

    There is then no random state to save. It needs a `point2vec.DataModule`, whose order follows
    from the step too, and takes its seed from there.
    """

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

    def on_train_batch_start(
        self, trainer: Trainer, task: LightningModule, batch: object, batch_idx: int
    ) -> None:
        in_step = batch_idx % trainer.accumulate_grad_batches
        seed_from(self._seed, trainer.global_rank, trainer.global_step, in_step)

    def on_load_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit":
            rewrite_progress(checkpoint, trainer, as_task(task).plan)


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
        number = ranks.largest(self.received)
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
            if number == _REQUEUE and (job := ranks.slurm_job()):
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


class FreezeTransformer(Callback):
    """Freezes the encoder's transformer for the first `epochs` epochs, or for "all".

    Unlike setting `requires_grad` by hand, this keeps the ranks equal under DDP. A task installs it
    by itself when `model.frozen_epochs` is set.
    """

    def __init__(self, epochs: int | Literal["all"]) -> None:
        self._epochs = epochs
        self._parameters: list[nn.Parameter] = []

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage == "fit":
            weights = as_task(task).encoder.transformer.parameters()
            self._parameters = [weight for weight in weights if weight.requires_grad]
            # DDP only ever synchronises what needs a gradient when it wraps the model.
            self._require_gradients(self._epochs != "all")

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        steps = as_task(task).plan.steps_per_epoch
        self._until = math.inf if self._epochs == "all" else self._epochs * steps

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if trainer.strategy.model is task:  # without DDP, the gradients need not be computed
            self._require_gradients(trainer.global_step >= self._until)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step < self._until:
            for weight in self._parameters:
                weight.grad = None  # not zero: weight decay would still move the weights

    def teardown(self, *_: Any, **__: Any) -> None:
        self._require_gradients(True)

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _require_gradients(self, required: bool) -> None:
        for weight in self._parameters:
            weight.requires_grad_(required)


class LinearProbes(Callback):
    """At each validation, fits linear SVMs to the embeddings of each labelled folder.

    It logs `probe_<folder>_svm` and `probe_<folder>_svm_standardised`. A run without validation
    data is probed at the ends of the epochs at which it would have validated.
    """

    def __init__(self, *folders: str | PathLike[str] | DataConfig) -> None:
        self._configs: dict[str, DataConfig] = {}
        for folder in folders:
            config = folder if isinstance(folder, DataConfig) else DataConfig(str(folder))
            name = Path(str(config.data_dir)).resolve().name.partition(":")[0]
            name = re.sub(r"\W+", "_", name.lower())
            require(name not in self._configs, f"There are two probes on folders called {name}.")
            self._configs[name] = config
        self._sets: dict[str, tuple[CloudSet, CloudSet]] = {}

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        self.open(task)

    def open(self, task: LightningModule) -> None:
        how = as_task(task).manifest.preprocessing
        require(how.voxel_size is None, "A probe classifies objects, and this task has scenes.")
        for name in self._configs.keys() - self._sets.keys():
            config = self._configs[name]
            corpus = open_objects(config, how)
            self._sets[name] = probes.probe_splits(corpus, str(config.data_dir), "val")

    def on_validation_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._probe(trainer, task)

    def on_test_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._probe(trainer, task)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.val_dataloaders or not trainer.limit_val_batches:
            return
        if (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0:
            with evaluating(task):
                self._probe(trainer, task)

    def _probe(self, trainer: Trainer, task: LightningModule) -> None:
        scores, heartbeat = {}, partial(stop_if_signalled, trainer)
        for name, config in self._configs.items():
            sets = [_embed(trainer, task, of, config.eval_batch_size) for of in self._sets[name]]
            for probe in ("svm", "svm_standardised"):
                score = partial(probes.score, probe, *sets)
                scores[f"probe_{name}_{probe}"] = ranks.on_main_rank(score, heartbeat)
        log_agreed(task, scores)


def _embed(
    trainer: Trainer, task: LightningModule, clouds: CloudSet, batch_size: int
) -> probes.Embedded:
    """Each rank embeds its share."""
    encoder, how = as_task(task).encoder, as_task(task).manifest.preprocessing
    loader = evaluation_loader(trainer, clouds, how.num_points, batch_size)

    def batches() -> Iterator[Batch]:
        for batch in loader:
            if batch.indices:  # and is no filler
                yield batch
            stop_if_signalled(trainer)

    own = [index for some in loader.sampler for index in some]
    embed = partial(how.over_poses, encoder.embed)
    rows = run_in_batches(embed, batches(), len(own), how, task.device)
    everyones = ranks.gather_in_order(dict(zip(own, rows, strict=True)))
    return probes.Embedded(np.stack(everyones), clouds.labels)


@contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Afterwards each module is in its own mode again, which for a frozen one is not `train`."""
    modes = [(module, module.training) for network in networks for module in network.modules()]
    for network in networks:
        network.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


class Validations(Callback):
    """Has the final weights validated, wherever in an epoch a run ends, and keeps all results."""

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if is_last_step(trainer, task):
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.rows.append(latest_validation(trainer))

    def best(self, key: str | None) -> dict[str, float]:
        return max(self.rows, key=lambda row: merit(row, key)) if self.rows and key else {}


def is_last_step(trainer: Trainer, task: LightningModule) -> bool:
    return trainer.global_step == as_task(task).plan.total_steps or trainer.should_stop


class RunProgress(ProgressBar):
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
        if self.enabled and is_validating_in_fit(trainer):
            print(describe(latest_validation(trainer)), flush=True)

    def on_train_end(self, *_: Any) -> None:
        self.bar.live.stop()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
