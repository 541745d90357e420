"""Plain PyTorch: the definition that the other back ends are tested against, on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

DEVICES = None  # the types of device that a back end is limited to
DISTANCES_AT_ONCE = 2**22  # bounds the memory of a search
TAKEN = -1.0  # the distance of a chosen point: below its duplicates, so it is never chosen again


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    latest = start.unsqueeze(1)  # (B, 1)
    chosen = [latest]
    to_chosen = points.new_full(points.shape[:2], torch.inf)  # (B, N)
    for _ in range(count - 1):
        position = points.take_along_dim(latest.unsqueeze(2), dim=1)  # (B, 1, 3)
        to_chosen = torch.fmin(to_chosen, squared_distances(position, points).squeeze(1))
        to_chosen.scatter_(1, latest, TAKEN)
        latest = to_chosen.argmax(dim=1, keepdim=True)
        chosen.append(latest)
    return torch.cat(chosen, dim=1)


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    groups = []
    for distances in _distance_chunks(queries, points):
        groups.append(_smallest(distances, k))
    return torch.cat(groups, dim=1)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    squared_radius = radius * radius
    groups = []
    for distances in _distance_chunks(queries, points):
        is_outside = ~(distances < squared_radius)  # (B, Q, N)
        members = _smallest(is_outside.float(), k)  # the points inside come first, in index order
        is_missing = is_outside.gather(2, members)  # (B, Q, k)
        is_empty = is_missing[..., :1]
        nearest = distances.argmin(dim=2, keepdim=True)
        filler = torch.where(is_empty, nearest, members[..., :1])
        groups.append(torch.where(is_missing, filler, members))
    return torch.cat(groups, dim=1)


def squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """(B, Q, N), from differences: a matrix product would lose the digits that rank neighbours."""
    query_x, query_y, query_z = queries.unsqueeze(2).unbind(3)  # each (B, Q, 1)
    point_x, point_y, point_z = points.unsqueeze(1).unbind(3)  # each (B, 1, N)
    dx = query_x - point_x
    dy = query_y - point_y
    dz = query_z - point_z
    return dx * dx + dy * dy + dz * dz


def _distance_chunks(queries: Tensor, points: Tensor) -> Iterator[Tensor]:
    batch, size, _ = points.shape
    queries_at_once = max(1, DISTANCES_AT_ONCE // (batch * size))
    for chunk in queries.split(queries_at_once, dim=1):
        yield squared_distances(chunk, points)


def _smallest(values: Tensor, k: int) -> Tensor:
    """Indices of the k smallest non-negative values, in order, the lowest index winning a tie."""
    # topk breaks ties arbitrarily, so leave it none. Non-negative floats sort as their bits do.
    size = values.shape[2]
    bits = values.view(torch.int32)
    indices = torch.arange(size, device=values.device)
    keys = bits.long() * size + indices
    return keys.topk(k, dim=2, largest=False).indices
