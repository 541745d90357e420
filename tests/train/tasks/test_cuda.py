"""Training and the reference figures on a GPU. These tests have not yet met one."""

import pytest
import torch

import point2vec
from tests.support.published import EXPECTED, assert_matches
from tests.support.runs import fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_reference_embedding(published):
    torch.set_float32_matmul_precision("highest")
    model = point2vec.load(published("point2vec_pretrain"), device="cuda")
    assert_matches(model.embed(EXPECTED["points_1024"]), "point2vec_pretrain.embedding")


def test_a_step_never_waits_for_the_gpu(recipe):
    task, batch = recipe[0].cuda(), recipe[1].to("cuda")
    try:
        for mode in ("default", "error"):  # the first step checks the kernels, and may wait
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = task.compute_losses(batch)["train_loss"]
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("config", ["pretrain", "finetune", "segment_shapenetpart"])
@pytest.mark.parametrize("flag", ["trainer.precision=16-mixed", "model.compile=true"])
def test_fit(tmp_path, config, flag):
    run = fit(tmp_path, config, "--trainer.accelerator=cuda", "--trainer.devices=1", f"--{flag}")
    assert len(run.column("train_loss")) == 8
    assert point2vec.load(run.last).embed(torch.eye(3)).shape == (1, 32)
