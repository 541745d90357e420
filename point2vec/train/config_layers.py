"""Decides which settings lie beneath the flags: from config files, and from checkpoints.

From weakest to strongest: a checkpoint's architecture; the config files, in order; the settings of
the run that --ckpt_path continues; config keys that have changed since that run began; the flags.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from point2vec.model.loading import ModelFile, read_model_file
from point2vec.nn.encoder import DROPOUTS, ENCODERS
from point2vec.objectives import OBJECTIVES
from point2vec.train.config_files import read_named_config
from point2vec.train.config_schema import REGISTRIES, STOCK_CLASSES, TASK_CONFIGS, Flat
from point2vec.train.ranks import job_tag, requeued_checkpoint
from point2vec.train.trainer import DEFAULTS
from point2vec.utils.errors import UserError, require
from point2vec.utils.settings import CLASSES, flatten

PRETRAINED = "model.pretrained_ckpt_path"
_ROOT, _TARGET = "trainer.default_root_dir", "data.target"
# The hardware, loggers and callbacks are chosen anew.
_OF_THE_TRAINER = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches", "log_every_n_steps"),
)
_KEPT = ("task", "seed_everything", *STOCK_CLASSES, *(f"trainer.{x}" for x in _OF_THE_TRAINER))


@dataclass(frozen=True)
class Sources:
    beneath: Flat  # everything beneath the flags
    flags: list[str]  # those that are left to parse
    given_flags: list[str]  # the keys of all flags
    from_files: Flat
    remembered: Flat
    task: str
    checkpoint: ModelFile | None  # --ckpt_path
    pretrained: ModelFile | None
    requeued: bool


def gather_sources(command: str, arguments: list[str]) -> Sources:
    early, flags = _early_flags(arguments)
    files: Flat = {}
    for name in early.pop("config"):
        contents = read_named_config(name)
        admit_classes(contents)
        files = overlay(files, contents)
    admit_classes(early)
    if command == "fit" and _ROOT not in files | early:
        early |= _root_of((files | early).get("ckpt_path"))
    given = files | early
    if given.get("task") == "classify" and (given.get(_TARGET) or _TARGET in flag_keys(flags)):
        early["task"] = given["task"] = "regress"

    root = Path(given.get(_ROOT) or DEFAULTS["default_root_dir"])
    own_run = requeued_checkpoint(root, job_tag(arguments)) if command == "fit" else None
    path, encoder = own_run or given.get("ckpt_path"), given.get(ENCODERS.key)
    checkpoint = read_model_file(path, encoder) if path else None
    # A resumed fine-tune has its weights already, wherever the pretrained file has gone.
    start = given.get(PRETRAINED) if checkpoint is None else None
    pretrained = read_model_file(start, encoder) if start else None

    beneath, remembered = without_replaced(files, early), {}
    if checkpoint is not None:
        task = given.get("task", checkpoint.manifest.task)
        require(
            task == checkpoint.manifest.task,
            f"{checkpoint.path}: its task is {checkpoint.manifest.task}, but the config's is "
            f"{task}. To fine-tune from it, pass it as --{PRETRAINED}.",
        )
        remembered = recall(checkpoint, given, flag_keys(flags), command)
        beneath = overlay(_architecture(checkpoint, with_head=True) | beneath, remembered)
        if checkpoint.settings:
            beneath = _continue(beneath, files, early, checkpoint.run)
    elif pretrained is not None:
        takes_head = given.get("task") == pretrained.manifest.task == "segment_scenes"
        beneath = _architecture(pretrained, takes_head) | beneath
    elif given.get("task") == "segment_scenes":
        beneath = overlay(without_replaced(_usual_scene_model(), early), beneath)
    beneath = overlay(beneath, early)

    task = beneath.get("task", "pretrain")
    require(
        task in list(TASK_CONFIGS),
        f"task is {task!r}; it must be one of {', '.join(TASK_CONFIGS)}.",
    )
    keys, requeued = flag_keys(arguments), bool(own_run)
    return Sources(beneath, flags, keys, files, remembered, task, checkpoint, pretrained, requeued)


def _root_of(resumed: str | None) -> Flat:
    """A resumed run stays beside its first part, wherever that has been moved."""
    folder = Path(str(resumed)).expanduser().parent
    run = folder.absolute().parent
    is_in_a_run = resumed and folder.name == "checkpoints" and (run / "config.yaml").is_file()
    return {_ROOT: os.path.normpath(folder / ".." / "..")} if is_in_a_run else {}


def flag_keys(flags: list[str]) -> list[str]:
    return [re.split("[=+]", flag[2:])[0] for flag in flags if flag.startswith("--")]


def _early_flags(arguments: list[str]) -> tuple[Flat, list[str]]:
    """Take out the flags that decide which other options exist."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for key in ("task", "ckpt_path", _ROOT, PRETRAINED, *(r.key for r in REGISTRIES.values())):
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS)
    try:
        early, flags = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See `point2vec fit --help`.") from error
    return {key: None if value == "null" else value for key, value in vars(early).items()}, flags


