"""On Windows, a file that another program has open can be read, but not written or replaced."""

import csv
from pathlib import Path

import pytest

from point2vec import Point2VecWarning, UserError
from point2vec.train.loggers import CsvLog
from point2vec.utils import files
from tests.support.runs import cli, fit


@pytest.fixture
def locked(monkeypatch):
    """The names of the files that are open elsewhere."""
    names, real_open, real_replace = set(), Path.open, Path.replace

    def refuse_if_locked(path):
        if path.name in names and path.exists():
            error = PermissionError(13, "Permission denied")
            error.winerror = 32
            raise error

    def open_(path, mode="r", *args, **kwargs):
        if mode.strip("bt") != "r":
            refuse_if_locked(path)
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_)
    monkeypatch.setattr(
        Path, "replace", lambda path, to: refuse_if_locked(to) or real_replace(path, to)
    )
    return names


def column(path, name):
    return [row[name] for row in csv.DictReader(path.read_text().splitlines())]


@pytest.mark.parametrize("order", [("loss", "acc", "loss"), ("acc", "loss", "loss")])
def test_the_log_catches_up_once_the_spreadsheet_is_closed(tmp_path, locked, order):
    log = CsvLog(tmp_path)
    log.log_metrics({"loss": 1}, 1)
    locked.add("metrics.csv")
    for step, name in enumerate(order, 2):
        log.log_metrics({name: step}, step)
    assert column(log.path, "step") == ["1"]
    locked.clear()
    log.log_metrics({"loss": 5}, 5)
    assert column(log.path, "step") == list("12345")
    assert column(log.path, "acc").count("") == 4
    assert list(tmp_path.iterdir()) == [log.path]


@pytest.mark.slow
def test_a_run_ends_well_with_its_log_open_and_a_resumed_one_has_every_row(workdir, locked):
    locked.add("metrics.csv")
    with pytest.warns(Point2VecWarning, match="metrics.csv.new in its place"):
        run = fit(workdir / "first", "pretrain")
    assert run.checkpoint["global_step"] == 8
    locked.clear()
    flags = "--trainer.max_epochs", 3, "--trainer.default_root_dir", "second"
    cli("fit", "--ckpt_path", run.last, *flags)
    assert len(run.only("second").column("train_loss")) == 12


def test_a_file_is_replaced_once_its_reader_has_finished(tmp_path, locked, monkeypatch):
    target = tmp_path / "last.ckpt"
    target.write_text("old")
    locked.add(target.name)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    with pytest.raises(UserError, match="cannot be written"):
        files.write_text(target, "new")
    monkeypatch.setattr(files.time, "sleep", lambda _: locked.clear())
    files.write_text(target, "new")
    assert target.read_text() == "new"
