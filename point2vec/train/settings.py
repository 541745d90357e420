"""A run's settings once they are parsed, from a command line or from a script."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from os import PathLike
from types import SimpleNamespace
from typing import Any

from jsonargparse import Namespace

from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.loading import ModelFile
from point2vec.nn.encoder import FREE_SETTINGS
from point2vec.train.config_classes import Classes, data_parameters
from point2vec.train.config_files import read_named_config
from point2vec.train.config_keys import DATA_CLASS, MODEL_CLASS, REGISTRIES, STOCK_CLASSES
from point2vec.train.config_layers import Layers, gather_layers, keys_of
from point2vec.train.config_parser import RunParser, parser_for
from point2vec.train.datamodule import DataModule
from point2vec.train.trainer import require_supported
from point2vec.train.unused_settings import warn_of_unused
from point2vec.utils.errors import UserError, require
from point2vec.utils.registry import import_path
from point2vec.utils.settings import Flat, flatten, from_dict, is_under

_SCHEDULE_KEYS = ("min_lr", "warmup_epochs", "warmup_steps")
# The keys under `model.optimizer` that each of LightningCLI's own flags takes the place of.
_REPLACED_BY = {
    "optimizer": ("name", "lr", "weight_decay", *_SCHEDULE_KEYS),
    "lr_scheduler": _SCHEDULE_KEYS,
}
_SETTINGS_OF_A_TASK = (
    "model",
    *STOCK_CLASSES,
    "data.up_axis",
    "data.scale",
    "data.channels",
    "data.voxel_size",
    "data.classes",
    "data.drop_strays",
    "data.with_size",
)


class Settings:
    """Checked against each other and against any checkpoint, before the data is opened."""

    def __init__(self, command: str, layers: Layers, parser: RunParser, config: Namespace) -> None:
        self.layers = layers
        self.parser = parser
        self.config = config
        self.task: str = layers.task_class.name
        self.checkpoint = layers.checkpoint
        self.pretrained = layers.pretrained

        require_supported(config.trainer.as_dict())
        self._require_no_replaced_flag()
        self.model_config = SimpleNamespace(**self.model_arguments())
        self.data_config = self._data_config()
        model_file = self.checkpoint or self.pretrained
        if model_file is not None:
            self._require_same_architecture(model_file)
        defaults = self._default_preprocessing(model_file)
        self.trained_channels = defaults.channels
        # The data has the last word: a benchmark on its up axis, and all on their channels' scales.
        self.preprocessing = self.data_config.preprocessing(defaults)
        warn_of_unused(command, layers, self.flat)

    @cached_property
    def flat(self) -> Flat:
        """Every setting by its dotted key, in JSON's types."""
        config = json.loads(self.parser.dump(self.config, format="json", skip_unset=False))
        class_paths = {}
        for key in (MODEL_CLASS, DATA_CLASS):
            group, name = key.split(".")
            class_path = config[group].pop(name)
            if class_path is not None:
                class_paths[key] = class_path
        return flatten(config) | class_paths

    def model_arguments(self) -> dict[str, Any]:
        """For the task's constructor. Each call builds any objects among them anew."""
        return self._arguments("model")

    def data_arguments(self) -> dict[str, Any]:
        """For the DataModule's constructor."""
        accepted = data_parameters(self.layers.data_class)
        arguments = self._arguments("data")
        return {name: value for name, value in arguments.items() if name in accepted}

    def trainer_arguments(self) -> dict[str, Any]:
        """With the user's own loggers, callbacks and plugins built."""
        trainer = Namespace(trainer=self.config.trainer)
        return dict(vars(self.parser.instantiate(trainer, instantiate_groups=False).trainer))

    def stock_classes(self) -> dict[str, Any]:
        """What `--optimizer` and `--lr_scheduler` name."""
        values = self.config.as_dict()
        return {key: values.get(key) for key in STOCK_CLASSES}

    def _arguments(self, group: str) -> dict[str, Any]:
        config = self.config.clone()
        del config["trainer"]
        arguments = dict(vars(self.parser.instantiate(config)[group]))
        del arguments["class_path"]
        return arguments

    def _data_config(self) -> DataConfig:
        """Of a DataModule that is not built on ours, the settings that its class leaves to us."""
        data_class = self.layers.data_class
        names = {setting.name for setting in fields(DataConfig)}
        if not issubclass(data_class, DataModule):
            names -= data_parameters(data_class)
        values = self.config.data.as_dict()
        return from_dict(DataConfig, {name: values[name] for name in values if name in names})

    def _default_preprocessing(self, model_file: ModelFile | None) -> Preprocessing:
        num_points = self.model_config.num_points
        require(num_points is not None, "model.num_points must be a number.")
        if model_file is None:
            return Preprocessing(num_points, up_axis="z" if self.data_config.voxel_size else "y")
        trained = replace(model_file.manifest.preprocessing, num_points=num_points)
        if self.layers.data_class is not DataModule:
            return trained
        # These three came in as settings, so that a flag can set them to null.
        return replace(trained, scale=None, voxel_size=None, drop_strays=None)

    def _require_no_replaced_flag(self) -> None:
        flags = keys_of(self.layers.flags)
        for stock_class, names in _REPLACED_BY.items():
            if not self.config.get(stock_class):
                continue
            for name in names:
                require(
                    f"model.optimizer.{name}" not in flags,
                    f"model.optimizer.{name} has no effect beside {stock_class}. Set the class's "
                    f"own options, as in {stock_class}.NAME. `point2vec fit --{stock_class}.help "
                    "CLASS` lists them.",
                )

    def _require_same_architecture(self, model_file: ModelFile) -> None:
        has_scenes = model_file.manifest.is_for_scenes
        if self.task != "pretrain":
            wants_scenes = self.task == "segment_scenes"
        elif self.layers.data_class is DataModule:
            wants_scenes = self.data_config.voxel_size is not None
        else:
            wants_scenes = has_scenes
        kinds = {True: "scenes", False: "single objects"}
        require(
            has_scenes == wants_scenes,
            f"{model_file.path}: is a model of {kinds[has_scenes]}, and this run is for "
            f"{kinds[wants_scenes]}. A model from -c pretrain_scenes goes with -c segment_scenes, "
            "and any other with the configs for objects.",
        )
        require_same_encoder(model_file, self.model_config.encoder)


