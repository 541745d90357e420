"""A run's settings, parsed and typed by LightningCLI, from a command line or from a script."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from os import PathLike
from typing import Any, NoReturn

import jsonargparse
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple
from torch.optim import Optimizer

from point2vec.data.augmentation import DAMAGE, AugmentConfig
from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.loading import ModelFile
from point2vec.nn.encoder import DROPOUTS, FREE_SETTINGS
from point2vec.train.config_files import read_named_config
from point2vec.train.config_layers import PRETRAINED, Sources, flag_keys, gather_sources
from point2vec.train.config_schema import REGISTRIES, STOCK_CLASSES, TASK_CONFIGS, Flat
from point2vec.train.optimizer import Optimization
from point2vec.train.trainer import DEFAULTS, Trainer
from point2vec.utils.errors import UserError, did_you_mean, require, warn
from point2vec.utils.settings import flatten, from_dict, nest

_PARSERS: dict[object, Any] = {}  # one takes a third of a second to make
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
_OF_THE_MODELS_DATA = (
    "up_axis",
    "scale",
    "channels",
    "voxel_size",
    "classes",
    "drop_strays",
    "with_size",
)
_OF_THE_TASK = ("model", *STOCK_CLASSES, *(f"data.{name}" for name in _OF_THE_MODELS_DATA))
Rule = tuple[Sequence[str], str]  # keys or groups without an effect, and why
_OF_TRAINING = (
    *("model.optimizer", "model.compile", "model.cuda_graphs", "model.frozen_epochs"),
    *(
        "model.iou_weight",
        "model.adapt",
        "model.estimate_shares",
        "model.head.dropout",
        "model.objective.teacher",
    ),
    *(f"model.encoder.{name}" for name in DROPOUTS),
    *("data.global_batch_size", "data.batch_size", "data.num_workers", "data.balanced"),
    *("data.label_fraction", "data.labels_per_class"),
    *("optimizer", "lr_scheduler", "save_every_minutes"),
    *(f"trainer.{bound}_{unit}" for bound in ("min", "max") for unit in ("epochs", "steps")),
    *("trainer.max_time", "trainer.limit_train_batches", "trainer.accumulate_grad_batches"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch"),
    *("trainer.gradient_clip_val", "trainer.gradient_clip_algorithm"),
    *("trainer.num_sanity_val_steps", "trainer.log_every_n_steps", "trainer.enable_checkpointing"),
)
_OF_THE_CROP = "temperature", "cut", "jitter", "tumble", "tilt", "clutter", "share"
jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)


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
        self.arguments, name = arguments, command.split()[0]
        self.sources = gather_sources(name, arguments)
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
                "prog": f"point2vec {'fit' if name == 'script' else name}",
                "description": f"{description} These are the options of task {self.task}; "
                "give -c CONFIG before --help to see another's.",
                "allow_abbrev": False,
                "usage": "%(prog)s -c CONFIG [-c OVERLAY] [--trainer.* --model.* --data.*]",
            },
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
        _warn_of_unused(command, self.sources, self.flat)

    def setup_parser(self, *arguments: Any) -> None:
        key = self.parser_kwargs["prog"], self.parser_kwargs["description"], *self.groups.values()
        if key not in _PARSERS:
            super().setup_parser(*arguments)
            _PARSERS[key] = self.parser
        self.parser = _PARSERS[key]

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
        for key in (given := [*self.sources.beneath, *flag_keys(self.sources.flags)]):
            self._require_known(key, given)
        # As values: a detour through YAML would change paths such as `1e3`.
        beneath = parser.parse_object(nest(self.sources.beneath), _skip_validation=True)
        flags, named = self.sources.flags, self._said_of_the_scheduler()
        # OneCycleLR insists on a peak, although the optimizer's rate says as much.
        lacks_peak = "OneCycleLR" in named and "max_lr" not in named
        self.config = parser.parse_args(flags + ["--lr_scheduler.max_lr=0"] * lacks_peak, beneath)
        self.config.pop("config", None)
        if lacks_peak:
            rate = self.config.get("optimizer.init_args.lr", self.config.model.optimizer.lr)
            self.config["lr_scheduler.init_args.max_lr"] = rate
        require(self.config.save_every_minutes >= 0, "save_every_minutes must not be negative.")
        require(0 <= self.config.seed_everything < 2**32, "seed_everything must be in [0, 2**32).")

    def _said_of_the_scheduler(self) -> str:
        flags, beneath = self.sources.flags, self.sources.beneath.items()
        said = [
            flag if "=" in flag else f"{flag}={after}" for flag, after in pairwise([*flags, ""])
        ]
        said += [f"--{key}={value}" for key, value in beneath]
        return " ".join(one for one in said if one.startswith("--lr_scheduler"))

    def _set_seed(self) -> None:
        """Parsing leaves the random state alone. A run seeds itself when it builds its task."""

    def _require_known(self, key: str, given: list[str]) -> None:
        if key.split(".")[0] in STOCK_CLASSES:  # their options are those of the class
            stock, _, option = key.partition(".")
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
        if key not in self.options and not is_trainers_own:
            single = set(self.options) - {name.rpartition(".")[0] for name in self.options}
            self.parser.error(
                f"{key} is not an option of task {self.task}.{did_you_mean(key, single)}"
            )

    def instantiate_classes(self) -> None:
        values = self.config.as_dict()
        self.model_config = from_dict(TASK_CONFIGS[self.task], values["model"], **self.groups)
        self.data_config = from_dict(DataConfig, values["data"])
        self.optimization = Optimization(
            self.model_config.optimizer, *map(values.get, STOCK_CLASSES)
        )
        self._require_no_replaced_flag()
        usual = Preprocessing(
            self.model_config.num_points, "z" if self.data_config.voxel_size else "y"
        )
        if stored := self.checkpoint or self.pretrained:
            self._require_same_architecture(stored)
            how = stored.manifest.preprocessing
            usual = replace(
                usual, up_axis=how.up_axis, channels=how.channels, las_is_z_up=how.las_is_z_up
            )
        self.trained_channels = usual.channels
        # The data has the last word: a benchmark on its up axis, and all on their channels' scales.
        self.preprocessing = self.data_config.preprocessing(usual)

    def _require_no_replaced_flag(self) -> None:
        for stock, names in _REPLACED_BY.items():
            for key in (f"model.optimizer.{name}" for name in names):
                require(
                    not self.config.get(stock) or key not in flag_keys(self.sources.flags),
                    f"{key} has no effect beside {stock}. Set the class's own options, as in "
                    f"{stock}.NAME. `point2vec fit --{stock}.help CLASS` lists them.",
                )

    def _require_same_architecture(self, stored: ModelFile) -> None:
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

    @cached_property
    def flat(self) -> Flat:
        """Every setting by its dotted key, in JSON's types."""
        return flatten(json.loads(self.parser.dump(self.config, format="json", skip_unset=False)))

    def trainer_arguments(self) -> dict[str, Any]:
        """With the user's own loggers, callbacks and plugins built."""
        return dict(vars(self.parser.instantiate(self.config).trainer))


