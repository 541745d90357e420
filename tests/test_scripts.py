"""Scripts that reach into the package keep working as it changes."""

import runpy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support.runs import REPOSITORY


@pytest.mark.slow
def test_the_benchmarks_plain_step_trains_every_weight():
    step = runpy.run_path(REPOSITORY / "scripts/plain_step.py")["make_plain_step"]
    weights = []
    with register_optimizer_step_pre_hook(
        lambda optimizer, *_: weights.extend(optimizer.param_groups[0]["params"])
    ):
        step(torch.device("cpu"))(torch.randn(2, 1100, 3))
    assert sum(weight.numel() for weight in weights) > 29_000_000
    assert all(weight.grad.isfinite().all() for weight in weights)
