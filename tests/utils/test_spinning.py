import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from point2vec import Pretrain
from point2vec.utils import cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP and /proc")


class Machine:
    """Four cores, on which other programs take as many as the test says."""

    def __init__(self):
        self.usage, self.teams = cpu.Usage(0.0, 0.0), 0

    def form_team(self):
        self.teams += 1
        return self

    def dismiss(self):
        self.teams -= 1

    def teams_after(self, seconds, taken, threads=4):
        wall, by_others = self.usage
        self.usage = cpu.Usage(wall + seconds, by_others + seconds * taken)
        cpu.adapt_spinning(threads)
        return self.teams


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(cpu, "read_usage", lambda: machine.usage)
    monkeypatch.setattr(cpu, "IdleTeam", machine.form_team)
    monkeypatch.setattr(time, "monotonic", lambda: machine.usage.wall)
    watch = cpu.LoadWatch()
    monkeypatch.setattr(cpu, "_watch", lambda _: watch)
    return machine


def test_threads_sleep_only_while_others_need_their_cores(machine):
    assert [machine.teams_after(1, taken) for taken in (0.1, 1, 2, 0.1, 1)] == [0, 1, 1, 0, 1]


def test_others_may_have_the_spare_cores(machine):
    assert [machine.teams_after(1, taken, threads=2) for taken in (2, 3)] == [0, 1]


def test_a_moment_is_too_short_to_judge(machine):
    assert [machine.teams_after(0.15, 1) for _ in range(2)] == [0, 1]


@pytest.mark.parametrize(
    ("name", "value"), [("GOMP_SPINCOUNT", "7"), ("OMP_WAIT_POLICY", "active")]
)
def test_the_users_way_of_waiting_stays(machine, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert machine.teams_after(1, 4) == 0


def test_training_and_inference_follow_the_load(machine, monkeypatch):
    task = Pretrain.from_config("demo")
    model, cloud = task.to_model(), np.random.default_rng(0).normal(size=(600, 3))
    batch = task.collate([cloud])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    machine.usage = cpu.Usage(1.0, 1.0)
    task.as_batch(batch)
    assert machine.teams == 1
    machine.usage = cpu.Usage(2.0, 1.0)
    model.embed(cloud)
    assert machine.teams == 0


def test_usage_counts_the_work_of_others_on_our_cores(tmp_path, monkeypatch):
    rows = ["cpu  9 9 9 9", "cpu0 700 0 0 5", "cpu1 100 200 300 9000 40", "intr 1 2 3 4"]
    (tmp_path / "stat").write_text("\n".join(rows))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1})
    monkeypatch.setattr(time, "process_time", lambda: 2.0)
    expected = 600 / os.sysconf("SC_CLK_TCK") - 2
    assert cpu.read_usage(tmp_path / "stat").by_others == expected


def test_an_idle_team_outnumbers_the_cpus_until_it_is_dismissed():
    def running():
        return set(Path("/proc/self/task").iterdir())

    before = running()
    team = cpu.IdleTeam()
    members = running() - before
    assert len(members) == len(os.sched_getaffinity(0)) + 1
    team.dismiss()
    for _ in range(1000):
        if not members & running():
            break
        time.sleep(0.01)
    assert not members & running()
