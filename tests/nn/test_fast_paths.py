import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from point2vec.nn import linear, pointnet, transformer
from point2vec.nn.maximum import max_of_linear
from point2vec.nn.transformer_encoder import TransformerEncoder, TransformerEncoderConfig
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


@pytest.mark.parametrize(("points", "channels"), [(1, 5), (9, 2), (3, 40)])
def test_the_sparse_gradient_of_a_maximum_equals_the_dense_one(points, channels):
    x = torch.randn(4, points, 6, requires_grad=True)
    weight = torch.randn(channels, 6, requires_grad=True)
    found, expected = max_of_linear(x, weight), (x @ weight.T).amax(1)
    assert "MaxOfLinear" in found.grad_fn.name()
    grad = torch.randn_like(found)
    assert_close(*[(y, *torch.autograd.grad(y, (x, weight), grad)) for y in (found, expected)])


@pytest.mark.parametrize("rate", [0.4, 0.9999])  # the second drops every sample
@pytest.mark.parametrize("context", [None, torch.linspace(-1, 1, 8 * 3 * 12).view(8, 3, 12).sin()])
def test_skipping_dropped_samples_equals_zeroing_them(rate, context, monkeypatch):
    fast, x = transformer.Block(12, 2, 2.0, 0.0, 0.0, rate), torch.randn(8, 5, 12)
    plain = copy.deepcopy(fast)
    torch.manual_seed(1)
    found, _ = fast(x, context)
    monkeypatch.setattr(transformer, "is_eager_cpu", lambda _: False)
    torch.manual_seed(1)
    expected, _ = plain(x, context)
    assert_close(found, expected)
    found_gradients = gradients(fast, found)
    assert None not in found_gradients.values()  # DDP waits for every one
    assert_close(found_gradients, gradients(plain, expected))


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
    blocks = TransformerEncoder(TransformerEncoderConfig(dim=12, depth=2, heads=2)).transformer
    x, positions, wanted = torch.randn(2, 6, 12), torch.randn(2, 6, 12), torch.tensor([[5], [2]])
    expected = take(blocks(x, positions).final, wanted)
    assert_close(blocks(x, positions, wanted=wanted).final, expected)
