import pytest
import torch
from torch.testing import assert_close

from point2vec.train.muon import Muon
from point2vec.train.optimizer import Optimization, OptimizerConfig
from point2vec.train.schedule import Plan
from tests.support.tasks import task_and_batch


def test_it_steps_as_torchs_muon_and_adamw_do():
    start = [torch.randn(shape) for shape in [(32, 16), (32, 16), (16, 48), (16, 3), (16,)]]
    ours, theirs = ([torch.nn.Parameter(x.clone()) for x in start] for _ in range(2))
    optimizers = [
        Muon([{"params": ours}], lr=0.01, weight_decay=0.1),
        torch.optim.Muon(theirs[:3], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[3:], 0.01, weight_decay=0.1),
    ]
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            other.grad = (gradient := torch.randn_like(one)).clone()
            one.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.03 * (other - first).norm()  # theirs is in bfloat16
    assert_close(ours[3:], theirs[3:])


@pytest.mark.parametrize(("name", "head_uses_adam"), [("muon", False), ("muon_in_encoder", True)])
def test_the_name_decides_who_steps_the_heads(name, head_uses_adam):
    encoder, head = task_and_batch("pretrain")[0].encoder, torch.nn.Linear(16, 16)
    plan = Plan(batches_per_epoch=10, steps_per_epoch=10, total_steps=1000)
    optimization = Optimization(OptimizerConfig(name=name, warmup_epochs=0))
    optimizer = optimization.configure(encoder, [head.weight], plan, fused=False)["optimizer"]
    weights = head.weight, encoder.blocks[0].attn.qkv.weight
    before = [weight.detach().clone() for weight in weights]
    for group in optimizer.param_groups:
        group["weight_decay"] = 0.0
    for weight in weights:
        weight.grad = torch.rand_like(weight) + 1
    optimizer.step()
    steps = [(old - new).detach() for old, new in zip(before, weights, strict=True)]
    # Adam's first step is the same for every element.
    assert [step.std() < 0.01 * step.mean() for step in steps] == [head_uses_adam, False]


def test_a_scheduler_may_cycle_its_momentum():
    optimizer = Muon([{"params": [torch.nn.Parameter(torch.ones(16, 16))]}], 0.01, 0.0)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10, max_momentum=0.9)
    weight = optimizer.param_groups[0]["params"][0]
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert_close(optimizer.state[weight]["momentum"], 0.1 * weight.grad)
