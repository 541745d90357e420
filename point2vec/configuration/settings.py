"""LightningCLI, told beforehand which task and classes the options are for."""

import argparse
import json
import re
import textwrap
from dataclasses import replace
from typing import Any, NoReturn

import jsonargparse
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer

from point2vec.checkpoints.stored import Stored
from point2vec.configuration.choices import REGISTRIES, STOCK_CLASSES, Flat
from point2vec.configuration.sources import flag_keys, gather_sources
from point2vec.configuration.tasks import TASK_CONFIGS
from point2vec.datasets.config import DataConfig
from point2vec.datasets.preparation import Axis
from point2vec.errors import UserError, did_you_mean, require
from point2vec.nn.encoder import FREE_SETTINGS
from point2vec.settings import flatten, from_dict, nest
from point2vec.training.optimizer import Optimization
from point2vec.training.trainer import DEFAULTS, Trainer

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "val_check_interval")
_PARSER_INSIDES = re.compile(
    r"Does not validate against any of the Union subtypes Subtypes: .*? Errors: - "
    r"| - Expected a <class 'NoneType'>| Given value type: .*?>(?= Given value)|Parser key "
)
# The keys under `model.optimizer` that each of LightningCLI's own flags takes the place of.
_REPLACED_BY = {
    "optimizer": ("name", "lr", "weight_decay", "min_lr", "warmup_epochs"),
    "lr_scheduler": ("min_lr", "warmup_epochs"),
}


