"""GPU kernels that never wait for the host and keep no distance matrix in memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

DEVICES = ("cpu",) if triton.knobs.runtime.interpret else ("cuda",)
POINTS_IN_REGISTERS = 8192  # at four words each, half of a multiprocessor's registers
STREAMED_TILE = 4096
DISTANCES_PER_PROGRAM = 2048
SMALLEST_TILE = 32  # a warp

FARTHEST = tl.constexpr(2**31 - 1)  # no distance and no index is larger
NO_POINT = tl.constexpr(2**63 - 1)  # above every key
INDEX_MASK = tl.constexpr(2**31 - 1)
TAKEN = tl.constexpr(-1)  # padding's and chosen points' distance: below a duplicate's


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
    return _search(queries, points, k, 0.0, in_ball=False)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    return _search(queries, points, k, radius, in_ball=True)


def _search(queries: Tensor, points: Tensor, k: int, radius: float, in_ball: bool) -> Tensor:
    (batch, query_count, _), size = queries.shape, points.shape[1]
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    tile = min(_tile_for(size), DISTANCES_PER_PROGRAM)
    rows = DISTANCES_PER_PROGRAM // tile
    programs = batch * triton.cdiv(query_count, rows)
    arguments = queries, points, groups, query_count, size, k, radius * radius
    _launch(search, programs, *arguments, IN_BALL=in_ball, ROWS=rows, TILE=tile, num_warps=8)
    return groups


def _tile_for(size: int) -> int:
    return max(triton.next_power_of_2(size), SMALLEST_TILE)


def _launch(kernel: Any, programs: int, *arguments: Any, **settings: int) -> None:
    # Triton launches on the current device, wherever the tensors are. Fused multiply-adds would
    # break near-ties unlike the plain version, and could give one point two different keys.
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, **settings, enable_fp_fusion=False)


@triton.jit
def load_points(points: tl.tensor, indices: tl.tensor, size: tl.int32) -> tuple[tl.tensor, ...]:
    """x, y and z in the shape of `indices`, from a (size, 3) cloud. Zero past its end."""
    addresses = points + indices.to(tl.int64) * 3
    x = tl.load(addresses, mask=indices < size, other=0.0)
    y = tl.load(addresses + 1, mask=indices < size, other=0.0)
    z = tl.load(addresses + 2, mask=indices < size, other=0.0)
    return x, y, z


@triton.jit
def distance_bits(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """The squared length as int32 bits, which sort as the length does.

    Without its sign bit a NaN is just a very large distance, so it cannot lead to a bad index.
    """
    return (x * x + y * y + z * z).to(tl.int32, bitcast=True) & FARTHEST


# Farthest point sampling: one program for each cloud runs every step.


@triton.jit(do_not_specialize=["size", "count"])
def sample_in_registers(
    points: tl.tensor,  # (B, size, 3)
    start: tl.tensor,  # (B,)
    chosen: tl.tensor,  # (B, count)
    size: tl.int32,
    count: tl.int32,
    TILE: tl.constexpr,  # at least size
) -> None:
    cloud = tl.program_id(0).to(tl.int64)
    points += cloud * size * 3
    chosen += cloud * count
    indices = tl.arange(0, TILE)
    x, y, z = load_points(points, indices, size)
    to_chosen = tl.where(indices < size, FARTHEST, TAKEN)

    latest = tl.load(start + cloud).to(tl.int32)
    tl.store(chosen, latest)
    for step in range(1, count):
        latest_x, latest_y, latest_z = load_points(points, latest, size)
        to_chosen = tl.minimum(to_chosen, distance_bits(latest_x - x, latest_y - y, latest_z - z))
        to_chosen = tl.where(indices == latest, TAKEN, to_chosen)
        latest = _farthest_index(to_chosen, indices)
        tl.store(chosen + step, latest)


@triton.jit(do_not_specialize=["size", "count"])
def sample_in_memory(
    points: tl.tensor,  # (B, size, 3)
    start: tl.tensor,  # (B,)
    chosen: tl.tensor,  # (B, count)
    distances: tl.tensor,  # (B, size), int32, filled with FARTHEST
    size: tl.int32,
    count: tl.int32,
    TILE: tl.constexpr,
) -> None:
    cloud = tl.program_id(0).to(tl.int64)
    points += cloud * size * 3
    chosen += cloud * count
    distances += cloud * size

    latest = tl.load(start + cloud).to(tl.int32)
    tl.store(chosen, latest)
    for step in range(1, count):
        latest_x, latest_y, latest_z = load_points(points, latest, size)
        # Each lane keeps its own best, so that threads need to meet only once a step.
        best = tl.full([TILE], TAKEN, tl.int32)
        best_indices = tl.zeros([TILE], tl.int32)
        for offset in range(0, size, TILE):
            indices = offset + tl.arange(0, TILE)
            x, y, z = load_points(points, indices, size)
            to_latest = distance_bits(latest_x - x, latest_y - y, latest_z - z)
            to_chosen = tl.load(distances + indices, mask=indices < size, other=TAKEN)
            to_chosen = tl.where(indices == latest, TAKEN, tl.minimum(to_chosen, to_latest))
            tl.store(distances + indices, to_chosen, mask=indices < size)
            best_indices = tl.where(to_chosen > best, indices, best_indices)
            best = tl.maximum(best, to_chosen)
        latest = _farthest_index(best, best_indices)
        tl.store(chosen + step, latest)
        tl.debug_barrier()  # the next step may read a distance that another thread wrote


@triton.jit
def _farthest_index(distances: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The lowest of the indices that have the largest distance."""
    return tl.min(tl.where(distances == tl.max(distances, axis=0), indices, FARTHEST), axis=0)


