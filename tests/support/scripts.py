"""What a user's script would build: a tiny task, a stock loader and a stock Trainer."""

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping
from torch.utils.data import DataLoader

import point2vec
from tests.support import folders
from tests.support.runs import TINY
from tests.support.spies import Witness


def ragged(count, seed=0):
    """Clouds of many sizes, far from the origin and each in its own unit."""
    sizes = np.random.default_rng(seed).integers(40, 200, count)
    return [
        folders.cloud(i, 100 * seed + i, size).astype(float) * 10.0 ** (i % 4) + 1e5 * i
        for i, size in enumerate(sizes)
    ]


def labelled(count, seed=0):
    return [(points, i % 3) for i, points in enumerate(ragged(count, seed))]


def with_parts(count, seed=0):
    return [(x, 3 + 4 * (x[:, 1] > x[:, 1].mean())) for x in ragged(count, seed)]


def tiny_task(kind, overrides=None, **arguments):
    config = {"Pretrain": "pretrain", "Classify": "finetune", "Segment": "segment"}[kind]
    if "data" not in arguments:
        arguments = {"Classify": {"classes": 3}, "Segment": {"parts": [3, 7]}}.get(
            kind, {}
        ) | arguments
    return getattr(point2vec, kind).from_config(config, TINY, overrides=overrides, **arguments)


def loader(items, batch_size=4, **options):
    return DataLoader(items, batch_size=batch_size, collate_fn=point2vec.collate, **options)


def stock_trainer(**options):
    quiet = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    defaults = dict.fromkeys(quiet, False) | {"accelerator": "cpu", "max_epochs": 2}
    return pl.Trainer(**defaults | {"log_every_n_steps": 1} | options)


ITEMS = {"Pretrain": ragged, "Classify": labelled, "Segment": with_parts}


def train_on_two_ranks(kind, source, folder):
    """Each rank saves its weights and what it has seen as <folder>/<rank>.pt."""
    pl.seed_everything(0)
    task, train, val = tiny_task(kind), ITEMS[kind](19), ITEMS[kind](7, seed=1)
    data = {"train_dataloaders": loader(train, shuffle=True), "val_dataloaders": loader(val)}
    if source == "datamodule":
        data = {"datamodule": point2vec.DataModule(train, val, batch_size=3, eval_batch_size=2)}
    stop = EarlyStopping("val_loss", patience=5)
    trainer = stock_trainer(devices=2, strategy="ddp", callbacks=[Witness(folder), stop])
    trainer.fit(task, **data)
    trainer.save_checkpoint(folder / "last.ckpt")
    scores = {"clouds": len(task.results), "loss": trainer.callback_metrics["val_loss"].item()}
    torch.save(scores, folder / f"scores{trainer.global_rank}.pt")
