"""LightningCLI, told beforehand which task and objective the options are for."""

import argparse
import json
import re
import warnings
from typing import Any, NoReturn

import jsonargparse
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from point2vec.checkpoints.stored import Stored
from point2vec.commands.arguments import did_you_mean
from point2vec.commands.runs.layers import Flat, gather_layers
from point2vec.datasets.config import DataConfig
from point2vec.errors import Point2VecWarning, UserError, require
from point2vec.nn.encoder import FREE_SETTINGS
from point2vec.objectives import OBJECTIVES
from point2vec.settings import flatten, from_dict, nest
from point2vec.tasks import TASKS
from point2vec.training import ranks
from point2vec.training.trainer import DEFAULTS, Trainer, quieten_lightning

jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "val_check_interval")


class _CountOrShare:
    """Lightning's own type for these options can read 1 as 1.0, which means the whole epoch."""

    def __call__(self, value: object) -> int | float:
        return int(str(value)) if str(value).isdecimal() else float(str(value))

    def __repr__(self) -> str:
        return "int | float"


class _Parser(LightningArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """One line, where jsonargparse would print pages of usage."""
        raise UserError(f"{' '.join(message.split())[:400]} See `{self.prog} --help`.")


class RunCLI(LightningCLI):
    """Parses a run's settings. The commands build the run from them, step by step."""

    def __init__(self, command: str, description: str | None, arguments: list[str]) -> None:
        quieten_lightning()
        if not ranks.is_main_process():  # rank 0 gives the same warnings
            warnings.simplefilter("ignore", Point2VecWarning)
        self.layers = gather_layers(command, arguments)
        self.task_class = TASKS[self.layers.task]
        # The objective's settings are those of the objective that was named.
        is_pretraining = self.layers.task == "pretrain"
        self.groups = (
            {"objective": OBJECTIVES[self.layers.objective].Config} if is_pretraining else {}
        )
        super().__init__(
            trainer_class=Trainer,
            trainer_defaults=DEFAULTS,
            save_config_callback=None,
            parser_class=_Parser,
            parser_kwargs={
                "prog": f"point2vec {command}",
                "description": f"{description} These are the options of task {self.layers.task}; "
                "give -c CONFIG before --help to see another's.",
                "allow_abbrev": False,
                "usage": "%(prog)s -c CONFIG [-c OVERLAY] [--trainer.* --model.* --data.*]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--task", default="pretrain", help=f"One of {', '.join(TASKS)}.")
        parser.add_argument(
            "--seed_everything", type=int, default=0, help="Seeds the weights, order and draws."
        )
        parser.add_argument(
            "--ckpt_path", type=str | None, help="The checkpoint to resume, or to evaluate."
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(self.task_class.Config, "model", skip=set(self.groups))
        for name, config_class in self.groups.items():
            parser.add_class_arguments(config_class, f"model.{name}")
        parser.add_class_arguments(DataConfig, "data")
        parser.add_class_arguments(
            Trainer, "trainer", skip=set(_LIMITS), instantiate=False, fail_untyped=False
        )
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
        flags = [re.split("[=+]", flag[2:])[0] for flag in self.layers.flags if flag[:2] == "--"]
        for key in [*self.layers.settings, *flags]:
            self._require_known(key)
        beneath = json.dumps(nest(self.layers.settings), default=str)
        self.config = parser.parse_args(["--config", beneath, *self.layers.flags])
        del self.config["config"]
        require(0 <= self.config.seed_everything < 2**32, "seed_everything must be in [0, 2**32).")

    def _require_known(self, key: str) -> None:
        # A whole group at once would hide a checkpoint or an objective from `gather_layers`.
        members = [name for name in self.options if name.startswith(f"{key}.")]
        if members and not key.startswith("trainer."):
            raise UserError(f"{key} is a group. Set its members, such as {members[0]}, or use -c.")
        is_trainers_own = (
            key.startswith("trainer.") and ".".join(key.split(".")[:2]) in self.options
        )
        require(
            key in self.options or is_trainers_own,
            f"{key} is not an option of task {self.layers.task}."
            f"{did_you_mean(key, self.options)} See `{self.parser.prog} --help`.",
        )

    def instantiate_classes(self) -> None:
        values = self.config.as_dict()
        self.model_config = from_dict(self.task_class.Config, values["model"], **self.groups)
        self.data_config = from_dict(DataConfig, values["data"])
        if stored := self.layers.checkpoint or self.layers.pretrained:
            self._require_same_architecture(stored)

    def _require_same_architecture(self, stored: Stored) -> None:
        for name in vars(stored.manifest.encoder).keys() - FREE_SETTINGS:
            asked, found = (getattr(c.encoder, name) for c in (self.model_config, stored.manifest))
            require(
                asked == found,
                f"{stored.path}: has another architecture: its model.encoder.{name} is {found}, "
                f"not {asked}. Leave that setting out, and the checkpoint's is used.",
            )

    def settings(self) -> Flat:
        """Every setting by its dotted key, in JSON's types."""
        return flatten(json.loads(self.parser.dump(self.config, format="json", skip_unset=False)))

    def trainer_arguments(self) -> dict[str, Any]:
        """With the user's own loggers, callbacks and plugins built."""
        return dict(vars(self.parser.instantiate(self.config).trainer))
