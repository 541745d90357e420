"""What Lightning's manual promises, on the main command and in a user's own LightningCLI."""

import json
import logging
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import point2vec
from point2vec import Point2VecWarning, UserError
from point2vec.nn.encoder import TransformerEncoderConfig
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.byol import ByolConfig
from point2vec.plugins import ObjectiveConfig
from point2vec.train.config_files import read_config, shipped_configs
from tests.support import folders, scenes
from tests.support.runs import REPOSITORY, TINY, cli, fit, refused, spy, tiny
from tests.support.scripts import labelled, loader, ragged, stock_trainer, tiny_task, with_parts
from tests.support.settings import parsed

SMALL = read_config(TINY)["model"]
ENCODER = TransformerEncoderConfig(**SMALL["encoder"] | {"pointnet_widths": (8, 8, 16)})
QUIET = "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"
SHRUNK = "--model.num_points=64", *(f"--model.encoder.{k}={v}" for k, v in SMALL["encoder"].items())


def own_script(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["own_cli.py", *map(str, arguments)])
    runpy.run_path(str(REPOSITORY / "examples/own_cli.py"), run_name="__main__")


def stock_cli(monkeypatch, task, *arguments, **options):
    monkeypatch.setattr(sys, "argv", ["script.py", *map(str, arguments), *QUIET])
    return LightningCLI(task, point2vec.DataModule, **options)


@pytest.mark.slow
@pytest.mark.first
def test_a_script_of_three_lines_trains_validates_and_resumes(workdir, monkeypatch, capsys):
    data = "--data.data_dir=generated:3", "--data.batch_size=8", "--data.probes=[generated:3]"
    own_script(monkeypatch, "fit", *SHRUNK, *data, *QUIET, "--trainer.max_epochs=1")
    (first,) = workdir.rglob("*.ckpt")
    saved = "-c", first.parents[1] / "config.yaml", "--ckpt_path", first
    own_script(monkeypatch, "validate", *saved)
    assert "probe_generated_svm" in capsys.readouterr().out
    own_script(monkeypatch, "fit", *saved, "--trainer.max_epochs=2")
    (second,) = set(workdir.rglob("*.ckpt")) - {first}
    assert point2vec.Pretrain.load_from_checkpoint(second).teacher_updates == 8


@pytest.mark.slow
def test_a_stock_cli_fine_tunes_with_the_datas_classes_and_the_files_encoder(
    workdir, monkeypatch, pretrained
):
    data = "--data.data_dir", folders.own_folder(Path("data")), "--data.batch_size=4"
    flags = "--model.pretrained_ckpt_path", pretrained, "--model.frozen_epochs=all"
    flags += "--data.up_axis=z", "--data.with_size=true", "--trainer.max_steps=2"
    model = stock_cli(monkeypatch, point2vec.Classify, "fit", *data, *flags).model.to_model()
    assert model.class_names == sorted(folders.CLASSES)
    assert model.manifest.preprocessing.up_axis == "z"
    start = point2vec.load(pretrained).encoder
    assert model.encoder.blocks[0].attn.qkv.weight.equal(start.blocks[0].attn.qkv.weight)


@pytest.mark.slow
def test_a_stock_cli_segments_parts_and_scenes(workdir, monkeypatch, tiles):
    flags = "fit", *SHRUNK, "--data.batch_size=2", "--trainer.max_steps=1"
    flags += ("--trainer.limit_val_batches=0",)
    parts = stock_cli(monkeypatch, point2vec.Segment, *flags, "--data.data_dir=generated:3")
    assert parts.model.to_model().task == "segment"
    data = "--data.data_dir", tiles, "--data.voxel_size=0.5", "--data.classes", scenes.CLASSES
    model = stock_cli(monkeypatch, point2vec.SegmentScenes, *flags, *data).model.to_model()
    assert (model.task, model.manifest.preprocessing.up_axis) == ("segment_scenes", "z")


