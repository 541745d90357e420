import os
import sys

import pytest
import torch

from point2vec.data.loaders import default_workers
from point2vec.data.packing import CloudSet
from point2vec.scenes.dataset import SceneSet
from point2vec.utils import cpu

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups")
VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.fixture
def container(monkeypatch):
    """16 cores with a quota of 4, in which torch has started 8 threads. Gives that count."""
    for name in (*VARIABLES, "SLURM_CPUS_ON_NODE"):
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


@pytest.mark.parametrize(
    ("usable", "job_cpus", "for_objects", "for_scenes"),
    [
        (5, 20, 4, 4),  # srun has bound each task to its part
        (20, 20, 4, 4),  # it has not, or torchrun has started the ranks
        (16, 128, 4, 15),  # the job has the whole node
        (64, None, 4, 15),
        (8, None, 2, 2),
        (2, None, 0, 0),
        (256, None, 4, 32),
    ],
)
def test_each_of_four_gpus_gets_workers_for_its_cores(
    monkeypatch, usable, job_cpus, for_objects, for_scenes
):
    monkeypatch.setattr("joblib.cpu_count", lambda: usable)
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    if job_cpus:
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", str(job_cpus))
    assert default_workers(CloudSet, devices=4) == for_objects
    assert default_workers(SceneSet, devices=4) == for_scenes
