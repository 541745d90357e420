"""A classifier and a model of numbers check their input alike, and embed no cloud twice."""

import csv
import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import point2vec
from point2vec import Point2VecWarning
from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.inference import sample_one
from point2vec.model.up_axis import Poses, on_their_side
from point2vec.nn.heads import Classifier
from point2vec.train.saver import Saver
from tests.support import folders
from tests.support.runs import Run, cli, fit, refused

pytestmark = pytest.mark.usefixtures("workdir")


def shape(seed):
    return folders.cloud(seed, seed, 400) * np.random.default_rng(seed).uniform(1, 3)


def z_up(points):
    return points[:, [0, 2, 1]] * [1, -1, 1]


def write(folder, seeds, change=np.asarray):
    rows = ["file,height"]
    for seed in seeds:
        name = f"{folders.CLASSES[seed % 3]}/{seed}.npy"
        folders.write_cloud(Path(folder, name), change(shape(seed)))
        rows.append(f"{name},{np.ptp(shape(seed)[:, 1]):.4f}")
    Path(f"{folder}.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("checks")
    probe = "probe", "point2vec-small", write(root / "data", range(60)), "-o"
    cli(*probe, root / "classes.safetensors")
    cli(*probe, root / "height.safetensors", "--labels", root / "data.csv", "--target", "height")
    return root


@pytest.mark.slow
def test_a_model_of_numbers_refuses_a_folder_on_its_side(models, capsys):
    model = models / "height.safetensors"
    turned = write("turned", range(100, 112), z_up)
    assert "Use --up_axis z" in refused(capsys, "predict", model, turned)
    scoring = "test", "--ckpt_path", model, "--data.data_dir", turned, "--data.labels", "turned.csv"
    assert "--data.up_axis" in refused(capsys, *scoring)
    cli(*scoring, "--data.up_axis", "z")
    assert Run.only("runs").results["test_r2"] > 0.95
    assert Run.only("runs").results["test_unknown"] == 0


def test_a_cloud_in_another_unit_or_among_strays_gets_no_number(models, capsys):
    chair = shape(100)
    strays = np.random.default_rng(0).uniform(-60, 60, (100, 3))
    for name, points in {"a": chair, "b": 1000 * chair, "c": np.r_[chair, strays]}.items():
        folders.write_cloud(Path(f"new/{name}.npy"), points)
    model = models / "height.safetensors"
    with pytest.warns(Point2VecWarning, match="2 of 3 cloud.s. are unknown"):
        cli("predict", model, "new", "-o", "a.csv", "--json", "a.json")
    assert capsys.readouterr().out.count("height unknown") == 2
    height = pytest.approx(np.ptp(chair[:, 1]), rel=0.05)
    assert [row["value"] for row in json.loads(Path("a.json").read_text())] == [height, None, None]
    with Path("a.csv").open() as file:
        assert [row["height"] for row in csv.DictReader(file)][1:] == ["", ""]
    numbers = point2vec.load(model).predict(sorted(Path("new").iterdir()))
    assert np.isnan(numbers).tolist() == [False, True, True]


@pytest.mark.parametrize("name", ["classes", "height"])
def test_a_single_cloud_gets_the_answer_of_its_upright_pose(models, name):
    path = models / f"{name}.safetensors"
    model = point2vec.load(path)
    as_told = point2vec.load(path, up_axis="y")
    for seed in range(100, 106):
        upright = as_told.answers(shape(seed))
        with warnings.catch_warnings(action="error"):
            np.testing.assert_array_equal(model.answers(shape(seed)), upright)
        with pytest.warns(Point2VecWarning, match="the answer is for z up"):
            np.testing.assert_allclose(model.answers(z_up(shape(seed))), upright, atol=1e-2)


def test_an_unsure_answer_is_warned_of_only_if_the_file_has_two_poses(models):
    model = point2vec.load(models / "classes.safetensors")
    torch.nn.init.zeros_(model.head.layers[0].weight)
    torch.nn.init.zeros_(model.head.layers[0].bias)
    model.seen = replace(model.seen, turned=model.seen.embeddings + np.float16(1e-3))
    model.seen.poses._training_evidence = -torch.ones(2)  # as if the poses could be told
    with pytest.warns(Point2VecWarning, match="The answer may be wrong"):
        model.predict(shape(100))
    with warnings.catch_warnings(action="error"):
        model.predict(point2vec.Cloud(z_up(shape(100)), name="a.las"))


def test_an_axis_that_the_user_has_named_is_obeyed(models):
    path = models / "classes.safetensors"
    with pytest.warns(Point2VecWarning, match="may be wrong. Use --up_axis y"):
        logits = point2vec.load(path, up_axis="z").logits(shape(100))
    on_its_side = shape(100)[:, [0, 2, 1]] * [1, 1, -1]
    expected = point2vec.load(path, up_axis="y").logits(on_its_side)
    np.testing.assert_allclose(logits, expected, atol=1e-2)


def test_shapes_that_look_alike_on_any_side_are_not_checked():
    upright, turned = np.random.default_rng(0).normal(size=(2, 200, 16))
    assert not Poses(upright, turned).can_be_told
    assert Poses(upright, turned + 2).can_be_told


def test_a_sample_on_its_side_is_the_sample_of_a_turned_file():
    config = DataConfig(channels=("normal",), with_size=True)
    preprocessing = config.preprocessing(Preprocessing(num_points=400))
    points = shape(1).astype(float)
    cloud = point2vec.Cloud(points, attributes={"normal": points[::-1] / 3})
    cpu = torch.device("cpu")
    _, as_read = sample_one(cloud, preprocessing, cpu)
    _, expected = sample_one(cloud, preprocessing.told("z"), cpu)
    turned = on_their_side(torch.cat([as_read, as_read]), preprocessing.channels)[1]
    torch.testing.assert_close(turned.sort(0).values, expected[0].sort(0).values, atol=1e-4, rtol=0)


@pytest.fixture
def passes(monkeypatch):
    """For each pass of an encoder outside training: its clouds, and whether it is for `seen`."""
    counts = []
    pool_twice = Classifier.pool_twice

    def counting(head, encoder, points, early):
        if not head.training:
            counts.append((len(points), early))
        return pool_twice(head, encoder, points, early)

    monkeypatch.setattr(Classifier, "pool_twice", counting)
    return counts


@pytest.mark.parametrize("flags", [[], ["--data.labels", "data.csv", "--data.target", "height"]])
@pytest.mark.slow
def test_only_a_written_checkpoint_embeds_the_sample_and_test_embeds_once(passes, flags):
    data = "--data.data_dir", write("data", range(30))
    run = fit("runs", "finetune", *data, *flags, "--trainer.max_epochs", 4)
    upright_turned_and_decoys = 24 + 24 + (8 * 24 if flags else 24)
    saves = 2  # before the first validation and at the end, though each epoch is the best so far
    assert sum(count for count, early in passes if early) == saves * upright_turned_and_decoys
    passes.clear()
    cli("test", "--ckpt_path", run.last, "--trainer.default_root_dir", "scores")
    assert sum(count for count, _ in passes) == 6
    assert "test_unknown" in Run.only("scores").results


def test_an_earlier_best_epoch_has_the_embeddings_of_its_own_weights(monkeypatch):
    consider = Saver.consider

    def first_is_best(saver, trainer, validation):
        consider(saver, trainer, validation | {"val_acc": 1 / validation["step"]})

    monkeypatch.setattr(Saver, "consider", first_is_best)
    flags = "--data.val_fraction", 0.25, "--trainer.max_epochs", 3, "--model.optimizer.lr", 0.01
    run = fit("runs", "finetune", "--data.data_dir", write("data", range(30)), *flags)
    stored = []
    for path in (run.last.with_name("best.ckpt"), run.last):
        model = point2vec.load(path)
        samples = torch.from_numpy(model.preprocess(sorted(Path("data").rglob("*.npy"))))
        _, early = model.head.pool_twice(model.encoder, samples, early=True)
        stored.append(torch.from_numpy(model.seen.embeddings).float())
        assert torch.cdist(stored[-1], early).amin(1).max() < 0.02
    assert torch.cdist(*stored).min() > 0.1
