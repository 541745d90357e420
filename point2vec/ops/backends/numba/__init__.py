"""Compiled, vectorised CPU kernels that round exactly as the plain version does."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from point2vec.ops.backends.numba.neighbours import find_in_ball, find_nearest
from point2vec.ops.backends.numba.sampling import sample_clouds
from point2vec.ops.backends.numba.threads import run_in_parts


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu"


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    chosen = points.new_empty((batch, count), dtype=torch.int64)
    arguments = points.numpy(), start.numpy(), chosen.numpy()
    run_in_parts(sample_clouds, arguments, items=batch, distances_each=size * count)
    return chosen


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    batch, query_count, _ = queries.shape
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    arguments = queries.numpy(), points.numpy(), groups.numpy()
    run_in_parts(find_nearest, arguments, items=batch * query_count, distances_each=points.shape[1])
    return groups


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    batch, query_count, _ = queries.shape
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    arguments = queries.numpy(), points.numpy(), np.float32(radius * radius), groups.numpy()
    run_in_parts(find_in_ball, arguments, items=batch * query_count, distances_each=points.shape[1])
    return groups
