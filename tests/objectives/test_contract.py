"""What every objective promises."""

from functools import cache

import pytest
import yaml

import point2vec
from point2vec.objectives import OBJECTIVES as REGISTERED
from tests.support.runs import Run, assert_same_weights, cli, cli_on, fit, fit_on, spy, tiny
from tests.support.tasks import OBJECTIVES

pytestmark = pytest.mark.slow
CASES = {name: OBJECTIVES[name] for name in REGISTERED.built_in}
CASES["point2vec"] = OBJECTIVES["point2vec_cpu"]  # the variant that holds all of its modules


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    return cache(lambda name: fit(tmp_path_factory.mktemp(name), *CASES[name]))


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_exactly_and_its_checkpoint_gives_the_student(tmp_path, whole_run, name):
    whole, settings = whole_run(name), CASES[name]
    config = yaml.safe_load((whole.folder / "config.yaml").read_text())
    assert config["model"]["objective"]["name"] == name
    with pytest.raises(SystemExit):
        cli(*tiny(tmp_path / "stopped", *settings, *spy("Signal", step=3)))
    stopped = Run.only(tmp_path / "stopped")
    resumed = fit(tmp_path / "resumed", *settings, "--ckpt_path", stopped.last)
    assert_same_weights(resumed.weights, whole.weights)

    student = {key: value for key, value in whole.weights.items() if key.startswith("encoder.")}
    assert_same_weights(point2vec.load(whole.last).encoder.state_dict(prefix="encoder."), student)


def test_restoring_moves_the_student_and_not_the_teacher(whole_run):
    weights, name = whole_run("restore").weights, "position.fc2.weight"
    start = point2vec.load("point2vec-small").encoder.state_dict()[name]
    teacher, student = weights[f"objective.teacher.average.{name}"], weights[f"encoder.{name}"]
    assert (teacher - start).norm() < 0.01 * (student - start).norm()


def test_a_checkpoint_fine_tunes_from_the_student(tmp_path, whole_run):
    whole = whole_run("byol")  # whose teacher is a second whole encoder
    flags = "--model.pretrained_ckpt_path", whole.last, "--model.frozen_epochs", "all"
    tuned = fit(tmp_path, "finetune", *flags)
    before, after = (point2vec.load(run.last).encoder for run in (whole, tuned))
    assert_same_weights(before.transformer.state_dict(), after.transformer.state_dict())
    assert not before.position.fc1.weight.equal(after.position.fc1.weight)


@pytest.mark.parametrize("devices", [1, 2])
def test_dino_with_an_encoder_that_merges_patches_resumes_exactly(tmp_path, devices):
    settings = "pretrain dino", "--model.encoder.name", "examples.point_m2ae.PointM2ae"
    settings += "--trainer.max_steps", 5, "--trainer.limit_val_batches", 1
    whole = fit_on(devices, tmp_path / "whole", *settings)
    temperatures = whole.column("train_teacher_temperature")
    assert temperatures == pytest.approx([0.03, 0.0433, 0.05, 0.05, 0.05], abs=1e-4)
    assert len(whole.column("val_koleo")) == 1

    stopping = tiny(tmp_path / "stopped", *settings, *spy("Signal", step=1))
    cli_on(devices, tmp_path / "stopped", *stopping, code=143)
    stopped = Run.only(tmp_path / "stopped")
    assert stopped.checkpoint["global_step"] == 1
    resumed = fit_on(devices, tmp_path / "resumed", *settings, "--ckpt_path", stopped.last)
    assert_same_weights(resumed.weights, whole.weights)
