"""The settings of a task that a script builds. They take the command line's way."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from point2vec.configuration.choices import REGISTRIES, STOCK_CLASSES
from point2vec.configuration.settings import Settings
from point2vec.configuration.shipped import read_named_config
from point2vec.configuration.unused import warn_of_unused
from point2vec.errors import require
from point2vec.settings import flatten

_OF_THE_TASK = (
    "model",
    *STOCK_CLASSES,
    *(
        f"data.{name}"
        for name in ("up_axis", "scale", "channels", "voxel_size", "classes", "drop_strays")
    ),
)


def settings_for_script(
    task: str,
    configs: Sequence[str | PathLike[str]],
    overrides: Mapping[str, Any],
    classes: Mapping[str, type | str | None],
    checkpoint: str | PathLike[str] | None = None,
) -> Settings:
    """`classes` has the user's own encoder, augmentation and objective, by their groups."""
    for name in configs:
        require(
            isinstance(name, str | PathLike),
            "A config is a name or a path. Pass single settings as overrides={...}.",
        )
        meant = read_named_config(str(name)).get("task", task)
        require(
            meant == task, f"{name}: is a config for {_class_name(meant)}, not {_class_name(task)}."
        )
    values = flatten(overrides)
    for key in values:
        require(
            any(f"{key}.".startswith(f"{group}.") for group in _OF_THE_TASK),
            f"{key} is no setting of the task, which takes {', '.join(_OF_THE_TASK)} and what "
            "lies under them, such as model.optimizer.lr. Give other data settings to your loader, "
            "trainer settings to your Trainer, and the seed to `seed_everything`.",
        )
    for group, registry in REGISTRIES.items():
        if choice := classes[group] or values.get(registry.key):
            values[registry.key] = registry.admit(choice)
    values |= {"task": task, "ckpt_path": checkpoint}
    flags = [f"--{key}={_as_flag(value)}" for key, value in values.items()]
    settings = Settings("script", [*(f"--config={name}" for name in configs), *flags])
    warn_of_unused("script", settings.sources, settings.flat())
    return settings


def _class_name(task: object) -> str:
    return str(task).title().replace("_", "")


def _as_flag(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, str | PathLike):
        return str(value)
    return json.dumps(value, default=lambda number: number.tolist())  # NumPy's and torch's
