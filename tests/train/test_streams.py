"""Loaders without a length, and items that bring further tensors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import point2vec
from examples.sharded_data import write_shards
from point2vec import UserError
from point2vec.callbacks import LinearProbes
from point2vec.plugins import Objective, Outcome
from tests.support.own_classes import Stream
from tests.support.runs import Run, cli, cli_on, fit, fit_on, refused, spy, tiny
from tests.support.scripts import loader, ragged, stock_trainer, tiny_task

OURS = "tests.support.own_classes"


def sharded(folder, steps):
    data = "--data", "examples.sharded_data.ShardedData", "--data.folder", folder
    return *data, "--data.batch_size", 4, "--data.buffer", 4, "--trainer.max_steps", steps


@pytest.mark.slow
def test_two_ranks_read_other_shards_and_take_the_planned_steps(tmp_path):
    """Five shards do not divide between them, and each rank reads its own more than once."""
    write_shards(tmp_path / "shards", shards=5, shapes=6, points=80)
    flags = *sharded(tmp_path / "shards", 12), "--model.optimizer.warmup_steps", 3
    flags += "--data.probes", "[generated:3]", "--trainer.val_check_interval", 5
    run = fit_on(2, tmp_path / "runs", "demo", *flags, *spy("Shards", folder=tmp_path))
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert (set(first["shards"]), set(second["shards"])) == ({0, 2, 4}, {1, 3})
    assert first["steps"] == second["steps"] == 12
    assert np.argmax(run.column("lr")) == 3
    assert len(run.column("probe_generated_svm")) == 3  # at the steps 5, 10 and 12
    assert run.results["last"]["step"] == 12


@pytest.mark.slow
def test_a_resumed_stream_goes_on_with_its_schedule_and_reads_in_a_new_order(workdir):
    write_shards(Path("shards"), shards=8, shapes=4, points=80)
    flags = *sharded("shards", 6), *spy("Shards", folder=workdir)
    whole = fit("whole", "demo", *flags)
    first_shards = json.loads(Path("0.json").read_text())["shards"]
    with pytest.raises(SystemExit):
        fit("runs", "demo", *flags, *spy("Signal", step=2))
    cli("fit", "--ckpt_path", "last", *flags[:2], *spy("Shards", folder=workdir))
    assert Run.resumed("runs").column("lr") == whole.column("lr")
    resumed_shards = json.loads(Path("0.json").read_text())["shards"]
    assert len(resumed_shards) == 16
    assert resumed_shards != first_shards[:16]
    cli("fit", "--ckpt_path", "last", *flags[:2], "--trainer.max_steps", 7)
    assert torch.load(max(Path("runs").glob("*/checkpoints/last.ckpt")))["global_step"] == 7


@pytest.mark.slow
def test_a_stream_that_runs_out_starts_again_on_each_rank(tmp_path):
    flags = "--data", f"{OURS}.UnevenStream", "--trainer.max_steps", 13
    assert fit_on(2, tmp_path / "runs", "demo", *flags).checkpoint["global_step"] == 13


@pytest.mark.slow
def test_a_stream_that_is_not_split_between_the_ranks_is_refused(tmp_path):
    flags = tiny("unused", "demo", "--data", f"{OURS}.UnsplitStream", "--trainer.max_steps", 9)
    assert "Every rank gets the same clouds" in cli_on(2, tmp_path / "runs", *flags, code=2)


def test_a_stream_without_a_batch_or_an_end_is_refused(workdir, capsys):
    flags = tiny("runs", "demo", "--data", f"{OURS}.UnsplitStream")
    assert "max_steps" in refused(capsys, *flags)
    assert "gave no batch" in refused(capsys, *flags, "--trainer.max_steps", 2, "--data.count", 0)


def test_probes_follow_the_interval_without_a_validation_loader():
    steps = []
    probes = LinearProbes("generated:3")
    probes._scores = lambda trainer, _: steps.append(trainer.global_step) or {"probe_x_svm": 1.0}
    options = {"max_steps": 8, "max_epochs": None, "val_check_interval": 2}
    stock_trainer(callbacks=[probes], **options).fit(tiny_task("Pretrain"), loader(Stream(40)))
    assert steps == [2, 4, 6, 8]


class Recording(Objective):
    def forward(self, encoder, views):
        type(self).view = views[0]
        return Outcome(encoder.embed(views[0].points).square().mean())


@pytest.mark.parametrize("validates", [False, True])
def test_a_dictionarys_other_tensors_reach_the_objective_and_follow_their_points(validates):
    items = []
    for number, cloud in enumerate(ragged(4)):
        cloud[3] += 1e3 * np.ptp(cloud)  # a stray, which is dropped
        height = cloud[:, 1:2] - np.median(cloud[:, 1])
        text = torch.full((5,), number)
        items.append({"__key__": "a", "points": cloud, "text": text, "height": height})
    task = tiny_task("Pretrain", objective=Recording)
    if validates:
        stock_trainer().validate(task, loader(items), verbose=False)
    else:
        task.compute_losses(point2vec.collate(items))
    view = Recording.view
    assert view.extras.keys() == {"text", "height"}
    assert view.extras["text"].tolist() == [[number] * 5 for number in range(4)]
    for points, height in zip(view.source, view.extras["height"], strict=True):
        assert np.corrcoef(points[:, 1], height[:, 0])[0, 1] == pytest.approx(1)


def test_a_vector_beside_a_cloud_is_the_objectives_targets():
    items = [(cloud, np.array([0.5, number])) for number, cloud in enumerate(ragged(2))]
    tiny_task("Pretrain", objective=Recording).compute_losses(point2vec.collate(items))
    assert Recording.view.extras["targets"].tolist() == [[0.5, 0], [0.5, 1]]


def test_a_dictionary_may_hold_a_label():
    items = [{"points": cloud, "label": number % 3} for number, cloud in enumerate(ragged(4))]
    assert tiny_task("Classify").collate(items).labels.tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        (lambda cloud: {"xyz": cloud}, "has no key `points`, only xyz"),
        (lambda cloud: {"points": cloud, "weights": cloud[:, 0]}, "weights differ in shape"),
    ],
)
def test_a_bad_dictionary_names_its_cause(item, cause):
    with pytest.raises(UserError, match=cause):
        tiny_task("Pretrain").collate([item(cloud) for cloud in ragged(2)])
