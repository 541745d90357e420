"""Watches pretraining with linear probes, since a falling loss proves little."""

import re
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
from pytorch_lightning import Callback, LightningModule, Trainer

from point2vec.callbacks.signals import stop_if_signalled
from point2vec.datasets.cloud_set import CloudSet
from point2vec.datasets.config import DataConfig
from point2vec.errors import require
from point2vec.evaluation import probes
from point2vec.training import ranks
from point2vec.training.datamodule import evaluation_loader
from point2vec.training.logging import log_agreed
from point2vec.training.task_protocol import as_task, evaluating


class LinearProbes(Callback):
    """At each validation, fits linear SVMs to the embeddings of each labelled folder.

    It logs `probe_<folder>_svm` and `probe_<folder>_svm_standardised`. A run without validation
    data is probed at the ends of the epochs at which it would have validated.
    """

    def __init__(self, *folders: str | PathLike[str] | DataConfig) -> None:
        self._configs: dict[str, DataConfig] = {}
        for folder in folders:
            config = folder if isinstance(folder, DataConfig) else DataConfig(str(folder))
            name = Path(str(config.data_dir)).resolve().name.partition(":")[0]
            name = re.sub(r"\W+", "_", name.lower())
            require(name not in self._configs, f"There are two probes on folders called {name}.")
            self._configs[name] = config
        self._sets: dict[str, tuple[CloudSet, CloudSet]] = {}

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        self.open(task)

    def open(self, task: LightningModule) -> None:
        settings = as_task(task).manifest.preprocessing
        require(
            settings.voxel_size is None, "A probe classifies objects, and this task has scenes."
        )
        for name in self._configs.keys() - self._sets.keys():
            config = self._configs[name]
            corpus = config.open_for(settings)
            self._sets[name] = probes.probe_splits(corpus, str(config.data_dir), "val")

    def on_validation_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._probe(trainer, task)

    def on_test_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        self._probe(trainer, task)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.val_dataloaders or not trainer.limit_val_batches:
            return
        if (trainer.current_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0:
            with evaluating(task):
                self._probe(trainer, task)

    def _probe(self, trainer: Trainer, task: LightningModule) -> None:
        scores = {}
        for name, config in self._configs.items():
            sets = [_embed(trainer, task, of, config.eval_batch_size) for of in self._sets[name]]
            for probe in ("svm", "svm_standardised"):
                scores[f"probe_{name}_{probe}"] = ranks.on_main_rank(
                    partial(probes.score, probe, *sets), partial(stop_if_signalled, trainer)
                )
        log_agreed(task, scores)


def _embed(
    trainer: Trainer, task: LightningModule, clouds: CloudSet, batch_size: int
) -> probes.Embedded:
    encoder, settings = as_task(task).encoder, as_task(task).manifest.preprocessing
    own: dict[int, np.ndarray] = {}
    for batch in evaluation_loader(trainer, clouds, settings.num_points, batch_size):
        embeddings = probes.embed_batch([encoder], batch, settings)[0]
        own.update(zip(batch.indices, embeddings, strict=False))  # a filler has no indices
        stop_if_signalled(trainer)
    return probes.Embedded(np.stack(ranks.gather_in_order(own)), clouds.labels)
