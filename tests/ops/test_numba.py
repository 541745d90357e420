import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import numba
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock
from torch.utils.data import DataLoader

from point2vec import ops
from point2vec.ops import numba_jit
from point2vec.utils.errors import Point2VecWarning
from tests.ops import clouds
from tests.ops.contract import BackendContract
from tests.ops.processes import run_python


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(numba_jit, "DISTANCES_WORTH_A_PART", 2**16)  # shares small work
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


class TestNumba(BackendContract):
    backend = "numba"

    @pytest.mark.parametrize("kind", clouds.KINDS)
    @pytest.mark.parametrize(("size", "count"), [(128, 128), (1025, 1025), (8192, 1024)])
    def test_skipping_buckets_changes_nothing(self, kind, size, count):
        self.check_sample(kind(2, size), count)

    @pytest.mark.parametrize("decimals", [1, 6])
    def test_nearest_points_are_the_same_from_buckets(self, decimals):
        points = torch.rand(2, 3001, 3, generator=torch.Generator().manual_seed(0))
        points = points.round(decimals=decimals)  # with one decimal, most distances are ties
        expected = ops.knn(points, points, 12, backend="torch")
        assert torch.equal(ops.knn(points, points, 12, backend="numba"), expected)

    def test_large_cloud(self):
        self.check_sample(clouds.scattered(1, 200_000), 50)

    def test_parts_that_end_inside_a_cloud(self):
        queries, points = clouds.scattered(5, 71, seed=1), clouds.scattered(5, 3000)
        self.check_knn(queries, points, 16)
        self.check_ball(queries, points, 16, 0.2)


def sample(points):
    return ops.farthest_point_sample(points, 256, backend="numba")


def sample_on_two_threads(points):
    torch.set_num_threads(2)
    return sample(points)


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_work_is_covered_once_within_torchs_thread_count(thread_count):
    torch.set_num_threads(thread_count)
    covered, workers = [], set()

    def record(first, stop):
        covered.extend(range(first, stop))
        workers.add(threading.get_ident())
        threading.Event().wait(0.005)  # gives any surplus thread the time to join in

    numba_jit.run_in_parts(record, (), items=50, distances_each=2**20)
    assert sorted(covered) == list(range(50))
    assert len(workers) <= thread_count


def test_helpers_work_beside_the_caller_and_their_errors_reach_it():
    caller, helper_started = threading.get_ident(), threading.Event()

    def fail_in_helper(first, stop):
        if threading.get_ident() != caller:
            helper_started.set()
            raise MemoryError
        helper_started.wait(30)

    with pytest.raises(MemoryError):
        numba_jit.run_in_parts(fail_in_helper, (), items=2, distances_each=2**20)


def test_caller_does_all_the_work_once_the_pool_has_closed(monkeypatch):
    points, pool = clouds.scattered(4, 1024), ThreadPoolExecutor()
    expected = sample(points)
    pool.shutdown()
    monkeypatch.setattr(numba_jit, "_pool", lambda process_id: pool)
    assert torch.equal(sample(points), expected)


def test_several_python_threads():
    batches = [clouds.scattered(4, 1024, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        result = list(pool.map(sample, batches))
    torch.testing.assert_close(result, [sample(batch) for batch in batches])


@pytest.mark.parametrize("in_worker", [sample, sample_on_two_threads])
def test_inside_and_beside_forked_workers(in_worker):
    batches = [clouds.scattered(4, 1024, seed) for seed in range(4)]
    sample(batches[0])  # the pool exists before the fork
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=in_worker,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=60,
    )
    for batch, result in zip(batches, loader, strict=True):
        assert torch.equal(result, sample(batch))


def test_worker_forked_while_another_thread_compiles():
    compiling_began = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            compiling_began.set()
            threading.Event().wait(0.3)

    threading.Thread(target=compile_slowly).start()
    compiling_began.wait()
    worker = multiprocessing.get_context("fork").Process(target=global_compiler_lock.acquire)
    worker.start()
    worker.join(30)
    worker.kill()
    assert worker.exitcode == 0


def test_without_any_cache_folder_kernels_warn_and_work(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    with pytest.warns(Point2VecWarning, match="NUMBA_CACHE_DIR"):
        increment = numba_jit.kernel(lambda x: x + 1)
    assert increment(1) == 2


def test_kernels_use_the_users_cache_when_their_folder_cannot_hold_it(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    # A file in the folder's place stops root too, which permissions would not.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "own_kernel.py").write_text("def increment(x):\n    return x + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    kernels = [numba_jit.kernel(import_module("own_kernel").increment) for _ in range(2)]
    assert [increment(1) for increment in kernels] == [2, 2]
    assert [increment.stats.cache_hits.total() for increment in kernels] == [0, 1]


@pytest.mark.slow
def test_a_new_process_uses_the_cache_and_starts_neither_numbas_pool_nor_torchs_compiler():
    points = torch.zeros(8, 1024, 3)
    ops.knn(points[:, :1], points, 1, backend="numba")
    sample(points)
    script = (
        "import sys, torch\n"
        "from point2vec import ops\n"
        "assert 'numba' not in sys.modules and 'triton' not in sys.modules\n"
        "ops.farthest_point_sample(torch.zeros(8, 1024, 3), 512, backend='numba')\n"
        "ops.knn(torch.zeros(1, 1, 3), torch.zeros(1, 1, 3), 1, backend='numba')\n"
        "from point2vec.ops.numba_backend import find_nearest, sample_clouds\n"
        "assert find_nearest.stats.cache_hits and sample_clouds.stats.cache_hits\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "import numba, pytest\n"
        "pytest.raises(ValueError, numba.threading_layer).match('not initialized')"
    )
    run_python("-c", script)
