"""Decides which settings lie beneath the flags.

From weakest to strongest: a checkpoint's architecture; the environment; the config files, in order;
the settings of the run that --ckpt_path continues; config keys that have been edited since that run
began; the flags.
"""

import argparse
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from point2vec.model.loading import ModelFile, read_model_file, shipped_models
from point2vec.nn.encoder import DROPOUTS
from point2vec.nn.encoders import ENCODERS
from point2vec.train.config_classes import (
    SETTINGS_FOR_ANY_DATA,
    Classes,
    data_parameters,
    names_under,
    without_settings,
)
from point2vec.train.config_files import (
    is_shipped,
    parse_config,
    read_named_config,
    shipped_configs,
)
from point2vec.train.config_keys import (
    CLASS_KEYS,
    DATA_CLASS,
    MODEL_CLASS,
    PRETRAINED,
    dotted_settings,
    recipe,
    short_key,
)
from point2vec.train.config_recall import recall
from point2vec.train.datamodule import DataModule
from point2vec.train.ranks import is_main_process, job_tag, requeued_checkpoint
from point2vec.train.trainer import DEFAULTS
from point2vec.utils.errors import UserError, require, warn
from point2vec.utils.files import user_path
from point2vec.utils.runs import checkpoints_in, chosen_checkpoint
from point2vec.utils.settings import Flat, flatten, is_under

_ROOT = "trainer.default_root_dir"
_TARGET = "data.target"
_UP_AXIS = "data.up_axis"
_CPU_RECIPE = "pretrain_cpu"
_FLAG = re.compile(r"--([\w.]+)(.*)", re.DOTALL)  # its key, and any `+` or `=value`


@dataclass(frozen=True)
class Layers:
    task_class: Any
    data_class: Any
    base_config: Flat  # everything beneath the flags
    flags: list[str]  # those that are left to parse
    flag_keys: list[str]  # of all flags
    from_files: Flat
    remembered: Flat
    checkpoint: ModelFile | None  # --ckpt_path
    pretrained: ModelFile | None
    is_requeued: bool


def gather_layers(command: str, arguments: list[str], classes: Classes) -> Layers:
    """`command` is one of ours, or "script" for the settings that a program gives."""
    arguments = [_with_short_key(argument) for argument in arguments]
    config_names, early_flags, flags = _early_flags(arguments)
    classes.admit(early_flags)
    files = _read_files(command, config_names, early_flags, classes)

    requeued = _requeued_run(command, arguments, files | early_flags)
    early_flags |= _resolved_paths(command, files | early_flags, requeued)
    chosen = files | early_flags
    has_target = chosen.get(_TARGET) or _TARGET in keys_of(flags)
    if has_target and chosen.get("task") == "classify" and not chosen.get(MODEL_CLASS):
        early_flags["task"] = chosen["task"] = "regress"

    checkpoint = pretrained = None
    remembered: Flat = {}
    base_config = classes.without_replaced(files, early_flags)
    if chosen.get("ckpt_path"):
        checkpoint = read_model_file(chosen["ckpt_path"], chosen.get(ENCODERS.key))
        _require_same_task(checkpoint, chosen)
        remembered = recall(checkpoint, chosen, keys_of(flags), command, classes)
        base_config = _continued(checkpoint, remembered, files, early_flags, classes)
    elif chosen.get(PRETRAINED):
        pretrained = read_model_file(chosen[PRETRAINED], chosen.get(ENCODERS.key))
        takes_head = chosen.get("task") == pretrained.manifest.task == "segment_scenes"
        base_config = _architecture(pretrained, takes_head, chosen, classes) | base_config
    elif chosen.get("task") == "segment_scenes":
        scene_model = classes.without_replaced(_default_scene_model(), early_flags)
        base_config = classes.overlay(scene_model, base_config)
    elif _wants_any_pose(config_names, chosen, flags):
        position = _shipped_stems(config_names).index(_CPU_RECIPE) + 1
        config_names.insert(position, str(shipped_configs()["any_pose"]))
        with_overlay = _read_files(command, config_names, early_flags, classes)
        base_config = classes.without_replaced(with_overlay, early_flags)
    base_config = classes.overlay(base_config, early_flags)

    return Layers(
        task_class=classes.task_of(base_config),
        data_class=classes.data_of(base_config),
        base_config=base_config,
        flags=flags,
        flag_keys=keys_of(arguments),
        from_files=files,
        remembered=remembered,
        checkpoint=checkpoint,
        pretrained=pretrained,
        is_requeued=requeued is not None,
    )


# Flags, files and the environment


