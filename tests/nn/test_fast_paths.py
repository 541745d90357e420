import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from point2vec.nn import linear, pointnet
from point2vec.nn.encoder import Encoder, EncoderConfig
from point2vec.transforms import take
from tests.support.plain import plain_pointnet


def gradients(module, output):
    (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum().backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("chunk", [2**20, 500])
def test_the_pointnet_equals_its_plain_form(training, chunk, monkeypatch):
    monkeypatch.setattr(pointnet, "_CHUNK_VALUES", chunk)
    fast = pointnet.PointNet((8, 12, 20), 6).double().train(training)
    for norm in (fast.norm1, fast.norm2):
        norm.weight.data.normal_()  # negative scales too
        norm.running_mean.normal_()
    plain, offsets = copy.deepcopy(fast), torch.randn(3, 5, 7, 3).double() + 1
    offsets[:, :, 1] = offsets[:, :, 0]  # tied maxima
    found, expected = fast(offsets), plain_pointnet(plain, offsets)
    assert_close(found, expected)
    assert_close(gradients(fast, found), gradients(plain, expected))
    assert_close(fast.state_dict(), plain.state_dict())


def test_some_tokens_equal_those_among_all():
    pending = pointnet.PointNet((8, 12, 20), 6).begin(torch.randn(2, 5, 7, 3))
    index = torch.tensor([[4, 0], [1, 2]])
    assert_close(pending.tokens(index), take(pending.tokens(), index))


@pytest.mark.parametrize(("inputs", "outputs"), [(96, 200), (200, 96)])
def test_the_onednn_layer_equals_the_plain_one(inputs, outputs, monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(linear, "_AVAILABLE", True)
    x = torch.randn(4, inputs, 80, requires_grad=True)
    weight = torch.randn(outputs, 2 * inputs, requires_grad=True)
    bias = torch.randn(outputs, requires_grad=True)
    arguments = x.transpose(1, 2), weight[:, inputs:], bias  # neither is contiguous
    found, expected = linear.linear(*arguments), F.linear(*arguments)
    assert "OneDnn" in found.grad_fn.name()
    grad = torch.randn_like(found)
    results = [(y, *torch.autograd.grad(y, (x, weight, bias), grad)) for y in (found, expected)]
    assert_close(*results, rtol=1e-4, atol=1e-3)


def test_the_last_block_can_compute_some_outputs_only():
    transformer = Encoder(EncoderConfig(dim=12, depth=2, heads=2)).transformer
    x, positions, wanted = torch.randn(2, 6, 12), torch.randn(2, 6, 12), torch.tensor([[5], [2]])
    expected = take(transformer(x, positions).final, wanted)
    assert_close(transformer(x, positions, wanted=wanted).final, expected)
