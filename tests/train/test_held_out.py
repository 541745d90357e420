"""A cloud that was trained on is never scored, and nothing is chosen on a user's test split."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytorch_lightning.callbacks import EarlyStopping

import point2vec
from point2vec import UserError
from point2vec.callbacks import Saver
from tests.support import folders, scenes
from tests.support.runs import cli, fit, refused, tiny
from tests.support.scripts import stock_trainer, tiny_task

pytestmark = pytest.mark.usefixtures("workdir")


def folder(name, seeds, pattern="{name}/{seed}.xyz", labels=range(3)):
    for label in labels:
        for seed in seeds:
            place = pattern.format(name=folders.CLASSES[label], seed=seed)
            folders.write_cloud(Path(name, place), folders.cloud(label, seed))
    return Path(name)


def trained(*flags):
    return fit("runs", "finetune", "--data.data_dir", folder("data", range(10)), *flags)


def scored(capsys, command, model, *flags):
    capsys.readouterr()
    cli(command, "--ckpt_path", model, "--trainer.default_root_dir", "scores", *flags)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("On ")]
    return line


@pytest.mark.slow
def test_a_file_keeps_its_side_when_files_are_added_renamed_or_reordered(capsys):
    run = trained("--data.val_fraction", 0.25)
    cli("export", run.last, "-o", "model.safetensors")
    before = [scored(capsys, command, run.last) for command in ("validate", "test")]
    assert before[0].startswith("On 6 val clouds")
    assert f"{run.results['last']['val_loss']:.4g}" in before[0]
    for file in list(Path("data").rglob("*.xyz")):
        np.savetxt(file.with_name(f"a{file.stem}.txt"), np.loadtxt(file)[::-1])
        file.unlink()
    assert scored(capsys, "test", "model.safetensors", "--data.data_dir", "data") == before[1]
    folder("data", [77], labels=[0])
    assert scored(capsys, "validate", run.last) == before[0]
    assert scored(capsys, "test", run.last).startswith("On 7 test clouds")


def test_a_copy_of_a_training_cloud_is_not_scored(capsys):
    folder("data", range(4), "train/{name}/{seed}.xyz")
    folder("data", [3, 4], "test/{name}/{seed}.xyz")
    run = fit("runs", "finetune", "--data.data_dir", "data")
    assert "3 test, 3 not scored since they were trained on" in capsys.readouterr().out
    assert scored(capsys, "test", run.last).startswith("On 3 test clouds")


@pytest.mark.parametrize("data", ["data", "generated:3"])
def test_a_classifier_that_was_fitted_on_everything_has_no_score_there(capsys, pretrained, data):
    folder("data", range(5))
    cli("probe", pretrained, data, "--fit_on_all", "-o", "all.safetensors")
    message = refused(capsys, "test", "--ckpt_path", "all.safetensors", "--data.data_dir", data)
    assert "was trained on all" in message
    assert "was trained on all" in refused(capsys, "probe", "all.safetensors", data)


@pytest.mark.slow
def test_all_of_a_new_folder_is_scored(capsys):
    run = trained("--data.val_fraction", 0.25)
    flat, only_test = (
        folder("flat", range(20, 25)),
        folder("b", range(20, 25), "test/{name}/{seed}.xyz"),
    )
    lines = [scored(capsys, "test", run.last, "--data.data_dir", one) for one in (flat, only_test)]
    assert lines[0] == lines[1]
    assert lines[0].startswith("On 15 test clouds")
    assert "nothing to train on" in refused(
        capsys, *tiny("no", "finetune", "--data.data_dir", only_test)
    )

    mugs = folder("mugs", range(20, 25), labels=[2])
    task = point2vec.Classify.load_from_checkpoint(run.last)
    stock_trainer().test(task, point2vec.DataModule(mugs), verbose=False)
    assert [result.label for result in task.results] == [2] * 5


@pytest.mark.slow
def test_all_new_tiles_are_scored_and_no_trained_one(capsys):
    for seed in range(3):
        scenes.write(Path(f"tiles/{seed}.laz"), scenes.scene(seed, 36))
    run = scenes.fit("runs", "segment_scenes", "tiles", "--data.val_fraction", 0.3)
    scenes.write(Path("new/a.laz"), scenes.scene(7))
    for name in "012":
        shutil.copy(f"tiles/{name}.laz", f"new/copy_{name}.laz")
    assert scored(capsys, "test", run.last, "--data.data_dir", "new").startswith("On 1 test")
    assert scored(capsys, "validate", run.last, "--data.data_dir", "new").startswith("On 1 val")


def test_without_a_val_split_the_best_checkpoint_is_the_latest(capsys):
    run = trained("--trainer.max_epochs", 4, "--model.optimizer.lr", 0)
    assert run.results.keys() == {"validated_on", "last", "data"}
    assert json.loads(run.last.with_name("best.json").read_text()) == run.results["last"]
    assert "Best on" not in capsys.readouterr().out


@pytest.mark.parametrize("chooser", [EarlyStopping("val_loss"), Saver("saved", best_by="val_acc")])
def test_no_callback_chooses_on_the_test_split(chooser):
    data = point2vec.DataModule(folder("data", range(5)), batch_size=4)
    with pytest.raises(UserError, match=r"measured on its test split.*val_fraction"):
        stock_trainer(callbacks=[chooser], enable_checkpointing=True).fit(
            tiny_task("Classify", data=data), data
        )


def test_few_shot_folds_of_a_users_folder_have_no_best_epoch(pretrained):
    flags = "--way", 2, "--shot", 2, "--folds", 1, "--trainer.max_epochs", 1, "--json", "a.json"
    cli("fewshot", pretrained, folder("data", range(5)), *flags, "--data.global_batch_size", 4)
    assert json.loads(Path("a.json").read_text())["summary"].keys() == {"last"}
