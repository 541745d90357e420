import os
from unittest import mock

import pytest
import torch
from pytorch_lightning.accelerators import MPSAccelerator

from point2vec.train import datamodule, trainer
from point2vec.train.logging import exact
from tests.support.runs import Run, cli, fit, spy


@pytest.mark.parametrize(
    ("cuda", "bf16", "expected"),
    [(False, False, None), (True, True, "bf16-mixed"), (True, False, "16-mixed")],
)
def test_precision_and_batchnorm_follow_the_hardware(monkeypatch, cuda, bf16, expected):
    passed = {}

    def remember(self, **arguments):
        passed.update(arguments)
        raise StopIteration

    monkeypatch.setattr(trainer.CUDAAccelerator, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: bf16)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda p: passed.update(tf32=p))
    monkeypatch.setattr(trainer.pl.Trainer, "__init__", remember)
    with pytest.raises(StopIteration):
        trainer.Trainer()
    assert (passed["precision"], passed["sync_batchnorm"], "tf32" in passed) == (
        expected,
        cuda,
        cuda,
    )


def test_a_run_leaves_none_of_our_variables_to_later_jobs(workdir):
    def ours():
        return {name: value for name, value in os.environ.items() if "POINT2VEC" in name}

    before = ours()
    fit(workdir / "runs", "pretrain")
    assert ours() == before


def test_a_run_builds_its_training_loader_once(tmp_path):
    """Both the plan and Lightning ask for it."""
    with mock.patch.object(datamodule, "make_loader", wraps=datamodule.make_loader) as made:
        fit(tmp_path, "finetune")
    samplers = [call.args[1] for call in made.call_args_list]
    assert sum(isinstance(sampler, datamodule.TrainingSampler) for sampler in samplers) == 1


@pytest.mark.slow
def test_wandb_logs_beside_the_csv_inside_the_run_folder(workdir):
    fit(workdir / "earlier", "pretrain")  # must leave nothing behind in the environment
    run = fit(workdir / "runs", "pretrain wandb")
    (log,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train_loss" in log.read_bytes()
    assert b"model.optimizer.lr" in log.read_bytes()
    assert len(run.column("train_loss")) == 8
    assert run.last.exists()
    assert not (workdir / "wandb").exists()


@pytest.mark.slow
def test_a_resumed_run_continues_its_wandb_run_and_a_new_one_does_not(workdir):
    with pytest.raises(SystemExit):
        fit("stopped", "pretrain wandb", *spy("Signal", step=3))
    cli(
        "fit",
        "-c",
        "wandb",
        "--ckpt_path",
        Run.only("stopped").last,
        "--trainer.default_root_dir",
        "runs",
    )
    fit("new", "pretrain wandb")
    stopped, resumed, new = (
        next(workdir.glob(f"{root}/*/wandb/offline-run-*/*.wandb")).name
        for root in ("stopped", "runs", "new")
    )
    assert stopped == resumed != new


def test_auto_never_picks_apples_gpu(monkeypatch):
    monkeypatch.setattr(trainer.CUDAAccelerator, "is_available", lambda: False)
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert trainer.Trainer(accelerator="auto", logger=False).strategy.root_device.type == "cpu"


def test_nothing_is_logged_in_float64_on_apples_gpu(monkeypatch):
    monkeypatch.setattr(torch, "tensor", lambda value, dtype, device: dtype)
    assert exact(0.1, torch.device("mps")) == torch.float32
    assert exact(0.1, torch.device("cpu")) == torch.float64