def require_same_encoder(model_file: ModelFile, encoder: Any) -> None:
    for name, saved in sorted(vars(model_file.manifest.encoder).items()):
        wanted = getattr(encoder, name, None)
        require(
            name in FREE_SETTINGS or wanted == saved,
            f"{model_file.path}: has another architecture: its model.encoder.{name} is {saved}, "
            f"not {wanted}. Leave that setting out, and the checkpoint's is used.",
        )


def parse_settings(command: str, arguments: list[str], classes: Classes) -> Settings:
    """As the command line does, but nothing is built from them."""
    name = command.split()[0]
    layers = gather_layers(name, arguments, classes)
    parser = parser_for("fit" if name == "script" else name, "", layers)
    return Settings(command, layers, parser, parser.parse_layers(layers))


def settings_for_script(
    task: Any,
    configs: Sequence[str | PathLike[str]],
    overrides: Mapping[str, Any],
    plugins: Mapping[str, type | str | None],
    checkpoint: str | PathLike[str] | None = None,
    given_again: Collection[str] = (),
) -> Settings:
    """They become a command line. `plugins` has the user's own classes, by their groups.

    The caller itself gives the constructor the settings `given_again`.
    """
    for name in configs:
        _require_config_for(task.name, name)
    values = flatten(overrides)
    for key in values:
        require(
            is_under(key, _SETTINGS_OF_A_TASK),
            f"{key} is no setting of the task, which takes {', '.join(_SETTINGS_OF_A_TASK)} and "
            "what lies under them, such as model.optimizer.lr. Give other data settings to your "
            "loader, trainer settings to your Trainer, and the seed to `seed_everything`.",
        )
    for group, registry in REGISTRIES.items():
        choice = plugins[group] or values.get(registry.key)
        if choice:
            values[registry.key] = registry.admit(choice)

    built_in = task.built_in_class()
    classes = Classes({task.name: built_in}, {import_path(task): task}, tuple(given_again))
    values |= {"task": task.name, "ckpt_path": checkpoint}
    values[MODEL_CLASS] = built_in.__name__ if task is built_in else import_path(task)
    values[DATA_CLASS] = DataModule.__name__
    arguments = [f"--config={name}" for name in configs]
    arguments += [f"--{key}={_as_flag(value)}" for key, value in values.items()]
    return parse_settings("script", arguments, classes)


def _require_config_for(task: str, name: object) -> None:
    if not isinstance(name, str | PathLike):
        raise UserError("A config is a name or a path. Pass single settings as overrides={...}.")
    config_task = read_named_config(str(name)).get("task", task)
    is_for_numbers_too = config_task == "classify" and task == "regress"
    require(
        config_task == task or is_for_numbers_too,
        f"{name}: is a config for {_class_name(config_task)}, not {_class_name(task)}.",
    )


def _class_name(task: object) -> str:
    return str(task).title().replace("_", "")


def _as_flag(value: Any) -> str:
    if isinstance(value, type):
        return import_path(value)
    if isinstance(value, str | PathLike):
        return str(value)
    return json.dumps(value, default=lambda number: number.tolist())  # NumPy's and torch's
