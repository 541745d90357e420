"""When and how checkpoints are written: by the clock, whole or not at all, and never diverged."""

import json
import math
import shutil
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from torch import Tensor

from point2vec.model.loading import load_restricted
from point2vec.model.manifest import BEST_KEY, upgrade
from point2vec.train import ranks
from point2vec.train.lightning_private import checkpoint_of
from point2vec.train.logging import EvaluationListener, is_validating_in_fit
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import replacing, user_path, write_json

LONG_VALIDATION_SECONDS = 30
Mode = Literal["min", "max"]
# By the last word of a metric's name, as in `val_mean_error`.
_MODES: dict[str, Mode] = {
    "loss": "min",
    "error": "min",
    "acc": "max",
    "accuracy": "max",
    "iou": "max",
    "miou": "max",
    "r2": "max",
    "svm": "max",
    "standardised": "max",
    "step": "max",
}


@runtime_checkable
class _EmbedsOnSaving(Protocol):
    """A task whose checkpoints hold embeddings of its training clouds."""

    def postponing_embeddings(self) -> AbstractContextManager[None]: ...
    def add_embeddings(self, checkpoint: dict[str, Any]) -> None: ...


class Saver(Checkpoint, EvaluationListener):
    """Writes `last.ckpt` every few minutes, before a long validation, and at the end.

    A file is written beside its target and then renamed, so after a crash it is whole or absent.

    Args:
        folder: Where to write.
        every_minutes: The most training that a crash may cost.
        best_by: A validation metric, such as `val_acc`. The state in which it was best waits in
            memory, and is written as `best.ckpt` with the next save.
        mode: Whether `best_by` is best at its "min" or its "max". Our own metrics need none.
    """

    def __init__(
        self,
        folder: str | PathLike[str],
        every_minutes: float = 5.0,
        best_by: str | None = None,
        mode: Mode | None = None,
    ) -> None:
        require(every_minutes >= 0, "The minutes between saves must not be negative.")
        require(mode in (None, "min", "max"), f'Saver: mode is {mode!r}, not "min" or "max".')
        require(best_by or not mode, "Saver: mode needs best_by.")
        self.last = user_path(folder) / "last.ckpt"
        self._best_file = user_path(folder) / "best.ckpt"
        self._seconds = 60 * every_minutes
        self.monitor = best_by
        self.mode = mode or (mode_of(best_by) if best_by else None)
        self.best: dict[str, float] = {}  # the epoch, the step and the metrics
        self._waiting_best: dict[str, Any] | None = None  # a checkpoint, on rank 0
        self._last_step = self._seen_step = 0
        self._holder: Path | None = None  # a file that holds `_last_step`
        self._saved_buffers: list[Tensor] = []  # as they are in that file
        self._saved_at = time.monotonic()
        self._validation_seconds = math.inf  # the first one may be long

    def on_load_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == "fit" and trainer.ckpt_path:
            self.continue_from(trainer, Path(trainer.ckpt_path), checkpoint["global_step"])

    def continue_from(self, trainer: Trainer, resumed: Path, step: int) -> None:
        """Take over the best epoch so far from the folder of the file that is resumed."""
        self._last_step = step
        self._holder = resumed
        file = resumed.with_name("best.ckpt")
        if trainer.is_global_zero and self.monitor and file.is_file():
            best = _validation_of(file)
            if best and best["step"] <= step:
                self._keep_best(best, file)

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._last_step = self._seen_step = trainer.global_step
        self._saved_buffers = [buffer.clone() for buffer in task.buffers()]
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if trainer.global_step != self._seen_step:  # not while gradients accumulate
            self._seen_step = trainer.global_step
            if ranks.largest(time.monotonic() - self._saved_at >= self._seconds):
                self.save(trainer)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        if is_validating_in_fit(trainer):
            if ranks.largest(self._validation_seconds > LONG_VALIDATION_SECONDS):
                self.save(trainer)
            self._validation_began = time.monotonic()

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if is_validating_in_fit(trainer):
            self._validation_seconds = time.monotonic() - self._validation_began
        super().on_validation_end(trainer, task)

    def on_evaluation(self, trainer: Trainer, row: dict[str, float]) -> None:
        if trainer.state.fn == "fit":
            self.consider(trainer, row)

    def consider(self, trainer: Trainer, validation: dict[str, float]) -> None:
        """Keep the present state as the best one, if it is. Every rank must call this."""
        if self.monitor is None:
            return
        require(
            self.monitor in validation,
            f"Saver: validation logs no {self.monitor}. A task that validates in its own way must "
            "call super() there, or set its `best_by` to a metric that it logs, or to None.",
        )
        score = score_of(validation, self.monitor, self.mode)
        is_best = trainer.is_global_zero and score > score_of(self.best, self.monitor, self.mode)
        is_saved = validation["step"] == self._last_step
        if is_best and is_saved and self._holder and self._has_saved_buffers(trainer):
            self._keep_best(validation, self._holder)
            is_best = False
        if not ranks.largest(is_best):
            return
        task = trainer.lightning_module
        with ExitStack() as stack:
            if isinstance(task, _EmbedsOnSaving):  # a better epoch may come before it is written
                stack.enter_context(task.postponing_embeddings())
            checkpoint = checkpoint_of(trainer)
        if trainer.is_global_zero:
            self.best = validation
            self._waiting_best = _copy_to_cpu(checkpoint)
            if is_saved:  # so no further save need come
                self._write_waiting_best(trainer)

    def _has_saved_buffers(self, trainer: Trainer) -> bool:
        """A validation may have changed a buffer since the save, such as a scene head's shift."""
        pairs = zip(self._saved_buffers, trainer.lightning_module.buffers(), strict=False)
        return all(torch.equal(saved, current) for saved, current in pairs)

    def on_train_end(self, trainer: Trainer, task: LightningModule) -> None:
        self.save(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        with suppress(UserError, RuntimeError):  # the first error is the one to report
            self._write_waiting_best(trainer)

    def save(self, trainer: Trainer) -> None:
        """Every rank must call this equally often."""
        if trainer.global_step == self._last_step:
            return
        checkpoint = checkpoint_of(trainer)  # on all ranks, which may have to gather its state
        if trainer.is_global_zero:
            is_best = self.best.get("step") == trainer.global_step
            if not is_best:
                self._write_waiting_best(trainer)
            write_checkpoint(checkpoint, self.last)
            self._saved_buffers = [buffer.clone() for buffer in trainer.lightning_module.buffers()]
            if is_best:
                self._keep_best(self.best, self.last)
        ranks.largest(0)  # the others wait here, and not in a collective on the GPU
        self._last_step = trainer.global_step
        self._holder = self.last
        self._saved_at = time.monotonic()

    def _write_waiting_best(self, trainer: Trainer) -> None:
        if self._waiting_best is None:
            return
        task = trainer.lightning_module
        try:
            if isinstance(task, _EmbedsOnSaving):
                task.add_embeddings(self._waiting_best)
        finally:  # the weights are worth saving even if the device has failed
            write_checkpoint(self._waiting_best, self._best_file)
            self._keep_best(self.best, self._best_file)

    def _keep_best(self, best: dict[str, float], file: Path) -> None:
        if not (self._best_file.exists() and self._best_file.samefile(file)):
            with replacing(self._best_file) as temp_path:
                shutil.copyfile(file, temp_path)
        # Beside the file and not in it, which may have been written before its validation.
        write_json(self._best_file.with_suffix(".json"), best)
        self.best = best
        self._waiting_best = None


def mode_of(metric: str) -> Mode:
    last_word = metric.replace("/", "_").rpartition("_")[2].lower()
    require(
        last_word in _MODES,
        f'Saver: say whether {metric} is best when low or high, with mode="min" or mode="max".',
    )
    return _MODES[last_word]


def score_of(metrics: Mapping[str, float], name: str, mode: Mode | None = None) -> float:
    """Higher is better, so a metric that is best at its minimum counts negatively."""
    if name not in metrics:
        return -math.inf
    is_lower_better = (mode or mode_of(name)) == "min"
    return -metrics[name] if is_lower_better else metrics[name]


def _validation_of(best: Path) -> dict[str, float] | None:
    """None for a `best.ckpt` that is not ours."""
    contents = load_restricted(best)
    record = best.with_suffix(".json")
    try:
        validation = upgrade(contents).get(BEST_KEY, {})
        if record.is_file():
            validation = json.loads(record.read_text(encoding="utf-8"))
        return validation if validation.get("step") == contents.get("global_step") else None
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(
            f"{record}: is damaged. Remove it, and the best epoch is found anew."
        ) from error


def _copy_to_cpu(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return apply_to_collection(checkpoint, Tensor, lambda x: x.detach().to("cpu", copy=True))


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plug-in that makes every save whole or absent, and every load restricted."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return load_restricted(Path(path))


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    require(
        all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()),
        f"Training diverged: the weights are not finite at step {checkpoint['global_step']}, "
        f"so {path} is left as it was. Lower --model.optimizer.lr.",
    )
    with replacing(path) as temp_path, temp_path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch's own complaint hides a full disk
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
