"""One training step of every task: its gradients, in mixed precision, and compiled."""

import copy

import pytest
import torch
from torch.testing import assert_close

from point2vec.nn.fast import layers
from tests.support.runs import fit, refused, tiny
from tests.support.tasks import TASKS, task_and_batch

every_task = pytest.mark.parametrize("settings", TASKS.values(), ids=TASKS)
# Between them, these run both kinds of decoder and of teacher, the damaged view, and a head.
SOME = {name: TASKS[name] for name in ("point2vec", "byol", "maskfeat", "segment")}
SOME["point2vec"] += ("--model.objective.crop.weight", "1")
some_tasks = pytest.mark.parametrize("settings", SOME.values(), ids=SOME)


def trainable(task):
    return {name: weight for name, weight in task.named_parameters() if weight.requires_grad}


def loss_of(task, batch):
    torch.manual_seed(1)
    return task.compute_losses(batch)["train_loss"]


@every_task
def test_every_trainable_parameter_gets_a_gradient(settings):
    task, batch = task_and_batch(*settings, "--model.encoder.drop_path", "0")
    loss_of(task, batch).backward()
    assert [name for name, weight in trainable(task).items() if weight.grad is None] == []
    assert task.encoder.pointnet.linear1.weight.grad.any()


@every_task
def test_a_deep_copy_works_by_itself(settings):
    task, batch = task_and_batch(*settings)
    twin, expected = copy.deepcopy(task), loss_of(task, batch).item()
    for weight in task.parameters():
        weight.data.fill_(torch.nan)
    assert loss_of(twin, batch).item() == expected


@some_tasks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_mixed_precision_stays_close(settings, dtype):
    task, batch = task_and_batch(*settings)
    expected = loss_of(task, batch)
    with torch.autocast("cpu", dtype):
        loss = loss_of(task, batch)
    loss.backward()
    assert_close(loss, expected, rtol=0.1, atol=0)
    assert all(weight.grad.isfinite().all() for weight in trainable(task).values())


@pytest.mark.slow
@some_tasks
def test_the_step_compiles_to_one_graph_with_static_shapes(settings, monkeypatch):
    # Skipping dropped samples would draw other dropout masks than the compiled step does.
    monkeypatch.setattr(layers, "is_eager_cpu", lambda _: False)
    task, batch = task_and_batch(*settings)
    expected, graphs = loss_of(task, batch), []
    torch.compiler.reset()
    task.training_forward = torch.compile(
        type(task).forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert_close(loss_of(task, batch), expected, rtol=1e-4, atol=1e-5)
    task.compute_losses(batch._replace(points=batch.points[:, :900], lengths=batch.lengths - 124))
    assert len(graphs) == 1
    assert "point2vec.knn" in graphs[0].code


@pytest.mark.slow
@pytest.mark.first
def test_compiling_changes_neither_the_keys_nor_the_training(tmp_path, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.config.cpp.simdlen", 1)  # vector headers compile slowly
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    flags = ["--trainer.max_steps", 3, "--model.encoder.depth", 1, "--model.head.kind", "linear"]
    flags += ["--model.optimizer.lr", 1e-5]
    plain = fit(tmp_path / "plain", "finetune", *flags)
    compiled = fit(tmp_path / "compiled", "finetune", *flags, "--model.compile", "true")
    assert compiled.column("train_loss") == pytest.approx(plain.column("train_loss"), abs=1e-4)
    assert_close(compiled.weights, plain.weights, rtol=0, atol=1e-4)


def test_cuda_graphs_need_a_gpu(tmp_path, capsys):
    flags = "--model.compile", "true", "--model.cuda_graphs", "true"
    assert "needs a GPU" in refused(capsys, *tiny(tmp_path, "pretrain", *flags))
