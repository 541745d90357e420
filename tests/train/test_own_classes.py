"""A user's own task and DataModule on the main command, and `class_path` for every class."""

import contextlib
import json
import sys

import pytest
import torch
import yaml

import point2vec
from examples.own_task import WithProportions
from point2vec import UserError
from tests.support import own_classes
from tests.support.runs import (
    REPOSITORY,
    TINY,
    Run,
    assert_same_weights,
    cli,
    fit,
    fit_on,
    refused,
    spy,
    tiny,
)
from tests.support.scripts import loader, ragged, stock_trainer
from tests.support.settings import parsed

OURS = "tests.support.own_classes"
BOXES = "--data", "examples.own_data.BoxData", "--data.count", 16, "--data.batch_size", 4
TASK = "--model", "examples.own_task.WithProportions"
OVERLAY = "-c", REPOSITORY / "examples/own_task.yaml"


@pytest.mark.slow
def test_they_train_alike_from_flags_from_a_config_and_from_the_saved_config(workdir):
    flagged = fit("flags", "pretrain", *TASK, *BOXES, "--model.proportions_weight", 0.5)
    assert len(flagged.column("train_proportions")) == 8
    assert len(flagged.column("val_loss")) == 1
    flags = "--data.init_args.count", 16, "--data.init_args.batch_size", 4
    assert_same_weights(fit("config", "pretrain", *OVERLAY, *flags).weights, flagged.weights)

    saved = flagged.folder / "config.yaml"
    assert yaml.safe_load(saved.read_text())["model"]["init_args"]["proportions_weight"] == 0.5
    cli("fit", "-c", saved, "--trainer.default_root_dir", "again")
    assert_same_weights(Run.only("again").weights, flagged.weights)
    assert point2vec.load("again").embed(ragged(2)).shape == (2, 32)
    task = WithProportions.load_from_checkpoint("again")
    assert task.proportions_weight == 0.5
    assert_same_weights(task.state_dict(), flagged.weights)


@pytest.mark.slow
def test_they_train_on_two_processes_with_other_clouds_on_each(tmp_path):
    run = fit_on(2, tmp_path / "runs", "pretrain", *TASK, *BOXES, *spy("Witness", folder=tmp_path))
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert_same_weights(first["weights"], second["weights"])
    assert first["steps"] == first["planned"] == 4  # each rank has half of the 16 boxes
    assert first["collectives_in_setup"] == []
    assert not first["weights"]["regressor.weight"].equal(first["first"]["regressor.weight"])
    assert run.results["last"]["step"] == 4


@pytest.mark.slow
def test_they_resume_with_the_printed_command_and_only_if_named(workdir, capsys):
    flags = *TASK, *BOXES, "--model.proportions_weight", 3
    with pytest.raises(SystemExit):
        fit("runs", "pretrain", *flags, *spy("Signal", step=3))
    command = capsys.readouterr().err.split("Continue with: point2vec")[1].split()
    assert f"--model {TASK[1]}" in refused(capsys, "fit", "--ckpt_path", "last")
    assert f"--data {BOXES[1]}" in refused(capsys, "fit", "--ckpt_path", "last", *TASK)
    changed = "--data.batch_size", 8, "--trainer.default_root_dir", "other"
    assert "steps_per_epoch 4" in refused(capsys, *command, *changed)
    cli(*command)
    resumed = Run.resumed("runs")
    assert resumed.column("step")[-1] == 8
    assert json.loads(resumed.checkpoint["point2vec_settings"])["model.proportions_weight"] == 3
    cli("fit", "--ckpt_path", "last", *TASK, *BOXES[:2])
    assert "That run is finished" in capsys.readouterr().out


@pytest.mark.slow
def test_a_classifier_takes_its_classes_from_the_data_and_is_evaluated_on_it(workdir, capsys):
    run = fit("runs", "finetune", *BOXES)
    assert point2vec.load("runs").class_names == ["rod", "plate", "cube"]
    cli("validate", "--ckpt_path", "last", *BOXES[:2])
    assert f"val_acc {run.results['last']['val_acc']:.4f}" in capsys.readouterr().out
    assert "no test_dataloader" in refused(capsys, "test", "--ckpt_path", "last", *BOXES[:2])
    assert "data has rod" in refused(capsys, *tiny("x", "finetune", *BOXES, "--model.classes", 2))