def keys_of(flags: list[str]) -> list[str]:
    matches = [_FLAG.match(flag) for flag in flags]
    return [match[1] for match in matches if match]


def _with_short_key(argument: str) -> str:
    flag = _FLAG.match(argument)
    return f"--{short_key(flag[1])}{flag[2]}" if flag else argument


def _early_flags(arguments: list[str]) -> tuple[list[str], Flat, list[str]]:
    """The configs' names, the flags that decide which other options exist, and the other flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for key in ("task", "ckpt_path", _ROOT, PRETRAINED, *CLASS_KEYS.values()):
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS)
    try:
        parsed, other_flags = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. See `point2vec fit --help`.") from error

    values = vars(parsed)
    config_names = values.pop("config")
    early_flags: Flat = {}
    for key, value in values.items():
        if key in CLASS_KEYS.values() and value.startswith("{"):  # a class with its arguments
            early_flags |= dotted_settings({key: parse_config(value)})
        else:
            early_flags[key] = None if value == "null" else value
    return config_names, early_flags, other_flags


def _read_files(command: str, config_names: list[str], early_flags: Flat, classes: Classes) -> Flat:
    """The config files in order, above the environment as in any LightningCLI."""
    variables = _environment(command, os.environ)
    layers = [(variables, False)]  # each with whether it ships with point2vec
    layers += [(read_named_config(name), is_shipped(name)) for name in config_names]
    if "config" in variables:
        name = variables.pop("config")
        layers.insert(0, (read_named_config(name), is_shipped(name)))
    chosen: Flat = {}
    for layer, _ in layers:
        classes.admit(layer)
        chosen |= layer
    has_our_data = issubclass(classes.data_of(chosen | early_flags), DataModule)

    files: Flat = {}
    for layer, ships in layers:
        if ships and not has_our_data:  # our `data_dir` must not replace the class's own default
            ours_alone = names_under(layer, "data") - set(SETTINGS_FOR_ANY_DATA)
            layer = without_settings(layer, "data", ours_alone)
        files = classes.overlay(files, layer)
    for key, value in variables.items():
        if files.get(key) != value:
            warn(f"{key} from the environment has no effect: a config sets it. Use a flag.")
    return files


def _environment(command: str, variables: Mapping[str, str]) -> Flat:
    """PL_FIT__TRAINER__MAX_STEPS is trainer.max_steps of `fit`."""
    prefix = f"PL_{command.upper()}__"
    settings = {}
    for name, value in variables.items():
        if name.startswith(prefix):
            key = name.removeprefix(prefix).lower().replace("__", ".")
            settings[short_key(key)] = value
    return settings


# From what the user names to the files that are meant


def _requeued_run(command: str, arguments: list[str], chosen: Flat) -> Path | None:
    if command != "fit":
        return None
    root = chosen.get(_ROOT) or _root_of(chosen.get("ckpt_path")) or DEFAULTS["default_root_dir"]
    return requeued_checkpoint(user_path(root), job_tag(arguments))


def _resolved_paths(command: str, chosen: Flat, requeued: Path | None) -> Flat:
    """A run remembers the very files, since the newest run of a folder changes."""
    announce = command != "script" and is_main_process()
    resolved: Flat = {}
    if requeued is not None:
        resolved["ckpt_path"] = str(requeued)
    elif chosen.get("ckpt_path"):
        resolved["ckpt_path"] = _checkpoint(command, chosen, announce)

    checkpoint = resolved.get("ckpt_path")
    if not checkpoint and _is_a_folder_of_runs(chosen.get(PRETRAINED)):
        resolved[PRETRAINED] = str(chosen_checkpoint(chosen[PRETRAINED], announce))
    root = _root_of(checkpoint)
    if root and command == "fit" and _ROOT not in chosen:
        resolved[_ROOT] = root
    return resolved


def _checkpoint(command: str, chosen: Flat, announce: bool) -> str | None:
    """`last` and `best` are those of the newest run below the root folder."""
    name = str(chosen["ckpt_path"])
    if name in ("last", "best") and not Path(name).exists():
        root = user_path(chosen.get(_ROOT) or DEFAULTS["default_root_dir"])
        if checkpoints_in(root):
            return str(chosen_checkpoint(root, announce, file_name=f"{name}.ckpt"))
        starts_anew = command == "fit" and name == "last" and "task" in chosen
        require(starts_anew, f"ckpt_path is {name}, but no run in {root} has a checkpoint.")
        warn(f"No run in {root} has a checkpoint yet, so this run starts from its beginning.")
        return None
    if _is_a_folder_of_runs(name):
        return str(chosen_checkpoint(name, announce))
    return name


def _is_a_folder_of_runs(name: str | None) -> bool:
    """A shipped model wins over a folder of its name."""
    if not name or name in shipped_models():
        return False
    return Path(name).expanduser().is_dir()


def _root_of(checkpoint: str | None) -> str | None:
    """A resumed run stays beside its first part, wherever that has been moved."""
    if not checkpoint:
        return None
    folder = Path(checkpoint).expanduser().parent
    run = folder.absolute().parent
    if folder.name == "checkpoints" and (run / "config.yaml").is_file():
        return os.path.normpath(folder / ".." / "..")
    return None


# What a model's file contributes


def _require_same_task(checkpoint: ModelFile, chosen: Flat) -> None:
    saved = checkpoint.manifest.task
    task = chosen.get("task", saved)
    require(
        task == saved,
        f"{checkpoint.path}: its task is {saved}, but the config's is {task}. "
        f"To fine-tune from it, pass it as --{PRETRAINED}.",
    )


def _continued(
    checkpoint: ModelFile, remembered: Flat, files: Flat, early_flags: Flat, classes: Classes
) -> Flat:
    """The checkpoint's settings above the files, and above those the keys edited since."""
    chosen = files | early_flags
    settings = _architecture(checkpoint, True, chosen, classes)
    settings |= classes.without_replaced(files, early_flags)
    settings = classes.overlay(settings, remembered)
    if not checkpoint.settings:
        return settings

    run = checkpoint.run or {}
    data_class = classes.data_of(chosen)
    if run.get("global_batch_size") and "global_batch_size" in data_parameters(data_class):
        # The global batch continues. A size for each device would change it with their number.
        settings["data.global_batch_size"] = run["global_batch_size"]
        settings.pop("data.batch_size", None)

    saved_files = run.get("from_files", {})
    edited = {}
    for key, value in recipe(files).items():
        if key not in saved_files or saved_files[key] != value:
            edited[key] = value
    class_names = {key: files[key] for key in CLASS_KEYS.values() if key in files}
    still_valid = classes.without_replaced(class_names | edited, early_flags)
    edited = {key: value for key, value in edited.items() if key in still_valid}

    # The same command again names a folder, whose newest run is another one by now.
    if _is_a_folder_of_runs(chosen.get(PRETRAINED)):
        edited.pop(PRETRAINED, None)
        early_flags.pop(PRETRAINED, None)
    return classes.overlay(settings, edited)


