import pytest
import torch

from point2vec import ops
from point2vec.ops.dispatch import choose_backend_name
from tests.ops import clouds
from tests.ops.contract import BackendContract
from tests.ops.triton_contract import TritonContract

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class TestTorch(BackendContract):
    backend, device = "torch", "cuda"


class TestTriton(TritonContract):
    device = "cuda"

    @pytest.mark.parametrize("kind", [clouds.scattered, clouds.lattice])
    @pytest.mark.parametrize(
        ("size", "count"), [(1024, 1024), (2048, 1024), (8192, 1024), (50_000, 256)]
    )
    def test_training_sizes(self, kind, size, count):
        queries, points = kind(4, 64, seed=1), kind(4, size)
        self.check_sample(points, count)
        self.check_knn(queries, points, 32)
        self.check_ball(queries, points, 32, 0.2)

    def test_more_programs_than_a_grids_second_axis_holds(self):
        queries, points = clouds.scattered(1, 1_100_000, seed=1), clouds.scattered(1, 128)
        assert (self.run(ops.knn, queries, points, 3) == ops.knn(queries, points, 3).numpy()).all()


def group(points, start=None):
    chosen = ops.farthest_point_sample(points, 64, start)
    centres = points.take_along_dim(chosen[:, :, None], dim=1)
    return chosen, ops.knn(centres, points, 32), ops.ball_query(centres, points, 32, 0.2)


@pytest.mark.parametrize("index", range(torch.cuda.device_count()))
def test_triton_is_the_default_and_right_on_every_gpu(index):
    device, points = torch.device("cuda", index), clouds.scattered(2, 1024)
    assert choose_backend_name(None, device) == "triton"
    torch.testing.assert_close(group(points.to(device)), group(points), check_device=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1024, 10_000])
def test_no_host_synchronisation(dtype, size):
    points, start = clouds.scattered(2, size).to("cuda", dtype), torch.arange(2).cuda()
    group(points, start)  # the check on first use does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        group(points, start)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_no_distance_matrix_in_memory():
    points = clouds.scattered(8, 8192).cuda()
    group(points)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    group(points)
    assert torch.cuda.max_memory_allocated() - before < 8 * 64 * 8192


def test_start_out_of_range_is_clamped():
    chosen, _, _ = group(clouds.scattered(2, 100).cuda(), torch.tensor([-5, 10**12]).cuda())
    assert chosen[:, 0].tolist() == [0, 99]


def test_compiled_under_autocast():
    points = clouds.scattered(2, 1024).cuda()
    with torch.autocast("cuda"):
        result = torch.compile(group, fullgraph=True)(points)
    torch.testing.assert_close(result, group(points))
