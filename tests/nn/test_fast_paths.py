import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from point2vec.nn import transformer
from point2vec.nn.encoder import Encoder, PointNet, TransformerEncoder, TransformerEncoderConfig
from point2vec.nn.fast import cpu, layers, pointnet
from point2vec.ops import numba_jit, take


def gradients(module, output):
    (output * torch.linspace(-1, 2, output.numel()).view(output.shape)).sum().backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def pointnet_pair(training=True):
    """Two equal PointNets in float64, and patches with tied maxima."""
    net = PointNet((8, 12, 20), 6).double().train(training)
    for norm in (net.norm1, net.norm2):
        norm.weight.data.normal_()  # negative scales too
        norm.running_mean.normal_()
    offsets = torch.randn(3, 5, 7, 3).double() + 1
    offsets[:, :, 1] = offsets[:, :, 0]
    return net, copy.deepcopy(net), offsets


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("path", ["one chunk", "many chunks", "threads", "as on a GPU"])
def test_the_pointnet_equals_its_plain_form(training, path, monkeypatch):
    if path == "many chunks":
        monkeypatch.setattr(cpu, "_CHUNK_VALUES", 500)
    if path == "threads":
        monkeypatch.setattr(numba_jit, "DISTANCES_WORTH_A_PART", 1)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    if path == "as on a GPU":
        monkeypatch.setattr(pointnet, "is_eager_cpu", lambda _: False)
    fast, plain, offsets = pointnet_pair(training)
    fast.plain = None  # must not be what runs
    result, expected = fast(offsets), plain.plain(offsets)
    assert_close(result, expected)
    assert_close(gradients(fast, result), gradients(plain, expected))
    assert_close(fast.state_dict(), plain.state_dict())
    with torch.no_grad():
        assert_close(fast(offsets), expected)


def test_the_pointnet_passes_a_gradient_to_its_points():
    fast, plain, offsets = pointnet_pair()
    offsets.requires_grad_()
    outputs = fast(offsets), plain.plain(offsets)
    assert_close(*[torch.autograd.grad(output.square().sum(), offsets) for output in outputs])


@pytest.mark.parametrize("mode", ["autocast", "backward under autocast", "half weights"])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_folded_moments_do_not_overflow_in_float16(mode, on_cpu, monkeypatch):
    monkeypatch.setattr(pointnet, "is_eager_cpu", lambda _: on_cpu)
    net = PointNet((8, 12, 20), 6)
    offsets = 8 * torch.randn(2, 32, 64, 3)  # the squares of 4,096 rows sum to more than 65,504
    net.norm1.weight.data.fill_(16)  # and so do those of the hidden layer
    plain = copy.deepcopy(net)
    expected = plain.plain(offsets)
    if mode == "half weights":
        net, offsets = net.half(), offsets.half()
    with torch.autocast("cpu", torch.float16, enabled=mode != "half weights"):
        result = net(offsets)
        if mode == "backward under autocast":
            result.mean().backward()
    if mode != "backward under autocast":
        result.mean().backward()
    assert_close(result, expected, check_dtype=False, rtol=0.02, atol=0.02)
    assert_close(net.state_dict(), plain.state_dict(), check_dtype=False, rtol=0.01, atol=0.01)
    assert all(weight.grad.isfinite().all() for weight in net.parameters())


@pytest.mark.parametrize("rate", [0.4, 0.9999])  # the second drops every sample
@pytest.mark.parametrize("context", [None, torch.linspace(-1, 1, 8 * 3 * 12).view(8, 3, 12).sin()])
def test_skipping_dropped_samples_equals_zeroing_them(rate, context, monkeypatch):
    fast, x = transformer.Block(12, 2, 2.0, 0.0, 0.0, rate), torch.randn(8, 5, 12)
    plain = copy.deepcopy(fast)
    torch.manual_seed(1)
    result, _ = fast(x, context)
    monkeypatch.setattr(layers, "is_eager_cpu", lambda _: False)
    torch.manual_seed(1)
    expected, _ = plain(x, context)
    assert_close(result, expected)
    result_gradients = gradients(fast, result)
    assert None not in result_gradients.values()  # DDP waits for every one
    assert_close(result_gradients, gradients(plain, expected))


@pytest.mark.parametrize("detached", [None, torch.tensor([[1], [3]])])
def test_some_tokens_and_their_gradients_equal_those_among_all(detached):
    config = TransformerEncoderConfig(num_patches=5, patch_size=7, dim=6, depth=1)
    fast, index = TransformerEncoder(config).double(), torch.tensor([[4, 0], [1, 2]])
    plain, patches = copy.deepcopy(fast), fast.group(torch.randn(2, 30, 3).double())
    result = fast.tokens_at(patches, index, detached)
    expected = Encoder.tokens_at(plain, patches, index, detached)
    assert_close(result, expected)
    assert_close(gradients(fast, result), gradients(plain, expected))


