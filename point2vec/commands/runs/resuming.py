"""What may change when a run is resumed. A change is obeyed and shown, or refused."""

from point2vec.checkpoints.stored import Stored
from point2vec.commands.runs.layers import Flat
from point2vec.errors import require
from point2vec.tasks.task import Task
from point2vec.training import ranks

# Each of these decides which clouds a step sees.
_FIXED = {
    "global_batch_size": "Leave --data.batch_size and --data.global_batch_size out.",
    "training_clouds": "Use the same data.",
    "steps_per_epoch": "Keep trainer.limit_train_batches, or scale it with the accumulation.",
}
_ABOUT_BATCHES = ("data.batch_size", "data.global_batch_size")


def check_resumption(stored: Stored, task: Task) -> None:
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
