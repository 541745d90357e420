"""torch's switches for attention kernels are the same on every device, so a CPU can read them."""

import pytest
import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from point2vec.nn.transformer import Transformer


def switches():
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled()


def switches_during_attention():
    transformer, seen = Transformer(8, 1, 2), []
    transformer.blocks[0].attn.register_forward_hook(lambda *_: seen.append(switches()))
    transformer(*torch.randn(2, 1, 4, 8))
    return seen[0]


def test_cudnn_is_off_during_attention_only():
    assert switches_during_attention() == (False, True)
    assert switches() == (True, True)


def test_the_users_own_choice_stays():
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        assert switches_during_attention() == (True, False)


@pytest.mark.slow
def test_the_compiler_traces_attention_with_cudnn_off():
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.nn.functional.scaled_dot_product_attention:
                seen.append(switches())
            return function(*arguments, **keywords or {})

    graphs, inputs = [], torch.randn(2, 1, 4, 8).unbind()
    torch.compiler.reset()
    keep = lambda graph, examples: graphs.append((graph, examples)) or graph  # noqa: E731
    torch.compile(Transformer(8, 1, 2), fullgraph=True, backend=keep)(*inputs)
    ((graph, examples),) = graphs
    with Watcher():
        graph(*examples)
    assert seen == [(False, True)]