# In a search, one program takes ROWS queries of a cloud, and its points TILE at a time. They are
# ranked by a key, the distance's bits above the index, so the lowest index wins a tie.


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def search(
    queries: tl.tensor,  # (B, query_count, 3)
    points: tl.tensor,  # (B, size, 3)
    groups: tl.tensor,  # (B, query_count, k)
    query_count: tl.int32,
    size: tl.int32,
    k: tl.int32,
    squared_radius: tl.float32,
    IN_BALL: tl.constexpr,  # or else the nearest
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    programs_per_cloud = tl.cdiv(query_count, ROWS)  # only a grid's first axis is long enough
    cloud = (tl.program_id(0) // programs_per_cloud).to(tl.int64)
    rows = (tl.program_id(0) % programs_per_cloud * ROWS + tl.arange(0, ROWS))[:, None]
    x, y, z = load_points(queries + cloud * query_count * 3, rows, query_count)  # (ROWS, 1)
    points += cloud * size * 3
    groups += (cloud * query_count + rows) * k
    columns = tl.arange(0, TILE)[None, :]

    if IN_BALL:
        found = tl.zeros([ROWS, 1], tl.int32)
        filler = tl.full([ROWS, 1], NO_POINT, tl.int64)
        for offset in range(0, size, TILE):
            indices = offset + columns
            distances = _distances(x, y, z, points, indices, size)  # (ROWS, TILE)
            inside = (distances.to(tl.float32, bitcast=True) < squared_radius) & (indices < size)
            slots = found + tl.cumsum(inside.to(tl.int32), axis=1) - 1
            tl.store(groups + slots, indices, mask=inside & (slots < k) & (rows < query_count))
            found += tl.sum(inside.to(tl.int32), axis=1)[:, None]
            # With members at zero distance, the least key is the first member or else the nearest.
            keys = _keys(tl.where(inside, 0, distances), indices, size)
            filler = tl.minimum(filler, tl.min(keys, axis=1)[:, None])

        for offset in range(0, k, TILE):
            spare = offset + columns
            is_empty = (spare >= found) & (spare < k) & (rows < query_count)
            tl.store(groups + spare, filler & INDEX_MASK, mask=is_empty)
    else:
        # Each pass finds the smallest key above the one before, so any k fits in registers.
        # The first tile is the whole of most clouds. Its keys are kept; the others are recomputed.
        first_keys = _keys(_distances(x, y, z, points, columns, size), columns, size)
        previous = tl.full([ROWS, 1], -1, tl.int64)
        for rank in range(k):
            candidates = tl.where(first_keys > previous, first_keys, NO_POINT)
            for offset in range(TILE, size, TILE):
                indices = offset + columns
                keys = _keys(_distances(x, y, z, points, indices, size), indices, size)
                candidates = tl.minimum(candidates, tl.where(keys > previous, keys, NO_POINT))
            previous = tl.min(candidates, axis=1)[:, None]
            tl.store(groups + rank, previous & INDEX_MASK, mask=rows < query_count)


@triton.jit
def _distances(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, points: tl.tensor, indices: tl.tensor, size: tl.int32
) -> tl.tensor:
    point_x, point_y, point_z = load_points(points, indices, size)
    return distance_bits(x - point_x, y - point_y, z - point_z)


@triton.jit
def _keys(distances: tl.tensor, indices: tl.tensor, size: tl.int32) -> tl.tensor:
    return tl.where(indices < size, distances.to(tl.int64) << 32 | indices.to(tl.int64), NO_POINT)
