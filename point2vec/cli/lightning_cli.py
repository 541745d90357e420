"""The LightningCLI behind `fit`, `validate`, `test` and `fewshot`. It overrides public hooks only.

Beside what any LightningCLI does, it finds shipped configs by name, lets a config choose the task,
and takes a resumed run's settings from its checkpoint, without importing what that names.
"""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import Callback, LightningDataModule, seed_everything
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.plugins.environments import SLURMEnvironment

from point2vec.cli.tasks import TASKS
from point2vec.train import ranks
from point2vec.train.callbacks import (
    CountStreamsInSteps,
    DrawsFromTheStep,
    RunProgress,
    StopOnSignal,
)
from point2vec.train.config_classes import Classes
from point2vec.train.config_files import write_config
from point2vec.train.config_keys import CLASS_KEYS, REGISTRIES, as_config, recipe
from point2vec.train.config_layers import gather_layers
from point2vec.train.config_parser import parser_for
from point2vec.train.datamodule import DataModule
from point2vec.train.linear_probes import LinearProbes, probes_in
from point2vec.train.loggers import CsvLog, continuing_wandb
from point2vec.train.saver import AtomicCheckpointIO
from point2vec.train.settings import Settings
from point2vec.train.tasks.base import Task, labels_of
from point2vec.train.tasks.building import build_task
from point2vec.train.trainer import Trainer, quieten_lightning
from point2vec.utils.cpu import keep_freed_memory
from point2vec.utils.errors import Point2VecWarning, require
from point2vec.utils.files import user_path
from point2vec.utils.runs import new_run_folder, tidy_run

_HARDWARE = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, "precision": None}