def test_winners_are_found_only_for_a_backward_pass(monkeypatch):
    monkeypatch.setattr(F, "max_pool2d", None)
    net, _, offsets = pointnet_pair()
    with torch.no_grad():
        net(offsets)
    net.requires_grad_(False)(offsets)


@pytest.mark.parametrize(("inputs", "outputs"), [(96, 200), (200, 96)])
def test_the_onednn_layer_equals_the_plain_one(inputs, outputs, monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(layers, "USES_ONEDNN", True)
    x = torch.randn(4, inputs, 80, requires_grad=True)
    weight = torch.randn(outputs, 2 * inputs, requires_grad=True)
    bias = torch.randn(outputs, requires_grad=True)
    arguments = x.transpose(1, 2), weight[:, inputs:], bias  # neither is contiguous
    result, expected = layers.linear(*arguments), F.linear(*arguments)
    assert "OneDnn" in result.grad_fn.name()
    grad = torch.randn_like(result)
    results = [(y, *torch.autograd.grad(y, (x, weight, bias), grad)) for y in (result, expected)]
    assert_close(*results, rtol=1e-4, atol=1e-3)


def test_the_last_block_can_compute_some_outputs_only():
    blocks = TransformerEncoder(TransformerEncoderConfig(dim=12, depth=2, heads=2)).transformer
    x, positions, wanted = torch.randn(2, 6, 12), torch.randn(2, 6, 12), torch.tensor([[5], [2]])
    expected = take(blocks(x, positions).final, wanted)
    assert_close(blocks(x, positions, wanted=wanted).final, expected)


def test_the_pointnet_is_the_same_through_onednn(monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(layers, "USES_ONEDNN", True)
    monkeypatch.setattr(layers, "_LEAST_WORK", 0)
    fast, plain, offsets = pointnet_pair()
    result, expected = fast.float()(offsets.float()), plain.plain(offsets)
    results = (result, gradients(fast, result)), (expected, gradients(plain, expected))
    assert_close(*results, check_dtype=False, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("capability", "processor", "wins"),
    [
        ("AVX512", "processor\t: 0\nvendor_id\t: AuthenticAMD", True),
        ("AVX512", "AMD64 Family 25 Model 97 Stepping 2, AuthenticAMD", True),
        ("AVX512", "processor\t: 0\nvendor_id\t: GenuineIntel", False),
        ("AVX2", "processor\t: 0\nvendor_id\t: AuthenticAMD", False),
    ],
)
def test_onednn_is_chosen_on_amd_processors_with_avx512(capability, processor, wins):
    assert layers.onednn_wins(capability, processor) == wins


@pytest.fixture
def recomputing(monkeypatch):
    monkeypatch.setattr(layers, "_FEWEST_VALUES", 0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_repeating_the_gelu_gives_the_plain_gradients(recomputing, dropout):
    mlp, x = transformer.Mlp(8, 32, 8, dropout), torch.randn(3, 5, 8)
    plain = copy.deepcopy(mlp)
    torch.manual_seed(1)
    mlp(x).square().sum().backward()
    torch.manual_seed(1)
    plain.fc2(plain.dropout(F.gelu(plain.fc1(x)))).square().sum().backward()
    for parameter, plain_parameter in zip(mlp.parameters(), plain.parameters(), strict=True):
        assert torch.equal(parameter.grad, plain_parameter.grad)


def test_the_gelus_output_is_not_kept(recomputing):
    storages, layer = [], torch.nn.Linear(8, 2)

    def watched(activation):
        storages.append(weakref.ref(activation.untyped_storage()))
        return layer(activation)

    output = layers.after_gelu(torch.randn(5, 8, requires_grad=True), watched)
    assert storages[0]() is None
    output.sum().backward()
    assert layer.weight.grad.any()


def test_a_layer_may_change_the_gelus_output_in_place(recomputing):
    x = torch.randn(5, 8, requires_grad=True)
    fast = layers.after_gelu(x, lambda activation: activation.mul_(3).square())
    plain = (3 * F.gelu(x)).square()
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (fast, plain)))


@pytest.mark.parametrize("count", [1, 511, 512, 16_385])
def test_any_number_of_rows_gives_the_same_values_from_few_shapes(count):
    left, right, lengths = torch.randn(count, 3), torch.randn(count, 1), []

    def product(a, b):
        lengths.append(len(a))
        return a * b

    assert layers.in_pieces(product, left, right).equal(left * right)
    assert set(lengths) <= {512, 16_384}