def settings_for_script(
    task: str,
    configs: Sequence[str | PathLike[str]],
    overrides: Mapping[str, Any],
    classes: Mapping[str, type | str | None],
    checkpoint: str | PathLike[str] | None = None,
) -> Settings:
    """They become a command line. `classes` has the user's own plug-ins, by their groups."""
    for name in configs:
        require(
            isinstance(name, str | PathLike),
            "A config is a name or a path. Pass single settings as overrides={...}.",
        )
        meant = read_named_config(str(name)).get("task", task)
        given, wanted = (str(one).title().replace("_", "") for one in (meant, task))
        require(
            meant == task or (meant, task) == ("classify", "regress"),
            f"{name}: is a config for {given}, not {wanted}.",
        )
    values = flatten(overrides)
    for key in values:
        require(
            _is_under(key, _OF_THE_TASK),
            f"{key} is no setting of the task, which takes {', '.join(_OF_THE_TASK)} and what "
            "lies under them, such as model.optimizer.lr. Give other data settings to your loader, "
            "trainer settings to your Trainer, and the seed to `seed_everything`.",
        )
    for group, registry in REGISTRIES.items():
        if choice := classes[group] or values.get(registry.key):
            values[registry.key] = registry.admit(choice)
    values |= {"task": task, "ckpt_path": checkpoint}
    flags = [f"--{key}={_as_flag(value)}" for key, value in values.items()]
    return Settings("script", [*(f"--config={name}" for name in configs), *flags])


