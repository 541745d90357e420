"""How a checkpoint is written: whole or not at all, and never with diverged weights."""

import os
import shutil
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from point2vec.atomic import replacing
from point2vec.checkpoints.stored import load_restricted
from point2vec.errors import require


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
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch's own complaint hides a full disk
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def duplicate(source: Path, target: Path) -> None:
    """A second name for the same bytes. This is safe, since a save never changes a file."""
    with replacing(target) as draft:
        try:
            if not os.access(source, os.W_OK):  # `replacing` opens the file to flush it
                raise PermissionError(source)
            draft.hardlink_to(source)
        except OSError:  # another disk, or one without hard links
            shutil.copyfile(source, draft)
