import multiprocessing
import os
import shutil
import sys

import psutil
import pytest
import torch

from point2vec.data.batches import Batches
from point2vec.data.config import DataConfig
from point2vec.data.loaders import make_loader, stop_workers
from point2vec.train.config_files import write_config
from point2vec.utils.settings import nest
from tests.support import folders
from tests.support.folders import corpus_of
from tests.support.runs import Run, assert_same_weights, cli, fit, refused, spy, tiny
from tests.support.settings import parsed


def stopped(root, configs, *flags, **signal):
    with pytest.raises(SystemExit) as exit:
        cli(*tiny(root, configs, *flags, *spy("Signal", **signal)))
    assert exit.value.code == 143
    assert Run.only(root).checkpoint["global_step"] == signal["step"]
    return Run.only(root).last


def resume(root, checkpoint, *flags):
    cli("fit", "--ckpt_path", checkpoint, "--trainer.default_root_dir", root, *flags)
    return Run.only(root)


ACCUMULATING = ["--trainer.accumulate_grad_batches", 2, "--trainer.max_steps", 10]
WORKERS = ["--data.num_workers", 2, "--trainer.val_check_interval", 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "stops"),
    [
        (["--model.frozen_epochs", 1], [{"step": 2}, {"step": 4}]),
        (ACCUMULATING, [{"step": 4, "validating": True}, {"step": 7}]),
        (WORKERS, [{"step": 2}, {"step": 7}]),
    ],
    ids=["frozen", "accumulating", "workers"],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, flags, stops):
    """One run is stopped twice, and an epoch has four steps."""
    flags = [*flags, "--trainer.max_epochs", 3]
    whole = fit(tmp_path / "whole", "finetune", *flags)
    last = stopped(tmp_path / "first", "finetune", *flags, **stops[0])
    last = stopped(tmp_path / "second", "finetune", *flags, "--ckpt_path", last, **stops[1])
    resumed = resume(tmp_path / "resumed", last)
    assert_same_weights(resumed.weights, whole.weights)
    assert resumed.column("lr") == whole.column("lr")
    assert resumed.results["last"] == whole.results["last"]


@pytest.mark.slow
def test_workers_end_with_their_run(tmp_path):
    fit(tmp_path / "whole", "pretrain", "--data.num_workers", 2)
    assert multiprocessing.active_children() == []
    stopped(tmp_path / "stopped", "pretrain", "--data.num_workers", 2, step=2)
    assert multiprocessing.active_children() == []


@pytest.mark.slow
def test_a_fine_tune_resumes_after_its_pretrained_file_has_moved(tmp_path, pretrained):
    flags = "--model.pretrained_ckpt_path", shutil.copy(pretrained, tmp_path)
    whole = fit(tmp_path / "whole", "finetune", *flags)
    last = stopped(tmp_path / "stopped", "finetune", *flags, step=3)
    (tmp_path / pretrained.name).unlink()
    resumed = fit(tmp_path / "resumed", "finetune", *flags, "--ckpt_path", last)
    assert_same_weights(resumed.weights, whole.weights)


@pytest.mark.slow
def test_flags_and_changed_configs_are_obeyed_and_the_rest_is_remembered(tmp_path, capsys):
    last = stopped(tmp_path / "stopped", "pretrain", "--model.optimizer.min_lr", 0.5, step=3)
    (tmp_path / "longer.yaml").write_text("trainer: {max_epochs: 3}")
    flags = ["-c", tmp_path / "longer.yaml", "--ckpt_path", last, "--model.optimizer.lr", 0.002]
    run = fit(tmp_path / "resumed", "pretrain", *flags, "--model.optimizer.weight_decay", 0.5)
    assert "model.optimizer.lr 0.001 -> 0.002" in capsys.readouterr().out
    assert run.column("lr") == [0.001] * 3 + [0.002] * 9
    assert run.checkpoint["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model.encoder.dim", 32], "model.encoder.dim is 16"),
        (["--model.objective.decoder.depth", 1], "objective.decoder.transformer.blocks.1"),
        (["--model.objective.decoder.depth", 1], "its own: model.objective.decoder.depth."),
        (["--model.objective.name", "byol"], "model.objective.name"),
        (["--model.pretrained_ckpt_path", "other.ckpt"], "pretrained_ckpt_path"),
        (["--data.batch_size", 4], "global_batch_size 8"),
        (["--data.data_dir", "generated:4"], "training_clouds 36"),
        (["--trainer.limit_train_batches", 2], "steps_per_epoch 4"),
        (["--task", "classify"], "its task is pretrain"),
    ],
)
def test_other_changes_are_refused(workdir, capsys, pretrained, flags, cause):
    assert cause in refused(capsys, "fit", "--ckpt_path", pretrained, *flags)


