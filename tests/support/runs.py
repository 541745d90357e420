"""Runs the real command line, in this process or in new ones."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from point2vec.cli import main

REPOSITORY = Path(__file__).parents[2]
TINY = Path(__file__).with_name("tiny.yaml")
PATIENCE = 240  # seconds after which a process counts as hung


@dataclass
class Run:
    folder: Path

    @classmethod
    def only(cls, root):
        (folder,) = [path for path in Path(root).iterdir() if (path / "config.yaml").exists()]
        return cls(folder)

    @property
    def last(self):
        return self.folder / "checkpoints" / "last.ckpt"

    @property
    def checkpoint(self):
        return torch.load(self.last, weights_only=True)

    @property
    def weights(self):
        return self.checkpoint["state_dict"]

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    def column(self, name):
        with (self.folder / "metrics.csv").open() as file:
            return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def cli(*arguments):
    main([str(argument) for argument in arguments])


def refused(capsys, *arguments):
    """The message with which a command is refused."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit:
        cli(*arguments)
    assert exit.value.code == 2
    message = capsys.readouterr().err
    assert "error: " in message
    return message


def tiny(root, configs, *flags, command="fit"):
    """Arguments for the shipped `configs`, shrunk."""
    overlays = [part for name in [*configs.split(), TINY] for part in ("-c", name)]
    return [command, *overlays, "--trainer.default_root_dir", root, *flags]


def fit(root, configs, *flags):
    cli(*tiny(root, configs, *flags))
    return Run.only(root)


def spy(name, /, **arguments):
    """Flags that add one of the callbacks in spies.py, as any user could."""
    arguments = {key: str(v) if isinstance(v, Path) else v for key, v in arguments.items()}
    callback = {"class_path": f"tests.support.spies.{name}", "init_args": arguments}
    return ["--trainer.callbacks+", json.dumps(callback)]


@contextlib.contextmanager
def started(arguments, log, launcher=(), **environment):
    """The command as a process group of its own, which never outlives the test."""
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), **environment}
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environment}
    if sys.platform != "linux":
        del environment["GLOO_SOCKET_IFNAME"]
    command = [sys.executable, *launcher, "-m", "point2vec", *map(str, arguments)]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        process = subprocess.Popen(
            command, stdout=file, stderr=file, env=environment, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def launch(root, arguments, code=0, **environment):
    """Run to the end in new processes, and return what they printed."""
    log = Path(f"{root}.log")
    with started(arguments, log, **environment) as process:
        assert process.wait(PATIENCE) == code, log.read_text()
    return log.read_text()


def fit_on(devices, root, configs, *flags, code=0):
    launch(root, tiny(root, configs, "--trainer.devices", devices, *flags), code)
    return Run.only(root)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
