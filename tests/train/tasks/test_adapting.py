"""LoRA, and the decay of the rate from layer to layer."""

import numpy as np
import pytest
import torch

import point2vec
from tests.support.runs import Run, assert_same_weights, cli, fit, spy
from tests.support.scripts import labelled, loader, ragged, stock_trainer, tiny_task


def test_lora_trains_only_adapters_and_the_head_and_merges_on_export(workdir, pretrained):
    settings = {"pretrained_ckpt_path": pretrained, "lora": {"rank": 2, "alpha": 8}}
    task = tiny_task("Classify", {"model": {**settings, "optimizer.lr": 0.02}})
    original, clouds = point2vec.load(pretrained), ragged(3)
    assert np.array_equal(task.to_model().embed(clouds), original.embed(clouds))

    before = {name: weight.clone() for name, weight in task.encoder.state_dict().items()}
    stock_trainer().fit(task, loader(labelled(8)), loader(labelled(4)))
    moved = [k for k, weight in task.encoder.state_dict().items() if not weight.equal(before[k])]
    assert {key.rsplit(".", 1)[1] for key in moved} == {"lora_down", "lora_up"}
    assert len(moved) == 2 * 4 * 3  # four linear layers in each of three blocks

    task.to_model().save("merged.safetensors")
    merged = point2vec.load("merged.safetensors")
    assert merged.encoder.state_dict().keys() == original.encoder.state_dict().keys()
    points = torch.from_numpy(merged.preprocess(clouds))
    torch.testing.assert_close(merged(points), task.eval()(points), atol=1e-5, rtol=1e-5)
    assert np.abs(merged.embed(clouds) - original.embed(clouds)).max() > 0.01


@pytest.mark.slow
def test_a_lora_run_resumes_exactly_and_starts_another(workdir, pretrained):
    flags = "--model.pretrained_ckpt_path", pretrained, "--model.lora.rank", 2
    whole = fit("whole", "finetune", *flags)
    with pytest.raises(SystemExit):
        fit("stopped", "finetune", *flags, *spy("Signal", step=3))
    cli("fit", "--ckpt_path", Run.only("stopped").last)
    assert_same_weights(Run.resumed("stopped").weights, whole.weights)
    following = tiny_task("Classify", {"model.pretrained_ckpt_path": whole.last})
    assert_same_weights(
        following.encoder.state_dict(), point2vec.load(whole.last).encoder.state_dict()
    )


def test_each_layer_learns_at_a_share_of_the_rate_above_it():
    task = tiny_task("Classify", {"model.optimizer": {"lr": 0.8, "layer_decay": 0.5}})
    (trainer := stock_trainer(max_steps=1)).fit(task, loader(labelled(4)))
    peaks = {p: g["initial_lr"] for g in trainer.optimizers[0].param_groups for p in g["params"]}
    expected = {"head": 0.8, "encoder.transformer.norm": 0.8}
    expected |= {f"encoder.transformer.blocks.{i}": 0.1 * 2**i for i in range(3)}
    expected |= {"encoder.pointnet": 0.05, "encoder.position": 0.05}
    for name, rate in expected.items():
        assert {peaks[weight] for weight in task.get_submodule(name).parameters()} == {rate}, name


def test_an_adapter_on_the_segmenters_widest_layer_takes_effect():
    task, batch = tiny_task("Segment").eval(), torch.randn(2, 64, 3)
    expected = task(batch, torch.zeros(2, dtype=torch.int64))
    with task.head.merge.register_forward_hook(lambda _, inputs, output: output):
        torch.testing.assert_close(task(batch, torch.zeros(2, dtype=torch.int64)), expected)
    with task.head.merge.register_forward_hook(lambda _, inputs, output: output + 1):
        assert not torch.allclose(task(batch, torch.zeros(2, dtype=torch.int64)), expected)
