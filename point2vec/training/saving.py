"""When checkpoints are written, and how: whole or not at all."""

import time
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO

from point2vec.atomic import replacing
from point2vec.checkpoints.stored import load_restricted
from point2vec.errors import require
from point2vec.training import ranks

SECONDS_BETWEEN_SAVES = 20 * 60


class AtomicCheckpointIO(TorchCheckpointIO):
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        require(
            all(weight.isfinite().all() for weight in checkpoint["state_dict"].values()),
            f"Training diverged: the weights are not finite at step {checkpoint['global_step']}, "
            f"so {path} is left as it was. Lower --model.optimizer.lr.",
        )
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's own complaint hides a full disk
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return load_restricted(Path(path))


class Saver(Checkpoint):
    """Writes last.ckpt after each epoch and every 20 minutes, and best.ckpt when a task says so."""

    def __init__(self, folder: Path) -> None:
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"
        self.saved_step = self.seen_step = 0
        self.saved_at = time.monotonic()

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.saved_step = self.seen_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if trainer.global_step == self.seen_step:  # still accumulating
            return
        self.seen_step = trainer.global_step
        overdue = ranks.largest(time.monotonic() - self.saved_at > SECONDS_BETWEEN_SAVES)[0]
        if overdue or trainer.global_step % task.plan.steps_per_epoch == 0:
            self.save(trainer)

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self.save(trainer)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if task.best.get("step") == trainer.global_step and not trainer.sanity_checking:
            trainer.save_checkpoint(self.best)
            trainer.save_checkpoint(self.last)  # again, for it to know of the new best

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        if trainer.global_step != self.saved_step:
            trainer.save_checkpoint(self.last)
            self.saved_step, self.saved_at = trainer.global_step, time.monotonic()
