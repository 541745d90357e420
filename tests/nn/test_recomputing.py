import copy
import weakref

import pytest
import torch
import torch.nn.functional as F

from point2vec.nn import recomputing
from point2vec.nn.transformer import Mlp


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(recomputing, "_FEWEST_VALUES", 0)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_the_gradients_are_those_of_the_plain_form(dropout):
    mlp, x = Mlp(8, 32, 8, dropout), torch.randn(3, 5, 8)
    plain = copy.deepcopy(mlp)
    torch.manual_seed(1)
    mlp(x).square().sum().backward()
    torch.manual_seed(1)
    plain.fc2(plain.dropout(F.gelu(plain.fc1(x)))).square().sum().backward()
    for ours, theirs in zip(mlp.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_the_values_in_between_are_not_kept():
    storages = []

    def cheap(x):
        between = F.gelu(x)
        storages.append(weakref.ref(between.untyped_storage()))
        return between

    x = torch.randn(5, 8, requires_grad=True)
    output = recomputing.without_keeping(cheap, x, torch.nn.Linear(8, 2))
    assert storages[0]() is None
    output.sum().backward()
    assert len(storages) == 2


def test_a_layer_may_change_its_input_in_place():
    x = torch.randn(5, 8, requires_grad=True)
    ours = recomputing.without_keeping(F.gelu, x, lambda between: between.mul_(3).square())
    plain = (3 * F.gelu(x)).square()
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (ours, plain)))
