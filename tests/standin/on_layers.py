"""The forms that only a GPU takes give what the plain ones do."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from point2vec.nn import transformer
from point2vec.nn.fast.launches import draw_drop_scales
from point2vec.nn.fast.pointnet import neighbour_maximum
from point2vec.train.trainer import in_float32
from tests.standin.device import GPU
from tests.standin.running import launched_on


def outputs_and_gradients(network, x, dtype):
    """The last block is left out of the loss, and attends to all tokens from some."""
    wanted = torch.zeros(len(x), 1, dtype=torch.int64, device="cuda")
    with torch.autocast("cuda", dtype):
        layers = network(x, x, wanted=wanted)
    layers.blocks[1].square().sum().backward()
    gradients = {}
    for name, weight in network.named_parameters():
        gradients[name] = None if weight.grad is None else weight.grad.cpu()
    return layers.final.detach().cpu(), gradients


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_the_weights_together_changes_no_bit(monkeypatch, dtype):
    network = transformer.Transformer(8, 3, 2)
    network.blocks[0].mlp.fc1.requires_grad_(False)
    twin = copy.deepcopy(network)
    x = torch.randn(3, 5, 8, device="cuda")
    together = outputs_and_gradients(network.cuda(), x, dtype)
    monkeypatch.setattr(transformer, "weights_cast_once", lambda *_: nullcontext())
    assert_close(together, outputs_and_gradients(twin.cuda(), x, dtype), rtol=0, atol=0)


def test_drop_scales_are_independent_and_keep_the_mean():
    rates = [0.1, 0.5, 0.5]
    scales = draw_drop_scales(rates, torch.empty(20_000, device="cuda"))
    for rate, scale in zip(rates, scales, strict=True):
        assert scale.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
        assert scale.mean().item() == pytest.approx(1, abs=0.03)
    assert (scales[1] * scales[2]).mean().item() == pytest.approx(1, abs=0.05)


def test_each_block_drops_samples_at_its_own_rate_and_only_in_training():
    network = transformer.Transformer(4, 3, 1, drop_path=0.6).cuda()
    x = torch.randn(4000, 1, 4, device="cuda")
    for is_training, rates in {True: [0, 0.3, 0.6], False: [0, 0, 0]}.items():
        mlps = network.train(is_training)(x, x).mlps
        dropped = [(mlp == 0).float().mean().item() for mlp in mlps]
        assert dropped == pytest.approx(rates, abs=0.03)


def test_the_deterministic_maximum_over_neighbours_is_the_plain_one():
    values = torch.randn(30, 4, device="cuda", requires_grad=True)
    neighbours = torch.randint(30, (30, 5), device="cuda")
    results = []
    for is_deterministic in (False, True):
        with launched_on(1):
            torch.use_deterministic_algorithms(is_deterministic)
            maxima = neighbour_maximum(values, neighbours)
            (gradient,) = torch.autograd.grad(maxima.square().sum(), values)
        results.append((maxima.detach().cpu(), gradient.cpu()))
    assert_close(*results)


def test_validation_pauses_tf32_unless_the_user_chose_it_for_one_backend():
    products = torch.backends.cuda.matmul
    with launched_on(1):
        torch.set_float32_matmul_precision("high")
        with in_float32(GPU):
            assert products.fp32_precision == "ieee"
        assert products.fp32_precision == "tf32"
    with launched_on(1):
        products.fp32_precision = "tf32"
        with in_float32(GPU):
            assert products.fp32_precision == "tf32"
