"""The keys that name a class, and the two ways of writing them.

LightningCLI writes a class as `class_path`, with its arguments under `init_args`. We also take
`name: byol`, with the arguments beside it. Both become the same dotted keys.
"""

import re
from collections.abc import Mapping
from typing import Any

from point2vec.data.augmentation import AUGMENTATIONS
from point2vec.model.manifest import upgrade
from point2vec.nn.encoders import ENCODERS
from point2vec.objectives import OBJECTIVES
from point2vec.utils.errors import require
from point2vec.utils.registry import Registry
from point2vec.utils.settings import Flat, flatten, nest

PRETRAINED = "model.pretrained_ckpt_path"
MODEL_CLASS = "model.class_path"
DATA_CLASS = "data.class_path"
# By their group under `model`.
REGISTRIES: dict[str, Registry[Any]] = {
    "encoder": ENCODERS,
    "augment": AUGMENTATIONS,
    "objective": OBJECTIVES,
}
# Each group whose class can be chosen, with the key that names that class.
CLASS_KEYS = {
    "model": MODEL_CLASS,
    "data": DATA_CLASS,
    **{f"model.{group}": registry.key for group, registry in REGISTRIES.items()},
}
STOCK_CLASSES = ("optimizer", "lr_scheduler")  # LightningCLI's flags, which keep their `init_args`
# The hardware, loggers and callbacks are chosen anew when a run resumes.
_REMEMBERED_OF_THE_TRAINER = (
    "max_epochs",
    "max_steps",
    "accumulate_grad_batches",
    "limit_train_batches",
    "overfit_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "check_val_every_n_epoch",
    "val_check_interval",
    "limit_val_batches",
    "log_every_n_steps",
)
_REMEMBERED = {"task", "seed_everything", *STOCK_CLASSES}
_REMEMBERED |= {f"trainer.{name}" for name in _REMEMBERED_OF_THE_TRAINER}
_ARGUMENTS_OF_A_GROUP = re.compile(rf"^({'|'.join(map(re.escape, CLASS_KEYS))})\.init_args\.")


def dotted_settings(config: Mapping[str, Any]) -> Flat:
    """A config's nested mapping, by dotted keys. It imports nothing."""
    settings: Flat = {}
    for key, value in flatten(config).items():
        key = short_key(key)
        if isinstance(value, Mapping) and _group_of(key) in CLASS_KEYS:
            members = {f"{_group_of(key)}.{name}": member for name, member in value.items()}
            unfolded = dotted_settings(members)
        else:
            unfolded = {key: value}
        for name in unfolded:
            require(name not in settings, f"{name} is given twice. Delete one of the two.")
        settings |= unfolded
    return upgrade(settings)


def short_key(key: str) -> str:
    """`model.init_args.encoder.class_path` and `model.encoder` both become `model.encoder.name`."""
    while _ARGUMENTS_OF_A_GROUP.match(key):
        key = _ARGUMENTS_OF_A_GROUP.sub(r"\1.", key)
    return CLASS_KEYS.get(key.removesuffix(".class_path"), key)


def _group_of(key: str) -> str | None:
    """The group whose class this key names."""
    for group, class_key in CLASS_KEYS.items():
        if key == class_key:
            return group
    return None


def as_config(settings: Flat) -> dict[str, Any]:
    """The nested mapping to save. A user's own task or DataModule is written as Lightning does."""
    config = nest(settings)
    for group in ("model", "data"):
        class_path = config[group].pop("class_path", None)
        if class_path is not None:
            config[group] = {"class_path": class_path, "init_args": config[group]}
    return config


def recipe(settings: Flat) -> Flat:
    """The settings that a checkpoint remembers."""
    remembered = {}
    for key, value in settings.items():
        if key in _REMEMBERED or key.startswith(("model.", "data.")):
            remembered[key] = value
    return remembered
