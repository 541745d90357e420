"""Linear probes during pretraining, which show whether the encoder learns anything of use."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.data.batches import Batch
from point2vec.data.config import DataConfig
from point2vec.data.corpus import open_objects
from point2vec.data.downloads import how_to_get
from point2vec.data.held_out import without_trained
from point2vec.data.packing import CloudSet
from point2vec.evaluation import probes
from point2vec.model.model import run_in_batches
from point2vec.train import ranks
from point2vec.train.callbacks import is_last_step, stop_if_signalled
from point2vec.train.datamodule import DataModule, as_task, evaluation_loader, has_validation_data
from point2vec.train.logging import EvaluationListener, log_agreed, position
from point2vec.train.step_callbacks import evaluating
from point2vec.train.trainer import callbacks_of
from point2vec.utils.errors import require, warn


class LinearProbes(Callback):
    """At each validation, fits linear SVMs to the embeddings of each labelled folder.

    It logs `probe_<folder>_svm` and `probe_<folder>_svm_standardised`. A run without validation
    data is probed whenever it would have validated, and at its end.
    """

    def __init__(self, *folders: str | PathLike[str] | DataConfig) -> None:
        self._configs: dict[str, DataConfig] = {}
        for folder in folders:
            config = folder if isinstance(folder, DataConfig) else DataConfig(str(folder))
            name = _metric_name(config)
            require(name not in self._configs, f"There are two probes on folders called {name}.")
            self._configs[name] = config
        self._sets: dict[str, tuple[CloudSet, CloudSet]] = {}

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage != "predict":
            self.open(task)

    def open(self, task: LightningModule) -> None:
        preprocessing = as_task(task).manifest.preprocessing
        require(
            preprocessing.voxel_size is None,
            "A probe classifies objects, and this task has scenes.",
        )
        for name, config in self._configs.items():
            if name not in self._sets:
                splits = open_objects(config, preprocessing)
                splits = without_trained(splits, splits.train.fingerprints)
                self._sets[name] = probes.probe_splits(splits, str(config.data_dir), "val")

    def on_validation_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            log_agreed(task, self._scores(trainer, task))

    def on_test_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        log_agreed(task, self._scores(trainer, task))

    def on_train_batch_end(
        self, trainer: Trainer, task: Any, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if not self._configs or not trainer.limit_val_batches or has_validation_data(trainer):
            return
        if not is_last_step(trainer, task) and not _would_validate(trainer, task, batch_idx):
            return
        task.share_buffers()
        with evaluating(task):
            scores = self._scores(trainer, task)
        # Lightning's loggers would get these only at every log_every_n_steps.
        task.log_dict(scores, logger=False, batch_size=1)
        for logger in trainer.loggers:
            logger.log_metrics(scores | {"epoch": trainer.current_epoch}, trainer.global_step)
        for callback in callbacks_of(trainer):
            if isinstance(callback, EvaluationListener):
                callback.on_evaluation(trainer, position(trainer, trainer.global_step) | scores)

    def _scores(self, trainer: Trainer, task: LightningModule) -> dict[str, float]:
        jobs = {}
        for name, config in self._configs.items():
            train_clouds, test_clouds = self._sets[name]
            train = _embed(trainer, task, train_clouds, config.eval_batch_size)
            test = _embed(trainer, task, test_clouds, config.eval_batch_size)
            for probe in ("svm", "svm_standardised"):
                jobs[f"probe_{name}_{probe}"] = partial(probes.score, probe, train, test)
        heartbeat = partial(stop_if_signalled, trainer)
        return ranks.run_shared(jobs, heartbeat)


def _metric_name(config: DataConfig) -> str:
    folder = Path(str(config.data_dir)).resolve().name
    without_count, _, _ = folder.partition(":")  # generated:8
    return re.sub(r"\W+", "_", without_count.lower())


def _would_validate(trainer: Trainer, task: Any, batch_idx: int) -> bool:
    """After this batch, by Lightning's rules for `val_check_interval`."""
    interval = trainer.val_check_interval
    every_n_epochs = trainer.check_val_every_n_epoch
    if every_n_epochs is None:
        batch_idx = trainer.fit_loop.total_batch_idx
    elif (trainer.current_epoch + 1) % every_n_epochs:
        return False
    if isinstance(interval, int):
        return (batch_idx + 1) % interval == 0
    if isinstance(interval, float) and interval < 1:
        batches = max(int(interval * task.plan.batches_per_epoch), 1)
        return (batch_idx + 1) % batches == 0
    return trainer.is_last_batch


def _embed(
    trainer: Trainer, task: LightningModule, clouds: CloudSet, batch_size: int
) -> probes.Embedded:
    """Each rank embeds its part of the clouds, and all get the result."""
    preprocessing = as_task(task).manifest.preprocessing
    loader = evaluation_loader(trainer, clouds, preprocessing.num_points, batch_size)

    def batches() -> Iterator[Batch]:
        for batch in loader:
            if batch.indices:  # and is no filler
                yield batch
            stop_if_signalled(trainer)

    indices = [index for batch in loader.sampler for index in batch]
    embed = partial(preprocessing.over_poses, as_task(task).encoder.embed)
    rows = run_in_batches(embed, batches(), len(indices), preprocessing, task.device)
    embeddings = ranks.gather_in_order(dict(zip(indices, rows, strict=True)))
    return probes.Embedded(np.stack(embeddings), clouds.labels)


def probes_in(data: DataConfig) -> list[LinearProbes]:
    """The callback for `data.probes`, on those of the folders that exist."""
    folders = []
    for name in data.probes:
        if name == data.data_dir:
            config = replace(data, label_fraction=None)
        else:
            config = DataConfig(
                name, eval_batch_size=data.eval_batch_size, skip_bad_files=data.skip_bad_files
            )
        if config.exists:
            folders.append(config)
        else:
            remedy = how_to_get(config.root)
            warn(f"The probe on {name} is skipped: there is no such folder.{remedy}")
    return [LinearProbes(*folders)] if data.probes else []


def probes_of_the_data(trainer: Trainer) -> list[LinearProbes]:
    """For a stock Trainer with `DataModule(probes=...)`. Its own `LinearProbes` come first."""
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, DataModule):
        return []
    if any(isinstance(callback, LinearProbes) for callback in callbacks_of(trainer)):
        return []
    return probes_in(data.config)