def _architecture(file: ModelFile, with_head: bool, chosen: Flat, classes: Classes) -> Flat:
    manifest = file.manifest
    preprocessing = manifest.preprocessing
    encoder = asdict(manifest.encoder)
    for name in DROPOUTS:
        encoder.pop(name, None)
    config: dict[str, Any] = {
        "model": {"encoder": encoder, "num_points": preprocessing.num_points},
        "data": {
            "scale": None if preprocessing.voxel_size else preprocessing.scale,
            "channels": preprocessing.channel_names or None,
            "voxel_size": preprocessing.voxel_size,
            "drop_strays": preprocessing.drop_strays,
        },
    }
    if with_head:
        config["task"] = manifest.task
        config["data"]["classes"] = manifest.scene_classes
        if manifest.task == "regress":
            config["data"]["target"] = manifest.class_names[0]
        if manifest.head is not None:
            config["model"]["head"] = asdict(manifest.head)
        elif file.origin.endswith("data2vec-pc"):
            config["model"]["objective"] = {"name": "data2vec"}
    if chosen.get(DATA_CLASS):  # its arguments may have other meanings; see `Settings`
        del config["data"]
    return flatten(config)


def _wants_any_pose(config_names: list[str], chosen: Flat, flags: list[str]) -> bool:
    """Whether the recipe for any folder is to train a new encoder on objects in any pose."""
    if _CPU_RECIPE not in _shipped_stems(config_names) or ENCODERS.key in chosen:
        return False
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{_UP_AXIS}", nargs="?", default=chosen.get(_UP_AXIS))
    parsed, _ = parser.parse_known_args(flags)
    return vars(parsed)[_UP_AXIS] == "any"


def _shipped_stems(config_names: list[str]) -> list[str | None]:
    return [Path(name).stem if is_shipped(name) else None for name in config_names]


def _default_scene_model() -> Flat:
    """It is not in segment_scenes.yaml, where it would override a pretrained checkpoint's."""
    kept = ("model.num_points", "model.encoder", "data.voxel_size", "data.channels")
    settings = read_named_config("pretrain_scenes")
    return {key: value for key, value in settings.items() if is_under(key, kept)}
