"""What a user attaches to a layer takes effect, although the fast forms only read weights."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize
from torch.testing import assert_close

from point2vec.nn.encoder import PointNet
from point2vec.nn.fast.pointnet import can_fold
from point2vec.nn.transformer import Attention
from point2vec.ops import take

LAYERS = ["linear1", "norm1", "linear2", "linear3", "norm2", "linear4"]
INDEX = torch.tensor([[4, 0], [1, 2]])


class Squaring(nn.Module):
    """Wraps a layer as peft does, and still shows its weights."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x).square()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def hook(owner, name):
    getattr(owner, name).register_forward_hook(lambda _, __, output: output.square())


def pre_hook(owner, name):
    getattr(owner, name).register_forward_pre_hook(lambda _, inputs: inputs[0].square())


def wrap(owner, name):
    setattr(owner, name, Squaring(getattr(owner, name)))


def replace_forward(owner, name):
    layer = getattr(owner, name)
    layer.forward = lambda x: type(layer).forward(layer, x).square()


def subclass(owner, name):
    layer = getattr(owner, name)
    base = type(layer)
    layer.__class__ = type("Own", (base,), {"forward": lambda s, x: base.forward(s, x).square()})


every_change = pytest.mark.parametrize("change", [hook, pre_hook, wrap, replace_forward, subclass])


@pytest.fixture
def net():
    return PointNet((8, 12, 20), 6)


@pytest.fixture
def offsets():
    return torch.randn(2, 5, 7, 3)


@every_change
@pytest.mark.parametrize("name", LAYERS)
def test_a_change_to_a_layer_of_the_pointnet_takes_effect(net, offsets, name, change):
    before = net(offsets)
    change(net, name)
    expected = net.plain(offsets)
    assert (expected - before).abs().max() > 0.01
    assert_close(net(offsets), expected)
    assert_close(net.tokens_at(offsets, INDEX), take(expected, INDEX))


@pytest.mark.parametrize("change", [hook, replace_forward, subclass])
def test_a_change_to_the_pointnet_itself_reaches_the_tokens_of_some_patches(net, offsets, change):
    expected = take(net(offsets).square(), INDEX)
    change(nn.ModuleDict({"net": net}), "net")
    assert_close(net.tokens_at(offsets, INDEX), expected)


def test_global_and_backward_hooks_are_called(net, offsets):
    called = []
    with register_module_forward_hook(lambda module, *_: called.append(module)):
        net.tokens_at(offsets, INDEX)
    assert called == [*net.children(), net]
    net.linear3.register_full_backward_hook(lambda *_: called.append("backward"))
    net(offsets).sum().backward()
    assert called[-1] == "backward"


def test_parametrizations_and_synchronised_norms_stay_fast(net, offsets):
    before, net = net(offsets), nn.SyncBatchNorm.convert_sync_batchnorm(net)
    for name in LAYERS:
        parametrize.register_parametrization(getattr(net, name), "weight", Doubled())
    assert can_fold(net)
    assert_close(net(offsets), net.plain(offsets), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(net(offsets), before)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("norm2", lambda: nn.BatchNorm1d(20, momentum=None)),  # as swa_utils.update_bn sets it
        ("norm2", lambda: nn.BatchNorm1d(20, affine=False)),
        ("norm1", lambda: nn.BatchNorm1d(8, track_running_stats=False)),
        ("norm1", lambda: nn.LayerNorm(8)),
        ("linear1", lambda: nn.Linear(3, 8)),
        ("linear4", lambda: nn.Linear(20, 6, bias=False)),
    ],
)
def test_a_layer_of_another_kind_is_run_as_it_is(net, offsets, name, layer):
    setattr(net, name, layer())
    plain = copy.deepcopy(net)
    assert_close(net(offsets), plain.plain(offsets))
    assert_close(net.state_dict(), plain.state_dict())


@every_change
def test_a_change_to_qkv_reaches_cross_attention(change):
    attention, x = Attention(12, 2, 0.0), torch.randn(2, 5, 12)
    before = attention(x[:, :2], x)
    change(attention, "qkv")
    assert_close(attention(x[:, :2], x), attention(x)[:, :2])
    assert not torch.allclose(attention(x[:, :2], x), before)
