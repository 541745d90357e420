import json
import subprocess
import sys

import numpy as np
import pytest

import point2vec
from tests.support import folders
from tests.support.runs import cli, fit, refused, tiny


@pytest.fixture
def files(workdir):
    return sorted(folders.own_folder(workdir / "data", count=2).rglob("*.xyz"))


def test_help_needs_no_torch():
    code = "import sys, point2vec.cli as c; c.main(['--help']); assert 'torch' not in sys.modules"
    assert b"fewshot" in subprocess.check_output([sys.executable, "-c", code])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ("embedd", "Did you mean embed?"),
        ("fit", "give a config"),
        ("fit -c pretrian", "Did you mean pretrain?"),
        ("fit -c demo --model.encoder.dims 3", "Did you mean model.encoder.dim?"),
        ("fit -c demo --trainer.device 3", "Did you mean trainer.devices?"),
        ("fit -c typo.yaml", "Did you mean data.num_workers?"),
        ("fit -c broken.yaml", "broken.yaml: is not readable YAML"),
        ("fit -c demo --model.encoder.dim wide", "model.encoder.dim"),
        ("fit -c demo --model.encoder.heads 5", "multiple of"),
        ("fit -c demo --model.objective.name dinosaur", "must be one of point2vec"),
        ("fit -c pretrain", "point2vec fit -c demo"),
        ("fit -c demo --model typo.yaml", "typo.yaml cannot be imported"),
        ("fewshot model.ckpt data --seed_everything 3", "does not apply"),
        ("test -c finetune", "needs --ckpt_path"),
        ("probe model.ckpt data --jsno out", "Did you mean --json?"),
        ("export model.ckpt -o model.txt", "must end in .onnx or .safetensors"),
        ("export model.ckpt -o model.onnx", "model.ckpt: no such checkpoint"),
    ],
)
def test_mistakes_get_a_short_message(workdir, capsys, arguments, remedy):
    (workdir / "typo.yaml").write_text("data: {num_worker: 2}")
    (workdir / "broken.yaml").write_text("data: {")
    message = refused(capsys, *arguments.split())
    assert remedy in message
    assert len(message) < 700


@pytest.mark.parametrize(
    "flags",
    [
        "sync_batchnorm true",
        "precision bf16-true",
        "strategy ddp_spawn",
        "accelerator x",
        "val_check_interval 99",
        "limit_val_batches 0.1",
        "accumulate_grad_batches 0",
        "check_val_every_n_epoch 0",
    ],
)
def test_trainer_settings_that_cannot_work_are_refused(tmp_path, capsys, flags):
    message = refused(capsys, *tiny(tmp_path, "pretrain", *f"--trainer.{flags}".split()))
    assert flags.split()[0] in message


def test_embed(files, pretrained):
    model = point2vec.load(pretrained)
    cli("embed", pretrained, "data", "-o", "out.npz", "--batch_size", 4)
    with np.load("out.npz") as saved:
        assert saved["paths"][0] == "data/airplane/0.xyz"
        np.testing.assert_allclose(saved["embeddings"], model.embed(files), atol=1e-5)
    cli("embed", pretrained, *files[:2], "-o", "out.npz", "--per", "point")
    with np.load("out.npz") as saved:
        assert saved["offsets"].tolist() == [0, 30, 100]
        np.testing.assert_array_equal(saved["embeddings"][30:], model.embed_points(files[1]))
    cli("embed", pretrained, files[0], "-o", "out.npz", "--per", "patch")
    with np.load("out.npz") as saved:
        assert saved["embeddings"].shape == (1, 8, 16)
        assert np.isin(saved["centres"], point2vec.read_points(files[0])).all()


def test_bad_files_are_listed_together_or_skipped(files, pretrained, capsys):
    for path in files[1:3]:
        path.write_text("")
    message = refused(capsys, "embed", pretrained, "data", "-o", "out.npz")
    assert "airplane/1.xyz" in message
    assert "chair/0.xyz" in message
    with pytest.warns(point2vec.Point2VecWarning, match="2 bad"):
        cli("embed", pretrained, "data", "-o", "out.npz", "--skip_bad_files")
    assert len(np.load("out.npz")["paths"]) == 4


@pytest.mark.slow
def test_predict_classes(files, workdir, classifier, pretrained, capsys):
    cli("predict", classifier, "data", "--json", "out.json")
    model, results = point2vec.load(classifier), json.loads((workdir / "out.json").read_text())
    assert [r["class"] for r in results] == [
        model.class_names[i] for i in model.logits(files).argmax(1)
    ]
    assert sum(results[0]["probabilities"].values()) == pytest.approx(1)
    assert "only pretrained" in refused(capsys, "predict", pretrained, "data")


@pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")
@pytest.mark.slow
def test_a_label_column_trains_a_segmenter_that_labels_every_row(workdir):
    for index in range(20):
        points = folders.cloud(index, index)
        rows = np.c_[points, np.where(points[:, 1] > points[:, 1].mean(), 70, 5)]
        folders.write_cloud(workdir / "data" / f"{index}.csv", rows, delimiter=",")
    flags = "--data.data_dir", "data", "--trainer.max_epochs", 20, "--model.optimizer.lr", 0.01
    run = fit(workdir / "runs", "segment", *flags, "--trainer.check_val_every_n_epoch", 20)
    rows[3, 0] = np.nan
    folders.write_cloud(workdir / "new.xyz", rows)
    cli("predict", run.last, "new.xyz", "-o", "out", "--json", "out.json")
    labels = np.loadtxt("out/new.xyz.labels.txt")
    assert labels[3] == -1
    assert (labels == rows[:, 3]).mean() > 0.8
    assert json.loads((workdir / "out.json").read_text())[0]["labels"] == labels.tolist()
    kept = np.delete(rows[:, :3], 3, axis=0)
    np.testing.assert_array_equal(point2vec.read_points("out/new.xyz.parts.ply"), kept)


@pytest.mark.parametrize(
    ("model", "flags", "start"),
    [
        ("pretrained", "-o out.png --limit 2", b"\x89PNG"),
        ("pretrained", "-o out.ply", b"ply"),
        ("pretrained", "-o out.png --show map", b"\x89PNG"),
        ("segmenter", "-o out.html --category mug", b"<!"),
    ],
)
def test_visualize(files, workdir, request, model, flags, start):
    cli("visualize", request.getfixturevalue(model), "data", *flags.split())
    assert (workdir / flags.split()[1]).read_bytes().startswith(start)


def test_inspect(files, classifier, capsys):
    for path, fact in (("data", "30 to 70"), (files[0], "30"), (classifier, "airplane, bed")):
        cli("inspect", path)
        assert fact in capsys.readouterr().out
    files[0].write_text("")
    assert "airplane/0.xyz" in refused(capsys, "inspect", "data")


@pytest.mark.slow
def test_probe_sets_the_encoder_beside_an_untrained_one(workdir, capsys):
    run = fit(workdir / "runs", "pretrain", "--data.probes", "[generated:6]")
    cli("probe", run.last, "generated:6", "--layers", "last", "--json", "out.json")
    results = json.loads((workdir / "out.json").read_text())
    assert (
        results["trained"]["svm_standardised"] == run.column("probe_generated_svm_standardised")[0]
    )
    assert results["untrained"].keys() == {"svm", "svm_standardised", "knn"}
    assert results["untrained"] != results["trained"]


def test_doctor(capsys):
    cli("doctor")
    assert "numba (default)" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fewshot_sweep_continues_and_refuses_other_settings(workdir, pretrained, capsys):
    sweep = ["fewshot", pretrained, folders.fewshot(workdir / "episodes"), "--way", 3, "--shot", 4]
    sweep += ["--trainer.max_epochs", 3, "--data.batch_size", 6, "--trainer.accelerator", "cpu"]
    cli(*sweep, "--folds", 2, "--json", "whole.json")
    cli(*sweep, "--folds", 1, "--json", "parts.json")
    capsys.readouterr()
    cli(*sweep, "--folds", 2, "--json", "parts.json")
    assert "fold 0" not in capsys.readouterr().out
    whole, parts = (
        json.loads((workdir / f"{name}.json").read_text()) for name in ("whole", "parts")
    )
    assert whole == parts
    assert whole["summary"]["last"]["mean"] == np.mean([fold["last"] for fold in whole["folds"]])
    other = "--folds", 2, "--json", "parts.json", "--model.optimizer.lr", 0.1
    assert "another model.optimizer.lr" in refused(capsys, *sweep, *other)
    assert "2.pkl: this episode is missing" in refused(capsys, *sweep)


def test_frozen_fewshot_on_a_labelled_folder(workdir, pretrained):
    cli("fewshot", pretrained, "generated:6", "--way", 2, "--shot", 6, "--frozen")
    (path,) = workdir.glob("runs/fewshot/2way_6shot-*.json")
    results = json.loads(path.read_text())
    assert len(results["folds"]) == 10
    assert results["summary"]["frozen"]["mean"] > 0.6
