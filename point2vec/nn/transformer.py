"""A pre-norm transformer whose layer outputs are return values, and the layers that heads share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.fast.launches import draw_drop_scales, is_eager_gpu
from point2vec.nn.fast.layers import (
    Linear,
    after_gelu,
    attention_kernels,
    cross_qkv,
    only_kept,
    weights_cast_once,
)
from point2vec.ops import take


def token(dim: int) -> nn.Parameter:
    """A learned token, such as the one that stands for a hidden patch."""
    values = torch.empty(dim)
    nn.init.trunc_normal_(values, std=0.02, a=-0.02, b=0.02)
    return nn.Parameter(values)


def dense(inputs: int, outputs: int) -> tuple[nn.Module, ...]:
    """The layers of one hidden layer of a head: linear, BatchNorm and ReLU."""
    linear = Linear(inputs, outputs, bias=False)
    norm = nn.BatchNorm1d(outputs)
    return linear, norm, nn.ReLU(inplace=True)


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, hidden)
        self.fc2 = Linear(hidden, outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        """fc2(dropout(gelu(fc1(x))))."""
        hidden = self.fc1(x)
        return after_gelu(hidden, self._project)

    def _project(self, hidden: Tensor) -> Tensor:
        return self.fc2(self.dropout(hidden))


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.qkv = Linear(dim, 3 * dim)
        self.proj = Linear(dim, dim)

    def forward(
        self, x: Tensor, context: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """Queries (B, T, dim) attend to `context` (B, S, dim), by default to each other.

        `bias` (B, heads, T, S) is added to the logits.
        """
        if context is None:
            qkv = self.qkv(x)
            q, k, v = qkv.chunk(3, dim=-1)
        else:
            q, k, v = cross_qkv(self.qkv, x, context)
        q = self._split_heads(q)
        k = self._split_heads(k)
        v = self._split_heads(v)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout_p=dropout)
        mixed = mixed.transpose(1, 2).flatten(2)  # (B, T, dim)
        return self.proj(mixed)

    def _split_heads(self, x: Tensor) -> Tensor:
        """(B, T, dim) -> (B, heads, T, dim / heads)."""
        x = x.unflatten(-1, (self.heads, -1))
        return x.transpose(1, 2)


class DropPath(nn.Module):
    """In training, a residual branch gives zero for a random fraction of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    @property
    def is_active(self) -> bool:
        return self.training and self.rate > 0

    def forward(
        self,
        branch: Callable[..., Tensor],
        x: Tensor,
        *others: Tensor | None,
        scale: Tensor | None = None,
    ) -> Tensor:
        """`scale` (B, 1, 1) is each sample's factor, if the caller has drawn it already."""
        if not self.is_active:
            return branch(x, *others)
        if scale is not None:
            return branch(x, *others) * scale
        draws = torch.rand(len(x), device=x.device)
        kept = draws >= self.rate
        keep_rate = 1 - self.rate
        return only_kept(branch, kept, keep_rate, x, *others)


