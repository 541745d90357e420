"""`point2vec.DataModule` and our callbacks, under a stock Trainer."""

import numpy as np
import pytest
import pytorch_lightning as pl

from point2vec import DataModule, UserError
from point2vec.callbacks import ExactResume, LinearProbes, Saver, StopOnSignal
from tests.support import folders, spies
from tests.support.runs import Run, assert_same_weights
from tests.support.scripts import labelled, loader, ragged, stock_trainer, tiny_task, with_parts


def test_a_script_with_exact_resume_gets_the_command_lines_weights(pretrained):
    pl.seed_everything(0)
    task = tiny_task("Pretrain")
    data = DataModule("generated:3", global_batch_size=8)
    stock_trainer(callbacks=[ExactResume()]).fit(task, datamodule=data)
    assert_same_weights(task.state_dict(), Run(pretrained.parents[1]).weights)


def test_arrays_train_like_the_same_clouds_in_a_folder(workdir):
    items = sorted(labelled(12), key=lambda item: item[1])
    for index, (points, label) in enumerate(items):
        folders.write_cloud(workdir / "data/train" / f"class{label}" / f"{index:02}.npy", points)
    folders.write_cloud(workdir / "data/test/class0/0.npy", items[0][0])

    def trained(source):
        pl.seed_everything(0)
        data = DataModule(source, batch_size=4, up_axis="z")
        task = tiny_task("Classify", data=data)
        stock_trainer(limit_val_batches=0).fit(task, datamodule=data)
        return task.to_model()

    named, from_folder = trained([(x, f"class{y}") for x, y in items]), trained("data")
    assert named.manifest == from_folder.manifest
    assert named.manifest.preprocessing.up_axis == "z"
    assert_same_weights(named.state_dict(), from_folder.state_dict())


def test_parts_come_from_the_arrays():
    data = DataModule(with_parts(8), with_parts(3, seed=1), batch_size=4)
    stock_trainer().fit(task := tiny_task("Segment", data=data), datamodule=data)
    assert len(task.results) == 3
    assert set(task.to_model().segment(ragged(1)[0])) <= {3, 7}


@pytest.mark.slow
def test_a_stopped_script_resumes_exactly(workdir):
    def train(folder, *callbacks, ckpt_path=None):
        pl.seed_everything(0)
        task, ours = tiny_task("Pretrain"), [ExactResume(), StopOnSignal(), Saver(folder)]
        trainer = stock_trainer(enable_checkpointing=True, callbacks=[*ours, *callbacks])
        trainer.fit(task, datamodule=DataModule(ragged(12), batch_size=4), ckpt_path=ckpt_path)
        return task.state_dict()

    with pytest.raises(SystemExit):
        train("stopped", spies.Signal(step=2))
    assert_same_weights(train("resumed", ckpt_path="stopped/last.ckpt"), train("whole"))


def test_probes_run_without_validation_data():
    trainer = stock_trainer(max_epochs=1, callbacks=[LinearProbes("generated:3")])
    trainer.fit(task := tiny_task("Pretrain"), loader(ragged(8)))
    assert trainer.callback_metrics["probe_generated_svm_standardised"] > 1 / 12
    assert task.encoder.training


def test_exact_resume_needs_the_datamodule():
    with pytest.raises(UserError, match="needs datamodule="):
        stock_trainer(callbacks=[ExactResume()]).fit(tiny_task("Pretrain"), loader(ragged(4)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: DataModule(labelled(8), batchsize=4), "Did you mean batch_size"),
        (lambda: DataModule(labelled(8), label_column=3), "of arrays has no setting"),
        (lambda: DataModule("generated:3", labelled(2)), "holds its own val"),
        (lambda: DataModule([]), "has no clouds"),
        (lambda: DataModule([*labelled(8), np.eye(3)]), "every cloud or none"),
        (lambda: DataModule(labelled(8)), "do not fill one global batch"),
        (lambda: DataModule(labelled(8), batch_size=4, up_axis="z"), "data=datamodule"),
        (lambda: DataModule("generated:3", batch_size=4), "data=datamodule"),
    ],
)
def test_mistakes_name_their_cause(data, cause):
    with pytest.raises(UserError, match=cause):
        stock_trainer().fit(tiny_task("Classify"), datamodule=data())
