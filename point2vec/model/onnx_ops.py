"""What torch's exporter cannot trace, in standard ONNX operators: grouping and preprocessing.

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
    squares = op.Mul(vectors, vectors)
    x, y, z = op.Split(squares, axis=-1, num_outputs=3)
    return op.Squeeze(x + y + z, [-1])


# `point2vec.ops`, so that the grouping is part of the graph.


def _squared_distances(queries: Value, points: Value) -> Value:
    """(B, Q, 3), (B, N, 3) -> (B, Q, N)."""
    rows = op.Unsqueeze(queries, [2])  # (B, Q, 1, 3)
    columns = op.Unsqueeze(points, [1])  # (B, 1, N, 3)
    return _squares(op.Sub(rows, columns))


def _smallest(values: Value, k: int) -> Value:
    return op.TopK(values, [k], axis=-1, largest=0)[1]  # the lowest index wins a tie


def _farthest_point_sample(points: Value, count: int, start: None, backend: None) -> Value:
    x = op.Gather(points, 0, axis=2)
    zeros = op.Mul(x, 0.0)  # (B, N)
    point_0 = op.ArgMax(zeros, axis=1)  # (B, 1)
    chosen = [point_0]
    to_chosen = op.Add(zeros, float("inf"))
    minus_one = op.Sub(op.Gather(zeros, [0], axis=1), 1.0)  # marks a point as taken
    for _ in range(count - 1):
        latest_index = op.Unsqueeze(chosen[-1], [2])
        latest = op.GatherND(points, latest_index, batch_dims=1)
        to_latest = op.Squeeze(_squared_distances(latest, points), [1])
        to_chosen = op.Min(to_chosen, to_latest)
        to_chosen = op.ScatterElements(to_chosen, chosen[-1], minus_one, axis=1)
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
    """The rows of a farthest point sample, which starts at the point farthest from the origin."""
    radii = _squares(points)
    latest = op.ArgMax(radii, axis=0)
    rows = op.Identity(latest)
    infinity = op.CastLike(3e38, radii)
    to_chosen = op.Expand(infinity, op.Shape(radii))
    steps = count - 1
    for _ in range(steps):
        to_latest = _squares(points - op.Gather(points, latest))
        nearer = op.Min(to_chosen, to_latest)
        minus_one = op.CastLike([-1.0], radii)  # marks a point as taken
        to_chosen = op.ScatterElements(nearer, latest, minus_one)
        latest = op.ArgMax(to_chosen, axis=0)
        rows = op.Concat(rows, latest, axis=0)
    return rows


@script()
def _lengths(vectors: Value) -> Value:
    return op.Sqrt(_squares(vectors))


@script()
def _as_float(values: Value) -> Value:
    return op.Cast(values, to=_TO_FLOAT)


@script()
def _islands(candidates: Value, radii: Value, radius: Value, count: Value) -> Value:
    """Which candidates belong to a small or distant group, and the gap that separates groups."""
    distances = _lengths(op.Unsqueeze(candidates, [1]) - candidates)
    two_at_most = op.Min(op.Shape(radii), [2])
    nearest, _columns = op.TopK(distances, two_at_most, largest=0)
    spacing = _lower_median(op.Gather(nearest, -1, axis=1))
    dense_moat = op.Max(radius * ISLAND_IN_RADII, spacing * ISLAND_IN_GAPS)
    is_sparse = op.Squeeze(count) < SPARSE_BELOW
    moat = op.Where(is_sparse, dense_moat * SPARSE_MOAT, dense_moat)
    links = _as_float(distances <= moat)
    for _ in range(_SQUARINGS):
        links = op.Sign(op.MatMul(links, links))
    is_small = op.ReduceSum(links, [1], keepdims=0) <= LARGEST_ISLAND
    is_distant = radii > radius * FARTHEST
    is_island = is_small | is_distant
    return is_island, moat


@script()
def _isolated(gaps: Value, radii: Value, radius: Value) -> Value:
    """Which candidates are lone points, or specks of a noisy cloud. `gaps` is (candidates, 3)."""
    first_gap = op.Gather(gaps, 1, axis=1)
    mean_gap = op.ReduceSum(gaps, [1], keepdims=0) / 2.0
    lone_limit = op.Max(radius * LONE_IN_RADII, _lower_median(first_gap) * LONE_IN_GAPS)
    speck_limit = op.Max(radius * SPECK_IN_RADII, _lower_median(mean_gap) * SPECK_IN_GAPS)
    is_lone = first_gap > lone_limit
    is_speck = mean_gap > speck_limit
    is_near = is_lone & (radii < radius * NEAR)
    is_noisy = op.ReduceSum(_as_float(is_near)) >= FEWEST_SPECKS
    return is_lone | (is_speck & is_noisy)


@script()
def _without_strays(points: Value) -> Value:
    count = op.Shape(points, end=1)
    centred = _as_float(points - _lower_median(points))
    sample_size = op.Min(op.Squeeze(count), CANDIDATES)
    sampled = _farthest_points(centred, sample_size)
    sample = op.Gather(centred, sampled)
    candidates, distinct, _inverse, _counts = op.Unique(sample, axis=0)
    rows = op.Gather(sampled, distinct)
    radii = _lengths(candidates - _lower_median(candidates))
    radius = _lower_median(radii)
    is_island, moat = _islands(candidates, radii, radius, count)

    # One candidate at a time, since the distances of all to a large cloud would fill the memory.
    gaps = op.Expand(radius, [0, 3])  # no rows yet
    is_on_island = op.Expand(radius < 0.0, count)  # all false
    steps = op.Size(rows)
    for index in range(steps):
        distances = _lengths(centred - op.Gather(candidates, index))
        nearest, _rows = op.TopK(distances, [3], largest=0)  # the candidate itself, and two more
        new_row = op.Reshape(nearest, [1, 3])
        gaps = op.Concat(gaps, new_row, axis=0)
        is_close = distances < moat / 2.0
        is_on_island = is_on_island | (is_close & op.Gather(is_island, index))

    is_isolated = _isolated(gaps, radii, radius) & (count >= SPARSE_BELOW)
    is_apart = is_isolated | is_island
    is_stray = op.ScatterElements(is_on_island, rows, is_apart)
    is_all_apart = op.ReduceMin(_as_float(is_apart)) > 0.0
    is_kept = op.Not(is_stray) | is_all_apart
    return op.Compress(points, is_kept, axis=0)


@script()
def _largest_eigenvector(matrix: Value) -> Value:
    for _ in range(_POWERS):
        unit = matrix / op.Sqrt(op.ReduceSumSquare(matrix))
        matrix = op.MatMul(unit, unit)
    longest_row = op.ArgMax(_squares(matrix), axis=0, keepdims=0)
    vector = op.Gather(matrix, longest_row)
    return vector / _lengths(vector)


@script()
def _cross(first: Value, second: Value) -> Value:
    forward = op.Gather(first, [1, 2, 0]) * op.Gather(second, [2, 0, 1])
    backward = op.Gather(first, [2, 0, 1]) * op.Gather(second, [1, 2, 0])
    return forward - backward


@script()
def _principal_axes(centred: Value) -> Value:
    scatter = op.MatMul(op.Transpose(centred), centred)
    longest = _largest_eigenvector(scatter)
    trace = op.ReduceSumSquare(centred)
    reversed_scatter = op.EyeLike(scatter) * trace - scatter
    thinnest = _largest_eigenvector(reversed_scatter)
    third = _cross(longest, thinnest)
    axes = op.Concat(longest, thinnest, third, axis=0)
    return op.Transpose(op.Reshape(axes, [3, 3]))


@script()
def _resized(points: Value, fewest: Value) -> Value:
    """Repeated or thinned, evenly by distance from the centre, to `fewest` to `MOST_POINTS`."""
    shape = op.Shape(points, end=1)
    count = op.Squeeze(shape)
    new_count = op.Max(op.Min(count, MOST_POINTS), fewest)
    _, by_distance = op.TopK(_squares(points), shape)
    all_rows = op.Range(0, new_count, 1)
    ranks = op.Div(all_rows * count, new_count)
    spaced_rows = op.Gather(by_distance, ranks)
    rows = op.Where(new_count == count, all_rows, spaced_rows)
    return op.Gather(points, rows)


@script()
def _radius(centred: Value) -> Value:
    return op.Sqrt(op.ReduceMax(_squares(centred), keepdims=0))


@script()
def _with_sizes(sample: Value, upright: Value) -> Value:
    """The sample (1, n, 3) with the size channel of the `upright` cloud: (1, n, 7)."""
    radius = op.Reshape(_radius(upright), [1])
    heights = op.Gather(upright, 1, axis=1)
    height = op.ReduceMax(heights) - op.ReduceMin(heights)
    horizontal = op.CastLike([1.0, 0.0, 1.0], upright)
    footprint_radius = _radius(upright * horizontal)
    width = op.Reshape(2.0 * footprint_radius, [1])
    sizes = op.Concat(radius, height, width, axis=0)
    floor = FLATTEST * radius
    log_sizes = op.Log(sizes + floor) / SIZE_SPREAD
    is_present = op.CastLike([1.0], log_sizes)
    channel = op.Concat(log_sizes, is_present, axis=0)
    shape = op.Concat(op.Shape(sample, end=2), [4], axis=0)
    columns = op.Expand(channel, shape)
    return op.Concat(sample, columns, axis=2)


@script()
def _preprocess(raw: Value, num_points: Value, fewest: Value, scale: Value, turn: Value) -> Value:
    """Strays are dropped from `fewest` points on. A `scale` or `turn` of 0 is computed."""
    count = op.Squeeze(op.Shape(raw, end=1))
    if count >= fewest:  # noqa: SIM108
        body = _without_strays(raw)
    else:
        body = op.Identity(raw)
    centre = op.ReduceMean(body, [0])
    centred = body - centre
    has_scale = scale > 0.0
    length = op.Where(has_scale, scale, _radius(centred))
    has_turn = op.ReduceSumSquare(turn, keepdims=0) > 0.0
    rotation = _as_float(op.Where(has_turn, turn, _principal_axes(centred)))
    prepared = op.MatMul(_as_float(centred / length), rotation)
    all_points = op.MatMul(_as_float((raw - centre) / length), rotation)

    resized = _resized(prepared, num_points)
    sampled = op.Gather(resized, _farthest_points(resized, num_points))
    sample_centre = op.ReduceMean(sampled, [0])
    sample_radius = _radius(sampled - sample_centre)
    divisor = op.Where(has_scale, op.CastLike(1.0, sample_radius), sample_radius)
    sample = op.Unsqueeze((sampled - sample_centre) / divisor, [0])
    queries = op.Unsqueeze((all_points - sample_centre) / divisor, [0])

    upright = op.MatMul(_as_float(centred), rotation)
    sized = _with_sizes(sample, upright)
    return sample, queries, sized


def with_preprocessing(model: onnx.ModelProto, preprocessing: Preprocessing) -> onnx.ModelProto:
    """`model` takes sampled `points`, and perhaps `queries`. The result takes raw `points`."""
    front = _preprocessing_graph(preprocessing, model.ir_version)
    front = onnx.compose.add_prefix(front, "raw_")
    sample = "raw_sized" if preprocessing.channels else "raw_sample"
    sources = {"points": sample, "queries": "raw_queries"}
    links = []
    for value in model.graph.input:
        if value.name in sources:
            links.append((sources[value.name], value.name))
    outputs = [value.name for value in model.graph.output]
    joined = onnx.compose.merge_models(front, model, links, outputs=outputs)

    raw_input = joined.graph.input[0]
    renaming = onnx.helper.make_node("Identity", ["points"], [raw_input.name])
    joined.graph.node.insert(0, renaming)
    raw_input.name = "points"
    return optimizer.optimize(joined)  # or onnxruntime warns of constants that it cannot fold


def _preprocessing_graph(preprocessing: Preprocessing, ir_version: int) -> onnx.ModelProto:
    """`_preprocess` with its settings as constants, so that the raw points are its only input."""
    double = cast(Any, DOUBLE)
    single = cast(Any, FLOAT)
    count = preprocessing.num_points
    input_types = [double["N", 3], INT64, INT64, DOUBLE, double[3, 3]]
    output_types = [single[1, count, 3], single[1, "N", 3], single[1, count, 7]]
    proto = _preprocess.to_model_proto(
        input_types=input_types, output_types=output_types, ir_version=ir_version
    )
    proto = inliner.inline_local_functions(proto)

    drops_strays = preprocessing.for_own_clouds().drop_strays
    turn = np.zeros((3, 3))
    if preprocessing.up_axis != "any":
        turn = turn_y_up(np.eye(3), preprocessing.up_axis)
    settings = {
        "num_points": np.int64(count),
        "fewest": np.int64(FEWEST_POINTS if drops_strays else 2**62),
        "scale": np.float64(preprocessing.scale or 0),
        "turn": turn,
    }
    for name, value in settings.items():
        constant = numpy_helper.from_array(np.array(value), name)
        proto.graph.initializer.append(constant)
    del proto.graph.input[1:]
    return proto
