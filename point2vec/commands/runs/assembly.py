"""Builds a run's task, data and trainer from its parsed settings."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pytorch_lightning import seed_everything
from pytorch_lightning.plugins.environments import SLURMEnvironment

from point2vec.atomic import write_text
from point2vec.checkpoints.stored import Stored
from point2vec.commands.runs.layers import recipe
from point2vec.commands.runs.lightning_cli import RunCLI
from point2vec.datasets import layouts
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.datamodule import DataModule
from point2vec.datasets.samplers import evaluation_batches
from point2vec.errors import require, warn
from point2vec.evaluation.probes import probe_splits
from point2vec.tasks.pretrain import Pretrain
from point2vec.tasks.task import Task
from point2vec.training import ranks
from point2vec.training.allocator import keep_freed_memory
from point2vec.training.csv_log import CsvLog
from point2vec.training.progress_bar import RunProgress
from point2vec.training.run_folder import new_run_folder
from point2vec.training.saving import AtomicCheckpointIO, Saver
from point2vec.training.schedule import Plan
from point2vec.training.signals import StopOnSignal
from point2vec.training.trainer import Trainer


def open_data(cli: RunCLI) -> Corpus:
    stored = cli.layers.checkpoint or cli.layers.pretrained
    corpus = cli.data_config.open(stored.manifest.preprocessing.up_axis if stored else "y")
    ranks.say(f"{cli.data_config.data_dir} is {corpus.summary()}")
    return corpus


def build_task(cli: RunCLI, corpus: Corpus, seed: int) -> tuple[Task, DataModule]:
    seed_everything(seed, verbose=False)
    task = cli.task_class(cli.model_config, corpus, seed)
    if cli.layers.checkpoint is not None:
        _require_same_model(task, cli.layers.checkpoint)
    return task, DataModule(cli.data_config, corpus, cli.model_config.num_points)


def add_probes(task: Task, data: DataConfig) -> None:
    if not isinstance(task, Pretrain):
        require(not data.probes, "data.probes is for pretraining only.")
        return
    for data_dir in data.probes:
        if not layouts.exists(data_dir):
            warn(f"The probe on {data_dir} is skipped: there is no such folder.")
            continue
        is_own = data_dir == data.data_dir
        other = DataConfig(data_dir, scale=data.scale, skip_bad_files=data.skip_bad_files)
        name = re.sub(r"\W+", "_", Path(data_dir).resolve().name.partition(":")[0].lower())
        require(name not in task.probe_sets, f"data.probes has two folders called {name}.")
        corpus = (data if is_own else other).open(task.preprocessing.up_axis)
        task.probe_sets[name] = probe_splits(corpus, data_dir, "val")


def _require_same_model(task: Task, stored: Stored) -> None:
    ours, theirs = task.manifest, stored.manifest
    heads = [asdict(head) if head else {} for head in (ours.head, theirs.head)]
    for name in heads[0].keys() - {"dropout"}:
        require(
            heads[0][name] == heads[1][name],
            f"{stored.path}: its model.head.{name} is {heads[1][name]}, not {heads[0][name]}.",
        )
    # A published classifier stores no class names, so only their number can be compared.
    by_count = stored.origin.startswith("published") and ours.task == "classify"
    require(
        len(ours.class_names) == len(theirs.class_names)
        and (by_count or (ours.class_names, ours.parts) == (theirs.class_names, theirs.parts)),
        f"{stored.path}: was trained on other classes or parts than this data has. Its "
        f"{len(theirs.class_names)} classes: {', '.join(theirs.class_names)}. The data's "
        f"{len(ours.class_names)}: {', '.join(ours.class_names)}.",
    )


@contextmanager
def run_folder(cli: RunCLI, name: str, tag: str = "") -> Iterator[Path]:
    """The folder that the run writes to. One that stays empty is removed again."""
    root = Path(cli.config.trainer.default_root_dir or "runs")
    if not ranks.is_main_process() and not cli.layers.requeued:
        yield root / "unused"
        return
    if cli.layers.requeued and cli.layers.checkpoint is not None:
        folder = cli.layers.checkpoint.path.parent.parent
    else:
        folder = new_run_folder(root, name, tag)
    os.environ.setdefault("WANDB_DIR", str(folder))
    try:
        yield folder
    finally:
        if os.environ.get("WANDB_DIR") == str(folder):  # or a later run would log into this one
            del os.environ["WANDB_DIR"]
        with suppress(OSError):
            folder.rmdir()


def build_trainer(cli: RunCLI, folder: Path, saves: bool, **overrides: Any) -> Trainer:
    ranks.die_with_launcher()
    keep_freed_memory()
    arguments = cli.trainer_arguments() | overrides
    saver = Saver(folder / "checkpoints")
    saves = saves and arguments["enable_checkpointing"] is not False
    callbacks = [StopOnSignal(saver if saves else None), *([saver] if saves else [])]
    if arguments["enable_progress_bar"] is not False:
        callbacks.append(RunProgress())
    plugins: list[Any] = [AtomicCheckpointIO()]
    if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
        plugins.append(SLURMEnvironment(auto_requeue=False))  # StopOnSignal requeues
    arguments.update(
        # Not the shared root, from which Lightning would resume any other SLURM job's file.
        default_root_dir=folder,
        enable_checkpointing=saves,
        callbacks=[*callbacks, *_as_list(arguments["callbacks"])],
        plugins=[*plugins, *_as_list(arguments["plugins"])],
        logger=arguments["logger"] is not False
        and [CsvLog(folder), *_as_list(arguments["logger"])],
    )
    return Trainer(**arguments)


def require_enough_batches(
    trainer: Trainer, data: DataModule, stage: str, plan: Plan | None
) -> None:
    """Lightning would find these out later, and with a traceback."""
    limit = trainer.limit_test_batches if stage == "test" else trainer.limit_val_batches
    if not limit:
        return
    size = data.config.eval_batch_size
    batches = len(evaluation_batches(len(data.held_out(stage)), size, 0, trainer.world_size))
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


def save_config(cli: RunCLI, trainer: Trainer, folder: Path) -> None:
    if ranks.is_main_process():
        for logger in trainer.loggers:
            logger.log_hyperparams(recipe(cli.settings()))
        config = cli.config.clone()
        config.ckpt_path = None  # so that `fit -c config.yaml` repeats the run from its start
        write_text(folder / "config.yaml", cli.parser.dump(config, skip_unset=False))


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
