"""Every shipped config, and whatever else changes a step, trains without waiting for the GPU."""

import pytest
import torch

from point2vec.plugins import View
from tests.standin.device import activity
from tests.standin.running import ordinary_step
from tests.support.scripts import tiny_task
from tests.support.tasks import RECIPES, with_data

pytestmark = pytest.mark.filterwarnings("ignore::point2vec.Point2VecWarning")  # missing channels
_RECIPES = {name: recipe for name, recipe in RECIPES.items() if name != "wandb.yaml"}  # a logger
_SHIPPED = [name for name in _RECIPES if name.endswith(".yaml")]
# These objectives are validated nowhere else. on_commands.py validates the other kinds of model.
_OWN_VALIDATION = {"byol.yaml", "data2vec.yaml", "dino.yaml", "point_mae.yaml"}
_OWN_VALIDATION |= {"pretrain_small.yaml", "pretrain_robust.yaml"}
_ONLY_STEPS = "--trainer.limit_val_batches=0", "--trainer.enable_checkpointing=false"


@pytest.fixture(autouse=True)
def _small_sample_of_scenes(monkeypatch, small_scans):
    monkeypatch.setattr("point2vec.scenes.callbacks._POINTS_A_CROP", 500)
    monkeypatch.setattr("point2vec.scenes.callbacks._CROPS", 1)
    monkeypatch.setattr("point2vec.scenes.callbacks.SAMPLE", 500)
    monkeypatch.setattr("point2vec.scenes.task.SAMPLE", 500)


@pytest.mark.parametrize("name", _RECIPES)
def test_on_one_gpu_and_deterministically(name, own_files, tmp_path):
    recipe = with_data(_RECIPES[name], own_files)
    step = ordinary_step(1, tmp_path, *recipe, *_ONLY_STEPS, "--trainer.deterministic=true")
    assert step.launches["knn"]
    assert not step.waits


@pytest.mark.parametrize("name", _SHIPPED)
def test_as_one_of_four_ranks(name, own_files, tmp_path):
    recipe = with_data(_RECIPES[name], own_files)
    if name == "segment.yaml":
        recipe += ("--data.global_batch_size=4",)  # or its epoch would end within these steps
    if name in _OWN_VALIDATION:
        recipe += ("--trainer.enable_checkpointing=false",)
    else:
        recipe += _ONLY_STEPS
    step = ordinary_step(4, tmp_path, *recipe)
    assert step.launches["nccl.all_reduce"]
    assert not step.waits


def test_a_further_block_launches_only_its_own_arithmetic(tmp_path):
    """It adds no cast of a weight, no draw, and no copy or division for DDP."""
    steps = []
    for depth in (2, 3):
        flags = f"--model.encoder.depth={depth}", "--model.objective.target.layers=[1]"
        steps.append(ordinary_step(4, tmp_path / str(depth), "pretrain", *_ONLY_STEPS, *flags))
    added = steps[1].since(steps[0]).launches
    assert added["copy_"] == added["rand"] == added["div"] == 0
    assert added["_to_copy"] <= 8  # of activations and their gradients; each weight would add 3
    assert added["mul"] <= 4  # DropPath, in both passes
    assert steps[0].launches["nccl.broadcast"] == 0


def test_float16_waits_only_to_look_for_an_overflow(tmp_path):
    flags = "--trainer.precision=16-mixed", "--trainer.accumulate_grad_batches=2"
    flags += "--data.global_batch_size=16", "--data.data_dir=generated:6"
    step = ordinary_step(4, tmp_path, "pretrain", *_ONLY_STEPS, *flags)
    (line,) = step.waits.elements()
    assert "optimizer.py" in line


@pytest.mark.parametrize(
    "plugin",
    [
        {"objective": "examples.point_jepa.PointJepa"},
        {"encoder": "examples.dgcnn.Dgcnn"},
        {"encoder": "examples.point_m2ae.PointM2ae"},
    ],
    ids=["point_jepa", "dgcnn", "point_m2ae"],
)
def test_the_examples_never_wait(plugin):
    task = tiny_task("Pretrain", **plugin).cuda()
    points = torch.randn(4, 64, 3, device="cuda")
    before = activity.copy()
    with torch.autocast("cuda", torch.bfloat16):
        outcome = task([View(points, points)])
    outcome.loss.backward()
    assert not activity.since(before).waits
    assert all(weight.grad.is_cuda for weight in task.encoder.parameters())
