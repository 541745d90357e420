"""What torch's exporter cannot trace, in standard ONNX operators: the ops, and raw points' way in.

onnxscript compiles the functions under `@script`, and takes only a small part of Python.
"""

from typing import Any, cast

import numpy as np
import onnx
import torch
from onnx import TensorProto, inliner, numpy_helper
from onnxscript import DOUBLE, FLOAT, INT64, opset18, optimizer, script

from point2vec.cloud import SIZE_SPREAD
from point2vec.data.preprocessing import FLATTEST, MOST_POINTS, Preprocessing, turn_y_up
from point2vec.data.strays import (
    CANDIDATES,
    FARTHEST,
    FEWEST_POINTS,
    FEWEST_SPECKS,
    ISLAND_IN_GAPS,
    ISLAND_IN_RADII,
    LARGEST_ISLAND,
    LONE_IN_GAPS,
    LONE_IN_RADII,
    NEAR,
    SPARSE_BELOW,
    SPARSE_MOAT,
    SPECK_IN_GAPS,
    SPECK_IN_RADII,
)

OPSET = 18
op: Any = opset18  # its annotations do not admit the Python constants that it accepts
Value = Any  # a node of the graph that is being built
_TO_FLOAT = TensorProto.FLOAT
_SQUARINGS = 4  # of the links between candidates, which then reach across the largest island
_POWERS = 40  # squarings of a matrix, after which only its largest eigenvector is left


@script()
def _squares(vectors: Value) -> Value:
    """(..., 3) -> (...), summed in the order that the kernels use."""
    x, y, z = op.Split(op.Mul(vectors, vectors), axis=-1, num_outputs=3)
    return op.Squeeze(x + y + z, [-1])


# `point2vec.ops`, so that the grouping is part of the graph.


def _squared_distances(queries: Value, points: Value) -> Value:
    """(B, Q, 3), (B, N, 3) -> (B, Q, N)."""
    return _squares(op.Sub(op.Unsqueeze(queries, [2]), op.Unsqueeze(points, [1])))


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


# `find_strays`, `Preprocessing.prepare` and `Preprocessing.sample`, for a graph from raw points.


@script()
def _lower_median(values: Value) -> Value:
    half = op.Div(op.Shape(values, end=1) + 1, 2)
    lowest, _ = op.TopK(values, half, axis=0, largest=0)
    return op.Gather(lowest, -1)


@script()
def _farthest_points(points: Value, count: Value) -> Value:
    """Their rows, from the point that is farthest from the origin."""
    radii = _squares(points)
    latest = op.ArgMax(radii, axis=0)
    rows = op.Identity(latest)
    to_chosen = op.Expand(op.CastLike(3e38, radii), op.Shape(radii))
    steps = count - 1
    for _ in range(steps):
        nearer = op.Min(to_chosen, _squares(points - op.Gather(points, latest)))
        to_chosen = op.ScatterElements(nearer, latest, op.CastLike([-1.0], radii))
        latest = op.ArgMax(to_chosen, axis=0)
        rows = op.Concat(rows, latest, axis=0)
    return rows


@script()
def _lengths(vectors: Value) -> Value:
    return op.Sqrt(_squares(vectors))