def _as_flag(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, str | PathLike):
        return str(value)
    return json.dumps(value, default=lambda number: number.tolist())  # NumPy's and torch's


def _is_under(key: str, groups: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{group}.") for group in groups)


# Settings that the user gave, and that the command will not use


def _warn_of_unused(command: str, sources: Sources, settings: Flat) -> None:
    """Of flags. A config file may serve several commands, so only its augmentation counts."""
    given = list(sources.given_flags)
    if sources.checkpoint is not None:
        then = sources.checkpoint.settings
        changed = [key for key in sources.from_files if then.get(key) != settings.get(key)]
        given += [key for key in changed if key.startswith("model.augment.") and key in then]
    for groups, reason in _rules(command, sources, settings):
        if unused := [key for key in dict.fromkeys(given) if _is_under(key, groups)]:
            warn(f"{', '.join(unused)} {'have' if unused[1:] else 'has'} no effect: {reason}")
            given = [key for key in given if key not in unused]


def _rules(command: str, sources: Sources, settings: Flat) -> Iterator[Rule]:
    def of_model(name: str) -> Any:
        return settings.get(f"model.{name}")

    evaluates, is_frozen = command in ("test", "validate"), command == "fewshot --frozen"
    has_second_view = of_model("objective.name") == "byol" or of_model("objective.crop.weight")
    is_of_scenes = settings["data.voxel_size"] is not None

    if evaluates or is_frozen:
        yield _OF_TRAINING, f"`{command}` does not train."
    if (evaluates and not has_second_view) or is_frozen:
        remedy = "To measure robustness, use `test --corruptions`."
        yield ["model.augment"], f"`{command}` never augments. {remedy}"
    if is_frozen:
        yield ["model.head", "model.lora", "model.label_smoothing"], "an SVM is the head."
    if evaluates:
        yield [PRETRAINED], "the weights are those of --ckpt_path."
    if evaluates and is_of_scenes:
        yield ["model.label_smoothing"], "only training has a loss."
    if command not in ("fit", "test", "script"):  # `fit` hands it on to `test` in the checkpoint
        yield ["model.votes"], "only `test` votes."
    if command == "test":
        yield ["trainer.limit_val_batches"], "use trainer.limit_test_batches."
    else:
        yield ["trainer.limit_test_batches"], "it is for `test`."
    yield ["trainer.limit_predict_batches"], "`point2vec predict` takes every file."
    if settings["trainer.enable_checkpointing"] is False or command.startswith("fewshot"):
        yield ["save_every_minutes"], "this run writes no checkpoints."
    if settings["data.batch_size"]:
        yield ["data.global_batch_size"], "data.batch_size is set."
    is_whole = all(of_model(f"augment.{x}") == getattr(AugmentConfig, x) for x in DAMAGE)
    if is_whole and not of_model("objective.crop.weight"):
        yield ["model.augment.often"], "no kind of damage is set."
    if not settings["data.channels"]:
        yield (
            [f"model.augment.channel_{x}" for x in ("drop", "jitter")],
            "the model has no channels.",
        )
    if sources.task != "segment" and not is_of_scenes:
        remedy = "Use data.columns to say which columns are x, y and z."
        yield ["data.label_column"], f"this task uses no labels of points. {remedy}"
    if of_model("head.kind") == "linear":
        yield ["model.head.width", "model.head.dropout"], "a linear head has no hidden layers."
    if of_model("objective.mask.kind") != "inverse_block":
        yield ["model.objective.mask.blocks"], "it is for the mask inverse_block."
    if not of_model("objective.crop.weight"):
        yield (
            [f"model.objective.crop.{x}" for x in _OF_THE_CROP],
            "model.objective.crop.weight is 0.",
        )
    if not of_model("adapt.weight"):
        yield ["model.adapt.temperature", "model.adapt.teacher"], "model.adapt.weight is 0."
    else:
        yield ["data.labels_per_class", "data.fully_labelled"], "adapting reads no labels."
    if not of_model("objective.global_weight"):
        yield ["model.objective.global_temperature"], "model.objective.global_weight is 0."
