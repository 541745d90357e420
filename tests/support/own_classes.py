"""A user's own tasks and DataModules, beside those in examples/."""

from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import IterableDataset

import point2vec
from tests.support import folders
from tests.support.scripts import labelled, loader, ragged


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(ragged(self.count))


class UnsplitStream(pl.LightningDataModule):
    """It runs out after `count` clouds, and gives every rank the same ones."""

    def __init__(self, count: int = 12):
        super().__init__()
        self.count = count

    def train_dataloader(self):
        return loader(Stream(self.count))


class UnevenStream(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(
            Stream(8 + 4 * self.trainer.global_rank), batch_size=2 + self.trainer.global_rank
        )


class FromArrays(point2vec.DataModule):
    def __init__(self, count: int = 16, **settings):
        super().__init__(ragged(count), **settings)


class WithObjects(point2vec.Pretrain):
    """Its settings can name a class and a function."""

    def __init__(
        self,
        activation: nn.Module | None = None,
        reduce: Callable = torch.mean,
        note="plain",
        **settings,
    ):
        super().__init__(**settings)
        self.save_hyperparameters(logger=False, ignore=["activation"])
        self.activation, self.reduce = activation or nn.Identity(), reduce
        self.gain = nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        loss = self.compute_losses(batch)["train_loss"]
        return self.reduce(self.activation(self.gain * loss))


class WithoutKwargs(point2vec.Pretrain):
    def __init__(self, weight: float = 1.0):
        super().__init__()


class WithoutOurCallbacks(point2vec.Pretrain):
    def configure_callbacks(self):
        return []


class WithoutOurSaving(point2vec.Pretrain):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = 1


class WithSgd(point2vec.Pretrain):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Gathering(point2vec.Classify):
    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        checkpoint["ranks"] = self.all_gather(torch.tensor(self.global_rank)).tolist()


class OwnValidation(point2vec.Classify):
    best_by = None

    def validation_step(self, batch, batch_idx):
        self.log("mine", float(len(batch.points)), batch_size=1)


class Ordinary(pl.LightningDataModule):
    """As people write them: untyped, with saved hyperparameters, a `setup` and a hook."""

    def __init__(self, data_dir="s3://mine", cache: Path = Path("cache")):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.class_names = ["a", "b", "c"]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch

    def train_dataloader(self):
        return loader(labelled(8))

    val_dataloader = train_dataloader


class Fetching(point2vec.DataModule):
    def __init__(self, seed: int = 1, **settings):
        super().__init__(**settings)

    def prepare_data(self):
        if not self.config.exists:
            folders.own_folder(self.config.root)

    def train_dataloader(self):
        return loader(ragged(12))
