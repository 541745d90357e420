"""A graph from raw points agrees with `Model`."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import point2vec
from tests.support import folders
from tests.support.runs import cli

FORMAT_1 = Path(__file__).parents[1] / "promises" / "format_1"
pytestmark = pytest.mark.slow


def clouds():
    """Shorter than the sample and longer than any is kept, far away and in millimetres."""
    for seed, count in enumerate([20, 50, 700, 40_000]):
        cloud = np.r_[folders.cloud(seed, seed, count), [[9, 9, 9], [9, 9, 9.001]]].astype(float)
        yield 1000 * cloud + 5e6
    chair, random = folders.cloud(1, 0, 700).astype(float), np.random.default_rng(0)
    yield np.r_[chair, np.linspace(2, 4, 10)[:, None] * [0, 1, 0]]
    yield np.r_[chair, chair[:60] * [1, 1, 0] - [0, 0, 9999]]
    yield np.r_[chair, random.uniform(-1, 1, (40, 3))]
    yield np.r_[chair[:60] + np.array([4e5, 5e6, 90]), np.zeros((200, 3))]


@pytest.mark.parametrize(("up_axis", "drops"), [("z", False), ("any", True)])
def test_a_classifier(workdir, capfd, up_axis, drops):
    path = FORMAT_1 / "classify.safetensors"
    cli(
        "export",
        path,
        "--raw",
        "--up_axis",
        up_axis,
        *["--no-drop_strays"] * (not drops),
        "-o",
        "m.onnx",
    )
    model = point2vec.load(path, up_axis=up_axis, drop_strays=drops)
    session = onnxruntime.InferenceSession("m.onnx")
    for cloud in clouds():
        (logits,) = session.run(None, {"points": cloud})
        np.testing.assert_allclose(logits, model.logits(cloud), atol=1e-4)
    assert "onnxruntime" not in capfd.readouterr().err  # its warnings


def test_a_segmenter_labels_every_point(workdir):
    path = FORMAT_1 / "segment.safetensors"
    cli("export", path, "--raw", "--drop_strays", "-o", "m.onnx")
    model, session = point2vec.load(path, drop_strays=True), onnxruntime.InferenceSession("m.onnx")
    category, parts = model.class_names.index("chair"), model.manifest.parts
    own = np.array(parts[category])
    columns = np.searchsorted(np.unique(np.concatenate(parts)), own)
    for cloud in clouds():
        (logits,) = session.run(None, {"points": cloud, "categories": np.array([category])})
        found = own[logits[0][:, columns].argmax(1)]
        assert np.mean(found == model.segment(cloud, category)) > 0.999
