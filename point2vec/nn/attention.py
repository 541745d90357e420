"""Multi-head attention, and the choice of the kernel that computes it."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from point2vec.nn.linear import Linear, linear
from point2vec.nn.stock import is_unchanged

_ALL_BUT_CUDNN = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
]


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = Linear(dim, 3 * dim)
        self.proj = Linear(dim, dim)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        """Queries (B, T, dim) attend to `context` (B, S, dim), by default to each other."""
        parts = self.qkv(x).chunk(3, dim=-1) if context is None else self._cross(x, context)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout)
        return self.proj(mixed.transpose(1, 2).flatten(2))

    def _cross(self, x: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        """The queries of `x`, and the keys and values of `context`."""
        if not is_unchanged(self.qkv, Linear):
            return self.qkv(x).chunk(3, dim=-1)[0], *self.qkv(context).chunk(3, dim=-1)[1:]
        sizes = [x.shape[-1], 2 * x.shape[-1]]
        weights, biases = (operand.split(sizes) for operand in self.qkv.operands())
        keys_and_values = linear(context, weights[1], biases[1]).chunk(2, dim=-1)
        return linear(x, weights[0], biases[0]), *keys_and_values


def chosen_kernels() -> AbstractContextManager[object]:
    """Keep attention off cuDNN, unless the user has already narrowed the choice of kernels.

    torch prefers cuDNN on Hopper and Blackwell. It builds a plan for each new shape, and torch's
    source notes a fault before cuDNN 9.15.1 with lengths that are not multiples of 128, like ours.
    """
    return sdpa_kernel(_ALL_BUT_CUDNN) if _all_kernels_are_allowed() else nullcontext()


def _all_kernels_are_allowed() -> bool:
    cuda = torch.backends.cuda
    return (
        cuda.cudnn_sdp_enabled()
        and cuda.flash_sdp_enabled()
        and cuda.mem_efficient_sdp_enabled()
        and cuda.math_sdp_enabled()
    )


# What `torch.compiler.assume_constant_result` does, without its seconds of importing the compiler.
vars(_all_kernels_are_allowed)["_dynamo_marked_constant"] = True