@pytest.mark.slow
@pytest.mark.parametrize("subclass_mode", [False, True])
def test_a_stock_cli_imports_nothing_that_our_checkpoint_names(
    workdir, monkeypatch, pretrained, subclass_mode
):
    (workdir / "stranger.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(workdir)
    contents = torch.load(pretrained, weights_only=True)
    contents["hyper_parameters"] = {"encoder": {"class_path": "stranger.Thing"}}
    if subclass_mode:
        contents["hyper_parameters"]["_class_path"] = "stranger.Thing"
    torch.save(contents, "edited.ckpt")
    flags = ["--model=point2vec.Pretrain"] if subclass_mode else []
    flags += [*SHRUNK, "--data.data_dir=generated:3", "--ckpt_path=edited.ckpt"]
    stock_cli(
        monkeypatch, point2vec.Pretrain, "validate", *flags, subclass_mode_model=subclass_mode
    )
    assert sys.modules.pop("stranger", None) is None


def test_a_task_takes_its_settings_as_arguments():
    for objective in (ByolConfig(), ObjectiveConfig("byol")):
        task = point2vec.Pretrain(num_points=64, encoder=ENCODER, objective=objective)
        assert type(task.objective).__name__ == "Byol"
        assert (task.hparams.num_points, task.hparams.objective["name"]) == (64, "byol")
    task = point2vec.Classify(num_points=64, encoder=ENCODER, classes=3)
    stock_trainer(max_epochs=1).fit(task, loader(labelled(4)))
    with pytest.raises(UserError, match="two or more classes"):
        stock_trainer().fit(point2vec.Classify(num_points=64, encoder=ENCODER), loader(labelled(4)))


def test_a_checkpoint_of_other_classes_is_refused(workdir):
    trainer = stock_trainer(max_epochs=1)
    trainer.fit(tiny_task("Classify", classes=["a", "b", "c"]), loader(labelled(4)))
    trainer.save_checkpoint("a.ckpt")
    other = tiny_task("Classify", classes=["a", "b", "x"])
    with pytest.raises(UserError, match="has the classes a, b, c"):
        stock_trainer().validate(other, loader(labelled(4)), ckpt_path="a.ckpt")


def test_predict_needs_no_labels_and_agrees_with_the_model():
    clouds = ragged(5)
    for kind, method in {"Pretrain": "embed", "Classify": "logits"}.items():
        task = tiny_task(kind)
        predicted = torch.cat(stock_trainer().predict(task, loader(clouds)))
        np.testing.assert_allclose(predicted, getattr(task.to_model(), method)(clouds), atol=1e-5)
    task = tiny_task("Segment")
    logits = [row for batch in stock_trainer().predict(task, loader(clouds)) for row in batch]
    for cloud, of_points in zip(clouds, logits, strict=True):
        labels = np.array([3, 7])[of_points.argmax(1)]
        assert np.array_equal(labels, task.to_model().segment(cloud))


def test_predict_takes_a_datamodule_without_labels():
    data = point2vec.DataModule(ragged(5), eval_batch_size=2)
    assert torch.cat(stock_trainer().predict(tiny_task("Classify"), data)).shape == (5, 3)
    batches = stock_trainer().predict(tiny_task("Segment"), point2vec.DataModule(with_parts(2)))
    assert [len(logits) for logits in batches[0]] == [len(cloud) for cloud in ragged(2)]


@pytest.mark.slow
def test_predict_gives_numbers_and_a_scans_codes():
    stored = REPOSITORY / "tests/promises"
    task = point2vec.Regress.load_from_checkpoint(stored / "format_4/regress.ckpt")
    expected = np.load(stored / "format_4/expected.npz")
    numbers = torch.cat(stock_trainer().predict(task, loader(list(expected["clouds"]))))
    np.testing.assert_allclose(numbers, expected["numbers"], rtol=1e-4)
    task = point2vec.SegmentScenes.load_from_checkpoint(stored / "format_2/scenes.ckpt")
    scan = stored / "format_2/scene.laz"
    ((codes,),) = stock_trainer().predict(task, loader([scan]))
    assert np.array_equal(codes, task.to_model().segment(scan))


def test_a_profiler_and_a_summary_are_heard_and_banners_are_not(workdir, caplog):
    logger = logging.getLogger("pytorch_lightning")
    logger.addHandler(caplog.handler)
    try:
        flags = "--trainer.profiler", "simple", "--trainer.callbacks+=ModelSummary"
        fit("runs", "pretrain", *flags, "--trainer.max_steps", 1)
    finally:
        logger.removeHandler(caplog.handler)
    assert "FIT Profiler Report" in caplog.text
    assert "Trainable params" in caplog.text
    assert "GPU available" not in caplog.text


@pytest.mark.parametrize("bar", ["RichProgressBar", "TQDMProgressBar"])
def test_a_users_bar_replaces_ours(workdir, capsys, bar):
    fit("runs", "pretrain", f"--trainer.callbacks+={bar}", "--trainer.max_steps", 1)
    printed = "".join(capsys.readouterr())
    assert "Epoch 0" in printed
    assert "epoch 0, step 1" not in printed.partition("Last epoch")[0]


def test_a_stock_checkpoint_callback_and_logger_work_beside_ours(workdir):
    flags = "--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.dirpath=stock"
    flags += "--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs"
    run = fit("runs", "pretrain", *flags, "--trainer.check_val_every_n_epoch=1")
    (stock,) = Path("stock").iterdir()
    assert point2vec.load(stock).manifest == point2vec.load(run.last).manifest
    assert "model.encoder.dim: 16" in next(Path("logs").rglob("hparams.yaml")).read_text()


def test_overfitting_repeats_the_same_batches(workdir):
    flags = "--trainer.overfit_batches", 1, "--trainer.max_epochs", 3
    fit("runs", "finetune", *flags, *spy("Witness", folder=workdir))
    first, *others = torch.load("0.pt")["clouds"]
    assert others == [first, first]


@pytest.mark.slow
def test_last_starts_anew_and_then_resumes_the_newest_run(workdir, capsys):
    assert "no run in runs" in refused(capsys, "test", "--ckpt_path", "last")
    with pytest.warns(Point2VecWarning, match="starts from its beginning"):
        first = fit("runs", "finetune", "--ckpt_path", "last", "--trainer.max_steps", 1)
    cli(*tiny("runs", "finetune", "--ckpt_path", "last", "--trainer.max_steps", 2))
    printed = capsys.readouterr()
    assert f"Using {first.last}" in printed.err
    assert "at step 1" in printed.out
    cli("test", "--ckpt_path", "best")
    assert "best.ckpt" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fine_tune_from_the_newest_run_remembers_the_very_file(workdir):
    start = fit("runs", "pretrain", "--trainer.max_steps", 1).last
    command = tiny("runs", "finetune", "--model.pretrained_ckpt_path", "runs")
    cli(*command, "--trainer.max_steps", 1)
    cli(*command, "--trainer.max_steps", 2, "--ckpt_path", "last")  # `runs` is another one by now
    contents = torch.load(max(Path("runs").glob("*/checkpoints/last.ckpt")), weights_only=True)
    settings = json.loads(contents["point2vec_settings"])
    assert (contents["global_step"], settings["model.pretrained_ckpt_path"]) == (2, str(start))


@pytest.mark.slow
def test_the_tuner_finds_and_sets_a_rate(workdir):
    task, trainer = tiny_task("Pretrain"), stock_trainer(max_epochs=4)
    finder = Tuner(trainer).lr_find(task, loader(ragged(32)), num_training=16)
    assert task.hparams.optimizer["lr"] == task.lr == finder.suggestion() != 1e-3
    trainer.fit(task, loader(ragged(32)))
    assert trainer.lr_scheduler_configs[0].scheduler.base_lrs[0] == task.lr
    assert task.teacher_updates == trainer.global_step == 32


def test_loading_without_strict_warns_of_what_does_not_fit(pretrained):
    overrides = {"model.objective.decoder.depth": 5}
    with pytest.raises(UserError, match="missing"):
        point2vec.Pretrain.load_from_checkpoint(pretrained, overrides=overrides)
    with pytest.warns(Point2VecWarning, match="stay new: objective.decoder.transformer.blocks.4"):
        task = point2vec.Pretrain.load_from_checkpoint(
            pretrained, overrides=overrides, strict=False
        )
    assert np.array_equal(
        task.to_model().embed(ragged(2)), point2vec.load(pretrained).embed(ragged(2))
    )


def test_a_stock_logger_gets_the_hyperparameters(workdir):
    stock_trainer(logger=CSVLogger("logs")).fit(tiny_task("Pretrain"), loader(ragged(4)))
    assert read_config(next(Path("logs").rglob("hparams.yaml")))["model.encoder.dim"] == 16


def test_the_environment_lies_beneath_configs_and_flags(monkeypatch):
    monkeypatch.setenv("PL_FIT__CONFIG", "demo")
    monkeypatch.setenv("PL_FIT__TRAINER__MAX_STEPS", "7")
    monkeypatch.setenv("PL_FIT__MODEL__OPTIMIZER__LR", "1e-2")
    settings = parsed("fit", ["--model.optimizer.lr", 0.5]).flat
    assert [settings[key] for key in ("trainer.max_steps", "model.optimizer.lr")] == [7, 0.5]
    assert settings["model.encoder.dim"] == 96
    assert parsed("fit", []).model_config.optimizer.lr == 0.01
    with pytest.warns(Point2VecWarning, match="from the environment has no effect"):
        assert parsed("fit", ["-c", "demo"]).flat["trainer.max_steps"] == 1500
    monkeypatch.setenv("PL_FIT__TRAINER__MAX_STEP", "7")
    with pytest.raises(UserError, match=r"Did you mean trainer\.max_steps"):
        parsed("fit", [])


@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("strategy=deepspeed_stage_2", "shards the weights"),
        ("strategy=fsdp", "shards the weights"),
        ("strategy=pytorch_lightning.strategies.DeepSpeedStrategy", "shards the weights"),
        ("strategy=ddp_spawn", "other processes"),
        ("precision=64-true", "float32 coordinates"),
    ],
)
def test_what_we_refuse_is_refused_before_the_data_is_opened(workdir, capsys, flag, reason):
    assert reason in refused(capsys, "fit", "--data.data_dir=nowhere", f"--trainer.{flag}")


@pytest.mark.parametrize("name", sorted(OBJECTIVES.built_in.keys() & shipped_configs().keys()))
def test_an_objectives_name_gives_the_objective_of_its_overlay(name):
    by_name = parsed("fit", ["-c", "demo", "--model.objective.name", name])
    by_overlay = parsed("fit", ["-c", "demo", "-c", name])
    assert by_name.model_config.objective == by_overlay.model_config.objective


@pytest.mark.slow
@pytest.mark.usefixtures("small_scans")
@pytest.mark.parametrize("config", ["demo", "pretrain_robust", "pretrain_airborne"])
def test_no_config_warns_of_its_schedule_on_its_own_data(workdir, config):
    flags = "--data.probes=[]", "--trainer.limit_val_batches=0", *spy("StopAtOnce")
    with (
        warnings.catch_warnings(action="error", category=Point2VecWarning),
        pytest.raises(SystemExit, match="about to train"),
    ):
        cli("fit", "-c", config, *flags)


@pytest.mark.slow
def test_the_core_is_imported_without_the_scenes():
    code = "import sys, point2vec; point2vec.Pretrain; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "point2vec.train.tasks.pretrain" in modules
    assert [name for name in modules if name.startswith("point2vec.scenes")] == []
