"""A classifier says "unknown" for a cloud that is unlike its training data."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.data import DataLoader

import point2vec
from point2vec.model.seen import MOST_EMBEDDINGS, of_every_class
from point2vec.model.unknown import Unknown
from tests.support import folders
from tests.support.runs import Run, cli
from tests.support.scripts import stock_trainer

NOISE = list(np.random.default_rng(5).normal(size=(4, 700, 3)))


def shapes(labels, seeds, size=1.0):
    return [size * folders.cloud(label, seed, 600) for label in labels for seed in seeds]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Airplanes and chairs, and no mugs."""
    root = tmp_path_factory.mktemp("known")
    for index, cloud in enumerate(shapes([0, 1], range(30))):
        folders.write_cloud(root / "data" / folders.CLASSES[index // 30] / f"{index}.npy", cloud)
    for name, flags in (("plain", []), ("sized", ["--with_size"])):
        cli("probe", "point2vec-small", root / "data", "-o", root / f"{name}.safetensors", *flags)
    return root


def share(model, clouds):
    return np.mean(np.array(model.predict(clouds)) == "unknown")


@pytest.mark.slow
def test_another_class_and_noise_are_unknown(folder):
    model, known = point2vec.load(folder / "plain.safetensors"), shapes([0, 1], range(100, 130))
    assert share(model, known) <= 0.1
    assert share(model, shapes([2], range(10))) == share(model, NOISE) == 1
    assert set(model.predict(known[:30])) - {"unknown"} == {"airplane"}


@pytest.mark.slow
def test_noise_is_unknown_to_the_model_that_overlooks_haze(folder, workdir):
    cli("probe", "point2vec-robust", folder / "data", "-o", "robust.safetensors")
    model = point2vec.load("robust.safetensors")
    assert share(model, NOISE) == 1
    assert share(model, shapes([0, 1], range(100, 130))) <= 0.1


def test_the_size_counts_only_when_asked_for(folder):
    giants = shapes([1], range(100, 110), size=10)
    assert share(point2vec.load(folder / "plain.safetensors"), giants) <= 0.2
    sized = point2vec.load(folder / "sized.safetensors")
    assert share(sized, giants) == 1
    assert len(sized.seen.decoys) == 24  # its encoder is blind to size


def test_predict_names_the_nearest_class_and_test_the_share(folder, workdir, capsys):
    model = folder / "plain.safetensors"
    for name, cloud in zip("ab", shapes([1, 2], [100]), strict=True):
        folders.write_cloud(workdir / f"new/chair/{name}.npy", cloud)
    cli("predict", model, "new", "-o", "a.csv", "--json", "a.json")
    assert "b.npy: unknown, nearest to " in capsys.readouterr().out
    with Path("a.csv").open() as file:
        for rows in (list(csv.DictReader(file)), json.loads(Path("a.json").read_text())):
            assert [row["class"] for row in rows] == ["chair", "unknown"]
            assert {row["nearest"] for row in rows} <= {"airplane", "chair"}
    cli("test", "--ckpt_path", model, "--data.data_dir", "new")
    results = Run.only("runs").results
    assert results["test_unknown"] == 0.5
    assert results["test_acc"] == np.mean([row["nearest"] == "chair" for row in rows])


@pytest.mark.slow
def test_the_onnx_export_knows_it_too(folder, workdir):
    cli("export", folder / "sized.safetensors", "-o", "a.onnx", "--raw")  # around the plain graph
    session = onnxruntime.InferenceSession("a.onnx")
    clouds = [*shapes([1, 2], [100]), *shapes([1], [100], 10), NOISE[0]]
    found = [session.run(["unknown"], {"points": one.astype(float)})[0].item() for one in clouds]
    assert found == [False, True, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("own_loader", [False, True])
def test_a_fine_tuned_classifier_knows_its_data(folder, workdir, own_loader):
    overrides = {"model.pretrained_ckpt_path": "point2vec-small", "model.optimizer.lr": 1e-4}
    data = point2vec.DataModule(folder / "data", batch_size=16)
    task = point2vec.Classify.from_config("finetune", overrides=overrides, data=data)
    if own_loader:
        items = [(cloud, index // 24) for index, cloud in enumerate(shapes([0, 1], range(24)))]
        data = DataLoader(items, 16, shuffle=True, collate_fn=point2vec.collate)
    stock_trainer(max_epochs=2).fit(task, data)
    model = task.to_model()
    assert len(model.seen.embeddings) == 48
    assert share(model, shapes([0, 1], range(100, 120))) <= 0.15
    assert share(model, [*shapes([2], range(6)), *NOISE]) == 1


@pytest.mark.slow
def test_learning_its_clouds_by_heart_does_not_make_new_ones_unknown(folder, workdir):
    flags = "--data.data_dir", folder / "data", "--model.pretrained_ckpt_path", "point2vec-small"
    cli("fit", "-c", "finetune", "-c", "small", *flags, "--trainer.max_epochs", 12)
    model = point2vec.load(Run.only("runs").last)
    clouds = torch.from_numpy(model.preprocess(sorted((folder / "data").rglob("*.npy"))))
    final, early = model.head.pool_twice(model.encoder, clouds, early=True)
    stored = torch.from_numpy(model.seen.embeddings).float()
    assert torch.cdist(stored, early).amin(1).max() < 0.02 * torch.cdist(stored, final).min()
    assert share(model, shapes([0, 1], range(100, 130))) <= 0.1
    cli("probe", Run.only("runs").last, folder / "data", "-o", "b.safetensors", "--fit_on_all")
    probed = point2vec.load("b.safetensors")
    assert torch.cdist(torch.from_numpy(probed.seen.embeddings).float(), early).amin(0).max() < 0.1
    assert probed.seen.is_early


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("--data.with_size", "true"), ("--data.scale", 10)])
def test_noise_of_any_size_is_unknown_to_an_encoder_that_sees_sizes(workdir, flags):
    sizes = np.geomspace(2, 20, 20)
    for index, cloud in enumerate(shapes([0, 1, 2], range(20))):
        path = workdir / "data" / folders.CLASSES[index // 20] / f"{index}.npy"
        folders.write_cloud(path, cloud * sizes[index % 20])
    start = "--model.pretrained_ckpt_path", "point2vec-robust", "--trainer.max_epochs", 4
    cli("fit", "-c", "finetune", "--data.data_dir", "data", *start, *flags)
    cli("probe", Run.only("runs").last, "data", "-o", "probed.safetensors")
    noise = [cloud * size for cloud in NOISE for size in (0.5, 1, 2, 4)]
    for path in (Run.only("runs").last, "probed.safetensors"):
        model = point2vec.load(path)
        assert len(model.seen.decoys) == 8 * 24
        assert share(model, noise) == 1
        assert share(model, shapes([0, 1, 2], range(100, 110), size=6)) <= 0.15


def test_the_summary_is_bounded_and_has_the_rare_class():
    labels = np.r_[np.zeros(50_000, int), 1, 1]
    rows = of_every_class(labels)
    assert (len(rows), labels[rows].sum()) == (MOST_EMBEDDINGS, 2)


def test_a_decoy_that_looks_like_the_training_clouds_is_ignored():
    known, new = np.random.default_rng(0).normal(5, 1, (2, 200, 16))
    decoy_among_them = np.full((1, 16), 5.0)
    assert Unknown(known, decoy_among_them)(torch.tensor(new)).float().mean() < 0.1


@pytest.mark.slow
def test_a_class_called_unknown_is_told_from_an_unknown_cloud(folder, workdir):
    rows = [f"{index},{'Unknown' if index < 30 else 'chair'}" for index in range(60)]
    Path("t.csv").write_text("\n".join(rows))
    cli("probe", "point2vec-small", folder / "data", "--labels", "t.csv", "-o", "m.safetensors")
    clouds = [*shapes([0], [100]), NOISE[0]]
    expected = ["Unknown", "unknown (no class)"]
    assert point2vec.load("m.safetensors").predict(clouds) == expected

    for index, cloud in enumerate(clouds):
        folders.write_cloud(Path(f"new/{index}.npy"), cloud)
    cli("predict", "m.safetensors", "new", "-o", "c.csv")
    with Path("c.csv").open() as file:
        assert [row["class"] for row in csv.DictReader(file)] == expected
