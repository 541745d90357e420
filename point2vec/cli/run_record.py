"""What a checkpoint of `fit` records of its run, and what may change when that run is resumed.

A change of a setting is obeyed and shown, or else it is refused.
"""

import json
from typing import Any

from pytorch_lightning import Callback, Trainer

from point2vec.cli.lightning_cli import require_enough_batches
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import RUN_KEY
from point2vec.train import ranks
from point2vec.train.config_keys import STOCK_CLASSES, recipe
from point2vec.train.datamodule import DataModule, has_validation_data
from point2vec.train.loggers import wandb_id
from point2vec.train.schedule import plan_for
from point2vec.train.settings import Settings
from point2vec.train.tasks import Task
from point2vec.utils.errors import require
from point2vec.utils.settings import Flat

# Each of these decides which clouds a step sees.
_FIXED_FACTS = {
    "global_batch_size": "Leave --data.batch_size and --data.global_batch_size out.",
    "training_clouds": "Use the same data.",
    "steps_per_epoch": "Keep trainer.limit_train_batches, or scale it with the accumulation.",
}
_FIXED_SETTINGS = (
    "model.objective.name",
    "model.pretrained_ckpt_path",
    "model.lora.alpha",
    "model.optimizer.name",
    "data.voxel_size",
    "data.labels_per_class",
    "data.label_fraction",
    *STOCK_CLASSES,
)
_BATCH_SIZES = ("data.batch_size", "data.global_batch_size")
_LENGTHS = ("trainer.max_steps", "trainer.max_epochs")


class RunRecord(Callback):
    """Puts into each checkpoint all that `fit --ckpt_path` needs to continue without a config."""

    def __init__(self, settings: Settings) -> None:
        self._resumed = settings.checkpoint
        earlier: Flat = {}
        if self._resumed is not None:
            _require_same_settings(self._resumed, settings)
            earlier = self._resumed.run or {}
        self.values: Flat = {
            "settings": recipe(settings.flat),
            "from_files": earlier.get("from_files", {}) | recipe(settings.layers.from_files),
            "wandb_id": earlier.get("wandb_id"),
        }

    def plan_ahead(self, trainer: Trainer, task: Task[Any], data: DataModule) -> None:
        """Find whatever can be wrong with the schedule before any other rank starts."""
        batch_size = data.batch_size(trainer)
        task.require_two_clouds(batch_size > 1)
        plan = plan_for(trainer, data.batches_per_epoch(trainer))
        validates = data.splits.held_out("val") is not None and bool(trainer.limit_val_batches)
        if validates:
            require_enough_batches(trainer, data, "val")
            _require_interval_within_an_epoch(trainer, plan.batches_per_epoch)
        self._note(
            training_clouds=len(data.splits.train),
            global_batch_size=batch_size * trainer.world_size * trainer.accumulate_grad_batches,
            steps_per_epoch=plan.steps_per_epoch,
            total_steps=plan.total_steps,
            validates=validates,
        )

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        """A user's own DataModule tells its length only once it has been set up."""
        if "total_steps" in self.values:
            return
        plan = task.plan
        validates = has_validation_data(trainer) and bool(trainer.limit_val_batches)
        if validates:
            _require_interval_within_an_epoch(trainer, plan.batches_per_epoch)
        self._note(
            training_clouds=None,
            global_batch_size=None,
            steps_per_epoch=None if plan.is_stream else plan.steps_per_epoch,
            total_steps=plan.total_steps,
            validates=validates,
        )

    def _note(self, **facts: Any) -> None:
        self.values.update(facts)
        if self._resumed is not None:
            _require_same_schedule(self._resumed, self.values)
            _say_what_changes(self._resumed, self.values["settings"])

    def has_finished_training(self) -> bool:
        """Whether the resumed run has no step left."""
        resumed = self._resumed
        if resumed is None or resumed.run is None:
            return False
        if "total_steps" in self.values:
            return resumed.step >= self.values["total_steps"]
        settings = self.values["settings"]
        is_as_long = all(resumed.settings.get(key) == settings[key] for key in _LENGTHS)
        return is_as_long and resumed.step >= resumed.run["total_steps"]

    def fact(self, name: str) -> Any:
        """Of this run, or else of the run that it resumes."""
        earlier = self._resumed.run if self._resumed else None
        return self.values.get(name, (earlier or {}).get(name))

    def on_save_checkpoint(self, trainer: Any, task: Any, checkpoint: dict[str, Any]) -> None:
        self.values["wandb_id"] = wandb_id(trainer) or self.values["wandb_id"]
        checkpoint[RUN_KEY] = json.dumps(self.values, default=str)


def _require_interval_within_an_epoch(trainer: Trainer, batches: int) -> None:
    require(
        trainer.check_val_every_n_epoch is None or trainer.val_check_interval <= batches,
        f"trainer.val_check_interval exceeds an epoch's {batches} batches. "
        "To count across epochs, add --trainer.check_val_every_n_epoch null.",
    )


def _require_same_settings(resumed: ModelFile, settings: Settings) -> None:
    require(
        resumed.resumable,
        f"{resumed.path}: holds weights, but no training state of `point2vec fit` to resume. "
        "To start from it, pass it as --model.pretrained_ckpt_path.",
    )
    saved = resumed.settings | settings.layers.remembered
    current = settings.flat
    keys = list(_FIXED_SETTINGS)
    has_scheduler = current.get("lr_scheduler")
    if has_scheduler:  # whose state holds the rates, and would win
        keys += [key for key in current if key.startswith("model.optimizer.")]
    for key in keys:
        before = saved.get(key)
        after = current.get(key)
        if not has_scheduler:
            before = _class_path(before)
            after = _class_path(after)
        require(
            before == after,
            f"{resumed.path}: its run has {key} {before}, which cannot change on resuming.",
        )


def _class_path(choice: Any) -> object:
    return choice.get("class_path") if isinstance(choice, dict) else choice


def _require_same_schedule(resumed: ModelFile, run: Flat) -> None:
    saved = resumed.run or {}
    fixed = dict(_FIXED_FACTS)
    scheduler = _class_path(run["settings"].get("lr_scheduler"))
    if "OneCycleLR" in str(scheduler):
        fixed["total_steps"] = "Its cycle cannot be laid out anew."
    if run["training_clouds"] is None:
        fixed["steps_per_epoch"] = "Keep the data, its batch size and the number of devices."
    for name, remedy in fixed.items():
        require(
            saved[name] == run[name],
            f"{resumed.path}: its run has {name} {saved[name]}, and this one would have "
            f"{run[name]}. {remedy}",
        )


def _as_stored(value: Any) -> Any:
    """A tuple and a list of the same items are the same setting."""
    return json.loads(json.dumps(value, default=str))


def _say_what_changes(resumed: ModelFile, settings: Flat) -> None:
    changes = []
    for key, value in settings.items():
        saved = resumed.settings.get(key, value)
        is_recomputed = key in _BATCH_SIZES and (resumed.run or {}).get("global_batch_size")
        if _as_stored(saved) != _as_stored(value) and not is_recomputed:
            changes.append(f"{key} {saved} -> {value}")
    message = f"Resuming {resumed.path} at step {resumed.step}"
    ranks.say(f"{message}, with {', '.join(changes)}" if changes else message)
