"""Keeps a run's Weights & Biases files in its folder, and a resumed run in the same W&B run."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import WandbLogger


@contextmanager
def continuing_wandb(folder: Path, resumed: Mapping[str, Any] | None) -> Iterator[None]:
    """What the user has set, in the environment or on the logger, wins."""
    defaults = {"WANDB_DIR": str(folder), "WANDB_RUN_ID": (resumed or {}).get("wandb_id")}
    ours = {
        name: str(value) for name, value in defaults.items() if value and name not in os.environ
    }
    was_running, exit_code = _current_run() is not None, 1
    os.environ.update(ours)
    try:
        yield
        exit_code = 0
    finally:  # or a later run in this process would log into this one
        if not was_running and _current_run() is not None:
            sys.modules["wandb"].finish(exit_code)
            sys.modules["wandb"].teardown()  # it reads the environment only once
        for name in ours:
            os.environ.pop(name, None)


def wandb_id(trainer: Trainer) -> str | None:
    loggers = [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
    return loggers[0].version if loggers else None


def _current_run() -> object:
    return getattr(sys.modules.get("wandb"), "run", None)
