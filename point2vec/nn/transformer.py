"""A pre-norm transformer whose layer outputs are return values."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.nn.attention import Attention, chosen_kernels
from point2vec.nn.linear import Linear, is_eager_cpu
from point2vec.nn.precision import cast_together
from point2vec.nn.recomputing import without_keeping
from point2vec.ops import take


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.fc1 = Linear(inputs, hidden)
        self.fc2 = Linear(hidden, outputs)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return without_keeping(F.gelu, self.fc1(x), lambda hidden: self.fc2(self.dropout(hidden)))


class DropPath(nn.Module):
    """In training, a residual branch gives zero for a random share of the samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(
        self,
        branch: Callable[..., Tensor],
        x: Tensor,
        *others: Tensor | None,
        factor: Tensor | None = None,
    ) -> Tensor:
        """`factor` is this call's row of `draw_ahead`."""
        if not self.training or self.rate == 0:
            return branch(x, *others)
        if factor is None:
            (factor,) = self._draw(x, 1)
        if not is_eager_cpu(x) or not factor.any():  # a GPU and a compiler want fixed shapes
            return branch(x, *others) * factor
        index = factor.nonzero()[:, 0]
        output = branch(*(y if y is None else y.index_select(0, index) for y in (x, *others)))
        return output.new_zeros(x.shape).index_add_(0, index, output, alpha=1 / (1 - self.rate))

    def draw_ahead(self, x: Tensor, calls: int) -> Sequence[Tensor | None]:
        """Draw for several calls at once, where launching a kernel costs more than running it."""
        if not self.training or self.rate == 0 or is_eager_cpu(x):
            return [None] * calls
        return self._draw(x, calls)

    def _draw(self, x: Tensor, calls: int) -> Sequence[Tensor]:
        kept = torch.rand(calls, len(x), 1, 1, device=x.device) >= self.rate
        return (kept / (1 - self.rate)).to(x.dtype).unbind()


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
        self.mlp = Mlp(dim, int(dim * mlp_ratio), dim, dropout)
        self.dropout = nn.Dropout(dropout)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the block's output and its MLP's."""
        factors = self.drop_path.draw_ahead(x, 2)
        x = x + self.drop_path(self._attend, x, context, factor=factors[0])
        mlp = self.drop_path(self._mix, x, factor=factors[1])
        return x + mlp, mlp

    def _attend(self, x: Tensor, context: Tensor | None) -> Tensor:
        context = None if context is None else self.norm1(context)
        return self.dropout(self.attn(self.norm1(x), context))

    def _mix(self, x: Tensor) -> Tensor:
        return self.dropout(self.mlp(self.norm2(x)))


class Layers(NamedTuple):
    final: Tensor  # (B, T, dim): the last block's output under the final norm
    blocks: list[Tensor]  # each block's output
    mlps: list[Tensor]  # each block's MLP output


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
        rates = [drop_path * index / max(depth - 1, 1) for index in range(depth)]
        self.blocks = nn.ModuleList(
            Block(dim, heads, mlp_ratio, dropout, attention_dropout, rate) for rate in rates
        )
        self.norm = nn.LayerNorm(dim)
        self.position_every_block = position_every_block

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        *,
        context: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Layers:
        """Run tokens (B, T, dim), with positions of the same shape, through the blocks.

        With `context` (B, S, dim), the tokens attend to it and not to each other. Otherwise, with
        `wanted` (B, W), the last block computes the outputs at those indices only.
        """
        blocks, mlps = [], []
        # Under autocast, this spares every block a cast of the positions' gradient.
        positions = positions.to(torch.promote_types(x.dtype, positions.dtype))
        with chosen_kernels(), cast_together(self, Linear, x.device):
            for index, block in enumerate(self.blocks):
                if index == 0 or self.position_every_block:
                    x = x + positions
                if wanted is not None and index == len(self.blocks) - 1:
                    x, context = take(x, wanted), x
                x, mlp = block(x, context)
                blocks.append(x)
                mlps.append(mlp)
        return Layers(self.norm(x), blocks, mlps)


def token(dim: int) -> nn.Parameter:
    """A learned token, such as the one that stands for a hidden patch."""
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(dim), std=0.02, a=-0.02, b=0.02))
