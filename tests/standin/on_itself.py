"""The stand-in catches the mistakes that it is there for."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from pytorch_lightning import Callback

from point2vec.objectives import point2vec
from tests.standin.device import activity
from tests.standin.running import fit_on, launched_on, ordinary_step


class CountsStepsInSetup(Callback):
    def setup(self, trainer, task, stage):
        dist.all_reduce(torch.tensor(10))


def test_an_all_reduce_of_a_cpu_tensor_in_setup_is_caught(tmp_path):
    callback = f"--trainer.callbacks+={__name__}.CountsStepsInSetup"
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        fit_on(4, tmp_path, "pretrain", callback)


def test_a_tensor_left_on_the_host_is_caught(tmp_path, monkeypatch):
    draw_mask = point2vec.draw_mask
    monkeypatch.setattr(point2vec, "draw_mask", lambda x, config: draw_mask(x.cpu(), config))
    with pytest.raises(RuntimeError, match="same device"):
        fit_on(1, tmp_path, "pretrain")


def test_a_wait_in_a_step_is_seen_with_its_line(tmp_path, monkeypatch):
    draw_mask = point2vec.draw_mask

    def checking(centres, config):
        assert centres.isfinite().all()
        return draw_mask(centres, config)

    monkeypatch.setattr(point2vec, "draw_mask", checking)
    step = ordinary_step(1, tmp_path, "pretrain")
    (line,) = step.waits
    assert __file__ in line


WAITING = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "mask": lambda x: x[x > 0],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "solver": lambda x: torch.linalg.eigh(x),
    "new_tensor": lambda x: x.new_tensor([1, 2]),
    "tensor": lambda x: torch.tensor(1.0, device=x.device),
    "as_tensor": lambda x: torch.as_tensor([1, 2], device=x.device),
    "to": lambda x: torch.ones(2).to(x),
    "copy_": lambda x: x.copy_(torch.ones(2, 2)),
    "list as index": lambda x: x[:, [1, 0]],
    "index of the host": lambda x: x[torch.arange(2)],
    "synchronize": lambda _: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("work", WAITING.values(), ids=WAITING)
def test_each_kind_of_wait_is_seen(work):
    x = torch.eye(2, device="cuda")
    before = activity.copy()
    work(x)
    assert activity.since(before).waits


def test_a_kernel_that_is_not_deterministic_is_refused():
    values = torch.rand(3, 2, device="cuda", requires_grad=True)
    neighbours = torch.zeros(3, 2, dtype=torch.int64, device="cuda")
    with launched_on(1):
        torch.use_deterministic_algorithms(True)
        total = F.embedding_bag(neighbours, values, mode="max").sum()
        with pytest.raises(RuntimeError, match="deterministic"):
            total.backward()
