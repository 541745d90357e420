import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import point2vec
from point2vec.cloud import Cloud
from point2vec.evaluation import corruptions
from point2vec.evaluation.corruptions import CORRUPTIONS, Corruptions
from tests.support import folders
from tests.support.runs import Run, cli, refused

SPHERE = np.random.default_rng(0).normal(size=(1024, 3))
SPHERE /= np.linalg.norm(SPHERE, axis=1, keepdims=True)


def corrupted(name, level, seed=0):
    cloud = Cloud(SPHERE, attributes={"normal": SPHERE})
    return getattr(corruptions, name)(level, cloud, np.random.default_rng(seed))


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("dropout_global", [768, 640, 512, 384, 256]),
        ("dropout_local", [924, 824, 724, 624, 524]),
        ("add_global", [1034, 1044, 1054, 1064, 1074]),
        ("add_local", [1124, 1224, 1324, 1424, 1524]),
    ],
)
def test_the_published_numbers_of_points(name, counts):
    clouds = [corrupted(name, level) for level in range(1, 6)]
    assert [len(cloud.points) for cloud in clouds] == counts
    assert [len(cloud.attributes["normal"]) for cloud in clouds] == counts
    assert np.linalg.norm(clouds[-1].points, axis=1).max() < 1 + 1e-9


@pytest.mark.parametrize(
    ("level", "noise", "degrees", "factor"), [(1, 0.01, 6, 1.6), (5, 0.05, 30, 2)]
)
def test_the_published_strengths(level, noise, degrees, factor):
    assert np.std(corrupted("jitter", level).points - SPHERE) == pytest.approx(noise, rel=0.05)

    def maps(name):
        moved = (corrupted(name, level, seed).points for seed in range(200))
        return np.array([np.linalg.lstsq(SPHERE, points)[0] for points in moved])

    tilts = np.degrees(np.arcsin(maps("rotate")[:, 0, 2]))
    assert 0.95 * degrees < np.abs(tilts).max() <= degrees
    scales = maps("scale").diagonal(axis1=1, axis2=2)
    assert 0.85 * factor**2 < (scales.max(1) / scales.min(1)).max() <= factor**2


def test_normals_follow():
    turned = corrupted("rotate", 5)
    np.testing.assert_allclose(turned.attributes["normal"], turned.points, atol=1e-6)


def test_mce_is_one_for_dgcnn_and_only_given_for_the_published_files():
    accuracies = [0.926, *np.repeat([0.906, 0.684, 0.785, 0.752, 0.793, 0.705, 0.725], 5)]
    assert Corruptions(Path("c"), 0).scores(accuracies)["mCE"] == pytest.approx(1)
    assert "mCE" not in Corruptions(None, 0).scores(accuracies)


@pytest.mark.slow
def test_drawn_corruptions_repeat_and_say_that_they_are_drawn(workdir, classifier, capsys):
    folders.own_folder(workdir / "data")
    cli("probe", classifier, "data", "-o", "c.safetensors")
    for root in "ab":
        flags = "--data.data_dir", "data", "--trainer.default_root_dir", root
        cli("test", "--ckpt_path", "c.safetensors", "--corruptions", *flags)
    results = Run.only("a").results
    assert results == Run.only("b").results
    scores = results["corruptions"]
    assert scores["clean"] == results["test_acc"]
    assert np.shape(list(scores["levels"].values())) == (7, 5)
    assert "drawn with seed 0" in capsys.readouterr().out
    with (Run.only("a").folder / "corruptions.csv").open() as file:
        assert list(csv.reader(file))[2][0] == "scale"


@pytest.mark.slow
def test_the_published_files_are_read(workdir, classifier, capsys):
    points, labels = np.random.default_rng(0).normal(size=(40, 80, 3)), np.arange(40)
    for label in labels:
        for shift, split in enumerate(("train", "test")):
            folders.write_cloud(
                workdir / f"data/{split}/{label:02}/0.npy", points[label] ** (1 + 2 * shift)
            )
    cli("probe", classifier, "data", "-o", "c.safetensors")
    predicted = point2vec.load("c.safetensors").logits(points).argmax(1)
    Path("c").mkdir()
    for name in ["clean", *(f"{c.__name__}_{level}" for c in CORRUPTIONS for level in range(5))]:
        with h5py.File(f"c/{name}.h5", "w") as file:
            file["data"], file["label"] = points, (predicted[:, None] + (name == "jitter_4")) % 40
    command = (
        "test",
        "--ckpt_path",
        "c.safetensors",
        "--data.data_dir",
        "data",
        "--corruptions",
        "c",
    )
    cli(*command)
    scores = Run.only("runs").results["corruptions"]
    assert scores["levels"]["jitter"] == [1, 1, 1, 1, 0]
    assert scores["mCE"] == pytest.approx(0.2 / (1 - 0.684) / 7)
    cli("probe", classifier, "data", "--corruptions", "c", "--json", "r.json")
    errors = [own["mCE"] for own in json.loads(Path("r.json").read_text())["corruptions"].values()]
    assert capsys.readouterr().out.split()[-5:] == ["mCE", *(f"{one:.3f}" for one in errors)]
    assert "40 classes" in refused(capsys, "test", "--ckpt_path", classifier, "--corruptions", "c")
    Path("c/rotate_2.h5").unlink()
    assert "rotate_2.h5: this file of ModelNet-C is missing" in refused(capsys, *command)


@pytest.mark.slow
def test_an_encoder_is_sent_to_the_probe_which_adds_the_controls(workdir, pretrained, capsys):
    assert "point2vec probe" in refused(capsys, "test", "--ckpt_path", pretrained, "--corruptions")
    cli(
        "probe",
        pretrained,
        folders.own_folder(workdir / "data"),
        "--corruptions",
        "--json",
        "r.json",
    )
    results = json.loads(Path("r.json").read_text())
    for name in ("trained", "untrained", "stricter_control"):
        assert results["corruptions"][name]["clean"] == results[name]["svm_standardised"]