class _CountOrShare:
    """Lightning's own type for these options can read 1 as 1.0, which means the whole epoch."""

    def __call__(self, value: object) -> int | float:
        return int(str(value)) if str(value).isdecimal() else float(str(value))

    def __repr__(self) -> str:
        return "int | float"


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line, where jsonargparse would print pages of usage."""
        message = _PARSER_INSIDES.sub("", " ".join(message.split()))
        if self.prog.startswith("point2vec "):  # and not the inner parser of a named class
            message = f"{textwrap.shorten(message, 400).rstrip('.')}. See `{self.prog} --help`."
        raise UserError(message)


class Settings(LightningCLI):
    """A run's settings, parsed and typed. Nothing is built from them here."""

    def __init__(self, command: str, arguments: list[str], description: str | None = None) -> None:
        self.arguments = arguments
        self.sources = gather_sources(command, arguments)
        self.task = self.sources.task
        self.checkpoint, self.pretrained = self.sources.checkpoint, self.sources.pretrained
        # The settings of each group are those of the class that was named.
        self.groups = {
            group: registry.config_class(self.sources.beneath.get(registry.key, registry.default))
            for group, registry in REGISTRIES.items()
            if group != "objective" or self.task == "pretrain"
        }
        super().__init__(
            trainer_class=Trainer,
            trainer_defaults=DEFAULTS,
            save_config_callback=None,
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"point2vec {'fit' if command == 'script' else command}",
                "description": f"{description} These are the options of task {self.task}; "
                "give -c CONFIG before --help to see another's.",
                "allow_abbrev": False,
                "usage": "%(prog)s -c CONFIG [-c OVERLAY] [--trainer.* --model.* --data.*]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--task", default="pretrain", help=f"One of {', '.join(TASK_CONFIGS)}.")
        parser.add_argument(
            "--seed_everything", type=int, default=0, help="Seeds the weights, order and draws."
        )
        parser.add_argument(
            "--ckpt_path", type=str | None, help="The checkpoint to resume, or to evaluate."
        )
        parser.add_argument(
            "--save_every_minutes",
            type=float,
            default=5.0,
            help="Minutes between two saves of last.ckpt.",
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(TASK_CONFIGS[self.task], "model", skip=set(self.groups))
        for name, config_class in self.groups.items():
            parser.add_class_arguments(config_class, f"model.{name}")
        parser.add_class_arguments(DataConfig, "data")
        parser.add_class_arguments(
            Trainer, "trainer", skip=set(_LIMITS), instantiate=False, fail_untyped=False
        )
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
        groups: Any = parser.groups
        for name in _LIMITS:
            groups["trainer"].add_argument(
                f"--trainer.{name}",
                type=_CountOrShare(),
                help="A number of batches, or with a decimal point a share of the epoch.",
            )
        for action in parser._actions:
            if action.help == "Path to a configuration file.":  # the groups' own flags
                action.help = argparse.SUPPRESS
        parser.set_defaults({f"trainer.{name}": value for name, value in DEFAULTS.items()})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.options = [name[2:] for name in parser._option_string_actions if name[:2] == "--"]
        for key in [*self.sources.beneath, *flag_keys(self.sources.flags)]:
            self._require_known(key)
        # As values: a detour through YAML would change paths such as `1e3`.
        beneath = parser.parse_object(nest(self.sources.beneath), _skip_validation=True)
        flags, named = self.sources.flags, str([self.sources.beneath, self.sources.flags])
        # OneCycleLR insists on a peak, although the optimizer's rate says as much.
        lacks_peak = "OneCycleLR" in named and "max_lr" not in named
        self.config = parser.parse_args(flags + ["--lr_scheduler.max_lr=0"] * lacks_peak, beneath)
        self.config.pop("config", None)
        if lacks_peak:
            rate = self.config.get("optimizer.init_args.lr", self.config.model.optimizer.lr)
            self.config["lr_scheduler.init_args.max_lr"] = rate
        require(self.config.save_every_minutes >= 0, "save_every_minutes must not be negative.")
        require(0 <= self.config.seed_everything < 2**32, "seed_everything must be in [0, 2**32).")

    def _set_seed(self) -> None:
        """Parsing leaves the random state alone. A run seeds itself when it builds its task."""

    def _require_known(self, key: str) -> None:
        if key.split(".")[0] in STOCK_CLASSES:  # their options are those of the class
            stock, _, option = key.partition(".")
            given = [*self.sources.beneath, *flag_keys(self.sources.flags)]
            require(
                option in ("", "help") or stock in given or f"{stock}.class_path" in given,
                f"{key} sets an option of the class that `{stock}` names, and none is named."
                f"{did_you_mean(f'model.optimizer.{option}', self.options)}",
            )
            return
        # A whole group at once would hide a checkpoint or a class from `gather_sources`.
        members = [name for name in self.options if name.startswith(f"{key}.")]
        if members and not key.startswith("trainer."):
            raise UserError(f"{key} is a group. Set its members, such as {members[0]}, or use -c.")
        is_trainers_own = (
            key.startswith("trainer.") and ".".join(key.split(".")[:2]) in self.options
        )
        require(
            key in self.options or is_trainers_own,
            f"{key} is not an option of task {self.task}."
            f"{did_you_mean(key, self._single_options())} See `{self.parser.prog} --help`.",
        )

    def _single_options(self) -> set[str]:
        return set(self.options) - {name.rpartition(".")[0] for name in self.options}

    def instantiate_classes(self) -> None:
        values = self.config.as_dict()
        self.model_config = from_dict(TASK_CONFIGS[self.task], values["model"], **self.groups)
        self.data_config = from_dict(DataConfig, values["data"])
        self.optimization = Optimization(
            self.model_config.optimizer, *map(values.get, STOCK_CLASSES)
        )
        self._require_no_replaced_flag()
        self.up_axis: Axis = "z" if self.data_config.voxel_size else "y"  # unless the data says
        if stored := self.checkpoint or self.pretrained:
            self._require_same_architecture(stored)
            self.up_axis = stored.manifest.preprocessing.up_axis
        self.up_axis = self.data_config.up_axis or self.up_axis
        if self.up_axis == "any":  # which, unlike an axis, also holds for a benchmark
            self.data_config = replace(self.data_config, up_axis="any")

    def _require_no_replaced_flag(self) -> None:
        for stock, names in _REPLACED_BY.items():
            for key in (f"model.optimizer.{name}" for name in names):
                require(
                    not self.config.get(stock) or key not in flag_keys(self.sources.flags),
                    f"{key} has no effect beside {stock}. Set the class's own options, as in "
                    f"{stock}.NAME. `point2vec fit --{stock}.help CLASS` lists them.",
                )

    def _require_same_architecture(self, stored: Stored) -> None:
        kinds = {True: "scenes", False: "single objects"}
        is_for_scenes = self.data_config.voxel_size is not None or self.task == "segment_scenes"
        require(
            stored.manifest.is_for_scenes == is_for_scenes
            and (self.task == "pretrain" or is_for_scenes == (self.task == "segment_scenes")),
            f"{stored.path}: is a model of {kinds[stored.manifest.is_for_scenes]}, and this run is "
            f"for {kinds[not stored.manifest.is_for_scenes]}. A model from -c pretrain_scenes "
            "goes with -c segment_scenes, and any other with the configs for objects.",
        )
        for name in sorted(vars(stored.manifest.encoder).keys() - FREE_SETTINGS):
            asked, found = (getattr(c.encoder, name) for c in (self.model_config, stored.manifest))
            require(
                asked == found,
                f"{stored.path}: has another architecture: its model.encoder.{name} is {found}, "
                f"not {asked}. Leave that setting out, and the checkpoint's is used.",
            )

    def flat(self) -> Flat:
        """Every setting by its dotted key, in JSON's types."""
        return flatten(self.nested())

    def nested(self) -> dict[str, Any]:
        return json.loads(self.parser.dump(self.config, format="json", skip_unset=False))

    def trainer_arguments(self) -> dict[str, Any]:
        """With the user's own loggers, callbacks and plugins built."""
        return dict(vars(self.parser.instantiate(self.config).trainer))