def test_a_subclass_of_our_datamodule_keeps_our_settings(tmp_path):
    flags = "--data", f"{OURS}.FromArrays", "--data.count", 24, "--data.up_axis", "z"
    run = fit(tmp_path, "pretrain", *flags, "--trainer.max_epochs", 1)
    assert run.checkpoint["global_step"] == 3  # the config's global batch of 8
    assert point2vec.load(run.last).manifest.preprocessing.up_axis == "z"


def test_a_run_of_our_datamodule_is_validated_and_repeated_with_a_users(pretrained):
    saved = pretrained.parents[1] / "config.yaml"
    for source in (["--ckpt_path", pretrained], ["-c", saved]):
        settings = parsed("validate", [*source, *BOXES[:2]])
        assert settings.data_arguments() == {"count": 256, "batch_size": 16}


def test_loading_obeys_another_number_of_points(pretrained):
    for change in ({"num_points": 32}, {"overrides": {"model.num_points": 32}}):
        task = point2vec.Pretrain.load_from_checkpoint(pretrained, **change)
        assert task.to_model().preprocess(ragged(1)).shape == (1, 32, 3)


def test_the_models_data_settings_hold_beside_any_datamodule():
    settings = parsed("fit", ["-c", "demo", *BOXES, "--data.up_axis", "z"])
    assert settings.data_arguments() == {"count": 16, "batch_size": 4}
    assert (settings.preprocessing.up_axis, settings.data_config.probes) == ("z", ("generated",))


@pytest.mark.parametrize(
    "config",
    [
        "model: {objective: {class_path: point2vec.objectives.byol.Byol, init_args: {%s}}}",
        "model: {objective: {class_path: point2vec.objectives.byol.ByolConfig, init_args: {%s}}}",
        "model: {class_path: point2vec.Pretrain, init_args: {objective: {name: byol, %s}}}",
        "model: {objective: {class_path: byol, %s}}\ndata: {class_path: point2vec.DataModule}",
    ],
)
def test_a_class_path_is_the_same_as_a_name(workdir, config):
    (workdir / "mine.yaml").write_text(config % "pair_distance: 0.3")
    expected = parsed("fit", ["-c", "demo", "-c", "byol", "--model.objective.pair_distance", 0.3])
    assert parsed("fit", ["-c", "demo", "-c", "mine.yaml"]).flat == expected.flat


@pytest.mark.parametrize(
    "flags",
    [
        "--model.encoder examples.dgcnn.Dgcnn --model.encoder.neighbours 3",
        "--model.encoder.init_args.neighbours=3 --model.encoder.class_path=examples.dgcnn.Dgcnn",
        "--model.init_args.encoder examples.dgcnn.Dgcnn --model.init_args.encoder.neighbours 3",
        '--model.encoder {"class_path":"examples.dgcnn.Dgcnn","init_args":{"neighbours":3}}',
    ],
)
def test_a_flag_may_be_written_as_lightning_does(flags):
    encoder = parsed("fit", ["-c", "demo", *flags.split()]).model_config.encoder
    assert (encoder.name, encoder.neighbours, encoder.dim) == ("examples.dgcnn.Dgcnn", 3, 96)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "torch.nn.Linear"], "must be a subclass of one of point2vec's tasks"),
        (["--model", f"{OURS}.WithoutKwargs"], "must take **kwargs"),
        (["--model", "Classify", "--task", "classify"], "model.objective.name is not an option"),
        (["--model", f"{OURS}.WithoutOurCallbacks"], "super().configure_callbacks()"),
        (["--model", f"{OURS}.WithoutOurSaving"], "must call super().on_save_checkpoint"),
        (["--model", f"{OURS}.WithSgd", "--model.optimizer.lr", 1], "own configure_optimizers"),
        (["--data", "torch.nn.Linear"], "not a subclass of LightningDataModule"),
        (["--data", "my/folder"], "A folder goes in data.data_dir"),
        (["--data", "nowhere.Data"], "cannot be imported"),
        ([*BOXES, "--data.cont", 3], "Did you mean data.count"),
        ([*BOXES, "--data.global_batch_size", 3], "data.global_batch_size is not an option"),
        ([*TASK, "--model.proportions_weight", "much"], "proportions_weight"),
    ],
)
def test_mistakes_get_one_line(workdir, capsys, flags, cause):
    message = refused(capsys, *tiny("runs", "pretrain", *flags))
    assert cause in message.splitlines()[-1]
    assert message.splitlines()[-1].startswith("error: ")


