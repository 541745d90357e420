"""Warns of settings that the user gave, and that this command will not use."""

from collections.abc import Iterator
from typing import Any

from point2vec.configuration.choices import Flat
from point2vec.configuration.sources import PRETRAINED, Sources
from point2vec.errors import warn
from point2vec.nn.encoder import DROPOUTS

Rule = tuple[object, tuple[str, ...], str]  # whether it applies, the keys or groups, and why

_OF_TRAINING = (
    *("model.optimizer", "model.compile", "model.cuda_graphs", "model.frozen_epochs"),
    *("model.iou_weight", "model.estimate_shares", "model.head.dropout", "model.objective.teacher"),
    *(f"model.encoder.{name}" for name in DROPOUTS),
    *("data.global_batch_size", "data.batch_size", "data.num_workers", "data.balanced"),
    *("data.label_fraction", "data.labels_per_class"),
    *("optimizer", "lr_scheduler", "save_every_minutes"),
    *(f"trainer.{bound}_{unit}" for bound in ("min", "max") for unit in ("epochs", "steps")),
    *("trainer.max_time", "trainer.limit_train_batches", "trainer.accumulate_grad_batches"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch"),
    *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"),
    *("trainer.num_sanity_val_steps", "trainer.log_every_n_steps", "trainer.enable_checkpointing"),
)
_OF_THE_CROP = "temperature", "cut", "jitter", "tumble", "share"


def warn_of_unused(command: str, sources: Sources, settings: Flat) -> None:
    """Of flags. A config file may serve several commands, so only its augmentation counts."""
    given = list(sources.given_flags)
    if sources.checkpoint is not None:
        then = sources.checkpoint.settings
        changed = [key for key in sources.from_files if then.get(key) != settings.get(key)]
        given += [key for key in changed if key.startswith("model.augment.") and key in then]
    for applies, groups, reason in _rules(command, sources, settings):
        unused = [key for key in given if any(f"{key}.".startswith(f"{one}.") for one in groups)]
        if applies and unused:
            names = list(dict.fromkeys(unused))
            warn(f"{', '.join(names)} {'have' if names[1:] else 'has'} no effect: {reason}")
            given = [key for key in given if key not in unused]


def _rules(command: str, sources: Sources, settings: Flat) -> Iterator[Rule]:
    def of_model(name: str) -> Any:
        return settings.get(f"model.{name}")

    evaluates, is_frozen = command in ("test", "validate"), command == "fewshot --frozen"
    has_second_view = of_model("objective.name") == "byol" or of_model("objective.crop.weight")
    is_of_scenes = settings["data.voxel_size"] is not None

    yield evaluates or is_frozen, _OF_TRAINING, f"`{command}` does not train."
    yield (
        (evaluates and not has_second_view) or is_frozen,
        ("model.augment",),
        f"`{command}` never augments. To measure robustness, use `test --corruptions`.",
    )
    yield is_frozen, ("model.head", "model.lora", "model.label_smoothing"), "an SVM is the head."
    yield evaluates, (PRETRAINED,), "the weights are those of --ckpt_path."
    yield evaluates and is_of_scenes, ("model.label_smoothing",), "only training has a loss."
    # `fit` hands it on to `test` in the checkpoint.
    yield command not in ("fit", "test", "script"), ("model.votes",), "only `test` votes."
    yield command != "test", ("trainer.limit_test_batches",), "it is for `test`."
    yield command == "test", ("trainer.limit_val_batches",), "use trainer.limit_test_batches."
    yield True, ("trainer.limit_predict_batches",), "`point2vec predict` takes every file."
    yield (
        settings["trainer.enable_checkpointing"] is False or command.startswith("fewshot"),
        ("save_every_minutes",),
        "this run writes no checkpoints.",
    )
    yield settings["data.batch_size"], ("data.global_batch_size",), "data.batch_size is set."
    yield (
        not settings["data.channels"],
        ("model.augment.channel_drop", "model.augment.channel_jitter"),
        "the model has no channels.",
    )
    yield (
        sources.task != "segment" and not is_of_scenes,
        ("data.label_column",),
        "this task uses no labels of points. Use data.columns to say which columns are x, y and z.",
    )
    yield (
        of_model("head.kind") == "linear",
        ("model.head.width", "model.head.dropout"),
        "a linear head has no hidden layers.",
    )
    yield (
        of_model("objective.mask.kind") != "inverse_block",
        ("model.objective.mask.blocks",),
        "it is for the mask inverse_block.",
    )
    yield (
        not of_model("objective.crop.weight"),
        tuple(f"model.objective.crop.{name}" for name in _OF_THE_CROP),
        "model.objective.crop.weight is 0.",
    )
    yield (
        not of_model("objective.global_weight"),
        ("model.objective.global_temperature",),
        "model.objective.global_weight is 0.",
    )
