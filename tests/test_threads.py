import os
import subprocess
import sys

import pytest
import torch

from point2vec import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP and control groups")
VARIABLES = ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.fixture
def container(monkeypatch):
    """16 cores with a quota of 3.5, in which torch has started 8 threads. Gives that count."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    count = [8]
    monkeypatch.setattr(threads, "_visible_cpus", lambda: 16)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3.5)
    monkeypatch.setattr(threads, "_openmp_missed_the_setting", False)
    monkeypatch.setattr(threads, "_park_idle_threads", lambda _: None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    return count


def run_python(code, **environment):
    clean = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env=clean | environment, capture_output=True, text=True, check=True
    )


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (
            "5:memory:/x\n4:cpu,cpuacct:/docker/id",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("", {}, None),
    ],
)
def test_the_quota_is_read_from_either_version_of_control_groups(tmp_path, groups, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.cpu_quota(tmp_path) == expected


def test_threads_fit_the_quota_and_processes_share_it(container):
    threads.configure_threads()
    assert (os.environ["OMP_NUM_THREADS"], container[-1]) == ("4", 4)
    threads.share_cpu(processes=2)
    assert container[-1] == 2


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_users_thread_count_stays(container, name):
    os.environ[name] = "8"
    threads.configure_threads()
    threads.share_cpu(processes=2)
    assert (os.environ[name], container) == ("8", [8])


def test_a_count_given_to_torch_stays(container):
    torch.set_num_threads(6)
    threads.configure_threads()
    threads.share_cpu(processes=2)
    assert container[-1] == 6


@pytest.mark.parametrize(
    ("name", "value"), [("GOMP_SPINCOUNT", "7"), ("OMP_WAIT_POLICY", "active")]
)
def test_the_users_way_of_waiting_stays(container, name, value):
    os.environ[name] = value
    threads.configure_threads()
    assert {key: os.environ[key] for key in VARIABLES[:2] if key in os.environ} == {name: value}
    assert not threads._openmp_missed_the_setting


@pytest.mark.slow
def test_openmp_reads_our_setting_and_importing_us_does_not_import_torch():
    code = "import sys, point2vec; assert 'torch' not in sys.modules; import torch"
    shown = run_python(code, OMP_DISPLAY_ENV="verbose").stderr
    assert f"GOMP_SPINCOUNT = '{threads.SPINS}'" in shown


@pytest.mark.slow
def test_an_openmp_that_started_first_gets_more_threads_than_cpus_once():
    code = """
import os, torch
from point2vec import threads
torch.set_num_threads(2)
before = len(os.listdir("/proc/self/task"))
threads.share_cpu(), threads.share_cpu()
print(len(os.listdir("/proc/self/task")) - before)
"""
    assert int(run_python(code).stdout) == len(os.sched_getaffinity(0)) + 1
