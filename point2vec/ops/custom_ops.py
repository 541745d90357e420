"""The operators `torch.ops.point2vec.*`, which torch.compile treats as opaque calls.

Everything that cannot be traced happens inside them: choosing a back end and reading values.
They use `torch.library.Library` because `torch.library.custom_op` imports the compiler on its
first call, which would cost every process and loader worker a second or more.
"""

from __future__ import annotations

import torch
from torch import Tensor

from point2vec.ops.dispatch import choose_backend
from point2vec.ops.inputs import as_geometry, as_start


def _farthest_point_sample(
    points: Tensor, count: int, start: Tensor | None, backend: str | None
) -> Tensor:
    kernels = choose_backend(backend, points.device)
    if len(points) == 0:
        return _empty_sample(points, count)
    (points,) = as_geometry(points=points)
    return kernels.farthest_point_sample(points, count, as_start(start, points))


def _knn(queries: Tensor, points: Tensor, k: int, backend: str | None) -> Tensor:
    kernels = choose_backend(backend, points.device)
    if queries.numel() == 0:
        return _empty_groups(queries, points, k)
    queries, points = as_geometry(queries=queries, points=points)
    return kernels.knn(queries, points, k)


def _ball_query(
    queries: Tensor, points: Tensor, k: int, radius: float, backend: str | None
) -> Tensor:
    kernels = choose_backend(backend, points.device)
    if queries.numel() == 0:
        return _empty_groups(queries, points, k)
    queries, points = as_geometry(queries=queries, points=points)
    return kernels.ball_query(queries, points, k, radius)


def _empty_sample(points: Tensor, count: int, *_: object) -> Tensor:
    return points.new_empty((points.shape[0], count), dtype=torch.int64)


def _empty_groups(queries: Tensor, points: Tensor, k: int, *_: object) -> Tensor:
    return points.new_empty((*queries.shape[:2], k), dtype=torch.int64)


_library = torch.library.Library("point2vec", "DEF")

for _name, _arguments, _real, _fake in [
    (
        "farthest_point_sample",
        "Tensor points, SymInt count, Tensor? start",
        _farthest_point_sample,
        _empty_sample,
    ),
    ("knn", "Tensor queries, Tensor points, SymInt k", _knn, _empty_groups),
    (
        "ball_query",
        "Tensor queries, Tensor points, SymInt k, float radius",
        _ball_query,
        _empty_groups,
    ),
]:
    _library.define(f"{_name}({_arguments}, str? backend) -> Tensor")
    _library.impl(_name, _real, "CompositeExplicitAutograd")  # every real device
    _library.impl(_name, _fake, "Meta")  # also serves the compiler's fake tensors

operators = torch.ops.point2vec
