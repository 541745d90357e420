"""The small PointNet that turns each patch into a token."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from point2vec.nn.folded_pointnet import can_fold, fold
from point2vec.nn.stock import is_unchanged
from point2vec.ops import take


class PendingTokens(Protocol):
    def tokens(self, index: Tensor | None = None) -> Tensor:
        """Tokens (B, I, dim) of the patches at `index` (B, I), by default of all."""


class PointNet(nn.Module):
    """`plain` is the definition. `folded_pointnet` stands in when it gives the same result."""

    def __init__(self, widths: tuple[int, int, int], dim: int) -> None:
        super().__init__()
        hidden, features, wide = widths
        self.linear1 = nn.Linear(3, hidden, bias=False)
        self.norm1 = nn.BatchNorm1d(hidden)
        self.linear2 = nn.Linear(hidden, features)
        self.linear3 = nn.Linear(2 * features, wide, bias=False)
        self.norm2 = nn.BatchNorm1d(wide)
        self.linear4 = nn.Linear(wide, dim)

    def plain(self, offsets: Tensor) -> Tensor:
        """(B, P, K, 3 + C) -> (B, P, dim), calling every layer on every point."""
        hidden = _over_points(self.norm1, self.linear1(offsets)).relu()
        features = self.linear2(hidden)
        peak = features.amax(2, keepdim=True).expand_as(features)
        wide = _over_points(self.norm2, self.linear3(torch.cat([peak, features], dim=-1))).relu()
        return self.linear4(wide).amax(2)

    def forward(self, offsets: Tensor) -> Tensor:
        return fold(self, offsets).tokens() if can_fold(self) else self.plain(offsets)

    def begin(self, offsets: Tensor) -> PendingTokens:
        """Do what BatchNorm needs from every patch, and leave the rest for those asked for."""
        if is_unchanged(self, PointNet) and can_fold(self):
            return fold(self, offsets)
        return _FinishedTokens(self(offsets))


@dataclass
class _FinishedTokens:
    every: Tensor  # (B, P, dim)

    def tokens(self, index: Tensor | None = None) -> Tensor:
        return self.every if index is None else take(self.every, index)


def _over_points(norm: nn.Module, x: Tensor) -> Tensor:
    return norm(x.flatten(0, -2)).view(x.shape)
