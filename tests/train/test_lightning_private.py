"""Each private name of Lightning's that we use still does what we need it for."""

import ast
import inspect
import re

import pytest
import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader

from point2vec.train import lightning_private as private
from tests.support.runs import REPOSITORY
from tests.support.scripts import loader, ragged, stock_trainer, tiny_task


@pytest.fixture(scope="module")
def trainer():
    trainer = stock_trainer(max_steps=3)
    trainer.fit(tiny_task("Pretrain"), loader(ragged(8)))
    return trainer


def test_the_loaders_are_known_before_the_first_step():
    class Asking(Callback):
        def setup(self, trainer, task, stage):
            answers.append(
                (private.training_loader(trainer), private.has_validation_loader(trainer))
            )

    answers, batches = [], loader(ragged(4))
    for validation in (None, batches):
        stock_trainer(max_steps=1, callbacks=[Asking()]).fit(
            tiny_task("Pretrain"), batches, validation
        )
    assert answers == [(batches, False), (batches, True)]


def test_the_checkpoint_is_the_one_that_lightning_would_write(trainer, tmp_path):
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert private.checkpoint_of(trainer).keys() == torch.load(tmp_path / "a.ckpt").keys()


def test_the_rewritten_counters_are_lightnings_own_and_keep_a_loaders_state(trainer):
    checkpoint = private.checkpoint_of(trainer)
    saved = checkpoint["loops"]["fit_loop"]
    saved["state_dict"] = {"combined_loader": [{"position": 5}]}
    private.rewrite_progress(checkpoint, trainer, steps_per_epoch=2, batches_per_epoch=2)
    rewritten = checkpoint["loops"]["fit_loop"]
    assert rewritten.keys() == saved.keys()
    for key in ("state_dict", "epoch_loop.state_dict", "epoch_loop.batch_progress"):
        assert rewritten[key] == saved[key]
    key = "epoch_loop.automatic_optimization.optim_progress"
    assert rewritten[key]["optimizer"]["step"] == saved[key]["optimizer"]["step"]


def test_lightning_still_calls_what_we_replace():
    assert "self._broadcast_sigterm_tensor()" in inspect.getsource(_TrainingEpochLoop.advance)
    assert "self._setup_model(" in inspect.getsource(DDPStrategy.configure_ddp)
    assert DDPStrategy(bucket_cap_mb=7)._ddp_kwargs == {"bucket_cap_mb": 7}
    assert "self._parse_ckpt_path()" in inspect.getsource(LightningCLI.__init__)


@pytest.mark.slow
def test_other_models_still_get_their_stored_hyperparameters(workdir, monkeypatch):
    class Other(LightningModule):
        def __init__(self, width: int = 1):
            super().__init__()
            self.width = width

        def validation_step(self, batch):
            pass

        def val_dataloader(self):
            return DataLoader([0])

    contents = {"hyper_parameters": {"width": 5}, "state_dict": {}}
    torch.save(contents | {"pytorch-lightning_version": "2.6.0"}, "a.ckpt")
    monkeypatch.setattr("sys.argv", ["script", "validate", "--ckpt_path=a.ckpt"])
    assert LightningCLI(Other).model.width == 5


def test_no_other_file_uses_a_private_name_of_a_trainer():
    for path in (REPOSITORY / "point2vec").rglob("*.py"):
        if path.stem == "lightning_private":
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and "lightning" in node.module.split(".")[0]:
                assert not any(alias.name.startswith("_") for alias in node.names), path
            if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
                assert not re.search(r"trainer|strategy|_loop", ast.unparse(node.value)), path
