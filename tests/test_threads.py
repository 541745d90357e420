import os
import sys

import pytest
import torch

from point2vec import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups")
VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.fixture
def container(monkeypatch):
    """16 cores with a quota of 3.5, in which torch has started 8 threads. Gives that count."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    count = [8]
    monkeypatch.setattr(threads, "_visible_cpus", lambda: 16)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 3.5)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    return count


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
