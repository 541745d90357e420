import os
import sys

import pytest
import torch

from point2vec.utils import cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups")
VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.fixture
def container(monkeypatch):
    """16 cores with a quota of 4, in which torch has started 8 threads. Gives that count."""
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    count = [8]
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda *_: None)
    cpu.configure_threads.cache_clear()
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    return count


def test_threads_fit_the_quota_and_processes_share_it(container):
    cpu.configure_threads()
    assert (os.environ["OMP_NUM_THREADS"], container[-1]) == ("4", 4)
    cpu.share_cpu(processes=2)
    assert container[-1] == 2


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS"])
def test_the_users_thread_count_stays(container, name):
    os.environ[name] = "8"
    cpu.configure_threads()
    cpu.share_cpu(processes=2)
    assert (os.environ[name], container) == ("8", [8])


def test_a_count_given_to_torch_stays(container):
    torch.set_num_threads(6)
    cpu.configure_threads()
    cpu.share_cpu(processes=2)
    assert container[-1] == 6
