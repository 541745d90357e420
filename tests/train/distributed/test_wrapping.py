"""How DDP wraps a task, which one process can show."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning import Trainer as StockTrainer
from pytorch_lightning.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from point2vec.nn.fast import layers
from point2vec.train.step_callbacks import UpdateTeachers
from point2vec.train.trainer import Trainer
from tests.support.runs import LOOPBACK
from tests.support.tasks import task_and_batch


def wrap_as_on_a_gpu(monkeypatch, trainer_class, strategy):
    """The arguments that DDP gets, and whether a side stream was entered."""
    monkeypatch.setattr("point2vec.train.tasks.base.plan_of", lambda _: None)
    monkeypatch.setattr(DDPStrategy, "determine_ddp_device_ids", lambda _: [1])
    monkeypatch.setattr(DDPStrategy, "_register_ddp_hooks", lambda _: None)
    task, _ = task_and_batch("pretrain")
    options = {"accelerator": "cpu", "logger": False, "callbacks": [UpdateTeachers()]}
    task.trainer = trainer_class(strategy=strategy, **options)
    strategy.connect(task)
    with (
        mock.patch.multiple(torch.cuda, Stream=mock.DEFAULT, stream=mock.DEFAULT) as cuda,
        mock.patch.object(DistributedDataParallel, "__init__", return_value=None) as built,
    ):
        task.setup("fit")
        strategy.configure_ddp()
    return built.call_args and built.call_args.kwargs, cuda["stream"].called


@pytest.mark.parametrize("trainer_class", [Trainer, StockTrainer])
def test_ddp_is_built_on_the_stream_of_the_steps(monkeypatch, trainer_class):
    arguments, aside = wrap_as_on_a_gpu(monkeypatch, trainer_class, DDPStrategy(bucket_cap_mb=7))
    assert not aside
    assert arguments == {"device_ids": [1], "bucket_cap_mb": 7}


def test_a_users_own_wrapping_is_kept(monkeypatch):
    class Own(DDPStrategy):
        def _setup_model(self, model):
            return model

    assert wrap_as_on_a_gpu(monkeypatch, StockTrainer, Own()) == (None, False)


@pytest.fixture
def process_group(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Step(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task = task

    def forward(self, batch):
        torch.manual_seed(1)
        return self.task.compute_losses(batch)["train_loss"]


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
def test_ddp_cuts_the_compiled_step_at_its_buckets_and_the_gradients_stay(monkeypatch):
    # Skipping dropped samples would draw other dropout masks than the compiled step does.
    monkeypatch.setattr(layers, "is_eager_cpu", lambda _: False)
    flags = "--model.encoder.depth=1", "--model.objective.decoder.depth=1"
    task, batch = task_and_batch("pretrain", *flags, "--model.encoder.dim=160")  # over 2 MB
    weights, graphs = [weight for weight in task.parameters() if weight.requires_grad], []
    expected = torch.autograd.grad(Step(task)(batch), weights)
    torch.compiler.reset()
    task.training_forward = torch.compile(
        type(task).forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    DistributedDataParallel(Step(task), bucket_cap_mb=1)(batch).backward()
    assert len(graphs) > 1
    assert_close([weight.grad for weight in weights], list(expected), rtol=1e-3, atol=1e-4)
