"""The settings that a checkpoint remembers. They are data, and never cause an import."""

import inspect
import re
import shlex
import sys
from collections.abc import Collection
from typing import Any

from point2vec.model.loading import ModelFile
from point2vec.train.config_classes import Classes, names_under, without_settings
from point2vec.train.config_keys import CLASS_KEYS, REGISTRIES, STOCK_CLASSES, recipe
from point2vec.utils.errors import UserError, require
from point2vec.utils.settings import CLASSES, Flat, constructor_parameters, is_plain_type, is_under

_NEVER_IMPORTS = "a file never makes point2vec import anything"
_CLASS_WORDS = {"class_path", "init_args", "dict_kwargs"}  # in a key, they choose a class
_MAY_HOLD_A_MAPPING = re.compile(r"[{\[]|[:?](\s|$)")  # when text is read as YAML


def recall(
    checkpoint: ModelFile, chosen: Flat, flags: Collection[str], command: str, classes: Classes
) -> Flat:
    """What `checkpoint` remembers. Each class that it names must be among those `chosen` now."""
    settings = recipe(checkpoint.settings)  # whatever else the file holds, we did not write
    if command not in ("fit", "script"):
        kept = ("model", "data", "seed_everything")
        settings = {key: value for key, value in settings.items() if is_under(key, kept)}
    named_again = {*chosen, *flags, *classes.given_as_objects}

    for key in STOCK_CLASSES:
        if not _is_one_of_torchs(settings.get(key)):
            require(
                key in named_again,
                f"{checkpoint.path}: its run has its own {key}, and {_NEVER_IMPORTS}. "
                f"Give --{key} and its settings again.",
            )
            del settings[key]
    for group in ("model", "data"):
        settings = _with_users_class(checkpoint, settings, group, chosen, named_again, classes)
    for key, value in settings.items():
        is_plain = _are_class_codes(value) if key == CLASSES else _is_plain(value)
        if key not in CLASS_KEYS.values() and not _CLASS_WORDS.isdisjoint(key.split(".")):
            is_plain = False  # the parser would put such keys together again
        require(
            is_plain or key in STOCK_CLASSES,
            f"{checkpoint.path}: is damaged: its setting {key} is not a plain value.",
        )
    for group in REGISTRIES:
        settings = _with_plugin(checkpoint, settings, group, chosen, command, classes)
    return settings


def _with_users_class(
    checkpoint: ModelFile,
    settings: Flat,
    group: str,
    chosen: Flat,
    named_again: Collection[str],
    classes: Classes,
) -> Flat:
    """For a run with the user's own task or DataModule, or one that is given such a class now."""
    key = CLASS_KEYS[group]
    saved = settings.get(key)
    current = chosen.get(key)
    if saved is None and current is None:
        return settings
    has_other_data = group == "data" and "data.data_dir" in named_again
    if key not in chosen and not has_other_data:
        raise UserError(
            f"{checkpoint.path}: was trained with the class {saved}, and {_NEVER_IMPORTS}. If you "
            f"trust that class, name it: --{group} {shlex.quote(str(saved))}."
        )
    known = classes.settings_of(group, current, {"task": checkpoint.manifest.task})
    if group == "data" and None in (saved, current):  # the manifest has what the model needs
        known = {"probes"}
    settings = without_settings(settings, group, names_under(settings, group) - known)
    if current is None:
        return settings

    parameters = constructor_parameters(classes.imported[current])
    for name, value in dict(settings).items():
        parameter = parameters.get(name.split(".")[1]) if is_under(name, [group]) else None
        if parameter is not None and _could_import(parameter, value):
            require(
                any(is_under(other, [name]) or is_under(name, [other]) for other in named_again),
                f"{checkpoint.path}: its setting {name} may name a class or a function, and "
                f"{_NEVER_IMPORTS}. Give that setting again.",
            )
            del settings[name]
    return settings | {key: current}


def _could_import(parameter: inspect.Parameter, value: Any) -> bool:
    """Whether the parser might take this value of a user's argument for an import path."""
    if isinstance(value, list):
        return any(_could_import(parameter, member) for member in value)
    if not isinstance(value, str):
        return isinstance(value, dict)
    if parameter.annotation is parameter.empty:
        is_text = isinstance(parameter.default, str) or parameter.default in (None, parameter.empty)
        return not is_text or bool(_MAY_HOLD_A_MAPPING.search(value))
    return not is_plain_type(parameter.annotation)


def _with_plugin(
    checkpoint: ModelFile, settings: Flat, group: str, chosen: Flat, command: str, classes: Classes
) -> Flat:
    """For a run with the user's own encoder, augmentation or objective."""
    registry = REGISTRIES[group]
    saved = str(settings.get(registry.key, registry.default))
    if saved in registry.built_in:
        return settings
    current = chosen.get(registry.key)
    is_for_training = group == "augment" and checkpoint.manifest.task != "pretrain"
    if current is None and is_for_training and command in ("validate", "test"):
        current = registry.default
    if current is None or (group == "objective" and current in registry.built_in):
        raise UserError(
            f"{checkpoint.path}: was trained with the class {saved}, and {_NEVER_IMPORTS}. If you "
            f"trust that class, name it: --{registry.key} {shlex.quote(saved)}, or "
            f"{registry.base.__name__.lower()}=... in Python."
        )
    section = f"model.{group}"
    unknown = names_under(settings, section) - classes.settings_of(section, current, settings)
    settings = without_settings(settings, section, unknown)
    return settings | {registry.key: current}  # the class may have moved


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(_is_plain(member) for member in value)
    return not isinstance(value, dict)


def _are_class_codes(classes: Any) -> bool:
    """Names and whole numbers cannot make the parser import anything. Any other value could."""
    if not isinstance(classes, dict):
        return _is_plain(classes)
    for codes in classes.values():
        listed = codes if isinstance(codes, list) else [codes]
        if any(type(code) is not int for code in listed):
            return False
    return True


def _is_one_of_torchs(choice: Any) -> bool:
    """Whether this is no class, or one of torch's with arguments that name no other."""
    if choice is None:
        return True
    if not isinstance(choice, dict) or not choice.keys() <= {"class_path", "init_args"}:
        return False
    module, _, name = str(choice.get("class_path")).rpartition(".")
    if not is_under(module, ["torch.optim", "pytorch_lightning.cli"]):
        return False
    if module not in sys.modules or not isinstance(vars(sys.modules[module]).get(name), type):
        return False
    arguments = choice.get("init_args", {})
    return isinstance(arguments, dict) and _names_nothing(list(arguments.values()))


def _names_nothing(value: Any) -> bool:
    if isinstance(value, list):
        return all(_names_nothing(member) for member in value)
    if isinstance(value, str):
        return value.isidentifier()
    return not isinstance(value, dict)