class Block(nn.Module):
    def __init__(
        self,
        dim: int,
        heads: int,
        mlp_ratio: float,
        dropout: float,
        attention_dropout: float,
        drop_path: float,
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.attn = Attention(dim, heads, attention_dropout)
        self.norm2 = nn.LayerNorm(dim)
        mlp_width = int(dim * mlp_ratio)
        self.mlp = Mlp(dim, mlp_width, dim, dropout)
        self.dropout = nn.Dropout(dropout)
        self.drop_path = DropPath(drop_path)

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        attention_scale: Tensor | None = None,
        mlp_scale: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the block's output and its MLP's. The scales are those of `DropPath`."""
        x = x + self.drop_path(self._attend, x, context, bias, scale=attention_scale)
        mlp = self.drop_path(self._mix, x, scale=mlp_scale)
        return x + mlp, mlp

    def _attend(self, x: Tensor, context: Tensor | None, bias: Tensor | None) -> Tensor:
        if context is not None:
            context = self.norm1(context)
        x = self.norm1(x)
        if bias is None:  # a user's attention, in place of ours, need not know of a bias
            return self.dropout(self.attn(x, context))
        attended = self.attn(x, context, bias)
        return self.dropout(attended)

    def _mix(self, x: Tensor) -> Tensor:
        mixed = self.mlp(self.norm2(x))
        return self.dropout(mixed)


class Layers(NamedTuple):
    """What `Encoder.transform` returns: the final features, and those of every block.

    An encoder that merges patches also says where its features lie, in the last two fields. One
    that leaves each token in its place need not, since `with_centres` fills them in.
    """

    final: Tensor  # (B, T, dim): the last block's output under the final norm
    blocks: list[Tensor]  # each block's output
    mlps: list[Tensor]  # each block's MLP output
    centres: Any = None  # (B, T, 3): where the final features lie
    block_centres: Sequence[Tensor] = ()  # the same for each block

    def with_centres(self, patch_centres: Tensor) -> "Layers":
        """These layers with all their centres, given those of the patches that went in."""
        centres = self.centres
        block_centres = self.block_centres
        if centres is None:
            centres = patch_centres
            if not block_centres:
                block_centres = [patch_centres] * len(self.blocks)
        return Layers(self.final, self.blocks, self.mlps, centres, block_centres)


class Transformer(nn.Module):
    def __init__(
        self,
        dim: int,
        depth: int,
        heads: int,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        drop_path: float = 0.0,
        position_every_block: bool = True,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList()
        last = max(depth - 1, 1)
        for index in range(depth):
            rate = drop_path * index / last  # rises linearly from 0
            block = Block(dim, heads, mlp_ratio, dropout, attention_dropout, rate)
            self.blocks.append(block)
        self.norm = nn.LayerNorm(dim)
        self.position_every_block = position_every_block

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        *,
        context: Tensor | None = None,
        wanted: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Layers:
        """Run tokens (B, T, dim), with positions of the same shape, through the blocks.

        With `context` (B, S, dim), the tokens attend to it and not to each other. Otherwise, with
        `wanted` (B, W), the last block computes the outputs at those indices only.
        `bias` is that of `Attention`.
        """
        # Under autocast, the blocks' gradients for the positions then add up in float32.
        dtype = torch.promote_types(x.dtype, positions.dtype)
        positions = positions.to(dtype)
        block_outputs = []
        mlp_outputs = []
        last = len(self.blocks) - 1
        drop_scales = self._drop_scales(x)
        biases = {} if bias is None else {"bias": bias}
        with attention_kernels(), weights_cast_once(self, x):
            for index, block in enumerate(self.blocks):
                if index == 0 or self.position_every_block:
                    x = x + positions
                if index == last and wanted is not None:
                    # Nothing reads the other tokens' outputs. So in this last block only the wanted
                    # tokens are queries, while all tokens are still keys and values.
                    context = x
                    x = take(x, wanted)
                scales = drop_scales.get(index, ())
                x, mlp_output = block(x, context, *scales, **biases)
                block_outputs.append(x)
                mlp_outputs.append(mlp_output)
        final = self.norm(x)
        return Layers(final, block_outputs, mlp_outputs)

    def _drop_scales(self, x: Tensor) -> dict[int, Sequence[Tensor]]:
        """On a GPU, `DropPath`'s factors for both branches of each block are drawn together."""
        if not is_eager_gpu(x):
            return {}
        indices = []
        rates = []
        for index, block in enumerate(self.blocks):
            if type(block) is Block and block.drop_path.is_active:
                rate = block.drop_path.rate
                indices.append(index)
                rates += [rate, rate]
        if not rates:
            return {}
        scales = draw_drop_scales(rates, x)
        pairs = zip(scales[::2], scales[1::2], strict=True)
        return dict(zip(indices, pairs, strict=True))
