"""A model as an ONNX graph, for other runtimes."""

import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from point2vec.atomic import replacing
from point2vec.checkpoints.manifest import MANIFEST_KEY
from point2vec.cloud import Cloud
from point2vec.errors import UserError, import_extra
from point2vec.inference.model import Model
from point2vec.transforms import farthest_first

TOLERANCE = 1e-4


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, points: Tensor, categories: Tensor | None = None) -> Tensor:
        return self.model(farthest_first(points), categories)


def export_onnx(model: Model, path: Path) -> float:
    """Write the graph, and return how far onnxruntime is from PyTorch on fresh clouds."""
    model.manifest.require_objects("An ONNX graph")
    for module in ("onnx", "onnxscript"):
        import_extra(module, "onnx", "Exporting to ONNX")
    runtime = import_extra("onnxruntime", "onnx", "Exporting to ONNX")
    from point2vec.inference.onnx_ops import TRANSLATIONS  # needs the extra

    graph, example = _Graph(model).eval(), _inputs(model, batch=2)
    for name in ("torch.onnx", "onnxscript"):  # notes on torchvision and on constant folding
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", FutureWarning)  # the exporter's own use of torch
        warnings.filterwarnings("ignore", ".*axis name.*will not be used")  # both inputs share it
        batch = torch.export.Dim("batch")
        program = torch.onnx.export(
            graph,
            tuple(example.values()),
            input_names=list(example),
            output_names=["embedding" if model.head is None else "logits"],
            dynamic_shapes=[{0: batch}] * len(example),
            custom_translation_table=TRANSLATIONS,
            verbose=False,
        )
        assert program is not None
        fresh = _inputs(model, batch=3)
        expected = graph(*fresh.values()).numpy()
    program.model.metadata_props[MANIFEST_KEY] = model.manifest.to_json()
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this computer's paths
    session = runtime.InferenceSession(proto.SerializeToString())
    found = session.run(None, {name: value.numpy() for name, value in fresh.items()})[0]
    difference = float(abs(found - expected).max())
    if not difference <= TOLERANCE * max(1.0, abs(expected).max()):
        raise UserError(f"{path}: not written, as onnxruntime is {difference:.2g} off PyTorch.")
    with replacing(path) as draft:
        draft.write_bytes(proto.SerializeToString())
    return difference


def _inputs(model: Model, batch: int) -> dict[str, Tensor]:
    count = model.manifest.preprocessing.num_points
    clouds = torch.randn(batch, count, 3, generator=torch.Generator().manual_seed(batch))
    clouds *= (model.manifest.preprocessing.scale or 1) / 4
    channels, random = model.manifest.preprocessing.channels, np.random.default_rng(batch)
    attributes = {
        one.name: random.normal(one.centre, one.spread, (count, one.width)) for one in channels
    }
    prepared = model.preprocess(
        [Cloud(cloud.double().numpy(), attributes=attributes) for cloud in clouds]
    )
    inputs = {"points": torch.from_numpy(prepared)}
    if model.task == "segment" and len(model.class_names) > 1:
        inputs["categories"] = torch.arange(batch) % len(model.class_names)
    return inputs
