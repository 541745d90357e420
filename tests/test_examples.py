"""The files in examples/ run, and use public names only."""

import ast
import runpy
import sys

import numpy as np
import pytest
import torch

import point2vec
from examples.point_jepa import PointJepa, draw_span, walk
from tests.support.runs import REPOSITORY
from tests.support.scripts import tiny_task

EXAMPLES = REPOSITORY / "examples"


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_only_public_names_are_used(path):
    public = {"point2vec": point2vec.__all__}
    public |= {
        f"point2vec.{name}": getattr(point2vec, name).__all__ for name in ("plugins", "callbacks")
    }
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("point2vec"):
            assert {alias.name for alias in node.names} <= set(public[node.module])
        elif isinstance(node, ast.Attribute):
            assert node.attr in ("__init__", "__post_init__") or not node.attr.startswith("_")
            assert ast.unparse(node.value) != "point2vec" or node.attr in point2vec.__all__


@pytest.mark.slow
def test_pretraining_on_a_dataset_of_ones_own(workdir):
    names = runpy.run_path(EXAMPLES / "pretrain_own_dataset.py", run_name="__main__")
    assert names["task"].teacher_updates == 40
    (checkpoint,) = workdir.rglob("*.ckpt")
    saved, exported = (point2vec.load(file) for file in (checkpoint, "boxes.safetensors"))
    assert np.array_equal(saved.embed(np.eye(3)), exported.embed(np.eye(3)))


@pytest.mark.slow
def test_fine_tuning_with_lora(workdir, monkeypatch, pretrained):
    monkeypatch.setattr(sys, "argv", ["example", str(pretrained), "generated:6"])
    names = runpy.run_path(EXAMPLES / "finetune_lora.py", run_name="__main__")
    assert names["trainer"].callback_metrics["test_acc"] > 2 / 12
    tuned, start = (point2vec.load(file).encoder for file in ("classifier.safetensors", pretrained))
    assert tuned.position.fc1.weight.equal(start.position.fc1.weight)
    assert not tuned.blocks[0].attn.qkv.weight.equal(start.blocks[0].attn.qkv.weight)


def test_point_jepa_walks_to_the_nearest_new_centre():
    along_x = torch.tensor([[3.0, 0, 7, 1, 4], [0, 1, 2, 3, -9]])
    centres = along_x[:, :, None] * torch.tensor([1.0, 0, 0])
    assert walk(centres).tolist() == [[1, 3, 0, 4, 2], [4, 0, 1, 2, 3]]


def test_point_jepas_spans_cover_their_fraction():
    spans = [draw_span(100, (0.15, 0.2)) for _ in range(200)]
    assert {len(span) for span in spans} == set(range(15, 20))
    assert max(span.stop for span in spans) <= 100


def test_point_jepas_context_is_a_run_of_the_patches_that_are_no_targets():
    objective = tiny_task("Pretrain", objective=PointJepa).objective
    for _ in range(20):
        runs, seen = objective.draw_runs(64, torch.device("cpu"))
        others = sorted(set(range(64)) - set(torch.cat(runs).tolist()))
        first = others.index(seen[0])
        assert seen.tolist() == others[first : first + len(seen)]
