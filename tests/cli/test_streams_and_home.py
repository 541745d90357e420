"""What every command does with a stream that fails, and with a path that begins with ~."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import folders
from tests.support.runs import Run, cli, refused, tiny


def test_a_closed_pipe_loses_no_output(classifier, workdir, monkeypatch):
    folders.write_cloud(workdir / "a.xyz", folders.cloud(0, 0))
    for command in (["--help"], ["predict", classifier, "a.xyz", "-o", "a.csv"]):
        reader, writer = os.pipe()
        os.close(reader)
        with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            patch.setattr(sys, "stderr", pipe)
            cli(*command)
    assert "a.xyz" in Path("a.csv").read_text()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_results_that_are_lost_to_a_full_disk_are_an_error(capsys, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert "No space left" in refused(capsys, "--help")


@pytest.mark.slow
def test_a_tilde_means_the_home_folder(workdir, monkeypatch):
    home = workdir / "home"
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    cli(*tiny("~/runs", "finetune"))
    first = Run.only(home / "runs")
    assert first.last.exists()
    cli("validate", "--ckpt_path", "last", "--trainer.default_root_dir", "~/runs")
    folders.write_cloud(home / "a.xyz", folders.cloud(0, 0))
    cli("predict", first.last, "~/a.xyz", "--output=~/a.csv", "--json", "~a.json")
    assert (home / "a.csv").exists()
    assert {path.name for path in workdir.iterdir()} == {"home", "~a.json"}
