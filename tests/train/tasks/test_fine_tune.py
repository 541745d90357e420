import csv
import json

import numpy as np
import pytest
import torch

import point2vec
from point2vec.evaluation.metrics import shape_iou
from tests.support import folders
from tests.support.runs import Run, cli, fit, refused, spy, tiny
from tests.support.settings import parsed


def evaluate(root, checkpoint, *flags):
    cli("test", "--ckpt_path", checkpoint, "--trainer.default_root_dir", root, *flags)
    return Run.only(root).results


@pytest.mark.slow
def test_the_last_epoch_is_reported_first_and_the_best_as_best_on_test(tmp_path, capsys):
    run = fit(tmp_path, "finetune", "--trainer.max_epochs", 4)
    printed, accuracies = capsys.readouterr().out, run.column("val_acc")
    assert printed.index("Last epoch") < printed.index("Best on test")
    assert run.results["last"]["val_acc"] == accuracies[-1]
    assert run.results["best_on_test"]["val_acc"] == max(accuracies)
    assert evaluate(tmp_path / "t", run.last.with_name("best.ckpt"))["test_acc"] == max(accuracies)
    with (run.folder / "per_class.csv").open() as file:
        assert sum(int(row["correct"]) for row in csv.DictReader(file)) / 12 == accuracies[-1]
    assert (run.folder / "confusion_matrix.png").read_bytes().startswith(b"\x89PNG")


def test_a_validation_fraction_spares_the_test_split(tmp_path, capsys):
    run = fit(tmp_path, "finetune", "--data.val_fraction", 0.3)
    assert "24 train, 12 val, 12 test" in capsys.readouterr().out
    assert "best_on_val" in run.results


@pytest.mark.parametrize("model", ["classifier", "segmenter"])
@pytest.mark.slow
def test_evaluation_repeats_at_any_batch_size(tmp_path, request, model):
    path = request.getfixturevalue(model)
    first, again = (
        evaluate(tmp_path / "a", path),
        evaluate(tmp_path / "b", path, "--data.batch_size", 3),
    )
    assert first == again
    assert evaluate(tmp_path / "c", path, "--data.eval_batch_size", 1) == pytest.approx(first)


@pytest.mark.slow
def test_voting_changes_the_result_and_repeats(tmp_path, classifier):
    once = evaluate(tmp_path / "a", classifier)
    voted = [evaluate(tmp_path / name, classifier, "--model.votes", 3) for name in "bc"]
    assert voted[0] == voted[1] != once


def test_miou_scores_every_point_as_segment_labels_it(tmp_path):
    root = folders.shapenetpart(tmp_path / "data")
    run = fit(tmp_path, "segment_shapenetpart", "--data.data_dir", root)
    model, ious = point2vec.load(run.last), []
    for category, synset in enumerate(("02691156", "03797390")):
        for number in range(5, 8):
            rows = np.loadtxt(root / synset / f"s{number}.txt")
            predicted = model.segment(rows[:, :3], category)
            ious.append(shape_iou(rows[:, 6], predicted, model.manifest.parts[category]))
    assert run.results["last"]["val_instance_miou"] == pytest.approx(np.mean(ious))


@pytest.mark.parametrize(
    ("flags", "moved"),
    [
        (["--model.frozen_epochs", 2], {"pointnet", "position"}),
        (["--model.frozen_epochs", 1], {"pointnet", "position", "transformer"}),
        (["--model.optimizer.encoder_lr", 0], set()),
    ],
)
def test_what_trains(tmp_path, flags, moved):
    fit(tmp_path, "finetune", *flags, *spy("Witness", folder=tmp_path))
    seen = torch.load(tmp_path / "0.pt")
    changed = [
        k for k, v in seen["first"].items() if "weight" in k and not v.equal(seen["weights"][k])
    ]
    assert {key.split(".")[1] for key in changed} == {*moved, "layers"}


def test_freezing_an_untrained_transformer_is_warned_of(tmp_path):
    with pytest.warns(point2vec.Point2VecWarning, match="-c from_scratch"):
        fit(tmp_path, "finetune_modelnet40", "--trainer.max_steps", 1)


def test_the_architecture_is_the_checkpoints_and_the_patches_are_the_runs(tmp_path, pretrained):
    flags = ["--data.data_dir", folders.scanobjectnn(tmp_path / "data"), "--trainer.max_steps", 1]
    flags += ["--model.pretrained_ckpt_path", pretrained, "--data.batch_size", 2]
    cli("fit", "-c", "finetune_scanobjectnn", "--trainer.default_root_dir", tmp_path, *flags)
    encoder = point2vec.load(Run.only(tmp_path).last).encoder.config
    assert (encoder.dim, encoder.num_patches, encoder.attention_dropout) == (16, 128, 0)


def test_another_architecture_task_or_class_list_is_refused(
    tmp_path, capsys, pretrained, classifier
):
    flags = "--model.pretrained_ckpt_path", pretrained, "--model.encoder.heads", 4
    message = refused(capsys, *tiny(tmp_path, "finetune", *flags))
    assert f"{pretrained}: has another architecture: its model.encoder.heads is 2" in message
    message = refused(
        capsys, *tiny(tmp_path, "finetune", "--ckpt_path", pretrained, command="test")
    )
    assert f"{pretrained}: its task is pretrain" in message
    flags = "--ckpt_path", classifier, "--data.data_dir", folders.own_folder(tmp_path / "data")
    (tmp_path / "data/mug").rename(tmp_path / "data/kettle")
    assert "other classes" in refused(capsys, *tiny(tmp_path, "finetune", *flags, command="test"))


@pytest.mark.slow
def test_a_published_classifier_is_tested_directly(tmp_path, published):
    flags = (
        "-c",
        "finetune_scanobjectnn",
        "--data.data_dir",
        folders.scanobjectnn(tmp_path / "data"),
    )
    path = published("point2vec_scanobjectnn")
    points, labels = folders.clouds(6, seed=1)
    logits = torch.from_numpy(point2vec.load(path, drop_strays=False).logits(points))
    expected = torch.nn.functional.cross_entropy(
        logits, torch.from_numpy(labels), label_smoothing=0.2
    )
    assert evaluate(tmp_path, path, *flags)["test_loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    "config", ["finetune_modelnet40", "finetune_scanobjectnn", "segment_shapenetpart", "fewshot"]
)
def test_the_papers_recipes_do_not_inherit_the_stray_filter(config):
    start = "--model.pretrained_ckpt_path", "point2vec-small"
    assert parsed("fit", ["--task", "classify", *start]).data_config.drop_strays
    assert parsed("fit", ["-c", config, *start]).data_config.drop_strays is False


@pytest.mark.parametrize(("write", "drops"), [(folders.fewshot, False), (folders.own_folder, True)])
def test_few_shot_filters_a_users_files_only(workdir, write, drops):
    flags = "--way", 3, "--shot", 4, "--folds", 1, "--frozen", "--json", "scores.json"
    cli("fewshot", "point2vec-small", write(workdir / "data"), *flags)
    settings = json.loads((workdir / "scores.json").read_text())["settings"]
    assert settings["data.drop_strays"] is drops
