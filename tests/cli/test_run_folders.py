"""Wherever a command takes a checkpoint, a run's folder or a folder of runs will do."""

import os
import shutil
from pathlib import Path

import pytest

from point2vec.utils import runs
from tests.support import folders
from tests.support.runs import cli, refused

PROMISES = Path(__file__).parents[1] / "promises"
OLDER = PROMISES / "format_1/pretrain.ckpt"
NEWER = PROMISES / "format_1/classify.ckpt"
COMMANDS = [
    "embed MODEL data -o out.csv",
    "predict MODEL data -o out.csv",
    "probe MODEL data --json out.json",
    "similar MODEL data --json out.json",
    "visualize MODEL data -o out.ply",
    "export MODEL -o out.safetensors",
    "inspect MODEL",
]


def add_checkpoint(run, source):
    checkpoint = run / runs.LAST_CHECKPOINT
    checkpoint.parent.mkdir(parents=True)
    shutil.copy(source, checkpoint)
    (run / "metrics.csv").write_text("step,train_loss\n1,0.5\n")
    return checkpoint


@pytest.fixture
def newest(workdir, monkeypatch):
    """The checkpoint of the second of two runs that start within one second."""
    folders.own_folder(Path("data"), count=4)
    with monkeypatch.context() as patch:
        patch.setattr(runs.time, "time", lambda: 1_700_000_000.5)
        first = runs.new_run_folder(Path("runs"), "pretrain")
        second = runs.new_run_folder(Path("runs"), "classify")
    checkpoint = add_checkpoint(second, NEWER)
    add_checkpoint(first, OLDER)  # the older run saves last
    return checkpoint


def outcome(capsys, command, model):
    """What the command prints and writes, and its notes."""
    cli(*[model if word == "MODEL" else word for word in command.split()])
    printed, notes = capsys.readouterr()
    written = {}
    for path in Path().glob("out.*"):
        written[path.name] = path.read_bytes()
        path.unlink()
    return (printed, written), notes


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_a_folder_stands_for_its_newest_checkpoint(capsys, newest, command):
    expected, notes = outcome(capsys, command, newest)
    assert "Using" not in notes
    for folder in ("runs", newest.parents[1]):
        result, notes = outcome(capsys, command, folder)
        assert result == expected
        assert notes.count(f"Using {newest}\n") == 1


def test_of_two_runs_with_one_time_in_their_names_the_later_saved_wins(capsys, workdir):
    older = add_checkpoint(Path("runs/20260101-120000-pretrain"), OLDER)
    newer = add_checkpoint(Path("runs/20260101-120000-pretrain-2"), NEWER)
    os.utime(older, (1e9, 1e9))
    cli("inspect", "runs")
    assert f"Using {newer}\n" in capsys.readouterr().err


def test_a_folder_without_runs_is_refused(capsys, newest):
    assert "last.ckpt" in refused(capsys, "embed", "data", "data", "-o", "out.csv")


def test_data_with_a_run_in_it_is_still_inspected_as_data(capsys, newest):
    (newest.parents[1] / "metrics.csv").unlink()
    shutil.move(newest.parents[1], "data")
    cli("inspect", "data")
    assert "every file can be used" in capsys.readouterr().out