@pytest.mark.slow
def test_their_arguments_are_flags_with_help(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "-c", "demo", *OVERLAY, "--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert "Weight of the loss on the proportions." in shown
    assert "Boxes to train on." in shown
    assert "--data.voxel_size" not in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.class_path", "stranger.Thing"),
        ("model.activation", "stranger.Thing"),
        ("model.activation", {"class_path": "stranger.Thing"}),
        ("model.activation.class_path", "stranger.Thing"),
        ("model.note.class_path", "stranger.Thing"),
        ("model.note", "class_path: stranger.Thing"),
        ("model.reduce", "stranger.Thing"),
        ("model.note", '{"class_path": "stranger.Thing"}'),
        ("model.init_args.reduce", "stranger.Thing"),
        ("model.objective.mask", '{"class_path": "stranger.Thing"}'),
    ],
    ids=str,
)
def test_a_checkpoint_imports_nothing_through_a_users_arguments(
    workdir, monkeypatch, pretrained, key, value
):
    (workdir / "stranger.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(workdir)
    contents = torch.load(pretrained, weights_only=True)
    run = json.loads(contents["point2vec_run"])
    run["settings"] |= {"model.class_path": f"{OURS}.WithObjects", key: value}
    torch.save({**contents, "point2vec_run": json.dumps(run)}, "edited.ckpt")
    for flags in ([], ["--model", f"{OURS}.WithObjects"]):
        with contextlib.suppress(UserError):
            parsed("fit", ["--ckpt_path", "edited.ckpt", *flags])
    assert sys.modules.pop("stranger", None) is None


@pytest.mark.slow
def test_an_argument_that_names_a_class_must_be_given_again(workdir, capsys):
    task = "--model", f"{OURS}.WithObjects"
    objects = "--model.activation", "torch.nn.Tanh", "--model.reduce", "torch.sum"
    run = fit("runs", "pretrain", *task, *objects, "--trainer.max_steps", 2)
    assert len(run.column("train_loss")) == 2
    longer = "fit", "--ckpt_path", "last", *task, "--trainer.max_steps", 3
    assert "model.activation may name a class" in refused(capsys, *longer)
    cli(*longer, *objects)
    loaded = own_classes.WithObjects.load_from_checkpoint(
        "runs", activation=torch.nn.Tanh(), reduce=torch.sum
    )
    assert loaded.gain == Run.resumed("runs").weights["gain"] != 1


def test_a_stock_trainers_checkpoint_keeps_saved_hyperparameters(workdir):
    task = own_classes.WithObjects.from_config("pretrain", TINY, overrides={"model.note": "kept"})
    trainer = stock_trainer(max_epochs=1)
    trainer.fit(task, loader(ragged(4)))
    trainer.save_checkpoint("a.ckpt")
    assert "hyper_parameters" not in torch.load("a.ckpt", weights_only=True)
    assert own_classes.WithObjects.load_from_checkpoint("a.ckpt").hparams.note == "kept"


@pytest.mark.slow
def test_an_ordinary_datamodule_keeps_its_defaults_and_its_run_can_be_opened(workdir, capsys):
    flags = "--model", f"{OURS}.OwnValidation", "--data", f"{OURS}.Ordinary"
    assert parsed("fit", ["-c", "demo", *flags[2:]]).data_arguments()["data_dir"] == "s3://mine"
    fit("runs", "finetune", *flags)
    assert point2vec.load("runs").class_names == ["a", "b", "c"]
    cli("validate", "--ckpt_path", "last", *flags)
    assert "On val: mine 4.0000" in capsys.readouterr().out


def test_a_subclass_may_fetch_its_files_and_write_its_own_loader(workdir):
    flags = "--data", f"{OURS}.Fetching", "--data.data_dir", "fetched", "--data.seed", 3
    run = json.loads(fit("runs", "pretrain", *flags).checkpoint["point2vec_run"])
    assert (run["total_steps"], run["settings"]["data.seed"]) == (6, 3)


def test_an_encoder_that_was_frozen_before_the_classes_were_known_stays_so():
    encoder = parsed("fit", ["-c", TINY]).model_config.encoder
    task = point2vec.Classify(num_points=64, encoder=encoder)
    before = task.encoder.requires_grad_(False).position.fc1.weight.clone()
    stock_trainer(max_epochs=1).fit(task, datamodule=own_classes.Ordinary())
    assert task.encoder.position.fc1.weight.equal(before)


@pytest.mark.slow
def test_a_save_may_gather_from_all_ranks(tmp_path):
    run = fit_on(2, tmp_path / "runs", "finetune", "--model", f"{OURS}.Gathering")
    assert run.checkpoint["ranks"] == [0, 1]
