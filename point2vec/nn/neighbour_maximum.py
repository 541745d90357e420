"""The maximum over each point's neighbours, compiled for a CPU.

`F.embedding_bag(neighbours, values, mode="max")` gives the same, and takes ten times as long.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from point2vec.ops.backends.numba.compiling import kernel
from point2vec.ops.backends.numba.threads import run_in_parts


def neighbour_maximum(values: Tensor, neighbours: Tensor) -> Tensor:
    """Values (M, C), and the rows (M, K) that each row looks at -> (M, C)."""
    return _NeighbourMaximum.apply(values, neighbours)


class _NeighbourMaximum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, neighbours: Tensor) -> Tensor:
        values = values.detach().contiguous()
        peaks, winners = torch.empty_like(values), torch.empty_like(values, dtype=torch.int32)
        arrays = values.numpy(), neighbours.contiguous().numpy(), peaks.numpy(), winners.numpy()
        run_in_parts(_maxima, arrays, len(values), neighbours.shape[1] * values.shape[1] // 4)
        ctx.save_for_backward(winners)
        return peaks

    @staticmethod
    def backward(ctx: Any, to_peaks: Tensor) -> tuple[Tensor, None]:
        (winners,) = ctx.saved_tensors
        to_values = np.zeros_like(to_peaks.numpy(), order="C")
        _to_winners(to_peaks.contiguous().numpy(), winners.numpy(), to_values)
        return torch.from_numpy(to_values), None


@kernel
def _maxima(
    values: np.ndarray,
    neighbours: np.ndarray,
    peaks: np.ndarray,
    winners: np.ndarray,
    first: int,
    stop: int,
) -> None:
    channels = values.shape[1]
    for row in range(np.uint64(first), np.uint64(stop)):  # unsigned, or each index is checked
        for channel in range(channels):
            peaks[row, channel], winners[row, channel] = -np.inf, row
        for place in range(neighbours.shape[1]):
            other = np.uint32(neighbours[row, place])
            for channel in range(channels):
                value, peak = values[other, channel], peaks[row, channel]
                winner = winners[row, channel]
                winners[row, channel] = np.int32(other) if value > peak else winner
                peaks[row, channel] = value if value > peak else peak


@kernel
def _to_winners(to_peaks: np.ndarray, winners: np.ndarray, to_values: np.ndarray) -> None:
    rows, channels = to_peaks.shape
    for row in range(rows):
        for channel in range(channels):
            to_values[winners[row, channel], channel] += to_peaks[row, channel]
