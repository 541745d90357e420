import errno
import json
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import point2vec
from point2vec import UserError
from point2vec.callbacks import Saver
from point2vec.train import saver
from point2vec.utils import runs
from tests.support import folders, scenes
from tests.support.runs import Run, cli, fit, refused, tiny
from tests.support.scripts import loader, ragged, stock_trainer, tiny_task


def checkpoint(size):
    return {"state_dict": {"weight": torch.ones(size)}, "global_step": size}


def test_a_full_disk_is_an_error_and_the_earlier_file_survives(tmp_path):
    path, writer = tmp_path / "last.ckpt", saver.AtomicCheckpointIO()
    writer.save_checkpoint(checkpoint(1), path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))  # writes now fail part-way
    try:
        with pytest.raises(UserError, match=r"last\.ckpt: cannot be written"):
            writer.save_checkpoint(checkpoint(100_000), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert list(tmp_path.iterdir()) == [path]
    assert writer.load_checkpoint(path)["global_step"] == 1


def test_a_folder_that_turns_read_only_stops_the_run(tmp_path, capsys, monkeypatch):
    really_open = Path.open

    def open_unless_saved_before(path, *arguments, **options):  # permissions do not bind root
        if path.suffix == ".ckpt" and path.with_name("last.ckpt").exists():
            raise PermissionError(errno.EACCES, "Permission denied")
        return really_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_unless_saved_before)
    assert "last.ckpt: cannot be written (Permission" in refused(
        capsys, *tiny(tmp_path, "pretrain", "--save_every_minutes", 0)
    )
    assert Run.only(tmp_path).checkpoint["global_step"] == 1


def test_an_unusable_root_is_an_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert "default_root_dir" in refused(capsys, *tiny(tmp_path / "file", "pretrain"))


@pytest.fixture
def written(monkeypatch):
    """The name and the step of each checkpoint that is written."""
    seen, write_checkpoint = [], saver.write_checkpoint

    def write(checkpoint, path):
        seen.append((path.stem, checkpoint["global_step"]))
        write_checkpoint(checkpoint, path)

    monkeypatch.setattr(saver, "write_checkpoint", write)
    return seen


@pytest.mark.slow
def test_forty_tiny_epochs_write_at_most_three_times(tmp_path, written):
    flags = "--trainer.max_epochs", 40, "--trainer.limit_train_batches", 1
    run = fit(tmp_path, "finetune", *flags)
    steps = [step for _, step in written]
    assert len(set(steps)) == len(steps) <= 3
    assert written[0] == ("last", 1)  # before the first validation, whose length is unknown
    assert written[-1] == ("last", 40)
    best = torch.load(run.last.with_name("best.ckpt"))
    assert best["global_step"] == 1 + np.argmax(run.column("val_acc"))


def test_it_saves_when_time_is_up_and_no_step_twice(tmp_path, written):
    fit(tmp_path, "finetune", "--save_every_minutes", 0, "--trainer.accumulate_grad_batches", 2)
    assert written == [("last", step) for step in range(1, 9)]


@pytest.mark.slow
def test_it_saves_before_each_long_validation(tmp_path, written, monkeypatch):
    monkeypatch.setattr(saver, "LONG_VALIDATION_SECONDS", 0)
    fit(tmp_path, "pretrain", "--trainer.check_val_every_n_epoch", 1, "--trainer.max_epochs", 3)
    assert written == [("last", 4), ("last", 8), ("last", 12)]


def test_a_users_own_checkpoint_callback_works_beside_ours(tmp_path):
    flags = "--trainer.callbacks+", "ModelCheckpoint", "--trainer.callbacks.monitor", "val_acc"
    names = [path.name for path in fit(tmp_path, "finetune", *flags).last.parent.iterdir()]
    assert sorted(name[:5] for name in names) == ["best.", "best.", "epoch", "last."]


def test_runs_of_the_same_second_sort_by_their_age(tmp_path, monkeypatch):
    monkeypatch.setattr(runs.time, "time", lambda: 1e9)
    folders = [runs.new_run_folder(tmp_path, name) for name in ("pretrain", "classify", "pretrain")]
    assert sorted(tmp_path.iterdir()) == folders


