"""Builds a run's data, task and trainer from its settings."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, seed_everything
from pytorch_lightning.plugins.environments import SLURMEnvironment

from point2vec.callbacks import AtomicCheckpointIO, ExactResume, LinearProbes, Saver, StopOnSignal
from point2vec.callbacks.final_validation import FinalValidation
from point2vec.callbacks.progress_bar import RunProgress
from point2vec.config_files import write_config
from point2vec.configuration.choices import REGISTRIES
from point2vec.configuration.remembered import recipe
from point2vec.configuration.settings import Settings
from point2vec.configuration.unused import warn_of_unused
from point2vec.datasets import layouts
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.description import DataDescription
from point2vec.datasets.downloads import how_to_get
from point2vec.errors import Point2VecWarning, require, warn
from point2vec.runs.wandb_run import continuing_wandb
from point2vec.tasks import TASKS, Task
from point2vec.training import ranks
from point2vec.training.allocator import keep_freed_memory
from point2vec.training.csv_log import CsvLog
from point2vec.training.datamodule import DataModule, dealt_batches, held_out
from point2vec.training.run_folder import new_run_folder
from point2vec.training.schedule import Plan
from point2vec.training.trainer import Trainer, quieten_lightning

_HARDWARE = {"accelerator": "auto", "devices": "auto", "num_nodes": 1, "precision": None}


def parse_settings(command: str, arguments: list[str], description: str | None = None) -> Settings:
    quieten_lightning()
    if not ranks.is_main_process():  # rank 0 gives the same warnings
        warnings.simplefilter("ignore", Point2VecWarning)
    settings = Settings(command.split()[0], arguments, description)
    warn_of_unused(command, settings.sources, settings.flat())
    return settings


def open_data(settings: Settings) -> Corpus[Any]:
    corpus = settings.data_config.open_any(settings.up_axis, settings.config.seed_everything)
    ranks.say(f"{settings.data_config.data_dir} is {corpus.summary()}")
    return corpus


def build_task(settings: Settings, corpus: Corpus[Any], seed: int) -> tuple[Task, DataModule]:
    seed_everything(seed, verbose=False)
    description = DataDescription.of(corpus)
    task = TASKS[settings.task].from_settings(settings, description)
    data = DataModule.of_corpus(corpus, settings.data_config, seed)
    return task, data


def build_probes(task: Task, data: DataConfig) -> list[Callback]:
    require(task.name == "pretrain" or not data.probes, "data.probes is for pretraining only.")
    folders = []
    for data_dir in data.probes:
        if not layouts.exists(data_dir):
            advice = how_to_get(Path(data_dir))
            warn(f"The probe on {data_dir} is skipped: there is no such folder.{advice}")
        elif data_dir == data.data_dir:
            folders.append(data)
        else:
            other = DataConfig(data_dir, skip_bad_files=data.skip_bad_files)
            folders.append(replace(other, eval_batch_size=data.eval_batch_size))
    if not folders:
        return []
    probes = LinearProbes(*folders)
    probes.open(task)  # now, so that a bad folder stops the run before other ranks start
    return [probes]


@contextmanager
def run_folder(settings: Settings, name: str, tag: str = "") -> Iterator[Path]:
    """The folder that the run writes to. One that stays empty is removed again."""
    root, requeued = (
        Path(settings.config.trainer.default_root_dir or "runs"),
        settings.sources.requeued,
    )
    if not ranks.is_main_process() and not requeued:
        yield root / "unused"
        return
    if requeued and settings.checkpoint is not None:
        folder = settings.checkpoint.path.parent.parent
    else:
        folder = new_run_folder(root, name, tag)
    resumed = settings.checkpoint.run if settings.checkpoint and name == settings.task else None
    try:
        with continuing_wandb(folder, resumed):
            yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


def build_trainer(
    settings: Settings,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    saver: Saver | None = None,
    **overrides: Any,
) -> Trainer:
    keep_freed_memory()
    arguments = settings.trainer_arguments() | overrides
    stopper = StopOnSignal()
    stopper.resume_command = _resume_command(settings)
    ours = [ExactResume(), stopper, FinalValidation(), *callbacks, *filter(None, [saver])]
    if arguments["enable_progress_bar"] is not False:
        ours.append(RunProgress())
    plugins: list[Any] = [AtomicCheckpointIO()]
    if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
        plugins.append(SLURMEnvironment(auto_requeue=False))  # StopOnSignal requeues
    arguments.update(
        # Not the shared root, from which Lightning would resume any other SLURM job's file.
        default_root_dir=folder,
        enable_checkpointing=saver is not None,
        callbacks=[*ours, *_as_list(arguments["callbacks"])],
        plugins=[*plugins, *_as_list(arguments["plugins"])],
        logger=arguments["logger"] is not False
        and [CsvLog(folder), *_as_list(arguments["logger"])],
    )
    return Trainer(**arguments)


def _resume_command(settings: Settings) -> list[str]:
    """A checkpoint neither chooses the hardware nor names the user's own classes by itself."""
    command = ["point2vec", "fit"]
    for key, default in _HARDWARE.items():
        value = settings.config.trainer[key]
        command += [] if value == default else [f"--trainer.{key}", str(value)]
    for registry in REGISTRIES.values():
        name = settings.config.get(registry.key, registry.default)
        command += [] if name in registry.built_in else [f"--{registry.key}", name]
    return [*command, "--ckpt_path"]


def require_enough_batches(
    trainer: Trainer, corpus: Corpus[Any], batch_size: int, stage: str, plan: Plan | None
) -> None:
    """Lightning would find these out later, and with a traceback."""
    limit = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches
    if not limit:
        return
    clouds = held_out(corpus, stage)
    batches = len(dealt_batches(trainer, clouds, batch_size))
    require(
        limit * batches >= 1,
        f"trainer.limit_{stage}_batches {limit} leaves none of the {batches} batch(es).",
    )
    if plan is not None and trainer.check_val_every_n_epoch is not None:
        require(
            trainer.val_check_interval <= plan.batches_per_epoch,
            f"trainer.val_check_interval exceeds an epoch's {plan.batches_per_epoch} batches. "
            "To count across epochs, add --trainer.check_val_every_n_epoch null.",
        )


def save_config(settings: Settings, trainer: Trainer, folder: Path) -> None:
    if ranks.is_main_process():
        for logger in trainer.loggers:
            logger.log_hyperparams(recipe(settings.flat()))
        # Without ckpt_path, so that `fit -c config.yaml` repeats the run from its start.
        write_config(folder / "config.yaml", settings.nested() | {"ckpt_path": None})


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
