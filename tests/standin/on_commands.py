"""Resuming, and every command that computes, on the stand-in GPU."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

import point2vec
from point2vec.cli import COMMANDS
from point2vec.model.unknown import Unknown
from tests.standin.device import activity
from tests.standin.running import fit_on, launched_on, ordinary_step
from tests.support import folders, scenes
from tests.support.runs import Run, assert_same_weights, cli, spy

pytestmark = pytest.mark.usefixtures("workdir", "small_scans")
on_one_and_four = pytest.mark.parametrize("devices", [1, 4])
_WITHOUT_A_DEVICE = {"download", "compare", "score", "inspect", "export"}
_WITH_A_TRAINER = {"fit", "validate", "test"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Labelled clouds, and a model of each kind that was trained on the GPU."""
    root = tmp_path_factory.mktemp("files")
    for split, seed in {"train": 0, "test": 1}.items():
        clouds, labels = folders.clouds(30, seed)
        for index, label in enumerate(labels):
            path = root / f"shapes/{split}/{folders.CLASSES[label]}/{index}.npy"
            folders.write_cloud(path, clouds[index])
    recipes = {
        "encoder": ["pretrain"],
        "classifier": ["finetune", f"--data.data_dir={root / 'shapes'}"],
        "parts": ["segment_shapenetpart"],
        "scenes": ["segment_scenes", f"--data.data_dir={scenes.write_tiles(root / 'tiles')}"],
    }
    recipes["scenes"] += [f"--data.classes={scenes.CLASSES}", "--model.num_points=2048"]
    paths = {"shapes": root / "shapes", "tile": root / "tiles/val/3.laz"}
    paths["cloud"] = root / "shapes/test/chair/1.npy"
    for name, recipe in recipes.items():
        run = fit_on(1, root / name, *recipe, "--trainer.limit_val_batches=0")
        paths[name] = run.last
    return paths


USES = [
    "probe {encoder} {shapes} -o probed.safetensors",
    "fewshot {encoder} generated:22 --way 2 --shot 2 --folds 1 --frozen",
    "fewshot {encoder} generated:22 --way 2 --shot 2 --folds 1 --trainer.max_steps 2 "
    "--data.batch_size 2 --data.num_workers 0",
    "embed {encoder} {cloud} --per point -o points.npy",
    "embed {scenes} {tile} --per point -o tile.npy",
    "predict {parts} {cloud} --category chair -o parts.csv",
    "predict {scenes} {tile} -o classified.laz",
    "similar {encoder} {shapes}",
    "visualize {encoder} {cloud} -o features.ply",
]


@pytest.mark.parametrize("use", USES)
def test_a_command_computes_on_the_gpu(use, files):
    before = activity.copy()
    with launched_on(1):
        cli(*[word.format(**files) for word in use.split()])
    assert activity.since(before).launches


def test_doctor_checks_the_back_ends_on_the_gpu(monkeypatch, capsys):
    monkeypatch.setattr("point2vec.ops.dispatch.CLOUDS", 1)
    monkeypatch.setattr("point2vec.ops.dispatch.TIMED_RUNS", 1)
    with pytest.warns(point2vec.Point2VecWarning, match="slower back end than triton"):
        cli("doctor")
    _, gpu_report = capsys.readouterr().out.split("Stand-in")
    assert " ms " in gpu_report


def test_no_command_is_left_out():
    used = {use.split()[0] for use in USES} | {"doctor"}
    assert used | _WITH_A_TRAINER | _WITHOUT_A_DEVICE == set(COMMANDS)


def test_the_commands_without_a_device_read_what_the_gpu_has_trained(files, capsys):
    cli("inspect", files["classifier"])
    cli("compare", files["classifier"].parents[1])
    assert "classify" in capsys.readouterr().out
    cli("export", files["encoder"], "-o", "encoder.safetensors")
    on_gpu = point2vec.load(files["encoder"], device="cuda").embed(files["cloud"])
    on_cpu = point2vec.load("encoder.safetensors", device="cpu").embed(files["cloud"])
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)


def evaluated(command, devices, checkpoint, root, *flags):
    with launched_on(devices) as hardware:
        cli(
            command,
            f"--ckpt_path={checkpoint}",
            f"--trainer.default_root_dir={root}",
            *hardware,
            *flags,
        )
    return Run.only(root).results


@on_one_and_four
@pytest.mark.parametrize("model", ["encoder", "parts", "scenes"])
def test_each_kind_of_model_is_validated(model, devices, files):
    results = evaluated("validate", devices, files[model], "runs")
    scores = [value for name, value in results.items() if name.startswith("val_")]
    assert scores
    assert np.isfinite(scores).all()


@on_one_and_four
def test_test_scores_a_classifier_as_predict_and_the_cpu_do(devices, files):
    results = evaluated("test", devices, files["classifier"], "gpu")
    cli("test", f"--ckpt_path={files['classifier']}", "--trainer.accelerator=cpu")
    on_cpu = Run.only("runs").results
    assert results["test_loss"] == pytest.approx(on_cpu["test_loss"], abs=1e-5)
    assert results["test_unknown"] == on_cpu["test_unknown"]

    cli("predict", files["classifier"], files["shapes"] / "test", "-o", "classes.csv")
    with Path("classes.csv").open() as file:
        rows = list(csv.DictReader(file))
    are_right = [f"/{row['nearest']}/" in f"/{row['path']}" for row in rows]
    assert results["test_acc"] == pytest.approx(np.mean(are_right))


def test_a_run_in_bfloat16_validates_as_the_saved_model_does(tmp_path):
    run = fit_on(1, tmp_path / "fit", "finetune")
    results = evaluated("validate", 1, run.last, "validate")
    assert run.column("val_loss")[-1] == pytest.approx(results["val_loss"], abs=1e-5)


def test_the_distances_for_unknown_stay_in_float32_under_autocast():
    random = np.random.default_rng(0)
    known = 1 + 0.02 * random.normal(size=(200, 16))
    unknown = Unknown(known, random.normal(size=(8, 16))).cuda()
    embeddings = torch.from_numpy(1 + 0.03 * random.normal(size=(200, 16))).float().cuda()
    expected = unknown(embeddings).tolist()
    assert 0 < sum(expected) < len(expected)
    with torch.autocast("cuda", torch.bfloat16):
        assert unknown(embeddings).tolist() == expected


@on_one_and_four
def test_a_stopped_run_resumes_to_the_same_weights(devices, tmp_path):
    flags = "--trainer.max_steps=3", "--data.probes=[generated:2]"
    whole = fit_on(devices, tmp_path / "whole", "pretrain", *flags)
    assert whole.column("probe_generated_svm")
    with pytest.raises(SystemExit):
        fit_on(devices, tmp_path / "parts", "pretrain", *flags, *spy("Signal", step=2))
    stopped = Run.only(tmp_path / "parts")
    assert stopped.checkpoint["global_step"] == 2
    with launched_on(devices) as hardware:
        cli("fit", f"--ckpt_path={stopped.last}", "--trainer.default_root_dir=rest", *hardware)
    assert_same_weights(Run.only("rest").weights, whole.weights)


def test_batches_come_from_workers(tmp_path):
    step = ordinary_step(1, tmp_path, "pretrain", "--data.num_workers=1")
    assert not step.waits
