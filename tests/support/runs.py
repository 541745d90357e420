"""Runs the real command line, in this process or in new ones."""

import contextlib
import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from gpu_check.forking import Forked, start_server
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

    @classmethod
    def resumed(cls, root):
        """The second of two parts."""
        _, config = sorted(Path(root).glob("*/config.yaml"), key=lambda x: x.stat().st_mtime_ns)
        return cls(config.parent)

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


def _environment(**more):
    ours = {"OMP_NUM_THREADS": "1", **LOOPBACK, **os.environ}
    return ours | {"PYTHONPATH": f"{REPOSITORY}{os.pathsep}{REPOSITORY / 'scripts'}"} | more


@contextlib.contextmanager
def _ending(process):
    """Neither it nor its process group outlives the test."""
    try:
        yield process
    finally:
        process.send_signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        exit_code(process)


def started(arguments, log, launcher=(), **environment):
    """The command in a new interpreter. Its imports take seconds, so prefer `forked`."""
    command = [sys.executable, *launcher, "-m", "point2vec", *map(str, arguments)]
    options = {"env": _environment(**environment), "start_new_session": True}
    with log.open("w") as file:
        return _ending(subprocess.Popen(command, stdout=file, stderr=file, **options))


def forked(log, function, *arguments, **environment):
    """The call in a process group of its own, forked from a server that has made the imports."""
    start_server("tests.support.warm")
    work = partial(function, *arguments)
    return _ending(Forked(work, log, Path.cwd(), _environment(**environment)))


def exit_code(process):
    wait_until(lambda: process.poll() is not None)
    return process.poll()


def _as_rank(function, *arguments):
    rank_zero_only.rank = int(os.environ["LOCAL_RANK"])  # Lightning reads it on import
    function(*arguments)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def on_ranks(count, log, function, *arguments, code=0):
    """Call `function` as a cluster's launcher would, in real processes, and return their output."""
    job = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(forked(log, _as_rank, function, *arguments, LOCAL_RANK=rank, **job))
            for rank in map(str, range(count))
        ]

        def codes():
            return {rank.poll() for rank in ranks}

        wait_until(lambda: None not in codes() or codes() - {None, code})
        assert codes() == {code}, log.read_text()
    return log.read_text()


def cli_on(devices, root, *arguments, code=0):
    flags = "--trainer.default_root_dir", root, "--trainer.devices", devices
    return on_ranks(int(devices), Path(f"{root}.log"), cli, *arguments, *flags, code=code)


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
