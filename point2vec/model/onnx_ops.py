"""`point2vec.ops` in standard ONNX operators, so that the grouping is part of the graph."""

from typing import Any

import torch
from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18  # its annotations do not admit the Python constants that it accepts
Value = Any  # a node of the graph that is being built


def _squared_distances(queries: Value, points: Value) -> Value:
    """(B, Q, 3), (B, N, 3) -> (B, Q, N), summed in the order that the kernels use."""
    gaps = op.Sub(op.Unsqueeze(queries, [2]), op.Unsqueeze(points, [1]))
    x, y, z = (op.Gather(op.Mul(gaps, gaps), axis, axis=3) for axis in range(3))
    return op.Add(op.Add(x, y), z)


def _smallest(values: Value, k: int) -> Value:
    return op.TopK(values, [k], axis=-1, largest=0)[1]  # the lowest index wins a tie


def _farthest_point_sample(points: Value, count: int, start: None, backend: None) -> Value:
    zeros = op.Mul(op.Gather(points, 0, axis=2), 0.0)  # (B, N)
    chosen = [op.ArgMax(zeros, axis=1)]  # point 0, (B, 1)
    to_chosen = op.Add(zeros, float("inf"))
    taken = op.Sub(op.Gather(zeros, [0], axis=1), 1.0)
    for _ in range(count - 1):
        latest = op.GatherND(points, op.Unsqueeze(chosen[-1], [2]), batch_dims=1)
        to_chosen = op.Min(to_chosen, op.Squeeze(_squared_distances(latest, points), [1]))
        to_chosen = op.ScatterElements(to_chosen, chosen[-1], taken, axis=1)
        chosen.append(op.ArgMax(to_chosen, axis=1))
    return op.Concat(*chosen, axis=1)


def _knn(queries: Value, points: Value, k: int, backend: None) -> Value:
    return _smallest(_squared_distances(queries, points), k)


def _ball_query(queries: Value, points: Value, k: int, radius: float, backend: None) -> Value:
    distances = _squared_distances(queries, points)
    outside = op.GreaterOrEqual(distances, radius * radius)
    members = _smallest(op.Cast(outside, to=TensorProto.FLOAT), k)
    # A centre is one of the points, so no group is empty.
    first = op.Gather(members, [0], axis=2)
    return op.Where(op.GatherElements(outside, members, axis=2), first, members)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.point2vec.farthest_point_sample.default: _farthest_point_sample,
    torch.ops.point2vec.knn.default: _knn,
    torch.ops.point2vec.ball_query.default: _ball_query,
}
