"""A model as an ONNX graph, for other runtimes."""

import logging
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from point2vec.cloud import SIZE, Cloud
from point2vec.data.preprocessing import farthest_first
from point2vec.model.manifest import MANIFEST_KEY
from point2vec.model.model import Model, sample_one
from point2vec.nn.heads import Segmenter
from point2vec.utils.errors import Point2VecWarning, UserError, import_extra, require
from point2vec.utils.files import replacing

TOLERANCE = 1e-4
_OUTPUTS = {"pretrain": "embedding", "regress": "value"}
Inputs = dict[str, Tensor]


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, points: Tensor, queries: Tensor | None = None, categories: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `queries`, a segmenter's logits are for those, and not for the encoder's sample."""
        model, points = self.model, farthest_first(points)
        if model.unknown is not None:
            return model.judge(points)
        if queries is None or not isinstance(head := model.head, Segmenter):
            return model(points, categories)
        categories = points.new_zeros(1, dtype=torch.int64) if categories is None else categories
        describe = partial(head.describe, model.encoder, categories=categories)
        over_poses = model.manifest.preprocessing.over_poses
        return over_poses(lambda p, q: head.classify(describe(p), q), points, queries)


def export_onnx(model: Model, path: Path, raw: bool = False) -> float:
    """Write the graph, and return how far onnxruntime is from PyTorch on fresh clouds."""
    model.manifest.require_objects("An ONNX graph")
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx", "Exporting to ONNX")
    runtime = import_extra("onnxruntime", "onnx", "Exporting to ONNX")
    for name in ("torch.onnx", "onnxscript"):  # notes on torchvision and on constant folding
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # the exporter's own use of torch
        warnings.simplefilter("ignore", Point2VecWarning)  # about our own trial clouds
        warnings.filterwarnings("ignore", ".*axis name.*will not be used")  # both inputs share it
        proto, trials = _from_raw_points(model) if raw else _from_sampled_points(model)
    proto.metadata_props.add(key=MANIFEST_KEY, value=model.manifest.to_json())
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    session, difference = runtime.InferenceSession(proto.SerializeToString()), 0.0
    for inputs, expected in trials:
        found = session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
        expected = expected if isinstance(expected, Tensor) else expected[0]
        off = float(abs(found - expected.numpy()).max())
        if not off <= TOLERANCE * max(1.0, expected.abs().max().item()):
            raise UserError(f"{path}: not written, as onnxruntime is {off:.2g} off PyTorch.")
        difference = max(difference, off)
    with replacing(path) as draft:
        draft.write_bytes(proto.SerializeToString())
    return difference


def _from_sampled_points(model: Model) -> tuple[Any, list[tuple[Inputs, Any]]]:
    """The graph, and inputs to try it on, each with the output that it must give."""
    graph, example, fresh = _Graph(model).eval(), _sampled(model, 2), _sampled(model, 3)
    shapes = {name: {0: torch.export.Dim("batch")} for name in example}
    return _trace(graph, example, shapes), [(fresh, graph(**fresh))]


def _from_raw_points(model: Model) -> tuple[Any, list[tuple[Inputs, Any]]]:
    from point2vec.model.onnx_ops import OPSET, with_preprocessing  # needs the extra

    how = model.manifest.preprocessing
    require(
        {*how.channel_names} <= {SIZE}, "--raw takes x, y and z alone, and this model has channels."
    )
    graph, trials = _Graph(model).eval(), []
    for cloud in _raw_clouds(how.num_points, how.scale or 1):
        everything, sample = sample_one(cloud, how, torch.device("cpu"))
        queries = {"queries": everything[None]} if model.task == "segment" else {}
        example = {"points": sample, **queries, **_categories(model, 1)}
        inputs = {"points": torch.from_numpy(cloud), **_categories(model, 1)}
        trials.append((inputs, graph(**example)))
    shapes = {name: {1: torch.export.Dim("N")} if name == "queries" else None for name in example}
    return with_preprocessing(_trace(graph, example, shapes, OPSET), how), trials


def _trace(graph: _Graph, example: Inputs, shapes: Any, opset: int | None = None) -> Any:
    from point2vec.model.onnx_ops import TRANSLATIONS  # needs the extra

    program = torch.onnx.export(
        graph,
        kwargs=example,
        input_names=list(example),
        output_names=[_OUTPUTS.get(graph.model.task, "logits")]
        + ["unknown"] * bool(graph.model.unknown),
        dynamic_shapes=shapes,
        opset_version=opset,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def _sampled(model: Model, batch: int) -> Inputs:
    how, random = model.manifest.preprocessing, np.random.default_rng(batch)
    count = how.num_points
    attributes = {c.name: random.normal(c.centre, c.spread, (count, c.width)) for c in how.channels}
    clouds = random.normal(0, (how.scale or 1) / 4, (batch, count, 3))
    points = model.preprocess([Cloud(cloud, attributes=attributes) for cloud in clouds])
    return {"points": torch.from_numpy(points), **_categories(model, batch)}


def _raw_clouds(num_points: int, size: float) -> Iterator[np.ndarray]:
    """A short one and a long one, both far from the origin and with a stray point."""
    random = np.random.default_rng(0)
    for count in (num_points * 3 // 4, 3 * num_points):
        cloud = random.uniform(-1, 1, (count, 3)) * [0.5, 0.2, 0.3]
        cloud[0] = 3, 2, 1
        yield (cloud + 1000) * size


def _categories(model: Model, batch: int) -> Inputs:
    if model.task == "segment" and len(model.class_names) > 1:
        return {"categories": torch.arange(batch) % len(model.class_names)}
    return {}
