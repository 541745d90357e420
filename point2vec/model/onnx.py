"""A model as an ONNX graph, for other runtimes."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from point2vec.cloud import SIZE, Cloud
from point2vec.data.preprocessing import farthest_first
from point2vec.model.inference import sample_one
from point2vec.model.manifest import MANIFEST_KEY
from point2vec.model.model import Model
from point2vec.nn.heads import Segmenter
from point2vec.utils.errors import Point2VecWarning, import_extra, require
from point2vec.utils.files import replacing

TOLERANCE = 1e-4
_OUTPUTS = {"pretrain": "embedding", "regress": "value"}
Inputs = dict[str, Tensor]
Trial = tuple[Inputs, Any]  # inputs to try the graph on, and what PyTorch gives for them


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, points: Tensor, queries: Tensor | None = None, categories: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With `queries`, a segmenter's logits are for those, and not for the encoder's sample."""
        model = self.model
        head = model.head
        points = farthest_first(points)
        if model.unknown is not None:
            return model.judge(points)
        if queries is None or not isinstance(head, Segmenter):
            return model(points, categories)
        if categories is None:
            categories = points.new_zeros(1, dtype=torch.int64)

        def in_one_pose(posed_points: Tensor, posed_queries: Tensor) -> Tensor:
            shapes = head.describe(model.encoder, posed_points, categories)
            return head.classify(shapes, posed_queries)

        return model.manifest.preprocessing.over_poses(in_one_pose, points, queries)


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
    session = runtime.InferenceSession(proto.SerializeToString())
    differences = [_checked_difference(session, trial, path) for trial in trials]
    with replacing(path) as temp_path:
        temp_path.write_bytes(proto.SerializeToString())
    return max(differences)


def _checked_difference(session: Any, trial: Trial, path: Path) -> float:
    """How far the graph's first output is from PyTorch's. Too far is an error."""
    inputs, expected = trial
    if not isinstance(expected, Tensor):
        expected = expected[0]
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    actual = session.run(None, arrays)[0]
    difference = float(abs(actual - expected.numpy()).max())
    magnitude = max(1.0, expected.abs().max().item())
    require(
        difference <= TOLERANCE * magnitude,
        f"{path}: not written, as onnxruntime is {difference:.2g} off PyTorch.",
    )
    return difference


def _from_sampled_points(model: Model) -> tuple[Any, list[Trial]]:
    """The graph for a batch of preprocessed clouds, and its trials."""
    graph = _Graph(model).eval()
    example = _sampled_inputs(model, batch_size=2)
    fresh = _sampled_inputs(model, batch_size=3)
    dynamic_shapes = {name: {0: torch.export.Dim("batch")} for name in example}
    proto = _trace(graph, example, dynamic_shapes)
    return proto, [(fresh, graph(**fresh))]


def _from_raw_points(model: Model) -> tuple[Any, list[Trial]]:
    """The graph for one cloud of any size in its own frame, and its trials."""
    from point2vec.model.onnx_ops import OPSET, with_preprocessing  # needs the extra

    preprocessing = model.manifest.preprocessing
    has_only_xyz = set(preprocessing.channel_names) <= {SIZE}
    require(has_only_xyz, "--raw takes x, y and z alone, and this model has channels.")
    graph = _Graph(model).eval()
    categories = _categories(model, batch_size=1)
    trials = []
    for cloud in _raw_clouds(preprocessing.num_points, preprocessing.scale or 1):
        all_points, sample = sample_one(cloud, preprocessing, torch.device("cpu"))
        example = {"points": sample}
        if model.task == "segment":
            example["queries"] = all_points[None]
        example |= categories
        raw_inputs = {"points": torch.from_numpy(cloud)} | categories
        trials.append((raw_inputs, graph(**example)))
    dynamic_shapes: dict[str, Any] = dict.fromkeys(example)
    if "queries" in example:
        dynamic_shapes["queries"] = {1: torch.export.Dim("N")}
    proto = _trace(graph, example, dynamic_shapes, OPSET)
    return with_preprocessing(proto, preprocessing), trials


def _trace(graph: _Graph, example: Inputs, dynamic_shapes: Any, opset: int | None = None) -> Any:
    from point2vec.model.onnx_ops import TRANSLATIONS  # needs the extra

    output_names = [_OUTPUTS.get(graph.model.task, "logits")]
    if graph.model.unknown is not None:
        output_names.append("unknown")
    program = torch.onnx.export(
        graph,
        kwargs=example,
        input_names=list(example),
        output_names=output_names,
        dynamic_shapes=dynamic_shapes,
        opset_version=opset,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def _sampled_inputs(model: Model, batch_size: int) -> Inputs:
    preprocessing = model.manifest.preprocessing
    random = np.random.default_rng(batch_size)
    count = preprocessing.num_points
    attributes = {}
    for channel in preprocessing.channels:
        shape = count, channel.width
        attributes[channel.name] = random.normal(channel.centre, channel.spread, shape)
    spread = (preprocessing.scale or 1) / 4
    coordinates = random.normal(0, spread, (batch_size, count, 3))
    clouds = [Cloud(points, attributes=attributes) for points in coordinates]
    samples = torch.from_numpy(model.preprocess(clouds))
    return {"points": samples} | _categories(model, batch_size)


def _raw_clouds(num_points: int, size: float) -> Iterator[np.ndarray]:
    """A short cloud and a long one, both far from the origin and with a stray point."""
    random = np.random.default_rng(0)
    for count in (num_points * 3 // 4, 3 * num_points):
        cube = random.uniform(-1, 1, (count, 3))
        cloud = cube * [0.5, 0.2, 0.3]
        cloud[0] = 3, 2, 1
        yield (cloud + 1000) * size


def _categories(model: Model, batch_size: int) -> Inputs:
    count = len(model.class_names)
    if model.task == "segment" and count > 1:
        return {"categories": torch.arange(batch_size) % count}
    return {}
