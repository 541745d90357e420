"""The maximum over each point's neighbours, compiled for a CPU.

`F.embedding_bag(neighbours, values, mode="max")` gives the same, and takes many times as long.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from point2vec.ops.numba_backend import kernel, run_in_parts, subroutine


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
    """Four neighbours a pass: with one, the loop over the channels does not vectorise."""
    last = neighbours.shape[1] - 1
    for row in range(first, stop):
        peak, winner, own = peaks[row], winners[row], neighbours[row]
        peak[:], winner[:] = -np.inf, row
        for place in range(0, last + 1, 4):
            a, b = own[place], own[min(place + 1, last)]
            c, d = own[min(place + 2, last)], own[min(place + 3, last)]
            of_a, of_b, of_c, of_d = values[a], values[b], values[c], values[d]
            for channel in range(len(peak)):
                best, at = _larger(peak[channel], winner[channel], of_a[channel], a)
                best, at = _larger(best, at, of_b[channel], b)
                best, at = _larger(best, at, of_c[channel], c)
                peak[channel], winner[channel] = _larger(best, at, of_d[channel], d)


@subroutine
def _larger(best: float, at: np.int32, value: float, row: int) -> tuple[float, np.int32]:
    return value if value > best else best, np.int32(row) if value > best else at


@kernel
def _to_winners(to_peaks: np.ndarray, winners: np.ndarray, to_values: np.ndarray) -> None:
    rows, channels = to_peaks.shape
    for row in range(rows):
        for channel in range(channels):
            to_values[winners[row, channel], channel] += to_peaks[row, channel]
