"""GPU kernels that never wait for the host and keep no distance matrix in memory."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from point2vec.ops import torch_backend

DEVICES = ("cpu",) if triton.knobs.runtime.interpret else ("cuda",)
POINTS_IN_REGISTERS = 8192  # at four words each, half of a multiprocessor's registers
STREAMED_TILE = 4096
DISTANCES_PER_PROGRAM = 2048  # a search of smaller clouds gives each program several queries
NEIGHBOURS_IN_REGISTERS = 2048  # the longest list of nearest points that fits beside a tile
SMALLEST_TILE = 32  # a warp
POINTS_PER_WARP = 256
MAX_WARPS = 16

FARTHEST = tl.constexpr(2**31 - 1)  # no distance and no index is larger
NO_POINT = tl.constexpr(2**63 - 1)  # above every key
INDEX_MASK = tl.constexpr(2**31 - 1)
TAKEN = tl.constexpr(-1)  # the distance of padding and of chosen points: below a duplicate's


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    batch, size, _ = points.shape
    chosen = points.new_empty((batch, count), dtype=torch.int64)
    if size <= POINTS_IN_REGISTERS:
        tile = _tile_for(size)
        launch = _launcher(sample_in_registers, programs=batch, warps=_warps_for(tile))
        launch(points, start, chosen, size, count, TILE=tile)
    else:
        distances = points.new_full((batch, size), FARTHEST.value, dtype=torch.int32)
        launch = _launcher(sample_in_memory, programs=batch, warps=MAX_WARPS)
        launch(points, start, chosen, distances, size, count, TILE=STREAMED_TILE)
    return chosen


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    batch, query_count, _ = queries.shape
    size = points.shape[1]
    if size > POINTS_IN_REGISTERS and k > NEIGHBOURS_IN_REGISTERS:
        return torch_backend.knn(queries, points, k)  # at such a k, the search is mostly a sort

    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    if size <= POINTS_IN_REGISTERS:
        tile = _tile_for(size)
        rows = max(1, DISTANCES_PER_PROGRAM // tile)
        programs = batch * triton.cdiv(query_count, rows)
        warps = _warps_for(rows * tile)
        launch = _launcher(nearest_in_registers, programs, warps)
        launch(queries, points, groups, query_count, size, k, ROWS=rows, TILE=tile)
    else:
        programs = batch * query_count
        slots = _tile_for(k)
        warps = _warps_for(DISTANCES_PER_PROGRAM)
        launch = _launcher(nearest_streamed, programs, warps)
        launch(queries, points, groups, query_count, size, k, SLOTS=slots, TILE=STREAMED_TILE)
    return groups


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    batch, query_count, _ = queries.shape
    size = points.shape[1]
    groups = points.new_empty((batch, query_count, k), dtype=torch.int64)
    tile = min(_tile_for(size), DISTANCES_PER_PROGRAM)
    rows = DISTANCES_PER_PROGRAM // tile
    programs = batch * triton.cdiv(query_count, rows)
    squared_radius = radius * radius
    warps = _warps_for(DISTANCES_PER_PROGRAM)
    launch = _launcher(search_in_ball, programs, warps)
    launch(queries, points, groups, query_count, size, k, squared_radius, ROWS=rows, TILE=tile)
    return groups


def _tile_for(size: int) -> int:
    return max(triton.next_power_of_2(size), SMALLEST_TILE)


def _warps_for(points_per_program: int) -> int:
    warps = points_per_program // POINTS_PER_WARP
    return max(1, min(warps, MAX_WARPS))


def _launcher(kernel: Any, programs: int, warps: int) -> Callable[..., None]:
    def launch(*arguments: Any, **constants: int) -> None:
        # Triton launches on the current device, wherever the tensors are. Fused multiply-adds
        # would break near-ties unlike the plain version.
        grid = (programs,)
        with torch.cuda.device_of(arguments[0]):
            kernel[grid](*arguments, **constants, num_warps=warps, enable_fp_fusion=False)

    return launch


@triton.jit
def load_points(points: tl.tensor, indices: tl.tensor, size: tl.int32) -> tl.tuple:
    """x, y and z in the shape of `indices`, from a (size, 3) cloud. Zero past its end."""
    addresses = points + indices.to(tl.int64) * 3
    in_cloud = indices < size
    x = tl.load(addresses, mask=in_cloud, other=0.0)
    y = tl.load(addresses + 1, mask=in_cloud, other=0.0)
    z = tl.load(addresses + 2, mask=in_cloud, other=0.0)
    return x, y, z


@triton.jit
def distance_bits(position: tl.tuple, other: tl.tuple) -> tl.tensor:
    """The squared distance as int32 bits, which sort as the distance does.

    Without its sign bit a NaN is just a very large distance, so it cannot lead to a bad index.
    """
    dx = position[0] - other[0]
    dy = position[1] - other[1]
    dz = position[2] - other[2]
    squared = dx * dx + dy * dy + dz * dz
    bits = squared.to(tl.int32, bitcast=True)
    return bits & FARTHEST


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
    positions = load_points(points, indices, size)
    to_chosen = tl.where(indices < size, FARTHEST, TAKEN)

    latest = tl.load(start + cloud).to(tl.int32)
    tl.store(chosen, latest)
    for step in range(1, count):
        latest_position = load_points(points, latest, size)
        to_latest = distance_bits(latest_position, positions)
        to_chosen = tl.minimum(to_chosen, to_latest)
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
        latest_position = load_points(points, latest, size)
        # Each lane keeps its farthest point, so that threads need to meet only once a step.
        farthest = tl.full([TILE], TAKEN, tl.int32)
        farthest_indices = tl.zeros([TILE], tl.int32)
        for offset in range(0, size, TILE):
            indices = offset + tl.arange(0, TILE)
            in_cloud = indices < size
            positions = load_points(points, indices, size)
            to_latest = distance_bits(latest_position, positions)

            addresses = distances + indices
            to_chosen = tl.load(addresses, mask=in_cloud, other=TAKEN)
            to_chosen = tl.minimum(to_chosen, to_latest)
            to_chosen = tl.where(indices == latest, TAKEN, to_chosen)
            tl.store(addresses, to_chosen, mask=in_cloud)

            is_farther = to_chosen > farthest
            farthest_indices = tl.where(is_farther, indices, farthest_indices)
            farthest = tl.maximum(farthest, to_chosen)
        latest = _farthest_index(farthest, farthest_indices)
        tl.store(chosen + step, latest)
        tl.debug_barrier()  # the next step may read a distance that another thread wrote


@triton.jit
def _farthest_index(distances: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """The lowest of the indices that have the largest distance."""
    largest = tl.max(distances, axis=0)
    tied_indices = tl.where(distances == largest, indices, FARTHEST)
    return tl.min(tied_indices, axis=0)


# In a search, one program takes one or more queries of a cloud, and computes each distance once.
# Points are ranked by a key, the distance's bits above the index, so the lowest index wins a tie.


@triton.jit
def _program_queries(query_count: tl.int32, ROWS: tl.constexpr) -> tl.tuple:
    """The cloud that this program searches, and the indices (ROWS, 1) of its queries."""
    program = tl.program_id(0)  # only a grid's first axis is long enough
    programs_per_cloud = tl.cdiv(query_count, ROWS)
    cloud = program // programs_per_cloud
    first_row = program % programs_per_cloud * ROWS
    rows = first_row + tl.arange(0, ROWS)
    return cloud.to(tl.int64), rows[:, None]


@triton.jit
def _distances(query: tl.tuple, points: tl.tensor, indices: tl.tensor, size: tl.int32) -> tl.tensor:
    positions = load_points(points, indices, size)
    return distance_bits(query, positions)


@triton.jit
def _keys(distances: tl.tensor, indices: tl.tensor, size: tl.int32) -> tl.tensor:
    high_half = distances.to(tl.int64) << 32
    low_half = indices.to(tl.int64)
    return tl.where(indices < size, high_half | low_half, NO_POINT)


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def nearest_in_registers(
    queries: tl.tensor,  # (B, query_count, 3)
    points: tl.tensor,  # (B, size, 3)
    groups: tl.tensor,  # (B, query_count, k)
    query_count: tl.int32,
    size: tl.int32,
    k: tl.int32,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,  # at least size
) -> None:
    cloud, rows = _program_queries(query_count, ROWS)
    queries += cloud * query_count * 3
    points += cloud * size * 3
    batch_rows = cloud * query_count + rows
    groups += batch_rows * k
    query = load_points(queries, rows, query_count)  # each coordinate (ROWS, 1)
    is_query = rows < query_count

    indices = tl.arange(0, TILE)[None, :]
    distances = _distances(query, points, indices, size)  # (ROWS, TILE)
    keys = _keys(distances, indices, size)
    for rank in range(k):
        nearest_key = tl.min(keys, axis=1, keep_dims=True)
        nearest = nearest_key & INDEX_MASK
        tl.store(groups + rank, nearest, mask=is_query)
        keys = tl.where(keys == nearest_key, NO_POINT, keys)


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def nearest_streamed(
    queries: tl.tensor,  # (B, query_count, 3)
    points: tl.tensor,  # (B, size, 3)
    groups: tl.tensor,  # (B, query_count, k)
    query_count: tl.int32,
    size: tl.int32,
    k: tl.int32,
    SLOTS: tl.constexpr,  # at least k
    TILE: tl.constexpr,
) -> None:
    """kNN for one query. The cloud passes by in tiles, and a list keeps the k best keys so far."""
    batch_row = tl.program_id(0).to(tl.int64)
    cloud = batch_row // query_count
    queries += cloud * query_count * 3
    points += cloud * size * 3
    groups += batch_row * k
    query = load_points(queries, batch_row % query_count, query_count)

    # The list is in no order. Its slots start with distinct keys above those of all points, so
    # that exactly one slot holds the worst key. Spare slots hold -1, which is never the worst.
    slots = tl.arange(0, SLOTS)
    is_used = slots < k
    placeholders = NO_POINT - slots.to(tl.int64)
    best_keys = tl.where(is_used, placeholders, -1)
    worst_key = tl.max(best_keys, axis=0)

    for offset in range(0, size, TILE):
        indices = offset + tl.arange(0, TILE)
        distances = _distances(query, points, indices, size)
        keys = _keys(distances, indices, size)
        # The tile's nearest point replaces the list's worst, for as long as it is nearer. That
        # happens at most k times a tile, and seldom once the list holds near points.
        nearest_key = tl.min(keys, axis=0)
        while nearest_key < worst_key:
            best_keys = tl.where(best_keys == worst_key, nearest_key, best_keys)
            worst_key = tl.max(best_keys, axis=0)
            keys = tl.where(keys == nearest_key, NO_POINT, keys)
            nearest_key = tl.min(keys, axis=0)

    best_keys = tl.where(is_used, best_keys, NO_POINT)
    for rank in range(k):
        next_key = tl.min(best_keys, axis=0)
        tl.store(groups + rank, next_key & INDEX_MASK)
        best_keys = tl.where(best_keys == next_key, NO_POINT, best_keys)


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def search_in_ball(
    queries: tl.tensor,  # (B, query_count, 3)
    points: tl.tensor,  # (B, size, 3)
    groups: tl.tensor,  # (B, query_count, k)
    query_count: tl.int32,
    size: tl.int32,
    k: tl.int32,
    squared_radius: tl.float32,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    cloud, rows = _program_queries(query_count, ROWS)
    queries += cloud * query_count * 3
    points += cloud * size * 3
    batch_rows = cloud * query_count + rows
    groups += batch_rows * k
    query = load_points(queries, rows, query_count)  # each coordinate (ROWS, 1)
    is_query = rows < query_count
    columns = tl.arange(0, TILE)[None, :]

    member_count = tl.zeros([ROWS, 1], tl.int32)
    filler_key = tl.full([ROWS, 1], NO_POINT, tl.int64)
    for offset in range(0, size, TILE):
        indices = offset + columns
        in_cloud = indices < size
        distances = _distances(query, points, indices, size)  # (ROWS, TILE)
        in_radius = distances.to(tl.float32, bitcast=True) < squared_radius
        is_member = in_radius & in_cloud

        # A running count gives each member its slot in the group.
        new_members = is_member.to(tl.int32)
        slots = member_count + tl.cumsum(new_members, axis=1) - 1
        has_room = slots < k
        is_stored = is_member & has_room & is_query
        tl.store(groups + slots, indices, mask=is_stored)
        member_count += tl.sum(new_members, axis=1, keep_dims=True)

        # With members at zero distance, the least key is the first member or else the nearest.
        distances = tl.where(is_member, 0, distances)
        keys = _keys(distances, indices, size)
        least_key = tl.min(keys, axis=1, keep_dims=True)
        filler_key = tl.minimum(filler_key, least_key)

    filler = filler_key & INDEX_MASK
    for offset in range(0, k, TILE):
        spare_slots = offset + columns
        is_empty = (spare_slots >= member_count) & (spare_slots < k)
        tl.store(groups + spare_slots, filler, mask=is_empty & is_query)