def test_a_finished_run_says_so_and_can_be_extended(workdir, capsys, pretrained):
    cli("fit", "--ckpt_path", pretrained)
    assert "finished" in capsys.readouterr().out
    assert (
        resume(workdir / "runs", pretrained, "--trainer.max_epochs", 3).checkpoint["global_step"]
        == 12
    )


@pytest.mark.slow
def test_a_stop_in_the_final_validation_loses_no_results(tmp_path):
    whole = fit(tmp_path / "whole", "finetune")
    last = stopped(tmp_path / "stopped", "finetune", step=8, validating=True)
    resumed = resume(tmp_path / "resumed", last)
    assert resumed.results["last"]["val_loss"] == whole.results["last"]["val_loss"]
    best = resumed.results["best_on_test"]
    assert best == whole.results["best_on_test"]
    assert torch.load(resumed.last.with_name("best.ckpt"))["global_step"] == best["step"]


def test_an_export_cannot_be_resumed(workdir, capsys, pretrained):
    cli("export", pretrained, "-o", "model.safetensors")
    flags = "--ckpt_path", "model.safetensors"
    assert "no training state" in refused(capsys, *tiny("runs", "pretrain", *flags))


def test_settings_that_are_null_or_whole_stay_so(tmp_path):
    flags = "--model.objective.teacher.ramp_epochs", "null", "--trainer.limit_train_batches", 1
    run = fit(tmp_path, "pretrain", *flags)
    for arguments in (["-c", run.folder / "config.yaml"], ["--ckpt_path", run.last]):
        settings = parsed("fit", [str(argument) for argument in arguments])
        assert settings.model_config.objective.teacher.ramp_epochs is None
        assert repr(settings.config.trainer.limit_train_batches) == "1"


def test_a_saved_config_repeats_its_run(tmp_path, pretrained):
    earlier = Run(pretrained.parents[1])
    cli("fit", "-c", earlier.folder / "config.yaml", "--trainer.default_root_dir", tmp_path)
    assert_same_weights(Run.only(tmp_path).weights, earlier.weights)


ODD_NAMES = ["[x]", "scans \N{ROCKET}", "a: b #c", "${HOME}", os.fsdecode(b"caf\xe9"), "a\x85\nb"]


@pytest.mark.parametrize("name", [*ODD_NAMES, "1e3", "./null"], ids=ascii)
def test_any_path_survives_a_flag_and_a_config(workdir, name):
    given = parsed("fit", ["--data.data_dir", name])
    write_config(workdir / "config.yaml", nest(given.flat))
    assert parsed("fit", ["-c", "config.yaml"]).data_config.data_dir == name


@pytest.mark.parametrize("name", ["1e3", " ".join(ODD_NAMES)], ids=["number", "all else"])
@pytest.mark.slow
def test_any_path_survives_a_checkpoint_and_a_config(workdir, capfdbinary, name):
    folders.own_folder(workdir / name)
    flags = "--data.data_dir", name, "--trainer.max_steps", 2
    first = Run(stopped(workdir / f"runs {name}", "pretrain", *flags, step=1).parents[1])
    resumed = resume(workdir / "resumed", first.last)
    cli("fit", "-c", resumed.folder / "config.yaml", "--trainer.default_root_dir", "again")
    assert_same_weights(Run.only("again").weights, resumed.weights)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere workers do not watch their parent")
def test_workers_are_our_own_children_when_forkserver_is_the_default(monkeypatch):
    """As in Python 3.14. A worker obeys its parent only, which must be the training process."""
    default = multiprocessing.context._default_context
    monkeypatch.setattr(default, "_actual_context", multiprocessing.get_context("forkserver"))
    batches = make_loader(
        Batches(corpus_of(DataConfig("generated:3")).train, 64), [[0, 1]], workers=1
    )
    assert len(next(iter(batches)).points) == 2
    (worker,) = batches._iterator._workers
    parent = psutil.Process(worker.pid).ppid()
    stop_workers(batches)
    assert parent == os.getpid()
