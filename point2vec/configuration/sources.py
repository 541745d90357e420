"""Decides which settings lie beneath the flags: from config files, and from checkpoints.

From weakest to strongest: a checkpoint's architecture; the config files, in order; the settings of
the run that --ckpt_path continues; config keys that have changed since that run began; the flags.
"""

import argparse
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from point2vec.checkpoints.stored import Stored, read_stored
from point2vec.configuration.choices import (
    REGISTRIES,
    Flat,
    admit_classes,
    overlay,
    without_replaced,
)
from point2vec.configuration.remembered import recall, recipe
from point2vec.configuration.shipped import read_named_config
from point2vec.configuration.tasks import TASK_CONFIGS
from point2vec.errors import UserError, require, warn
from point2vec.nn.encoder import DROPOUTS, ENCODERS
from point2vec.settings import flatten
from point2vec.training.run_folder import job_tag, requeued_checkpoint
from point2vec.training.trainer import DEFAULTS

PRETRAINED = "model.pretrained_ckpt_path"
# Settings that the first release lacked, and that configs of that release have gained since.
_SINCE_FORMAT_1 = (
    *("data.drop_strays", "model.optimizer.name", "model.objective.crop."),
    *("model.objective.global_temperature", "model.encoder.patch_dropout"),
    *(f"model.augment.{name}" for name in ("jitter", "crop", "drop", "tumble", "mirror")),
)
_ROOT = "trainer.default_root_dir"


@dataclass(frozen=True)
class Sources:
    beneath: Flat  # everything beneath the flags
    flags: list[str]  # those that are left to parse
    given_flags: list[str]  # the keys of all flags
    from_files: Flat
    remembered: Flat
    task: str
    checkpoint: Stored | None  # --ckpt_path
    pretrained: Stored | None
    requeued: bool


def gather_sources(command: str, arguments: list[str]) -> Sources:
    early, flags = _early_flags(arguments)
    files: Flat = {}
    for name in early.pop("config"):
        contents = read_named_config(name)
        admit_classes(contents)
        files = overlay(files, contents)
    admit_classes(early)
    given = files | early

    root = Path(given.get(_ROOT) or DEFAULTS["default_root_dir"])
    own_run = requeued_checkpoint(root, job_tag(arguments)) if command == "fit" else None
    path, encoder = own_run or given.get("ckpt_path"), given.get(ENCODERS.key)
    checkpoint = read_stored(path, encoder) if path else None
    # A resumed fine-tune has its weights already, wherever the pretrained file has gone.
    start = given.get(PRETRAINED) if checkpoint is None else None
    pretrained = read_stored(start, encoder) if start else None

    if checkpoint is not None and checkpoint.run:
        files = _known_to(checkpoint, files)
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
        beneath = _architecture(pretrained, with_head=False) | beneath
    elif given.get("task") == "segment_scenes":
        beneath = overlay(without_replaced(_usual_scene_model(), early), beneath)
    beneath = overlay(beneath, early)

    task = beneath.get("task", "pretrain")
    require(
        task in list(TASK_CONFIGS),
        f"task is {task!r}; it must be one of {', '.join(TASK_CONFIGS)}.",
    )
    keys = flag_keys(arguments)
    return Sources(
        beneath, flags, keys, files, remembered, task, checkpoint, pretrained, bool(own_run)
    )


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


def _architecture(stored: Stored, with_head: bool) -> Flat:
    manifest = stored.manifest
    encoder = {k: v for k, v in asdict(manifest.encoder).items() if k not in DROPOUTS}
    model = {"encoder": encoder, "num_points": manifest.preprocessing.num_points}
    config = manifest.data_config()
    data = {
        name: getattr(config, name) or None
        for name in ("scale", "channels", "voxel_size", "drop_strays")
    }
    if not with_head:
        return flatten({"model": model, "data": data})
    data["classes"] = config.classes
    if manifest.head is not None:
        model["head"] = asdict(manifest.head)
    elif stored.origin.endswith("data2vec-pc"):
        model["objective"] = {"name": "data2vec"}
    return flatten({"task": manifest.task, "model": model, "data": data})


def _known_to(stored: Stored, files: Flat) -> Flat:
    """A shipped config may have gained settings since an earlier release began the run."""
    younger = [k for k in files if k.startswith(_SINCE_FORMAT_1) and k not in stored.settings]
    if younger:
        warn(
            f"{stored.path}: is older than {', '.join(younger)}. Only a flag changes these for it."
        )
    return {key: value for key, value in files.items() if key not in younger}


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