class CLI(LightningCLI):
    """Constructing it parses the arguments. Each command then builds what it needs."""

    def __init__(self, command: str, arguments: list[str], description: str = "") -> None:
        quieten_lightning()
        if not ranks.is_main_process():  # rank 0 gives the same warnings
            warnings.simplefilter("ignore", Point2VecWarning)
        self.command = command
        self.arguments = arguments
        self.layers = gather_layers(command.split()[0], arguments, Classes(TASKS))
        super().__init__(
            self.layers.task_class,
            self.layers.data_class,
            trainer_class=Trainer,
            parser_kwargs={"description": description},
            save_config_callback=None,  # Lightning's broadcasts in `setup`; see `save_config`
            run=False,
            auto_configure_optimizers=False,  # which would lose encoder_lr and layer_decay
            load_from_checkpoint_support=False,
        )

    def setup_parser(self, add_subcommands: bool, main_kwargs: Any, subparser_kwargs: Any) -> None:
        self.parser = parser_for(self.command.split()[0], main_kwargs["description"], self.layers)

    def parse_arguments(self, parser: Any, args: Any) -> None:
        self.config = parser.parse_layers(self.layers)
        self.settings = Settings(self.command, self.layers, parser, self.config)

    def instantiate_classes(self) -> None:
        """Nothing yet: the task depends on the data, and a few-shot sweep builds one a fold."""

    def instantiate_data(self) -> LightningDataModule:
        return self.layers.data_class(**self.settings.data_arguments())

    def open_data(self, data: LightningDataModule) -> None:
        """Read and check our DataModule's files now, before any other rank starts."""
        if not isinstance(data, DataModule):
            return
        if os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0")) == "0":
            data.prepare_data()  # in which a subclass may fetch the files
        checkpoint = self.settings.checkpoint
        classes = checkpoint.manifest.scene_classes if checkpoint else None
        data.open(self.settings.preprocessing, classes, is_new=checkpoint is None)

    def instantiate_task(self, data: LightningDataModule, seed: int, stage: str) -> Task[Any]:
        """For data that is open."""
        settings = self.settings
        seed_everything(seed, workers=True, verbose=False)
        if isinstance(data, DataModule):
            splits = data.splits
            task = build_task(settings, splits.preprocessing, (splits.class_names, splits.parts))
            data.serve(task, stage)
            return task
        labels = labels_of(data)
        if settings.checkpoint is not None and labels == ((), None):
            saved = settings.checkpoint.manifest
            labels = saved.class_names, saved.parts
        return build_task(settings, settings.preprocessing, labels)

    def instantiate_probes(self, task: Task[Any]) -> list[LinearProbes]:
        """They are opened now, so that a bad folder stops the run before other ranks start."""
        config = self.settings.data_config
        config.require_no_probes_unless(task.name == "pretrain")
        probes = probes_in(config)
        for callback in probes:
            callback.open(task)
        return probes

    def instantiate_trainer(  # type: ignore[override]
        self, folder: Path, callbacks: Sequence[Callback], seed: int, **overrides: Any
    ) -> Trainer:
        """With our callbacks, plug-ins and log, before those that the user names."""
        keep_freed_memory()
        arguments = self.settings.trainer_arguments() | overrides
        stopper = StopOnSignal()
        stopper.resume_command = self._resume_command()
        callbacks = [DrawsFromTheStep(seed), CountStreamsInSteps(), stopper, *callbacks]
        callbacks += _as_list(arguments["callbacks"])
        has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
        if arguments["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(RunProgress())
        arguments["callbacks"] = callbacks
        if arguments["enable_checkpointing"] is not False:  # or Lightning would add its own
            saves = any(isinstance(callback, Checkpoint) for callback in callbacks)
            arguments["enable_checkpointing"] = saves

        plugins: list[Any] = [AtomicCheckpointIO()]
        if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
            plugins.append(SLURMEnvironment(auto_requeue=False))  # StopOnSignal requeues
        arguments["plugins"] = plugins + _as_list(arguments["plugins"])
        if arguments["logger"] is not False:
            arguments["logger"] = [CsvLog(folder), *_as_list(arguments["logger"])]
        arguments["enable_autolog_hparams"] = False  # `save_config` logs them all
        # Not the shared root, from which Lightning would resume any other SLURM job's file.
        arguments["default_root_dir"] = folder
        return Trainer(**arguments)

    @contextmanager
    def run_folder(self, name: str, tag: str = "") -> Iterator[Path]:
        """The folder that the run writes to. One that stays empty is removed again.

        Only rank 0 writes, so the other ranks need not agree on its name.
        """
        root = user_path(self.config.trainer.default_root_dir or "runs")
        checkpoint = self.settings.checkpoint
        if checkpoint is not None and self.command == "fit":
            tidy_run(checkpoint.path.parent.parent)
        if checkpoint is not None and self.layers.is_requeued:
            folder = checkpoint.path.parent.parent
        elif ranks.is_main_process():
            folder = new_run_folder(root, name, tag)
        else:
            yield root / "unused"
            return
        resumed = checkpoint.run if checkpoint and self.command == "fit" else None
        try:
            with continuing_wandb(folder, resumed):
                yield folder
        finally:
            with suppress(OSError):
                folder.rmdir()

    def save_config(self, trainer: Trainer, folder: Path) -> None:
        if not ranks.is_main_process():
            return
        settings = self.settings.flat
        for logger in trainer.loggers:
            logger.log_hyperparams(recipe(settings))
        # Without ckpt_path, so that `fit -c config.yaml` repeats the run from its start.
        write_config(folder / "config.yaml", as_config(settings | {"ckpt_path": None}))

    def _resume_command(self) -> list[str]:
        """A checkpoint neither chooses the hardware nor names the user's own classes by itself."""
        command = ["point2vec", "fit"]
        for key, default in _HARDWARE.items():
            value = self.config.trainer[key]
            if value != default:
                command += [f"--trainer.{key}", str(value)]
        built_in = [name for registry in REGISTRIES.values() for name in registry.built_in]
        for key in CLASS_KEYS.values():
            name = self.config.get(key)
            if name is not None and name not in built_in:
                command += [f"--{key.removesuffix('.class_path')}", name]
        return [*command, "--ckpt_path"]


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def require_enough_batches(trainer: pl.Trainer, data: DataModule, stage: str) -> None:
    """Lightning would find this out later, and with a traceback."""
    limit = getattr(trainer, f"limit_{stage}_batches")
    if limit:
        batches = len(data.loader_of(trainer, stage))
        require(
            limit * batches >= 1,
            f"trainer.limit_{stage}_batches {limit} leaves none of the {batches} batch(es).",
        )
