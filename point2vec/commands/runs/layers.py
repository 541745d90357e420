"""Decides which settings lie beneath the flags: from config files, and from checkpoints.

From weakest to strongest: a checkpoint's architecture; the config files, in order; the settings of
the run that --ckpt_path continues; config keys that have changed since that run began; the flags.
"""

import argparse
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

import point2vec
from point2vec.checkpoints.stored import Stored, read_stored
from point2vec.commands.arguments import Parser, did_you_mean
from point2vec.errors import UserError, require
from point2vec.nn.encoder import DROPOUTS
from point2vec.objectives import OBJECTIVES
from point2vec.settings import flatten
from point2vec.tasks import TASKS
from point2vec.training.run_folder import job_tag, requeued_checkpoint
from point2vec.training.trainer import DEFAULTS

Flat = dict[str, Any]
_OBJECTIVE, _PRETRAINED = "model.objective.name", "model.pretrained_ckpt_path"
# What a checkpoint remembers of the trainer. The hardware is chosen anew, and no class is named.
_RECIPE_OF_TRAINER = (
    *("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches"),
    *("gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_val_batches", "log_every_n_steps"),
)


@dataclass(frozen=True)
class Layers:
    settings: Flat  # everything beneath the flags
    flags: list[str]
    from_files: Flat
    task: str
    objective: str
    checkpoint: Stored | None  # --ckpt_path
    pretrained: Stored | None
    requeued: bool


def gather_layers(command: str, arguments: list[str]) -> Layers:
    early, flags = _early_flags(command, arguments)
    files: Flat = {}
    for name in early.pop("config"):
        files = _overlay(files, _read_config(name))
    given = files | early

    root = Path(given.get("trainer.default_root_dir") or DEFAULTS["default_root_dir"])
    own_run = requeued_checkpoint(root, job_tag(arguments)) if command == "fit" else None
    path = own_run or given.get("ckpt_path")
    checkpoint = read_stored(path) if path else None
    # A resumed fine-tune has its weights already, wherever the pretrained file has gone.
    start = given.get(_PRETRAINED) if checkpoint is None else None
    pretrained = read_stored(start) if start else None

    settings = files
    if checkpoint is not None:
        task = given.get("task", checkpoint.manifest.task)
        require(
            task == checkpoint.manifest.task,
            f"{checkpoint.path}: its task is {checkpoint.manifest.task}, but the config's is "
            f"{task}. To fine-tune from it, pass it as --{_PRETRAINED}.",
        )
        settings = _architecture(checkpoint, with_head=True) | files
        if checkpoint.run is not None:
            settings = _continue(settings, files, checkpoint.run, command)
    elif pretrained is not None:
        settings = _architecture(pretrained, with_head=False) | files
    settings = _overlay(settings, early)

    task, objective = settings.get("task", "pretrain"), settings.get(_OBJECTIVE, "point2vec")
    require(task in list(TASKS), f"task is {task!r}; it must be one of {', '.join(TASKS)}.")
    require(
        objective in list(OBJECTIVES.built_in),
        f"{_OBJECTIVE} is {objective!r}; it must be one of {', '.join(OBJECTIVES.built_in)}.",
    )
    return Layers(settings, flags, files, task, objective, checkpoint, pretrained, bool(own_run))


def recipe(settings: Flat) -> Flat:
    """The settings that a checkpoint remembers."""
    kept = ("task", "seed_everything", *(f"trainer.{name}" for name in _RECIPE_OF_TRAINER))
    return {k: v for k, v in settings.items() if k in kept or k.startswith(("model.", "data."))}


def _early_flags(command: str, arguments: list[str]) -> tuple[Flat, list[str]]:
    """Take out the flags that decide which other options exist."""
    parser = Parser(command, None, add_help=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for key in ("task", "ckpt_path", "trainer.default_root_dir", _OBJECTIVE, _PRETRAINED):
        parser.add_argument(f"--{key}", default=argparse.SUPPRESS)
    early, flags = parser.parse_known_args(arguments)
    return {key: None if value == "null" else value for key, value in vars(early).items()}, flags


def _overlay(below: Flat, above: Flat) -> Flat:
    """An overlay that changes the objective leaves the earlier one's settings behind."""
    if above.get(_OBJECTIVE, below.get(_OBJECTIVE)) not in (
        None,
        below.get(_OBJECTIVE, "point2vec"),
    ):
        below = {k: v for k, v in below.items() if not k.startswith("model.objective.")}
    return below | above


def _architecture(stored: Stored, with_head: bool) -> Flat:
    manifest = stored.manifest
    encoder = {k: v for k, v in asdict(manifest.encoder).items() if k not in DROPOUTS}
    model = {"encoder": encoder, "num_points": manifest.preprocessing.num_points}
    data = {"scale": manifest.preprocessing.scale}
    if not with_head:
        return flatten({"model": model, "data": data})
    if manifest.head is not None:
        model["head"] = asdict(manifest.head)
    elif stored.origin.endswith("data2vec-pc"):
        model["objective"] = {"name": "data2vec"}
    return flatten({"task": manifest.task, "model": model, "data": data})


def _continue(settings: Flat, files: Flat, run: Flat, command: str) -> Flat:
    remembered, then = run["settings"], run["from_files"]
    changed = {k: v for k, v in recipe(files).items() if k not in then or then[k] != v}
    if command != "fit":
        remembered = {k: v for k, v in remembered.items() if not k.startswith("trainer.")}
    # The global batch is what continues; a per-device size would change it with the device count.
    remembered = remembered | {"data.batch_size": None}
    remembered["data.global_batch_size"] = run["global_batch_size"]
    return _overlay(_overlay(settings, remembered), changed)


def shipped_configs() -> dict[str, Path]:
    package = Path(point2vec.__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _read_config(name: str) -> Flat:
    shipped, path = shipped_configs(), Path(name).expanduser()
    if not path.is_file():
        short = name.removeprefix("configs/").removesuffix(".yaml")
        require(
            short in shipped,
            f"{name}: no such config.{did_you_mean(short, shipped)} "
            f"These ship with point2vec: {', '.join(shipped)}.",
        )
        path = shipped[short]
    try:
        contents = yaml.safe_load(path.read_text(encoding="utf-8-sig")) or {}
    except (OSError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UserError(f"{path}: is not readable YAML: {error}") from error
    require(isinstance(contents, dict), f"{path}: a config must be a YAML mapping.")
    return flatten(contents)
