"""The tests that every back end must pass. They also run on pytorch3d's Python 3.9."""

from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from point2vec import ops
from tests.ops import clouds

REFERENCE = Path(__file__).parents[1] / "reference" / "expected.npz"


def squared_distances(query, cloud):
    with np.errstate(over="ignore"):
        x, y, z = ((query - cloud) ** 2).T
        return x + y + z


def naive_sample(cloud, count, start):
    chosen, to_chosen = [start], np.full(len(cloud), np.inf)
    while len(chosen) < count:
        to_chosen = np.minimum(to_chosen, squared_distances(cloud[chosen[-1]], cloud))
        to_chosen[chosen[-1]] = -1
        chosen.append(to_chosen.argmax())
    return chosen


def naive_knn(query, cloud, k):
    return squared_distances(query, cloud).argsort(kind="stable")[:k]


def naive_ball(query, cloud, k, radius):
    distances = squared_distances(query, cloud)
    group = list(np.flatnonzero(distances < np.float32(radius**2))[:k]) or [distances.argmin()]
    return group + group[:1] * (k - len(group))


def for_each_query(naive, queries, points, *arguments):
    return [
        [naive(query, cloud, *arguments) for query in queries[b].numpy()]
        for b, cloud in enumerate(points.numpy())
    ]


class BackendContract:
    backend: str
    device = "cpu"

    def run(self, op, *arguments):
        moved = [x.to(self.device) if isinstance(x, torch.Tensor) else x for x in arguments]
        indices = op(*moved, backend=self.backend)
        assert indices.dtype == torch.int64
        assert indices.is_contiguous()
        assert indices.device == moved[0].device
        return indices.cpu().numpy()

    def check_sample(self, points, count):
        starts = [(points.shape[1] - 1) // (b + 1) for b in range(len(points))]
        result = self.run(ops.farthest_point_sample, points, count, torch.tensor(starts))
        expected = [naive_sample(points[b].numpy(), count, start) for b, start in enumerate(starts)]
        assert_array_equal(result, expected)

    def check_knn(self, queries, points, k):
        expected = for_each_query(naive_knn, queries, points, k)
        assert_array_equal(self.run(ops.knn, queries, points, k), expected)

    def check_ball(self, queries, points, k, radius):
        expected = for_each_query(naive_ball, queries, points, k, radius)
        assert_array_equal(self.run(ops.ball_query, queries, points, k, radius), expected)

    def test_points_on_a_line(self):
        line = torch.tensor([[[x, 0.0, 0.0] for x in (0, 2, 4, 6, 8)]])
        queries = torch.tensor([[[5.0, 0, 0], [20, 0, 0], [2, 0, 0]]])
        assert_array_equal(self.run(ops.farthest_point_sample, line, 5), [[0, 4, 2, 1, 3]])
        assert_array_equal(self.run(ops.knn, queries, line, 3), [[[2, 3, 1], [4, 3, 2], [1, 0, 2]]])
        # A short group, an empty one, and one with two points exactly on the boundary.
        groups = self.run(ops.ball_query, queries, line, 3, 2.0)
        assert_array_equal(groups, [[[2, 3, 2], [4, 4, 4], [1, 1, 1]]])

    @pytest.mark.parametrize("kind", clouds.KINDS)
    @pytest.mark.parametrize(("size", "count"), [(1, 1), (33, 33), (300, 20), (8200, 5)])
    def test_sample(self, kind, size, count):
        self.check_sample(kind(2, size), count)

    @pytest.mark.parametrize("kind", clouds.KINDS)
    @pytest.mark.parametrize(
        ("query_count", "size", "k"),
        [(1, 1, 1), (3, 33, 33), (70, 64, 3), (2, 4100, 4), (2, 8200, 5)],
    )
    def test_knn(self, kind, query_count, size, k):
        self.check_knn(kind(2, query_count, seed=1), kind(2, size), k)

    @pytest.mark.parametrize("kind", clouds.KINDS)
    @pytest.mark.parametrize(
        ("query_count", "size", "k", "radius"),
        [(1, 1, 1, 1.0), (70, 50, 4, 0.5), (3, 4100, 8, 0.125), (2, 4100, 2100, 1.0)],
    )
    def test_ball_query(self, kind, query_count, size, k, radius):
        self.check_ball(kind(2, query_count, seed=1), kind(2, size), k, radius)

    def test_duplicates_chosen_before_the_end_are_not_repeated(self):
        self.check_sample(clouds.scattered(1, 10).repeat(2, 4, 1), 40)

    def test_reference_outputs(self, cloud_count=4, query_count=64):
        reference = np.load(REFERENCE)
        points = torch.from_numpy(reference["points_1024"][:cloud_count])
        chosen = self.run(ops.farthest_point_sample, points, 64)
        assert_array_equal(chosen, reference["ops.fps"][:cloud_count])

        centres = points.take_along_dim(torch.from_numpy(chosen[:, :query_count, None]), dim=1)
        nearest = reference["ops.knn"][:cloud_count, :query_count]
        assert_array_equal(self.run(ops.knn, centres, points, 32), nearest)

        padded = reference["ops.ball_query"][:cloud_count, :query_count]
        filled = np.where(padded < 0, padded[:, :, :1], padded)
        assert_array_equal(self.run(ops.ball_query, centres, points, 32, 0.15), filled)
