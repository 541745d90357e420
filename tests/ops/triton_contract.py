"""What the Triton kernels must do besides, since on a GPU nobody checks the values first."""

import pytest
import torch

from point2vec.ops.dispatch import load_backend
from tests.ops import clouds
from tests.ops.contract import BackendContract


class TritonContract(BackendContract):
    backend = "triton"

    @pytest.mark.parametrize("k", [1, 32, 33])
    @pytest.mark.parametrize("descending", [False, True])
    def test_knn_in_a_large_cloud_sorted_by_distance(self, k, descending):
        """Either the first tile holds every neighbour, or each tile displaces the one before."""
        points = clouds.scattered(1, 8300)
        order = points[0].norm(dim=1).argsort(descending=descending)
        self.check_knn(torch.zeros(1, 1, 3), points[:, order], k)

    def test_more_neighbours_than_fit_in_registers(self):
        k = load_backend("triton").NEIGHBOURS_IN_REGISTERS + 1
        self.check_knn(clouds.lattice(1, 2, seed=1), clouds.lattice(1, 8200), k)

    @pytest.mark.parametrize("size", [40, 8200])
    @pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf])
    def test_non_finite_points_give_valid_indices(self, size, value):
        points = clouds.scattered(2, size).to(self.device)
        points[0, ::3], points[1] = value, value
        queries, start = points[:, :2].contiguous(), points.new_zeros(2, dtype=torch.int64)
        kernels = load_backend("triton")
        chosen = kernels.farthest_point_sample(points, 4, start)
        nearest = kernels.knn(queries, points, 3)
        for indices in chosen, nearest, kernels.ball_query(queries, points, 3, 0.5):
            assert ((indices >= 0) & (indices < size)).all()
        for indices in chosen, nearest:
            assert (indices.sort().values.diff() > 0).all()
