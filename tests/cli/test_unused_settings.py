"""A setting takes effect, or is refused, or gets a warning."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest

from point2vec import Classify, Point2VecWarning
from point2vec.train.schedule import Plan
from tests.support import folders
from tests.support.runs import cli
from tests.support.settings import parsed


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [
        ("test", "model.augment.rotate", "true"),
        ("validate", "model.augment.jitter", "0.1"),
        ("validate", "model.votes", "3"),
        ("test", "model.optimizer.lr", "0.1"),
        ("test", "model.encoder.patch_dropout", "0.5"),
        ("test", "data.batch_size", "4"),
        ("test", "trainer.max_epochs", "4"),
        ("test", "trainer.limit_val_batches", "1"),
        ("fit", "trainer.limit_test_batches", "1"),
        ("fit", "model.augment.channel_drop", "0.5"),
        ("fit", "model.augment.often", "0.3"),
        ("fewshot --frozen", "model.head.kind", "linear"),
    ],
)
def test_an_unused_flag_warns(classifier, command, key, value):
    with pytest.warns(Point2VecWarning, match=f"{key} has no effect"):
        parsed(command, ["--ckpt_path", str(classifier), f"--{key}", value])


def test_an_overlay_that_augments_warns_in_test_but_the_runs_own_config_does_not(
    workdir, classifier
):
    Path("turned.yaml").write_text("model: {augment: {tumble: 1.0}}")
    with pytest.warns(Point2VecWarning, match="tumble has no effect.*--corruptions"):
        parsed("test", ["--ckpt_path", str(classifier), "-c", "turned.yaml"])
    with warnings.catch_warnings(action="error"):
        parsed("test", ["--ckpt_path", str(classifier), "-c", "finetune", "--model.votes=2"])


def test_a_warm_up_that_is_cut_short_says_so():
    plan = Plan(batches_per_epoch=10, steps_per_epoch=10, total_steps=100)
    with warnings.catch_warnings(action="error"):
        assert [plan.span("warm-up", epochs, 0.5, 0.1) for epochs in (5, None)] == [50, 10]
    with pytest.warns(Point2VecWarning, match="warm-up is 6, which is too long for this run of 10"):
        assert plan.span("warm-up", 6, 0.5, 0.1) == 10


def test_fewshot_obeys_the_up_axis_and_reports_the_control(workdir, pretrained):
    for path in folders.own_folder(Path("y"), count=10).rglob("*.xyz"):
        x, y, z = np.loadtxt(path).T
        folders.write_cloud("z" / path.relative_to("y"), np.c_[x, -z, y])
    results = []
    for axis in "yz":
        flags = "--frozen", "--way", 3, "--shot", 2, "--folds", 2, "--json", f"{axis}.json"
        cli("fewshot", pretrained, axis, "--up_axis", axis, *flags)
        results.append(json.loads(Path(f"{axis}.json").read_text()))
    assert results[0]["settings"]["data"] == results[1]["settings"]["data"]  # the clouds' digest
    assert list(results[0]["summary"]) == ["frozen", "stricter_control"]


def test_python_warns_too():
    overrides = {"model.head.kind": "linear", "model.head.width": 8}
    with pytest.warns(Point2VecWarning, match="model.head.width has no effect"):
        Classify.from_config("finetune", "small", overrides=overrides, classes=2)