@script()
def _without_strays(points: Value) -> Value:
    count = op.Shape(points, end=1)
    centred = op.Cast(points - _lower_median(points), to=_TO_FLOAT)
    sampled = _farthest_points(centred, op.Min(op.Squeeze(count), CANDIDATES))
    picked, places, _inverse, _counts = op.Unique(op.Gather(centred, sampled), axis=0)
    rows = op.Gather(sampled, places)
    radii = _lengths(picked - _lower_median(picked))
    radius = _lower_median(radii)

    between = _lengths(op.Unsqueeze(picked, [1]) - picked)
    least, _columns = op.TopK(between, op.Min(op.Shape(rows), [2]), largest=0)
    spacing = _lower_median(op.Gather(least, -1, axis=1))
    usual = op.Max(radius * ISLAND_IN_RADII, spacing * ISLAND_IN_GAPS)
    moat = op.Where(op.Squeeze(count) < SPARSE_BELOW, usual * SPARSE_MOAT, usual)
    links = op.Cast(between <= moat, to=_TO_FLOAT)
    for _ in range(_SQUARINGS):
        links = op.Sign(op.MatMul(links, links))
    is_small = op.ReduceSum(links, [1], keepdims=0) <= LARGEST_ISLAND
    is_island = is_small | (radii > radius * FARTHEST)

    # One candidate at a time, since the distances of all to a large cloud would fill the memory.
    gaps, is_around = op.Expand(radius, [0, 3]), op.Expand(radius < 0.0, count)
    steps = op.Size(rows)
    for index in range(steps):
        distances = _lengths(centred - op.Gather(picked, index))
        nearest, _rows = op.TopK(distances, [3], largest=0)  # the candidate itself, and two more
        gaps = op.Concat(gaps, op.Reshape(nearest, [1, 3]), axis=0)
        is_around = is_around | ((distances < moat / 2.0) & op.Gather(is_island, index))
    first, mean = op.Gather(gaps, 1, axis=1), op.ReduceSum(gaps, [1], keepdims=0) / 2.0
    is_lone = first > op.Max(radius * LONE_IN_RADII, _lower_median(first) * LONE_IN_GAPS)
    is_speck = mean > op.Max(radius * SPECK_IN_RADII, _lower_median(mean) * SPECK_IN_GAPS)
    is_near = is_lone & (radii < radius * NEAR)
    is_noisy = op.ReduceSum(op.Cast(is_near, to=_TO_FLOAT)) >= FEWEST_SPECKS
    is_apart = ((is_lone | (is_speck & is_noisy)) & (count >= SPARSE_BELOW)) | is_island
    is_stray = op.ScatterElements(is_around, rows, is_apart)
    is_all_apart = op.ReduceMin(op.Cast(is_apart, to=_TO_FLOAT)) > 0.0
    return op.Compress(points, op.Not(is_stray) | is_all_apart, axis=0)


@script()
def _largest_eigenvector(matrix: Value) -> Value:
    for _ in range(_POWERS):
        unit = matrix / op.Sqrt(op.ReduceSumSquare(matrix))
        matrix = op.MatMul(unit, unit)
    row = op.Gather(matrix, op.ArgMax(_squares(matrix), axis=0, keepdims=0))
    return row / op.Sqrt(_squares(row))


@script()
def _principal_axes(centred: Value) -> Value:
    scatter = op.MatMul(op.Transpose(centred), centred)
    longest = _largest_eigenvector(scatter)
    reversed_scatter = op.EyeLike(scatter) * op.ReduceSumSquare(centred) - scatter
    thinnest = _largest_eigenvector(reversed_scatter)
    forward = op.Gather(longest, [1, 2, 0]) * op.Gather(thinnest, [2, 0, 1])
    third = forward - op.Gather(longest, [2, 0, 1]) * op.Gather(thinnest, [1, 2, 0])
    return op.Transpose(op.Reshape(op.Concat(longest, thinnest, third, axis=0), [3, 3]))


@script()
def _fitted(points: Value, least: Value) -> Value:
    count = op.Squeeze(op.Shape(points, end=1))
    wanted = op.Max(op.Min(count, MOST_POINTS), least)
    _, ranked = op.TopK(_squares(points), op.Shape(points, end=1))
    places = op.Range(0, wanted, 1)
    spaced = op.Gather(ranked, op.Div(places * count, wanted))
    return op.Gather(points, op.Where(wanted == count, places, spaced))


