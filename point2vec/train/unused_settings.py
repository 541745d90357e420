"""Warns of settings that the user gave, and that the command will not use."""

from collections.abc import Iterator, Sequence

from point2vec.data.augmentation import DAMAGE, AugmentConfig
from point2vec.nn.encoder import DROPOUTS
from point2vec.train.config_keys import DATA_CLASS, PRETRAINED
from point2vec.train.config_layers import Layers
from point2vec.utils.errors import warn
from point2vec.utils.settings import Flat, is_under

Rule = tuple[Sequence[str], str]  # keys or groups without an effect, and why
_TRAINING_KEYS = (
    "model.optimizer",
    "model.compile",
    "model.cuda_graphs",
    "model.frozen_epochs",
    "model.iou_weight",
    "model.adapt",
    "model.estimate_shares",
    "model.head.dropout",
    "model.objective.teacher",
    *(f"model.encoder.{name}" for name in DROPOUTS),
    "optimizer",
    "lr_scheduler",
    "save_every_minutes",
    "trainer.min_epochs",
    "trainer.max_epochs",
    "trainer.min_steps",
    "trainer.max_steps",
    "trainer.max_time",
    "trainer.limit_train_batches",
    "trainer.accumulate_grad_batches",
    "trainer.val_check_interval",
    "trainer.check_val_every_n_epoch",
    "trainer.gradient_clip_val",
    "trainer.gradient_clip_algorithm",
    "trainer.num_sanity_val_steps",
    "trainer.log_every_n_steps",
    "trainer.enable_checkpointing",
)
_TRAINING_KEYS_OF_THE_DATA = (
    "data.global_batch_size",
    "data.batch_size",
    "data.num_workers",
    "data.balanced",
    "data.label_fraction",
    "data.labels_per_class",
)
_CROP_SETTINGS = ("temperature", "cut", "jitter", "tumble", "tilt", "clutter", "share")


def warn_of_unused(command: str, layers: Layers, settings: Flat) -> None:
    """Of flags. A config file may serve several commands, so only its augmentation counts."""
    keys = list(layers.flag_keys)
    if layers.checkpoint is not None:
        saved = layers.checkpoint.settings
        for key in layers.from_files:
            is_edited = key in saved and saved[key] != settings.get(key)
            if is_edited and key.startswith("model.augment."):
                keys.append(key)
    keys = list(dict.fromkeys(keys))

    rules = [*_rules_of_the_command(command, settings), *_rules_of_the_model(settings)]
    if DATA_CLASS not in settings:  # a user's class gives its own meanings to its arguments
        rules += _rules_of_the_data(command, layers.task_class.name, settings)
    for groups, reason in rules:
        unused = [key for key in keys if is_under(key, groups)]
        if unused:
            verb = "has" if len(unused) == 1 else "have"
            warn(f"{', '.join(unused)} {verb} no effect: {reason}")
            keys = [key for key in keys if key not in unused]


def _rules_of_the_command(command: str, settings: Flat) -> Iterator[Rule]:
    evaluates = command in ("test", "validate")
    is_frozen = command == "fewshot --frozen"
    has_second_view = settings.get("model.objective.name") in ("byol", "dino")
    has_second_view |= bool(settings.get("model.objective.crop.weight"))

    if evaluates or is_frozen:
        yield _TRAINING_KEYS, f"`{command}` does not train."
    if (evaluates and not has_second_view) or is_frozen:
        remedy = "To measure robustness, use `test --corruptions`."
        yield ["model.augment"], f"`{command}` never augments. {remedy}"
    if is_frozen:
        yield ["model.head", "model.lora", "model.label_smoothing"], "an SVM is the head."
    if evaluates:
        yield [PRETRAINED], "the weights are those of --ckpt_path."
    if evaluates and settings.get("data.voxel_size"):
        yield ["model.label_smoothing"], "only training has a loss."
    if command not in ("fit", "test", "script"):  # `fit` hands it on to `test` in the checkpoint
        yield ["model.votes"], "only `test` votes."
    if command == "test":
        yield ["trainer.limit_val_batches"], "use trainer.limit_test_batches."
    else:
        yield ["trainer.limit_test_batches"], "it is for `test`."
    yield ["trainer.limit_predict_batches"], "`point2vec predict` takes every file."
    if settings["trainer.enable_checkpointing"] is False or command.startswith("fewshot"):
        yield ["save_every_minutes"], "this run writes no checkpoints."


def _rules_of_the_model(settings: Flat) -> Iterator[Rule]:
    has_crop = settings.get("model.objective.crop.weight")
    has_damage = False
    for name in DAMAGE:
        has_damage |= settings[f"model.augment.{name}"] != getattr(AugmentConfig, name)

    if not has_damage and not has_crop:
        yield ["model.augment.often"], "no kind of damage is set."
    if settings["model.optimizer.warmup_steps"] is not None:
        yield ["model.optimizer.warmup_epochs"], "model.optimizer.warmup_steps is set."
    if settings.get("model.head.kind") == "linear":
        yield ["model.head.width", "model.head.dropout"], "a linear head has no hidden layers."
    if settings.get("model.objective.mask.kind") not in ("inverse_block", None):
        yield ["model.objective.mask.blocks"], "it is for the mask inverse_block."
    if has_crop == 0:
        keys = [f"model.objective.crop.{name}" for name in _CROP_SETTINGS]
        yield keys, "model.objective.crop.weight is 0."
    if settings.get("model.adapt.weight") == 0:
        yield ["model.adapt.temperature", "model.adapt.teacher"], "model.adapt.weight is 0."
    if settings.get("model.objective.global_weight") == 0:
        yield ["model.objective.global_temperature"], "model.objective.global_weight is 0."


def _rules_of_the_data(command: str, task: str, settings: Flat) -> Iterator[Rule]:
    if command in ("test", "validate", "fewshot --frozen"):
        yield _TRAINING_KEYS_OF_THE_DATA, f"`{command}` does not train."
    if settings["data.batch_size"]:
        yield ["data.global_batch_size"], "data.batch_size is set."
    if not settings["data.channels"]:
        keys = ["model.augment.channel_drop", "model.augment.channel_jitter"]
        yield keys, "the model has no channels."
    if task != "segment" and settings["data.voxel_size"] is None:
        remedy = "Use data.columns to say which columns are x, y and z."
        yield ["data.label_column"], f"this task uses no labels of points. {remedy}"
    if settings.get("model.adapt.weight"):
        yield ["data.labels_per_class", "data.fully_labelled"], "adapting reads no labels."
