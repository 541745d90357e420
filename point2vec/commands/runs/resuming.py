"""What may change when a run is resumed. A change is obeyed and shown, or refused."""

import shutil
from pathlib import Path

from point2vec.atomic import replacing
from point2vec.checkpoints.stored import Stored, read_stored
from point2vec.commands.runs.layers import Flat, recipe
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.datasets.corpus import Corpus
from point2vec.errors import require
from point2vec.tasks.task import Task
from point2vec.training import ranks
from point2vec.training.csv_log import CsvLog
from point2vec.training.schedule import Plan
from point2vec.training.trainer import Trainer

# Each of these decides which clouds a step sees.
_FIXED = {
    "global_batch_size": "Leave --data.batch_size and --data.global_batch_size out.",
    "training_clouds": "Use the same data.",
    "steps_per_epoch": "Keep trainer.limit_train_batches, or scale it with the accumulation.",
}
_ABOUT_BATCHES = ("data.batch_size", "data.global_batch_size")


def provenance(cli: RunCLI, plan: Plan, corpus: Corpus) -> Flat:
    """What a checkpoint remembers of its run."""
    earlier = cli.layers.checkpoint and cli.layers.checkpoint.run
    return {
        "settings": recipe(cli.settings()),
        "from_files": (earlier["from_files"] if earlier else {}) | recipe(cli.layers.from_files),
        "training_clouds": len(corpus.train),
        "global_batch_size": plan.global_batch_size,
        "steps_per_epoch": plan.steps_per_epoch,
        "total_steps": plan.total_steps,
    }


def was_reported(stored: Stored) -> bool:
    """False for a run that was stopped during its final validation."""
    return (stored.path.parent.parent / "results.json").exists()


def carry_over(stored: Stored, task: Task, trainer: Trainer, folder: Path) -> None:
    """Begin the new folder with the run's log and best checkpoint so far."""
    task.best = (stored.run or {})["best"]
    if not trainer.is_global_zero:
        return
    if isinstance(trainer.logger, CsvLog):
        trainer.logger.continue_from(stored.path.parent.parent / "metrics.csv", stored.step or 0)
    best, copy = stored.path.with_name("best.ckpt"), folder / "checkpoints" / "best.ckpt"
    if best.exists() and not copy.exists() and read_stored(best).step == task.best.get("step"):
        with replacing(copy) as draft:
            shutil.copyfile(best, draft)


def check(stored: Stored, task: Task) -> None:
    run: Flat = stored.run or {}
    require(
        stored.resumable,
        f"{stored.path}: holds weights, but no training state of ours to resume. "
        "To start from its encoder, pass it as --model.pretrained_ckpt_path.",
    )
    for name, remedy in _FIXED.items():
        require(
            run[name] == task.provenance[name],
            f"{stored.path}: its run has {name} {run[name]}, and this one would have "
            f"{task.provenance[name]}. {remedy}",
        )
    then, now = run["settings"], task.provenance["settings"]
    for key in ("model.objective.name", "model.pretrained_ckpt_path"):
        require(
            then.get(key) == now.get(key),
            f"{stored.path}: its run has {key} {then.get(key)}, which cannot change on resuming.",
        )
    for part, module in task.named_children():
        stored.load_into(module, part)  # names the keys, if a setting changed the model's shape
    changes = [
        f"{key} {then.get(key)} -> {value}"
        for key, value in now.items()
        if then.get(key, value) != value and key not in _ABOUT_BATCHES
    ]
    ranks.say(
        f"Resuming {stored.path} at step {stored.step}"
        + (f", with {', '.join(changes)}" if changes else "")
    )
