"""The one DataModule, for every layout and task."""

import os
from typing import Any

from pytorch_lightning import LightningDataModule, Trainer
from torch.utils.data import DataLoader

from point2vec.datasets.cloud_set import Batch, CloudSet
from point2vec.datasets.config import DataConfig
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.loading import make_loader, stop_workers
from point2vec.datasets.samplers import TrainingSampler, evaluation_batches
from point2vec.errors import UserError, require


class DataModule(LightningDataModule):
    trainer: Trainer

    def __init__(self, config: DataConfig, corpus: Corpus, num_points: int) -> None:
        super().__init__()
        self.config = config
        self.corpus = corpus
        self.num_points = num_points
        self.training_loaders: list[DataLoader[Batch]] = []

    def batch_size(self, world_size: int, accumulation: int) -> int:
        """Clouds a training batch on each device."""
        if self.config.batch_size is not None:
            return self.config.batch_size
        size, left = divmod(self.config.global_batch_size, world_size * accumulation)
        require(
            left == 0,
            f"data.global_batch_size {self.config.global_batch_size} does not divide over "
            f"{world_size} device(s) x {accumulation} accumulation step(s). Choose a multiple of "
            f"{world_size * accumulation}, or set --data.batch_size for each device.",
        )
        return size

    def train_dataloader(self) -> DataLoader[Batch]:
        trainer = self.trainer
        task: Any = trainer.lightning_module
        sampler = TrainingSampler(
            len(self.corpus.train),
            self.batch_size(trainer.world_size, trainer.accumulate_grad_batches),
            trainer.accumulate_grad_batches,
            task.plan.steps_per_epoch,
            trainer.global_rank,
            trainer.world_size,
            seed=task.seed,
            current_step=lambda: trainer.global_step,
        )
        on_gpu, workers = trainer.strategy.root_device.type == "cuda", self.config.num_workers
        if workers is None:
            workers = min(4, (os.cpu_count() or 1) // trainer.num_devices) if on_gpu else 0
        loader = make_loader(self.corpus.train, self.num_points, sampler, workers, pinned=on_gpu)
        self.training_loaders.append(loader)
        return loader

    def teardown(self, stage: str) -> None:
        while self.training_loaders:
            stop_workers(self.training_loaders.pop())

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def val_dataloader(self) -> DataLoader[Batch]:
        return self.evaluation_loader(self.held_out("val"))

    def test_dataloader(self) -> DataLoader[Batch]:
        return self.evaluation_loader(self.held_out("test"))

    def held_out(self, prefer: str) -> CloudSet:
        clouds = self.corpus.held_out(prefer)
        if clouds is None:
            raise UserError(f"{self.config.data_dir}: has no val or test split to evaluate on.")
        return clouds

    def evaluation_loader(self, clouds: CloudSet) -> DataLoader[Batch]:
        trainer = self.trainer
        batches = evaluation_batches(
            len(clouds), self.config.eval_batch_size, trainer.global_rank, trainer.world_size
        )
        return make_loader(clouds, self.num_points, batches)
