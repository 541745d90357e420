"""The tasks as ordinary LightningModules."""

import csv

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, IterableDataset

import point2vec
from point2vec import UserError
from tests.support.runs import assert_same_weights
from tests.support.scripts import ITEMS, labelled, loader, ragged, stock_trainer, tiny_task


def test_three_lines_train_on_ragged_arrays_and_both_saved_files_load(workdir):
    clouds = ragged(24)
    task = point2vec.Pretrain.from_config("demo")
    before = task.to_model().embed(clouds)
    pl.Trainer(max_epochs=2).fit(
        task, DataLoader(clouds, batch_size=8, collate_fn=point2vec.collate)
    )
    task.to_model().save("mine.safetensors")

    expected = task.to_model().embed(clouds)
    assert np.abs(expected - before).max() > 0.01
    assert task.teacher_updates == task.plan.total_steps == 6
    (checkpoint,) = workdir.glob("lightning_logs/*/checkpoints/*.ckpt")
    for file in ("mine.safetensors", checkpoint):
        assert np.array_equal(point2vec.load(file).embed(clouds), expected)


@pytest.mark.parametrize("kind", ITEMS)
def test_position_and_scale_do_not_change_the_loss(kind):
    task, items = tiny_task(kind), ITEMS[kind](4)
    moved = [(x[0] / 8 - 7, x[1]) if isinstance(x, tuple) else x / 8 - 7 for x in items]
    losses = []
    for batch in (items, moved):
        torch.manual_seed(0)
        losses.append(task.compute_losses(point2vec.collate(batch))["train_loss"].item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("kind", ITEMS)
@pytest.mark.slow
def test_a_checkpoint_gives_the_task_back_and_resumes(workdir, kind):
    task, trainer, batches = tiny_task(kind), stock_trainer(), loader(ITEMS[kind](8))
    trainer.fit(task, batches, batches)
    trainer.save_checkpoint("a.ckpt")
    again = type(task).load_from_checkpoint("a.ckpt")
    assert again.config == task.config
    assert_same_weights(again.state_dict(), task.state_dict())
    assert stock_trainer().validate(again, batches, verbose=False)[0]["val_loss"] == pytest.approx(
        trainer.callback_metrics["val_loss"].item()
    )
    longer = stock_trainer(max_epochs=3)
    longer.fit(tiny_task(kind), batches, ckpt_path="a.ckpt")
    assert longer.global_step == longer.lr_scheduler_configs[0].scheduler.last_epoch == 6


def test_stock_callbacks_and_loggers_see_the_metrics(workdir):
    best = ModelCheckpoint(monitor="val_acc", mode="max")
    stop = EarlyStopping("val_loss", min_delta=100, patience=2)
    trainer = stock_trainer(
        max_epochs=20,
        enable_checkpointing=True,
        logger=CSVLogger(workdir),
        callbacks=[best, stop, LearningRateMonitor("step")],
    )
    trainer.fit(tiny_task("Classify"), loader(labelled(8)), loader(labelled(6, seed=1)))
    assert stop.stopped_epoch == 2
    with next(workdir.rglob("metrics.csv")).open() as file:
        rows = list(csv.DictReader(file))

    def column(name):
        return [float(row[name]) for row in rows if row[name]]

    assert len(column("train_loss")) == 6
    assert column("lr-AdamW/encoder") == pytest.approx(column("lr"))
    clouds, labels = zip(*labelled(6, seed=1), strict=True)
    accuracy = (point2vec.load(best.best_model_path).logits(clouds).argmax(1) == labels).mean()
    assert accuracy == pytest.approx(max(column("val_acc")))


def test_a_lone_cloud_at_the_end_of_an_epoch_trains():
    trainer = stock_trainer(max_epochs=1)
    trainer.fit(task := tiny_task("Classify"), loader(labelled(5)))
    assert trainer.global_step == 2
    assert task.head.layers[1].num_batches_tracked == 1
    assert task.head.layers[1].training


def test_the_tasks_own_collate_gives_the_same_run():
    def weights(collate_of):
        pl.seed_everything(0)
        task = tiny_task("Classify")
        stock_trainer().fit(task, DataLoader(labelled(8), 4, collate_fn=collate_of(task)))
        return task.state_dict()

    assert_same_weights(weights(lambda task: task.collate), weights(lambda _: point2vec.collate))


def test_a_stream_takes_its_length_from_max_steps():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(ragged(20))

    with pytest.raises(UserError, match="max_steps"):
        stock_trainer().fit(tiny_task("Pretrain"), loader(Stream()))
    stock_trainer(max_steps=3, max_epochs=None).fit(task := tiny_task("Pretrain"), loader(Stream()))
    assert task.teacher_updates == task.plan.total_steps == 3


def test_a_subclass_may_choose_its_optimizer_and_keeps_its_teacher():
    class WithSgd(point2vec.Pretrain):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = stock_trainer()
    trainer.fit(task := WithSgd.from_config("demo"), loader(ragged(4)))
    assert (type(trainer.optimizers[0]), task.teacher_updates) == (torch.optim.SGD, 2)


def test_channels_follow_their_points_into_the_batch():
    clouds = [
        point2vec.Cloud(x, attributes={"height": x[:, 1] - x[:, 1].mean()}) for x in ragged(2)
    ]
    data = point2vec.DataModule(clouds, channels=["height"])
    batch = tiny_task("Pretrain", data=data).collate(clouds)
    for points, height in zip(batch.points, batch.attributes["height"], strict=True):
        assert np.corrcoef(points[:, 1], height[:, 0])[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("kind", "batches", "cause"),
    [
        ("Pretrain", lambda: DataLoader([np.eye(3)] * 4, 2), "collate_fn=point2vec.collate"),
        ("Pretrain", lambda: loader([np.ones((9, 2))] * 4), "item 0 of a batch"),
        ("Pretrain", lambda: loader([np.full((9, 3), np.nan)] * 4), "item 0 of a batch"),
        ("Classify", lambda: loader(ragged(4)), "needs a label from 0 to 2"),
        ("Classify", lambda: loader([(x, 3) for x in ragged(4)]), r"has \[3\]"),
        ("Classify", lambda: loader([(x, 0.5) for x in ragged(4)]), "whole numbers"),
        ("Classify", lambda: loader(labelled(4), batch_size=1), "at least 2 clouds"),
        ("Segment", lambda: loader(labelled(4)), "a label for each point"),
        ("Segment", lambda: loader([(x, np.ones(len(x))) for x in ragged(4)]), r"labels \[1\]"),
        ("Segment", lambda: loader([(x, np.ones(5)) for x in ragged(4)]), r"shape \(5,\)"),
    ],
)
def test_bad_batches_name_their_cause(kind, batches, cause):
    with pytest.raises(UserError, match=cause):
        stock_trainer().fit(tiny_task(kind), batches())


@pytest.mark.parametrize(
    ("configs", "arguments", "cause"),
    [
        (["demo"], {}, "is a config for Pretrain"),
        (["finetune"], {}, "classes="),
        (["finetune", {"model.votes": 2}], {}, "overrides="),
        (["finetune"], {"overrides": {"trainer.max_epochs": 2}}, "to your Trainer"),
        (["finetune"], {"overrides": {"model.vote": 2}}, "Did you mean model.votes"),
        (["finetune"], {"classes": 2, "objective": "byol"}, "not an option of task classify"),
    ],
)
def test_bad_arguments_name_their_cause(configs, arguments, cause):
    with pytest.raises(UserError, match=cause):
        point2vec.Classify.from_config(*configs, **arguments)


@pytest.mark.parametrize(
    ("monitor", "fresh"), [("val_loss", [3, 4, 6, 8]), ("train_loss", [*range(1, 9)])]
)
def test_training_metrics_are_logged_when_they_may_be_read(workdir, monitor, fresh):
    seen = set()

    class Reader(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if "train_loss" in trainer.callback_metrics:
                seen.add(int(trainer.callback_metrics["step"]))

    reader = Reader()
    reader.monitor = monitor
    trainer = stock_trainer(max_epochs=2, log_every_n_steps=3, callbacks=[reader])
    trainer.fit(tiny_task("Pretrain"), loader(ragged(16)))
    assert sorted(seen) == fresh
