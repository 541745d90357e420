"""The tasks that a config can name, and their default settings."""

import json
from dataclasses import asdict, is_dataclass
from typing import Any

from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.manifest import upgrade
from point2vec.scenes.task import SegmentScenes
from point2vec.train.config_keys import DATA_CLASS, REGISTRIES
from point2vec.train.tasks import Classify, Pretrain, Regress, Segment
from point2vec.utils.settings import Flat, constructor_parameters, flatten, is_under

TASKS = {task.name: task for task in (Pretrain, Classify, Regress, Segment, SegmentScenes)}


def with_defaults(settings: Flat) -> Flat:
    """A setting that is younger than a run or a result was at its default then."""
    config: dict[str, Any] = {"trainer": {"overfit_batches": 0}}
    if DATA_CLASS not in settings:
        config["data"] = asdict(DataConfig())
    task = TASKS.get(str(settings.get("task")))
    if task is not None:
        config["model"] = _default_arguments(task)
    defaults = json.loads(json.dumps(flatten(config)))  # with lists in place of tuples

    for group, registry in REGISTRIES.items():
        if settings.get(registry.key, registry.default) != registry.default:
            section = [f"model.{group}"]
            defaults = {key: defaults[key] for key in defaults if not is_under(key, section)}
    return defaults | upgrade(dict(settings))


def _default_arguments(task: type) -> dict[str, Any]:
    arguments = {}
    for name, parameter in constructor_parameters(task).items():
        default: Any = parameter.default
        if not name.startswith("_"):
            arguments[name] = asdict(default) if is_dataclass(default) else default  # type: ignore[arg-type]
    return arguments | {"num_points": Preprocessing.num_points}
