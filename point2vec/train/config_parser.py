"""LightningCLI's parser, with the options of one run and with errors of one line."""

import argparse
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from itertools import pairwise
from typing import Any, NoReturn, get_type_hints

from jsonargparse import Namespace, set_parsing_settings
from pytorch_lightning.cli import LightningArgumentParser, LRSchedulerTypeTuple
from torch.optim import Optimizer

from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.train.config_classes import (
    NOT_SETTINGS_OF_DATA,
    SETTINGS_FOR_ANY_DATA,
    data_parameters,
)
from point2vec.train.config_keys import DATA_CLASS, MODEL_CLASS, REGISTRIES, STOCK_CLASSES
from point2vec.train.config_layers import Layers, keys_of
from point2vec.train.datamodule import DataModule
from point2vec.train.trainer import DEFAULTS, Trainer
from point2vec.utils.errors import UserError, did_you_mean, require
from point2vec.utils.settings import constructor_parameters, is_under, nest

_BATCH_COUNTS = (
    "limit_train_batches",
    "limit_val_batches",
    "limit_test_batches",
    "val_check_interval",
    "overfit_batches",
)
_ASKS_FOR_HELP = re.compile(r"-h$|--(\S+\.)?help|--print_config=.*comments")
_PARSER_INSIDES = re.compile(
    r"Does not validate against any of the Union subtypes Subtypes: .*? Errors: - "
    r"| - Expected a <class 'NoneType'>| Given value type: .*?>(?= Given value)|Parser key "
)


class _CountOrFraction:
    """Lightning's own type for these options can read 1 as 1.0, which means the whole epoch."""

    def __call__(self, value: object) -> int | float:
        text = str(value)
        return int(text) if text.isdecimal() else float(text)

    def __repr__(self) -> str:
        return "int | float"


class RunParser(LightningArgumentParser):
    """The classes are chosen before it is made, so `--help` lists every one of their options."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line, where jsonargparse would print pages of usage."""
        message = _PARSER_INSIDES.sub("", " ".join(message.split()))
        if self.prog.startswith("point2vec "):  # and not the inner parser of a named class
            message = textwrap.shorten(message, 400).rstrip(".")
            message += f". See `{self.prog} --help`."
        raise UserError(message)

    @property
    def options(self) -> list[str]:
        flags = self._option_string_actions
        return [flag.removeprefix("--") for flag in flags if flag.startswith("--")]

    def add_run_arguments(self) -> None:
        add = self.add_argument
        add("-c", "--config", action="config", help="A YAML file, or a shipped config's name.")
        add(
            "--task",
            default="pretrain",
            help="pretrain, classify, regress, segment or segment_scenes.",
        )
        add("--seed_everything", type=int, default=0, help="Seeds the weights, order and draws.")
        add(
            "--ckpt_path",
            type=str | None,
            help="The checkpoint to resume or evaluate, or its run's folder. `last` and `best` "
            "are those of the newest run.",
        )
        add("--save_every_minutes", type=float, default=5.0, help="Between saves of last.ckpt.")
        add(f"--{MODEL_CLASS}", type=str | None, help="Your own task. For short, --model.")
        add(f"--{DATA_CLASS}", type=str | None, help="Your own DataModule. For short, --data.")

    def add_task_arguments(self, task: type, plugins: dict[str, type]) -> None:
        """`plugins` has the Config of each chosen class, by its group."""
        self._add_constructor(task, "model", skip=set(plugins))
        self.set_defaults({"model.num_points": Preprocessing.num_points})
        for group, config_class in plugins.items():
            self._add_dataclass(config_class, f"model.{group}")

    def add_data_arguments(self, data: type) -> None:
        if data is DataModule:
            self.add_class_arguments(DataConfig, "data", instantiate=False)
            return
        skip = set(NOT_SETTINGS_OF_DATA) - data_parameters(data)
        self._add_constructor(data, "data", skip & set(constructor_parameters(data)))
        left_to_us = set(SETTINGS_FOR_ANY_DATA) - data_parameters(data)
        others: set[Any] = {setting.name for setting in fields(DataConfig)} - left_to_us
        if left_to_us:
            self.add_class_arguments(DataConfig, "data", as_group=False, skip=others)

    def add_trainer_arguments(self) -> None:
        self._add_constructor(Trainer, "trainer", skip=set(_BATCH_COUNTS))
        groups: Any = self.groups
        for name in _BATCH_COUNTS:
            groups["trainer"].add_argument(
                f"--trainer.{name}",
                type=_CountOrFraction(),
                help="A number of batches, or with a decimal point a fraction of the epoch.",
            )
        self.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})
        self.add_optimizer_args((Optimizer,))
        self.add_lr_scheduler_args(LRSchedulerTypeTuple)

    def _add_constructor(self, cls: type, key: str, skip: set[Any]) -> None:
        self.add_class_arguments(cls, key, skip=skip, instantiate=False, fail_untyped=False)

    def _add_dataclass(self, config_class: Any, key: str, default: Any = None) -> None:
        """Its groups are plain settings, even those of a type whose class could be chosen."""
        hints = get_type_hints(config_class)
        groups = [field for field in fields(config_class) if is_dataclass(hints[field.name])]
        skip: set[Any] = {group.name for group in groups}
        self.add_class_arguments(config_class, key, skip=skip, default=default)
        for group in groups:
            if default is not None:
                member = getattr(default, group.name)
            elif group.default_factory is not MISSING:
                member = group.default_factory()
            else:
                member = group.default
            self._add_dataclass(hints[group.name], f"{key}.{group.name}", member)

    def parse_layers(self, layers: Layers) -> Namespace:
        keys = [*layers.base_config, *keys_of(layers.flags)]
        for key in keys:
            self._require_known(key, keys, layers.task_class.name)
        # As values, since a detour through YAML would change a path such as `1e3`.
        base_config = self.parse_object(nest(layers.base_config), _skip_validation=True)

        # OneCycleLR insists on a peak, although the optimizer's rate says as much.
        scheduler = _scheduler_settings(layers)
        lacks_peak = "OneCycleLR" in scheduler and "max_lr" not in scheduler
        placeholder = ["--lr_scheduler.max_lr=0"] if lacks_peak else []
        config = self.parse_args([*layers.flags, *placeholder], base_config)
        if lacks_peak:
            rate = config.get("optimizer.init_args.lr", config.model.optimizer.lr)
            config["lr_scheduler.init_args.max_lr"] = rate

        config.pop("config", None)
        require(config.save_every_minutes >= 0, "save_every_minutes must not be negative.")
        require(0 <= config.seed_everything < 2**32, "seed_everything must be in [0, 2**32).")
        return config

    def _require_known(self, key: str, keys: list[str], task: str) -> None:
        options = self.options
        first, _, rest = key.partition(".")
        if first in STOCK_CLASSES:  # its options are those of the class that it names
            is_named = first in keys or f"{first}.class_path" in keys
            require(
                is_named or rest in ("", "help"),
                f"{key} sets an option of the class that `{first}` names, and none is named."
                + did_you_mean(f"model.optimizer.{rest}", options),
            )
            return
        open_options = [option.removesuffix(".help") for option in options if ".help" in option]
        if is_under(key, open_options):  # such as trainer.logger.init_args.name
            return
        members = [option for option in options if option.startswith(f"{key}.")]
        if members:  # a whole group at once could hide a checkpoint from `gather_layers`
            raise UserError(f"{key} is a group. Set its members, such as {members[0]}, or use -c.")
        if not is_under(key, _leaves(options)):
            hint = did_you_mean(key, _leaves(options))
            self.error(f"{key} is not an option of task {task}.{hint}")


