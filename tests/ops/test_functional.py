"""Argument checks and conversions, which are the same for all back ends."""

import doctest

import numpy as np
import pytest
import torch

from point2vec import ops
from point2vec.utils.errors import UserError
from tests.ops import clouds

POINTS, QUERIES = clouds.scattered(2, 50), clouds.scattered(2, 5, seed=1)
SPOILED = POINTS.index_fill(1, torch.tensor([7]), torch.nan)


def run_all(queries, points, backend=None):
    return (
        ops.farthest_point_sample(points, 10, backend=backend),
        ops.knn(queries, points, 4, backend=backend),
        ops.ball_query(queries, points, 4, 0.6, backend=backend),
    )


def test_docstring_examples():
    results = doctest.testmod(ops)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize("backend", ["numba", "torch"])
class TestInputForms:
    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_half_precision_is_widened(self, backend, dtype):
        queries, points = (QUERIES * 500).to(dtype), (POINTS * 500).to(dtype)  # squares overflow
        expected = run_all(queries.float(), points.float())
        torch.testing.assert_close(run_all(queries, points, backend), expected)

    def test_autocast_changes_nothing(self, backend):
        with torch.autocast("cpu", torch.bfloat16):
            found = run_all(QUERIES + 100, POINTS + 100, backend)
        torch.testing.assert_close(found, run_all(QUERIES + 100, POINTS + 100))

    @pytest.mark.parametrize("kind", [clouds.scattered, clouds.lattice])
    def test_float64_far_from_the_origin(self, backend, kind):
        queries, points = kind(2, 5, seed=1), kind(2, 50)
        offsets = torch.tensor([[[4e8, -5e7, 300]], [[-7e8, 0, 1e8]]], dtype=torch.float64)
        found = run_all(queries + offsets, points + offsets, backend)
        torch.testing.assert_close(found, run_all(queries, points))

    def test_float64_with_a_stray_first_point(self, backend):
        points = torch.cat([torch.zeros(2, 1, 3), POINTS.double() + 1e8], dim=1)
        found = ops.knn(QUERIES.double() + 1e8, points, 4, backend=backend)
        assert torch.equal(found, ops.knn(QUERIES, POINTS, 4) + 1)

    def test_mixed_types(self, backend):
        found = run_all(QUERIES.double(), POINTS, backend)
        torch.testing.assert_close(found, run_all(QUERIES, POINTS))

    def test_non_contiguous(self, backend):
        queries, points = QUERIES[:1].expand(2, -1, -1), POINTS.mT.contiguous().mT[:, ::2]
        expected = run_all(queries.contiguous(), points.contiguous())
        torch.testing.assert_close(run_all(queries, points, backend), expected)

    def test_strided_int32_start_and_numpy_count(self, backend):
        start = torch.tensor([3, 0, 49, 0], dtype=torch.int32)[::2]
        chosen = ops.farthest_point_sample(POINTS, np.int64(4), start, backend=backend)
        assert chosen[:, 0].tolist() == [3, 49]

    def test_inputs_that_require_grad(self, backend):
        found = run_all(QUERIES.clone().requires_grad_(), POINTS.clone().requires_grad_(), backend)
        torch.testing.assert_close(found, run_all(QUERIES, POINTS))

    def test_no_clouds_or_no_queries(self, backend):
        shapes = [x.shape for x in run_all(QUERIES[:0], POINTS[:0], backend)]
        assert shapes == [(0, 10), (0, 5, 4), (0, 5, 4)]
        shapes = [x.shape for x in run_all(QUERIES[:, :0], POINTS, backend)]
        assert shapes == [(2, 10), (2, 0, 4), (2, 0, 4)]


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.farthest_point_sample, (POINTS.numpy(), 4), "torch.Tensor, not ndarray"),
        (ops.farthest_point_sample, (POINTS[0], 4), r"\(B, N, 3\), not \(50, 3\)"),
        (ops.farthest_point_sample, (POINTS.mT, 2), r"not \(2, 3, 50\)"),
        (ops.farthest_point_sample, (POINTS.long(), 4), "floating point"),
        (ops.farthest_point_sample, (POINTS, 51), "count is 51, but each cloud has only 50"),
        (ops.farthest_point_sample, (POINTS[:, :0], 1), "only 0 points"),
        (ops.farthest_point_sample, (POINTS, 0), "positive integer"),
        (ops.farthest_point_sample, (POINTS, 4.0), "positive integer"),
        (ops.farthest_point_sample, (POINTS, True), "positive integer"),
        (ops.farthest_point_sample, (POINTS, 4, 0), "tensor, not int"),
        (ops.farthest_point_sample, (POINTS, 4, torch.zeros(2)), "not torch.float32"),
        (ops.farthest_point_sample, (POINTS, 4, torch.tensor([0])), r"shape \(2,\)"),
        (ops.farthest_point_sample, (POINTS, 4, torch.tensor([0, 50])), "0 to 49, not 50"),
        (ops.farthest_point_sample, (POINTS, 4, torch.tensor([-1, 0])), "0 to 49, not -1"),
        (ops.farthest_point_sample, (POINTS, 4, torch.tensor([0, 0]).to("meta")), "one device"),
        (ops.farthest_point_sample, (SPOILED, 4), "points holds NaN"),
        (ops.knn, (QUERIES[:1], POINTS, 4), "same batch size"),
        (ops.knn, (QUERIES.to("meta"), POINTS, 4), "one device"),
        (ops.knn, (QUERIES, POINTS, 51), "k is 51"),
        (ops.knn, (QUERIES / 0, POINTS, 4), "queries holds NaN or infinite"),
        (ops.knn, (QUERIES, SPOILED.double(), 4), "points holds NaN"),
        (ops.ball_query, (QUERIES, POINTS, 51, 0.5), "k is 51"),
        (ops.ball_query, (QUERIES, POINTS, 4, 0), "radius must be a positive"),
        (ops.ball_query, (QUERIES, POINTS, 4, float("nan")), "radius must be a positive"),
        (ops.ball_query, (QUERIES, POINTS, 4, None), "radius must be a positive"),
    ],
)
def test_bad_arguments(op, arguments, message):
    with pytest.raises(UserError, match=message):
        op(*arguments)
