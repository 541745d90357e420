"""Exact sampling and neighbour search on batches of point clouds. See docs/kernels.md."""

from point2vec.ops.functional import ball_query, farthest_point_sample, knn

__all__ = ["ball_query", "farthest_point_sample", "knn"]
