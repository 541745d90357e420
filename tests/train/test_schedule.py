import pytest
import torch

from point2vec import UserError
from point2vec.train.schedule import Plan, count_batches, learning_rate, plan_run
from tests.support.runs import fit, refused, spy, tiny

# Flags, and the steps that they give for 36 clouds and a global batch of 8, counted by hand.
GRID = [
    ([], 8),
    (["--trainer.accumulate_grad_batches", 2], 8),
    (["--trainer.max_steps", 5], 5),
    (["--trainer.max_steps", 11, "--trainer.max_epochs", -1], 11),
    (["--trainer.limit_train_batches", 1], 2),
    (["--trainer.limit_train_batches", 0.6], 4),
    (["--trainer.limit_train_batches", 3, "--trainer.accumulate_grad_batches", 2], 4),
    (["--trainer.fast_dev_run", 2], 2),
]


@pytest.mark.parametrize("devices", [1, 2, 4, 8])
def test_the_papers_run_has_64800_steps(devices):
    plan = plan_run(count_batches(41_952, devices, 512 // devices), max_epochs=800)
    assert plan == Plan(81, 81, 64_800)
    assert type(plan.total_steps) is int
    assert plan.span("ramp", 200, at_most=1, otherwise=0.25) == 16_200


def test_the_steps_never_depend_on_how_a_global_batch_is_divided():
    for length in range(12, 60):
        splits = [(1, 12, 1), (2, 6, 1), (3, 2, 2), (4, 1, 3)]
        assert {
            plan_run(count_batches(length, *split), split[2], max_epochs=1).total_steps
            for split in splits
        } == {length // 12}


@pytest.mark.parametrize(("flags", "steps"), GRID)
@pytest.mark.slow
def test_the_plan_is_what_lightning_runs(tmp_path, flags, steps):
    fit(tmp_path, "pretrain", *flags, *spy("Witness", folder=tmp_path))
    seen = torch.load(tmp_path / "0.pt")
    assert seen["steps"] == seen["planned"] == steps


def test_the_rate_warms_up_and_follows_a_cosine():
    rates = [learning_rate(step, 10, 110, peak=1.1, floor=0.1) for step in (0, 5, 10, 60, 110)]
    assert rates == pytest.approx([0.1, 0.6, 1.1, 0.6, 0.1])


def test_a_run_shorter_than_its_warm_up_still_peaks_and_decays(tmp_path):
    rates = fit(tmp_path, "pretrain", "--trainer.max_epochs", 5).column("lr")
    assert rates[:3] == pytest.approx([1e-6, 5.005e-4, 1e-3])
    assert rates[-1] < 2e-5


@pytest.mark.parametrize("limits", [{"max_epochs": 0}, {"max_steps": 0}, {"max_epochs": -1}])
def test_a_run_needs_steps_and_an_end(limits):
    with pytest.raises(UserError, match="max_epochs"):
        plan_run(10, **limits)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ("pretrain", ["--data.global_batch_size", 37], "36 training clouds do not fill"),
        ("pretrain", ["--trainer.limit_train_batches", 0], "no steps"),
        ("pretrain", ["--trainer.devices", 3], "8 does not divide over 3 device"),
        ("finetune", ["--data.batch_size", 1], "at least 2 clouds"),
        ("segment_shapenetpart", ["--data.batch_size", 1], "at least 2 clouds"),
        ("pretrain byol", ["--data.batch_size", 1], "at least 2 clouds"),
    ],
)
def test_impossible_batches_are_refused_before_the_run(tmp_path, capsys, config, flags, cause):
    assert cause in refused(capsys, *tiny(tmp_path, config, *flags))
    assert not list(tmp_path.iterdir())


def test_a_batch_of_one_pretrains(tmp_path):
    run = fit(tmp_path, "pretrain", "--data.batch_size", 1, "--trainer.max_steps", 2)
    assert len(run.column("train_loss")) == 2
