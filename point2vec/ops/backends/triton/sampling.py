"""Farthest point sampling: one program for each cloud runs every step."""

import triton
import triton.language as tl

from point2vec.ops.backends.triton.distances import FARTHEST, distance_bits, load_points

# The distance of padding and of chosen points: below a duplicate's, so they are never chosen.
TAKEN = tl.constexpr(-1)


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
