import pytest
import torch

from point2vec.training import trainer
from tests.support.runs import Run, fit, launch, tiny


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


@pytest.mark.slow
def test_wandb_logs_beside_the_csv_inside_the_run_folder(workdir):
    fit(workdir / "earlier", "pretrain")  # must leave nothing behind in the environment
    launch(workdir / "runs", tiny(workdir / "runs", "pretrain wandb"))
    run = Run.only(workdir / "runs")
    (log,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    assert b"train_loss" in log.read_bytes()
    assert b"model.optimizer.lr" in log.read_bytes()
    assert len(run.column("train_loss")) == 8
    assert run.last.exists()
    assert not (workdir / "wandb").exists()
