"""The settings that a checkpoint remembers. They are data, and never cause an import."""

import shlex
import sys
from collections.abc import Collection
from typing import Any

from point2vec.checkpoints.stored import Stored
from point2vec.configuration.choices import REGISTRIES, STOCK_CLASSES, Flat, keep_settings_of
from point2vec.errors import UserError, require
from point2vec.objectives import OBJECTIVES
from point2vec.settings import CLASSES

# The hardware, loggers and callbacks are chosen anew.
_OF_THE_TRAINER = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches", "log_every_n_steps"),
)
_KEPT = ("task", "seed_everything", *STOCK_CLASSES, *(f"trainer.{x}" for x in _OF_THE_TRAINER))


def recipe(settings: Flat) -> Flat:
    """The settings that are worth remembering."""
    return {k: v for k, v in settings.items() if k in _KEPT or k.startswith(("model.", "data."))}


def recall(stored: Stored, given: Flat, flags: Collection[str], command: str) -> Flat:
    """What `stored` remembers, with each class that it names replaced by one that the user gave."""
    settings = recipe(stored.settings)  # whatever else a file holds, we did not write
    if command not in ("fit", "script"):
        settings = {k: v for k, v in settings.items() if k.startswith(("model.", "data.", "seed"))}
    for key in STOCK_CLASSES:
        if not _needs_no_import(settings.get(key)):
            require(
                key in given or key in flags,
                f"{stored.path}: its run has its own {key}, and a file never makes point2vec "
                f"import anything. Give --{key} and its settings again.",
            )
            del settings[key]
    for key, value in settings.items():
        require(
            key in STOCK_CLASSES or _is_plain(_class_codes(value) if key == CLASSES else value),
            f"{stored.path}: is damaged: its setting {key} is not a plain value.",
        )
    for group in REGISTRIES:
        settings = _with_given_class(stored, settings, group, given, command)
    return settings


def _with_given_class(
    stored: Stored, settings: Flat, group: str, given: Flat, command: str
) -> Flat:
    registry = REGISTRIES[group]
    then, now = str(settings.get(registry.key, registry.default)), given.get(registry.key)
    if then in registry.built_in:
        return settings
    only_trains = group == "augment" and stored.manifest.task != "pretrain"
    if now is None and only_trains and command in ("validate", "test"):
        now = registry.default
    if now is None or (registry is OBJECTIVES and now in registry.built_in):
        raise UserError(
            f"{stored.path}: was trained with the class {then}, and a file never makes point2vec "
            f"import anything. If you trust that class, name it: --{registry.key} "
            f"{shlex.quote(then)}, or {registry.base.__name__.lower()}=... in Python."
        )
    return keep_settings_of(settings, group, now) | {registry.key: now}  # it may have moved


def _class_codes(classes: Any) -> Any:
    """Names and whole numbers cannot make the parser import anything. Any other value could."""
    lists = classes.values() if isinstance(classes, dict) else [[]]
    codes = [code for own in lists for code in (own if isinstance(own, list) else [own])]
    return codes if isinstance(classes, dict) and all(type(x) is int for x in codes) else classes


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list) else not isinstance(value, dict)


def _needs_no_import(choice: Any) -> bool:
    """Whether this is one of torch's classes, with arguments that name no other."""
    if choice is None:
        return True
    if not isinstance(choice, dict) or not choice.keys() <= {"class_path", "init_args"}:
        return False
    module, _, name = str(choice.get("class_path")).rpartition(".")
    is_stock = f"{module}.".startswith(("torch.optim.", "pytorch_lightning.cli."))
    is_loaded = module in sys.modules and isinstance(vars(sys.modules[module]).get(name), type)
    arguments = choice.get("init_args", {})
    return (
        is_stock
        and is_loaded
        and isinstance(arguments, dict)
        and _names_nothing([*arguments.values()])
    )


def _names_nothing(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_names_nothing, value))
    return value.isidentifier() if isinstance(value, str) else not isinstance(value, dict)
