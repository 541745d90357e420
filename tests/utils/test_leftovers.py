"""What killed processes leave is removed, and what running ones use is not."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from point2vec.utils import leftovers
from point2vec.utils.files import write_text
from point2vec.utils.runs import new_run_folder


@pytest.fixture(scope="module")
def dead():
    process = subprocess.Popen([sys.executable, "-S", "-c", ""])
    process.wait()
    return process.pid


def unfinished(folder, pid):
    name = leftovers.temporary_name("last", ".ckpt")
    path = folder / name.replace(f".{os.getpid()}-", f".{pid}-")
    folder.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path


def test_writing_to_a_folder_removes_only_abandoned_files(tmp_path, dead):
    unfinished(tmp_path, dead)
    kept = {unfinished(tmp_path, os.getpid()), unfinished(tmp_path, os.getppid())}
    kept |= {tmp_path / f".of_another_machine.{dead}-00000000.part", tmp_path / f"mine.{dead}.part"}
    forgotten = tmp_path / f".long_ago.{dead}-00000000.part"
    for path in (*kept, forgotten):
        path.touch()
    os.utime(forgotten, (0, 0))
    write_text(tmp_path / "a.txt", "a")
    assert set(tmp_path.iterdir()) == kept | {tmp_path / "a.txt"}


def test_a_new_run_tidies_the_earlier_ones(tmp_path, dead):
    checkpoints = new_run_folder(tmp_path, "killed") / "checkpoints"
    unfinished(checkpoints, dead)
    running = unfinished(checkpoints, os.getppid())
    new_run_folder(tmp_path, "next")
    assert [*checkpoints.iterdir()] == [running]


def test_a_command_tidies_the_temporary_folder(tmp_path, monkeypatch, dead):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with leftovers.temporary_folder() as name:
        in_use = Path(name)
        abandoned = tmp_path / in_use.name.replace(f"-{os.getpid()}-", f"-{dead}-")
        checkout = tmp_path / "point2vec-checkout"
        for folder in (abandoned, checkout):
            folder.mkdir()
            (folder / "points").touch()
        leftovers.start_tidying()
        assert set(tmp_path.iterdir()) == {in_use, checkout}
