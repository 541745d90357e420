"""Signals and resuming, on real processes."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from gpu_check.forking import as_python

import point2vec
from point2vec.train.ranks import dying_with_launcher
from tests.support.runs import (
    Run,
    assert_same_weights,
    cli,
    cli_on,
    exit_code,
    fit_on,
    forked,
    spy,
    tiny,
    wait_until,
)

pytestmark = pytest.mark.slow
SETTINGS = "pretrain", "--trainer.check_val_every_n_epoch", 1, "--data.probes", "[generated:3]"


def survivors(group):
    def is_member(process):
        try:
            return os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE
        except (ProcessLookupError, psutil.NoSuchProcess):
            return False

    return list(filter(is_member, psutil.process_iter()))


def stopped_in_a_cluster(root, *flags, **signal):
    return cli_on(2, root, *tiny(root, *SETTINGS, *flags, *spy("Signal", **signal)), code=143)


def disturbed(root, *flags, **signal):
    """Let Lightning start the second process, run until a signal, and wait for all to be gone."""
    arguments = tiny(root, *SETTINGS, "--trainer.devices", 2, *flags, *spy("Signal", **signal))
    log = root.with_suffix(".log")
    with forked(log, as_python, "-m", "point2vec", *arguments) as process:
        assert exit_code(process) != 0, log.read_text()
        wait_until(lambda: not survivors(process.pid))
    return log.read_text()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fit_on(2, tmp_path_factory.mktemp("whole") / "runs", *SETTINGS)


@pytest.mark.parametrize(
    ("stop", "workers", "signal"),
    [
        (stopped_in_a_cluster, 0, {"step": 2, "rank": 1}),
        (stopped_in_a_cluster, 0, {"step": 4, "rank": 1, "validating": True}),
        (stopped_in_a_cluster, 1, {"step": 4, "rank": 0}),
        (disturbed, 1, {"step": 6, "group": True}),
        (disturbed, 1, {"step": 3, "group": True, "name": "SIGINT"}),
    ],
    ids=["rank 1", "validating", "rank 0 at an epoch's end", "everyone", "Ctrl-C"],
)
def test_a_signal_saves_and_stops_everyone_and_the_run_resumes_exactly(
    tmp_path, whole, stop, workers, signal
):
    printed = stop(tmp_path / "stopped", "--data.num_workers", workers, **signal)
    assert "--trainer.devices 2 " in printed.split("Continue with")[1]
    assert "Traceback" not in printed, printed
    stopped = Run.only(tmp_path / "stopped")
    assert stopped.checkpoint["global_step"] == signal["step"]
    resumed = fit_on(2, tmp_path / "resumed", *SETTINGS, "--ckpt_path", stopped.last)
    assert_same_weights(resumed.weights, whole.weights)


def test_resuming_on_another_device_count_keeps_the_batch_and_the_schedule(tmp_path, whole):
    stopped_in_a_cluster(tmp_path / "stopped", "--data.batch_size", 4, step=3)
    flags = (
        "--ckpt_path",
        Run.only(tmp_path / "stopped").last,
        "--trainer.accumulate_grad_batches",
        2,
    )
    printed = cli_on(1, tmp_path / "one", *tiny(tmp_path / "one", *SETTINGS, *flags))
    assert "8 steps (4 an epoch) of 8 clouds, on 1 x cpu" in printed
    for name in ("lr", "ema_decay"):
        assert Run.only(tmp_path / "one").column(name) == whole.column(name)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_dies_takes_the_job_down(tmp_path, rank):
    flags = "--data.num_workers", 1, "--save_every_minutes", 0
    disturbed(tmp_path / "runs", *flags, step=6, rank=rank, name="SIGKILL")
    assert Run.only(tmp_path / "runs").checkpoint["global_step"] == 5


def rank_that_waits():
    with dying_with_launcher():
        time.sleep(0.5)  # the watcher has had its first look
        print("alive", flush=True)
        signal.pause()


def test_a_rank_lives_as_long_as_its_launcher_which_need_not_be_its_parent(tmp_path):
    """As on Windows, where a venv's python.exe starts the real one as its child."""
    log = tmp_path / "log"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as launcher:
        environment = {"LOCAL_RANK": "1", "_POINT2VEC_LAUNCHER": str(launcher.pid)}
        with forked(log, rank_that_waits, **environment) as rank:
            wait_until(lambda: rank.poll() or (log.exists() and "alive" in log.read_text()))
            assert rank.poll() is None
            launcher.kill()  # nobody collects its exit code yet
            assert exit_code(rank) == -signal.SIGKILL


def test_the_checkpoint_loads_wherever_the_process_is_frozen_or_killed(tmp_path):
    """A stopped process leaves the disk as a killed one would, and can be stopped many times."""
    root, chance = tmp_path / "runs", random.Random(0)
    flags = "--trainer.max_epochs", 10**5, "--save_every_minutes", 0
    with forked(tmp_path / "log", cli, *tiny(root, "pretrain", *flags)) as process:
        wait_until(lambda: list(root.glob("*/checkpoints/last.ckpt")))
        last, caught_saving = Run.only(root).last, []

        def freeze_and_load():
            process.send_signal(signal.SIGCONT)
            time.sleep(chance.uniform(0, 0.03))
            process.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            point2vec.load(last)
            caught_saving.extend(last.parent.glob(".*part*"))
            return len(caught_saving) >= 5

        wait_until(freeze_and_load)
    assert point2vec.load(last).task == "pretrain"
