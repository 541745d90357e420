"""What a checkpoint remembers of its run, and what may change on resuming.

A change is obeyed and shown, or refused.
"""

import json
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.checkpoints.manifest import RUN_KEY
from point2vec.checkpoints.stored import Stored
from point2vec.configuration.choices import STOCK_CLASSES, Flat
from point2vec.configuration.remembered import recipe
from point2vec.configuration.settings import Settings
from point2vec.errors import require
from point2vec.runs.wandb_run import wandb_id
from point2vec.training import ranks
from point2vec.training.csv_log import CsvLog
from point2vec.training.schedule import Plan

# Each of these decides which clouds a step sees.
_FIXED = {
    "global_batch_size": "Leave --data.batch_size and --data.global_batch_size out.",
    "training_clouds": "Use the same data.",
    "steps_per_epoch": "Keep trainer.limit_train_batches, or scale it with the accumulation.",
}
_FIXED_KEYS = (
    *("model.objective.name", "model.pretrained_ckpt_path", "model.lora.alpha"),
    *("model.optimizer.name", "data.voxel_size", "data.labels_per_class", "data.label_fraction"),
)
_ABOUT_BATCHES = ("data.batch_size", "data.global_batch_size")


class RunRecord(Callback):
    """Puts into each checkpoint all that `fit --ckpt_path` needs to continue without a config."""

    def __init__(self, settings: Settings) -> None:
        earlier = (settings.checkpoint and settings.checkpoint.run) or {}
        self.values: Flat = {
            "settings": recipe(settings.flat()),
            "from_files": earlier.get("from_files", {}) | recipe(settings.sources.from_files),
            "wandb_id": earlier.get("wandb_id"),
        }

    def note_schedule(self, plan: Plan, clouds: int, global_batch_size: int) -> None:
        self.values.update(
            training_clouds=clouds,
            global_batch_size=global_batch_size,
            steps_per_epoch=plan.steps_per_epoch,
            total_steps=plan.total_steps,
        )

    def on_save_checkpoint(
        self, trainer: Trainer, task: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self.values["wandb_id"] = wandb_id(trainer) or self.values["wandb_id"]
        checkpoint[RUN_KEY] = json.dumps(self.values, default=str)


def check_settings(stored: Stored, settings: Settings) -> None:
    require(
        stored.resumable,
        f"{stored.path}: holds weights, but no training state of `point2vec fit` to resume. "
        "To start from its encoder, pass it as --model.pretrained_ckpt_path.",
    )
    unstated = {"model.optimizer.name": "adamw"}  # by format 1
    then, now = unstated | stored.settings | settings.sources.remembered, settings.flat()
    fixed = {key: (then.get(key), now.get(key)) for key in _FIXED_KEYS}
    for key in STOCK_CLASSES:
        fixed[key] = then.get(key), now.get(key)
        if not now.get("lr_scheduler"):  # a scheduler's state holds the rates, and would win
            fixed[key] = _class_path(then.get(key)), _class_path(now.get(key))
    if now.get("lr_scheduler"):
        fixed |= {k: (then.get(k), v) for k, v in now.items() if k.startswith("model.optimizer.")}
    for key, (before, after) in fixed.items():
        require(
            before == after,
            f"{stored.path}: its run has {key} {before}, which cannot change on resuming.",
        )


def _class_path(choice: Any) -> object:
    return choice.get("class_path") if isinstance(choice, dict) else choice


def check_schedule(stored: Stored, record: RunRecord) -> None:
    run, now = stored.run or {}, record.values["settings"]
    fixed = dict(_FIXED)
    if "OneCycleLR" in str(_class_path(now.get("lr_scheduler"))):
        fixed["total_steps"] = "Its cycle cannot be laid out anew."
    for name, remedy in fixed.items():
        require(
            run[name] == record.values[name],
            f"{stored.path}: its run has {name} {run[name]}, and this one would have "
            f"{record.values[name]}. {remedy}",
        )
    changes = [
        f"{key} {stored.settings[key]} -> {value}"
        for key, value in now.items()
        if stored.settings.get(key, value) != value and key not in _ABOUT_BATCHES
    ]
    ranks.say(
        f"Resuming {stored.path} at step {stored.step}"
        + (f", with {', '.join(changes)}" if changes else "")
    )


def was_reported(stored: Stored) -> bool:
    """False for a run that was stopped during its final validation."""
    return (_folder(stored) / "results.json").exists()


def continue_log(stored: Stored, trainer: Trainer) -> None:
    if trainer.is_global_zero and isinstance(trainer.logger, CsvLog):
        trainer.logger.continue_from(_folder(stored) / "metrics.csv", stored.step or 0)


def _folder(stored: Stored) -> Path:
    return stored.path.parent.parent