def _architecture(stored: ModelFile, with_head: bool) -> Flat:
    manifest, how = stored.manifest, stored.manifest.preprocessing
    encoder = {k: v for k, v in asdict(manifest.encoder).items() if k not in DROPOUTS}
    model = {"encoder": encoder, "num_points": how.num_points}
    data: Flat = {
        "scale": None if how.voxel_size else how.scale,
        "channels": how.channel_names or None,
        "voxel_size": how.voxel_size,
        "drop_strays": how.drop_strays,
    }
    if not with_head:
        return flatten({"model": model, "data": data})
    data["classes"] = manifest.scene_classes
    if manifest.task == "regress":
        data["target"] = manifest.class_names[0]
    if manifest.head is not None:
        model["head"] = asdict(manifest.head)
    elif stored.origin.endswith("data2vec-pc"):
        model["objective"] = {"name": "data2vec"}
    return flatten({"task": manifest.task, "model": model, "data": data})


def _usual_scene_model() -> Flat:
    """Not in segment_scenes.yaml, where it would override that of a pretrained checkpoint."""
    kept = "model.num_points", "model.encoder.", "data.voxel_size", "data.channels"
    return {k: v for k, v in read_named_config("pretrain_scenes").items() if k.startswith(kept)}


def _continue(settings: Flat, files: Flat, early: Flat, run: Flat | None) -> Flat:
    then = run["from_files"] if run else {}
    changed = {k: v for k, v in recipe(files).items() if k not in then or then[k] != v}
    if run:
        # The global batch continues; a per-device size would change it with the device count.
        settings = settings | {"data.batch_size": None}
        settings["data.global_batch_size"] = run["global_batch_size"]
    names = {r.key: files[r.key] for r in REGISTRIES.values() if r.key in files}
    kept = without_replaced(names | changed, early)
    return overlay(settings, {key: value for key, value in changed.items() if key in kept})


# The settings that name a class, and so decide which further settings exist


def admit_classes(settings: Flat) -> None:
    """Import the classes that the user names. Never call this on what a file remembers."""
    for registry in REGISTRIES.values():
        if registry.key in settings:
            registry.admit(settings[registry.key])


def overlay(below: Flat, above: Flat) -> Flat:
    return without_replaced(below, above) | above


def without_replaced(below: Flat, above: Flat) -> Flat:
    """`below`, less the settings of the classes that `above` replaces.

    Objectives give their own meaning to the same names, so a new one starts afresh. A new encoder
    or augmentation keeps those settings that it has too.
    """
    for group, registry in REGISTRIES.items():
        name = above.get(registry.key)
        if name not in (None, below.get(registry.key, registry.default)):
            below = keep_settings_of(below, group, None if registry is OBJECTIVES else name)
    return below


def keep_settings_of(settings: Flat, group: str, name: str | None) -> Flat:
    """Within `model.<group>`, keep only what the class `name` has, and not the class's name."""
    config = REGISTRIES[group].config_class(name) if name else None
    kept = {field.name for field in fields(config)} - {"name"} if config else set()
    return {
        key: value
        for key, value in settings.items()
        if not key.startswith(f"model.{group}.") or key.split(".")[2] in kept
    }


# What a checkpoint remembers is data, and never causes an import.


def recipe(settings: Flat) -> Flat:
    """The settings that are worth remembering."""
    return {k: v for k, v in settings.items() if k in _KEPT or k.startswith(("model.", "data."))}


def recall(stored: ModelFile, given: Flat, flags: Collection[str], command: str) -> Flat:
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
    stored: ModelFile, settings: Flat, group: str, given: Flat, command: str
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
    are_harmless = isinstance(arguments, dict) and _names_nothing([*arguments.values()])
    return is_stock and is_loaded and are_harmless


def _names_nothing(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_names_nothing, value))
    return value.isidentifier() if isinstance(value, str) else not isinstance(value, dict)
