"""kNN and ball query: one program takes ROWS queries of a cloud, and its points TILE at a time.

Points are ranked by a key, the distance's bits above the index, so no two are equal and the lowest
index wins a tie. Distances live in registers only.
"""

import triton
import triton.language as tl

from point2vec.ops.backends.triton.distances import distance_bits, load_points

NO_POINT = tl.constexpr(2**63 - 1)  # above every key
INDEX_MASK = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def find_nearest(
    queries: tl.tensor,  # (B, query_count, 3)
    points: tl.tensor,  # (B, size, 3)
    groups: tl.tensor,  # (B, query_count, k)
    query_count: tl.int32,
    size: tl.int32,
    k: tl.int32,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each pass finds the smallest key above the one before, so any k fits in registers."""
    cloud, rows = _own_queries(query_count, ROWS)
    x, y, z = load_points(queries + cloud * query_count * 3, rows, query_count)  # (ROWS, 1)
    points += cloud * size * 3
    groups += (cloud * query_count + rows) * k
    columns = tl.arange(0, TILE)[None, :]

    # The first tile is the whole of most clouds. Its keys are kept; the others are recomputed.
    first_keys = _keys(_distances(x, y, z, points, columns, size), columns, size)  # (ROWS, TILE)
    previous = tl.full([ROWS, 1], -1, tl.int64)
    for rank in range(k):
        candidates = tl.where(first_keys > previous, first_keys, NO_POINT)
        for offset in range(TILE, size, TILE):
            indices = offset + columns
            keys = _keys(_distances(x, y, z, points, indices, size), indices, size)
            candidates = tl.minimum(candidates, tl.where(keys > previous, keys, NO_POINT))
        previous = tl.min(candidates, axis=1)[:, None]
        tl.store(groups + rank, previous & INDEX_MASK, mask=rows < query_count)


@triton.jit(do_not_specialize=["query_count", "size", "k"])
def find_in_ball(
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
    cloud, rows = _own_queries(query_count, ROWS)
    x, y, z = load_points(queries + cloud * query_count * 3, rows, query_count)  # (ROWS, 1)
    points += cloud * size * 3
    groups += (cloud * query_count + rows) * k
    columns = tl.arange(0, TILE)[None, :]

    found = tl.zeros([ROWS, 1], tl.int32)
    filler = tl.full([ROWS, 1], NO_POINT, tl.int64)
    for offset in range(0, size, TILE):
        indices = offset + columns
        distances = _distances(x, y, z, points, indices, size)  # (ROWS, TILE)
        inside = (distances.to(tl.float32, bitcast=True) < squared_radius) & (indices < size)
        slots = found + tl.cumsum(inside.to(tl.int32), axis=1) - 1
        tl.store(groups + slots, indices, mask=inside & (slots < k) & (rows < query_count))
        found += tl.sum(inside.to(tl.int32), axis=1)[:, None]
        # With members at distance zero, the smallest key is the first member, or else the nearest.
        keys = _keys(tl.where(inside, 0, distances), indices, size)
        filler = tl.minimum(filler, tl.min(keys, axis=1)[:, None])

    for offset in range(0, k, TILE):
        spare = offset + columns
        is_empty = (spare >= found) & (spare < k) & (rows < query_count)
        tl.store(groups + spare, filler & INDEX_MASK, mask=is_empty)


@triton.jit
def _own_queries(query_count: tl.int32, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's cloud and its (ROWS, 1) queries. Only a grid's first axis is long enough."""
    programs_per_cloud = tl.cdiv(query_count, ROWS)
    cloud = tl.program_id(0) // programs_per_cloud
    rows = tl.program_id(0) % programs_per_cloud * ROWS + tl.arange(0, ROWS)
    return cloud.to(tl.int64), rows[:, None]


@triton.jit
def _distances(
    x: tl.tensor, y: tl.tensor, z: tl.tensor, points: tl.tensor, indices: tl.tensor, size: tl.int32
) -> tl.tensor:
    point_x, point_y, point_z = load_points(points, indices, size)
    return distance_bits(x - point_x, y - point_y, z - point_z)


@triton.jit
def _keys(distances: tl.tensor, indices: tl.tensor, size: tl.int32) -> tl.tensor:
    return tl.where(indices < size, distances.to(tl.int64) << 32 | indices.to(tl.int64), NO_POINT)
