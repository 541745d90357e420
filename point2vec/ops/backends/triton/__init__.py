"""GPU kernels that never wait for the host and keep no distance matrix in memory."""

from __future__ import annotations

from typing import Any

import torch
import triton
from torch import Tensor

from point2vec.ops.backends.triton.distances import FARTHEST
from point2vec.ops.backends.triton.neighbours import find_in_ball, find_nearest
from point2vec.ops.backends.triton.sampling import sample_in_memory, sample_in_registers

POINTS_IN_REGISTERS = 8192  # at four words each, half of a multiprocessor's registers
STREAMED_TILE = 4096
DISTANCES_PER_PROGRAM = 2048
SMALLEST_TILE = 32  # a warp


def runs_on(device: torch.device) -> bool:
    return device.type == ("cpu" if triton.knobs.runtime.interpret else "cuda")


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    chosen = points.new_empty((batch, count), dtype=torch.int64)
    if size <= POINTS_IN_REGISTERS:
        tile = _tile_for(size)
        warps = max(1, min(tile // 256, 16))
        arguments = points, start, chosen, size, count
        _launch(sample_in_registers, batch, *arguments, TILE=tile, num_warps=warps)
    else:
        distances = points.new_full((batch, size), FARTHEST.value, dtype=torch.int32)
        buffers = points, start, chosen, distances
        _launch(sample_in_memory, batch, *buffers, size, count, TILE=STREAMED_TILE, num_warps=16)
    return chosen


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    return _search(find_nearest, queries, points, k)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    return _search(find_in_ball, queries, points, k, radius * radius)


def _search(kernel: Any, queries: Tensor, points: Tensor, k: int, *extra: float) -> Tensor:
    (batch, query_count, _), size = queries.shape, points.shape[1]
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    tile = min(_tile_for(size), DISTANCES_PER_PROGRAM)
    rows = DISTANCES_PER_PROGRAM // tile
    programs = batch * triton.cdiv(query_count, rows)
    arguments = queries, points, groups, query_count, size, k, *extra
    _launch(kernel, programs, *arguments, ROWS=rows, TILE=tile, num_warps=8)
    return groups


def _tile_for(size: int) -> int:
    return max(triton.next_power_of_2(size), SMALLEST_TILE)


def _launch(kernel: Any, programs: int, *arguments: Any, **settings: int) -> None:
    # Triton launches on the current device, wherever the tensors are. Fused multiply-adds would
    # break near-ties unlike the plain version, and could give one point two different keys.
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **settings, enable_fp_fusion=False)
