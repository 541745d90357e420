"""Real processes, over gloo on the loopback interface."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from point2vec.nn.encoder import PointNet
from point2vec.objectives.contrastive import Bootstrap
from tests.support import folders
from tests.support.plain import plain_pointnet
from tests.support.runs import (
    PATIENCE,
    Run,
    assert_same_weights,
    cli,
    cli_on,
    fit,
    fit_on,
    free_port,
    on_ranks,
    spy,
    started,
    tiny,
)
from tests.support.tasks import TASKS

pytestmark = pytest.mark.slow
# Further flags for some tasks, and the steps that they give, counted by hand. Of the other tasks,
# DDP asks only that each weight gets a gradient, which one process can show.
FROZEN = "--model.frozen_epochs", 1
VARIATIONS = {
    "point2vec_cpu": (["--trainer.max_steps", 11, "--trainer.max_epochs", -1], 11),
    "byol": (["--data.batch_size", 5], 6),
    "classify": (
        [*FROZEN, "--trainer.limit_train_batches", 3, "--trainer.accumulate_grad_batches", 2],
        4,
    ),
    "segment": ([*FROZEN, "--trainer.limit_train_batches", 0.6], 4),
}


@pytest.mark.parametrize("name", VARIATIONS)
def test_a_task_trains_in_step_on_two_processes(tmp_path, name):
    flags, steps = VARIATIONS[name]
    run = fit_on(2, tmp_path / "runs", *TASKS[name], *flags, *spy("Witness", folder=tmp_path))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_same_weights(first["weights"], second["weights"])
    assert_same_weights(first["weights"], run.weights)
    key = "encoder.transformer.blocks.0.attn.qkv.weight"
    assert not first["first"][key].equal(first["weights"][key])
    assert first["steps"] == first["planned"] == steps
    assert not set(first["draws"]) & set(second["draws"])
    assert not set(first["clouds"][0]) & set(second["clouds"][0])
    assert first["collectives_in_setup"] == second["collectives_in_setup"] == []
    assert first["collectives_in_a_barrier"] == ["barrier"]  # so the line above can fail


def test_two_processes_equal_one(tmp_path):
    flags = "--model.augment.scale", "[1, 1]", "--model.augment.rotate", "false"
    one, two = (
        fit_on(
            n, tmp_path / n, "pretrain", *flags, *spy("SameGradients", path=tmp_path / f"{n}.pt")
        )
        for n in "12"
    )
    assert_close(torch.load(tmp_path / "2.pt"), torch.load(tmp_path / "1.pt"), rtol=1e-4, atol=1e-7)
    for name in ("lr", "ema_decay"):
        assert one.column(name) == two.column(name)
    assert one.column("train_loss") == pytest.approx(two.column("train_loss"), rel=1e-3)


@pytest.mark.parametrize(
    ("configs", "test_clouds", "devices"),
    [("finetune", 7, 2), ("segment", 2, 3), ("pretrain", 7, 3)],
)
def test_metrics_count_each_cloud_once(tmp_path, configs, test_clouds, devices):
    data = tmp_path / "data"
    for index in range(12 + test_clouds):
        points = folders.cloud(index, index)
        path = data / ("train" if index < 12 else "test") / str(index % 3) / f"{index}.txt"
        folders.write_cloud(
            path, torch.cat([torch.tensor(points), torch.tensor(points[:, :1] > 0)], 1)
        )
    flags = ["--data.data_dir", data, "--data.eval_batch_size", 1]
    flags += ["--data.probes", f"[{data}]"] if configs == "pretrain" else []
    last = fit(tmp_path / "fit", configs, *flags).last
    cli("validate", "--ckpt_path", last, "--trainer.default_root_dir", tmp_path / "1")
    expected = Run.only(tmp_path / "1").results
    assert configs != "pretrain" or "probe_data_svm" in expected
    cli_on(devices, tmp_path / "many", "validate", "--ckpt_path", last)
    assert Run.only(tmp_path / "many").results == pytest.approx(expected, abs=1e-6)


def test_the_ranks_keep_meeting_while_a_probe_is_fitted(tmp_path):
    """Or those that wait would time out."""
    flags = "--data.probes", "[generated:3]", *spy("SlowProbe", meetings=3)
    run = fit_on(2, tmp_path / "runs", "pretrain", *flags)
    assert len(run.column("probe_generated_svm")) == 1
    assert len(run.column("probe_generated_svm_standardised")) == 1  # which rank 1 has fitted


@pytest.mark.first
def test_two_nodes_share_one_cache_and_one_run_folder(tmp_path):
    port = free_port()
    flags = ["--trainer.num_nodes", 2, "--trainer.devices", 1, *spy("Witness", folder=tmp_path)]
    flags += ["--data.data_dir", folders.shapenet55(tmp_path / "data")]

    def node(rank):
        torchrun = f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --local-addr 127.0.0.1"
        torchrun += f" --master-addr 127.0.0.1 --master-port {port}"
        arguments, log = tiny(tmp_path / "runs", "pretrain", *flags), tmp_path / f"{rank}.log"
        return started(arguments, log, torchrun.split(), POINT2VEC_CACHE=str(tmp_path / "cache"))

    with node(0) as first, node(1) as second:
        codes = first.wait(PATIENCE), second.wait(PATIENCE)
    printed = "".join((tmp_path / f"{rank}.log").read_text() for rank in (0, 1))
    assert codes == (0, 0), printed
    assert printed.count("Packing the train split") == 1
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same_weights(torch.load(tmp_path / "1.pt")["weights"], Run(folder).weights)


def test_100_epochs_keep_memory_and_open_files_flat(tmp_path):
    flags = ["--trainer.max_epochs", 100, "--data.num_workers", 1, "--data.global_batch_size", 18]
    run = fit_on(2, tmp_path / "runs", "finetune", *flags, *spy("Resources", folder=tmp_path))
    assert len(run.column("val_acc")) == 100
    for rank in (0, 1):
        rows = torch.tensor(json.loads((tmp_path / f"{rank}.json").read_text()))
        memory, files = rows[-20:].median(0).values - rows[10:30].median(0).values
        assert memory < 25e6
        assert files <= 4


def synchronised_pointnet():
    rank = int(os.environ["LOCAL_RANK"])
    dist.init_process_group("gloo", rank=rank)
    torch.manual_seed(0)
    whole, offsets = PointNet((4, 6, 8), 5).double(), torch.randn(4, 3, 7, 3).double()
    offsets[2:] = 3 * offsets[2:] + 1
    shared = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    own = slice(2 * rank, 2 * rank + 2)
    expected, found = plain_pointnet(whole, offsets), shared(offsets[own])
    assert_close(found, expected[own])
    assert_close(shared.state_dict(), whole.state_dict())
    expected.square().sum().backward()
    found.square().sum().backward()
    for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        assert_close(ours.grad, theirs.grad)
    dist.destroy_process_group()


def test_the_folded_batchnorm_is_right_when_synchronised(tmp_path):
    on_ranks(2, tmp_path / "log", synchronised_pointnet)


def contrast_on_two_ranks():
    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    heads, student, teacher = Bootstrap(4, 0.2).eval(), torch.randn(6, 8), torch.randn(6, 8)
    alone = heads(student, teacher)
    heads.training = True  # but not its BatchNorm, which CPU processes do not synchronise
    shared = heads(*(of.chunk(2)[dist.get_rank()] for of in (student, teacher))).detach()
    dist.all_reduce(shared)
    assert_close(shared / 2, alone)
    dist.destroy_process_group()


def test_the_contrastive_term_is_that_of_the_global_batch(tmp_path):
    on_ranks(2, tmp_path / "log", contrast_on_two_ranks)