def _leaves(options: list[str]) -> set[str]:
    groups = {option.rpartition(".")[0] for option in options}
    return set(options) - groups


def _scheduler_settings(layers: Layers) -> str:
    """All that the configs and flags say of the scheduler, as text."""
    settings = [f"--{key}={value}" for key, value in layers.base_config.items()]
    for flag, following in pairwise([*layers.flags, ""]):
        settings.append(flag if "=" in flag else f"{flag}={following}")
    return " ".join(setting for setting in settings if setting.startswith("--lr_scheduler"))


def parser_for(command: str, description: str, layers: Layers) -> RunParser:
    task = layers.task_class
    parameters = constructor_parameters(task)
    plugins = {}
    for group, registry in REGISTRIES.items():
        if group in parameters:
            name = layers.base_config.get(registry.key, registry.default)
            plugins[group] = registry.config_class(name)
    description += (
        f" These are the options of task {task.name}; give -c CONFIG before --help to see "
        "another's."
    )
    explains = any(_ASKS_FOR_HELP.match(flag) for flag in layers.flags)
    return _parser(
        f"point2vec {command}", description, task, layers.data_class, explains, **plugins
    )


@contextmanager
def _reading_help(explains: bool) -> Iterator[None]:
    """Finding the settings' help in their source would take half a second of every run."""
    set_parsing_settings(docstring_parse_attribute_docstrings=explains)
    try:
        yield
    finally:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)  # for a user's own CLI


@cache
def _parser(
    program: str, description: str, task: type, data: type, explains: bool, **plugins: type
) -> RunParser:
    parser = RunParser(
        prog=program,
        description=description,
        allow_abbrev=False,
        usage="%(prog)s -c CONFIG [-c OVERLAY] [--trainer.* --model.* --data.*]",
    )
    parser.add_run_arguments()
    with _reading_help(explains):
        parser.add_task_arguments(task, plugins)
        parser.add_data_arguments(data)
        parser.add_trainer_arguments()
    for action in parser._actions:
        if action.help == "Path to a configuration file.":  # the groups' own flags
            action.help = argparse.SUPPRESS
    return parser
