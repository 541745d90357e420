"""Runs the real command line, in this process or in new ones."""

import contextlib
import csv
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from pytorch_lightning.utilities import rank_zero_only

from point2vec.cli import main

REPOSITORY = Path(__file__).parents[2]
TINY = Path(__file__).with_name("tiny.yaml")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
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
    environment = {"OMP_NUM_THREADS": "1", **LOOPBACK, **environment}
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


def _as_rank(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(environment["PWD"])
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    rank_zero_only.rank = int(environment["LOCAL_RANK"])  # Lightning reads it on import
    torch.set_num_threads(1)
    function(*arguments)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def on_ranks(count, log, function, *arguments):
    """Call `function` as a cluster's launcher would, in real processes, and return their output.

    They are forked from a server that has imported the package, which takes longer than a tiny run.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.warm"])
    shared = {**os.environ, **LOOPBACK, "PWD": str(Path.cwd()), "WORLD_SIZE": str(count)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    environments = [shared | {"LOCAL_RANK": str(rank)} for rank in range(count)]
    ranks = [
        context.Process(target=_as_rank, args=(e, log, function, arguments)) for e in environments
    ]
    try:
        for rank in ranks:
            rank.start()
        wait_until(lambda: any(r.exitcode for r in ranks) or not any(r.is_alive() for r in ranks))
        assert [rank.exitcode for rank in ranks] == [0] * count, log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
    return log.read_text()


def cli_on(devices, root, *arguments):
    flags = "--trainer.default_root_dir", root, "--trainer.devices", devices
    return on_ranks(int(devices), Path(f"{root}.log"), cli, *arguments, *flags)


def fit_on(devices, root, configs, *flags):
    cli_on(devices, root, *tiny(root, configs, *flags))
    return Run.only(root)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def assert_same_weights(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