@script()
def _preprocess(raw: Value, num_points: Value, fewest: Value, scale: Value, turn: Value) -> Value:
    """Strays are dropped from `fewest` points on. A `scale` or `turn` of 0 is computed."""
    if op.Squeeze(op.Shape(raw, end=1)) >= fewest:  # noqa: SIM108
        body = _without_strays(raw)
    else:
        body = op.Identity(raw)
    centre = op.ReduceMean(body, [0])
    centred = body - centre
    length = op.Where(scale > 0.0, scale, op.Sqrt(op.ReduceMax(_squares(centred), keepdims=0)))
    is_given = op.ReduceSumSquare(turn, keepdims=0) > 0.0
    rotation = op.Cast(op.Where(is_given, turn, _principal_axes(centred)), to=_TO_FLOAT)
    shown = _fitted(op.MatMul(op.Cast(centred / length, to=_TO_FLOAT), rotation), num_points)
    everything = op.MatMul(op.Cast((raw - centre) / length, to=_TO_FLOAT), rotation)

    sampled = op.Gather(shown, _farthest_points(shown, num_points))
    middle = op.ReduceMean(sampled, [0])
    reach = op.Sqrt(op.ReduceMax(_squares(sampled - middle), keepdims=0))
    radius = op.Where(scale > 0.0, op.CastLike(1.0, reach), reach)
    sample = op.Unsqueeze((sampled - middle) / radius, [0])
    queries = op.Unsqueeze((everything - middle) / radius, [0])

    upright = op.MatMul(op.Cast(centred, to=_TO_FLOAT), rotation)
    heights = op.Gather(upright, 1, axis=1)
    longest = op.Sqrt(op.ReduceMax(_squares(upright)))
    width = 2.0 * op.Sqrt(op.ReduceMax(_squares(upright * op.CastLike([1.0, 0.0, 1.0], upright))))
    height = op.ReduceMax(heights) - op.ReduceMin(heights)
    sizes = op.Concat(op.Reshape(longest, [1]), height, op.Reshape(width, [1]), axis=0)
    sizes = op.Log(sizes + FLATTEST * op.Reshape(longest, [1])) / SIZE_SPREAD
    channel = op.Concat(sizes, op.CastLike([1.0], sizes), axis=0)
    sized = op.Concat(
        sample, op.Expand(channel, op.Concat(op.Shape(sample, end=2), [4], axis=0)), axis=2
    )
    return sample, queries, sized


def with_preprocessing(model: onnx.ModelProto, how: Preprocessing) -> onnx.ModelProto:
    """`model` takes sampled `points`, and perhaps `queries`. The result takes raw `points`."""
    double, single = cast(Any, DOUBLE), cast(Any, FLOAT)
    inputs = [double["N", 3], INT64, INT64, DOUBLE, double[3, 3]]
    results = [single[1, how.num_points, 3], single[1, "N", 3], single[1, how.num_points, 7]]
    first = _preprocess.to_model_proto(
        input_types=inputs, output_types=results, ir_version=model.ir_version
    )
    first = inliner.inline_local_functions(first)
    settings = {
        "num_points": np.int64(how.num_points),
        "fewest": np.int64(FEWEST_POINTS if how.for_own_clouds().drop_strays else 2**62),
        "scale": np.float64(how.scale or 0),
        "turn": np.zeros((3, 3)) if how.up_axis == "any" else turn_y_up(np.eye(3), how.up_axis),
    }
    for name, value in settings.items():
        first.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    del first.graph.input[1:]
    first = onnx.compose.add_prefix(first, "raw_")
    sources = {"points": "raw_sized" if how.channels else "raw_sample", "queries": "raw_queries"}
    links = [(sources[x.name], x.name) for x in model.graph.input if x.name in sources]
    outputs = [value.name for value in model.graph.output]
    joined = onnx.compose.merge_models(first, model, links, outputs=outputs)
    entry = joined.graph.input[0]
    joined.graph.node.insert(0, onnx.helper.make_node("Identity", ["points"], [entry.name]))
    entry.name = "points"
    return optimizer.optimize(joined)  # or onnxruntime warns of constants that it cannot fold