@pytest.mark.parametrize(
    ("metric", "mode", "best"),
    [
        ("probe_terrain_svm", None, 0.9),
        ("probe_lossy_errands_svm_standardised", None, 0.9),
        ("val_mean_error", None, 0.1),
        ("val_chamfer", "min", 0.1),
        ("val_loss", "max", 0.9),
    ],
)
def test_the_direction_of_the_best_is_known_or_given(metric, mode, best):
    mode = Saver("unused", best_by=metric, mode=mode).mode
    assert max([0.1, 0.9], key=lambda value: saver.score_of({metric: value}, metric, mode)) == best


def test_an_unknown_direction_is_not_guessed():
    with pytest.raises(point2vec.UserError, match='mode="min" or mode="max"'):
        Saver("unused", best_by="val_terrain")


def test_the_best_loss_is_the_lowest(workdir):
    saver, losses = Saver("saved", best_by="val_loss"), []
    task = tiny_task("Pretrain")
    task.summarise = lambda results: {"loss": losses.pop(0)}
    losses += [0.5, 0.2, 0.9]
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    stock_trainer(callbacks=[saver], **options).fit(task, loader(ragged(8)), loader(ragged(4, 1)))
    assert json.loads((workdir / "saved/best.json").read_text())["epoch"] == 1


def test_the_best_error_is_the_lowest_without_checkpoints_too(workdir):
    for seed in range(40):
        folders.write_cloud(workdir / f"data/{seed}.npy", folders.cloud(seed, seed, 200))
    Path("t.csv").write_text("file,mass\n" + "".join(f"{n}.npy,{n % 7 + 1}\n" for n in range(40)))
    flags = "--data.data_dir", "data", "--data.labels", "t.csv", "--data.target", "mass"
    flags += "--data.val_fraction", 0.2, "--trainer.enable_checkpointing", "false"
    run = fit("runs", "finetune", *flags)
    errors = run.column("val_mean_error")
    assert run.results["best_on_val"]["val_mean_error"] == min(errors) < max(errors)


@pytest.mark.slow
def test_the_best_checkpoint_has_what_its_validation_estimated(workdir):
    tiles = scenes.write_tiles(workdir / "tiles")
    flags = "--save_every_minutes", 0, "--data.labels_per_class", 20, "--model.optimizer.lr", 0
    flags += "--trainer.max_steps", 2, "--trainer.val_check_interval", 1
    run = scenes.fit("runs", "segment_scenes", tiles, *flags)
    best = run.last.with_name("best.ckpt")
    cli("validate", "--ckpt_path", best, "--trainer.default_root_dir", "again")
    promised = json.loads(best.with_suffix(".json").read_text())
    assert torch.load(best)["state_dict"]["head.shift"].any()
    assert Run.only("again").results["val_miou"] == pytest.approx(promised["val_miou"])


@pytest.mark.slow
def test_a_resumed_run_stays_beside_its_first_part(workdir):
    cli("fit", "--ckpt_path", fit("scratch/mine", "pretrain").last, "--trainer.max_epochs", 3)
    assert len(list(workdir.glob("scratch/mine/*/checkpoints/last.ckpt"))) == 2
    assert not (workdir / "runs").exists()


def test_a_loaded_task_keeps_its_teacher_and_its_optimizer(workdir):
    sgd = {"optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}}
    trainer = stock_trainer(max_epochs=2)
    trainer.fit(tiny_task("Pretrain", sgd), loader(ragged(8)))
    trainer.save_checkpoint("a.ckpt")
    for resumed in (None, "a.ckpt"):
        task = point2vec.Pretrain.load_from_checkpoint("a.ckpt")
        trainer = stock_trainer(max_epochs=3, max_steps=5 if resumed else 1)
        trainer.fit(task, loader(ragged(8)), ckpt_path=resumed)
        assert type(trainer.optimizers[0]) is torch.optim.SGD
        ((teacher, student),) = task.objective.teachers(task.encoder)
        pairs = zip(teacher.average.parameters(), student.parameters(), strict=True)
        assert not all(torch.equal(*pair) for pair in pairs)
