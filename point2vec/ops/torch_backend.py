"""Plain PyTorch: the definition that the other back ends are tested against, on any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

DEVICES = None  # the types of device that a back end is limited to
DISTANCES_AT_ONCE = 2**22  # bounds the memory of a search


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    chosen = [start[:, None]]  # each (B, 1)
    to_chosen = torch.full_like(points[:, :, 0], torch.inf)  # (B, N)
    for _ in range(count - 1):
        latest = points.take_along_dim(chosen[-1][:, :, None], dim=1)  # (B, 1, 3)
        to_chosen = torch.fmin(to_chosen, squared_distances(latest, points)[:, 0])
        to_chosen.scatter_(1, chosen[-1], -1.0)  # below its duplicates, so never chosen again
        chosen.append(to_chosen.argmax(dim=1, keepdim=True))
    return torch.cat(chosen, dim=1)


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    return torch.cat([_smallest(chunk, k) for chunk in _distance_chunks(queries, points)], dim=1)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    groups = []
    for distances in _distance_chunks(queries, points):
        outside = ~(distances < radius * radius)  # (B, Q, N)
        members = _smallest(outside.float(), k)  # those inside come first, in index order
        missing = outside.gather(2, members)  # (B, Q, k)
        nearest = distances.argmin(dim=2, keepdim=True)
        filler = torch.where(missing[:, :, :1], nearest, members[:, :, :1])
        groups.append(torch.where(missing, filler, members))
    return torch.cat(groups, dim=1)


def squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    """(B, Q, N), from differences: a matrix product would lose the digits that rank neighbours."""
    x, y, z = (queries[:, :, None, axis] - points[:, None, :, axis] for axis in range(3))
    return x * x + y * y + z * z


def _distance_chunks(queries: Tensor, points: Tensor) -> Iterator[Tensor]:
    batch, size, _ = points.shape
    for chunk in queries.split(max(1, DISTANCES_AT_ONCE // (batch * size)), dim=1):
        yield squared_distances(chunk, points)


def _smallest(values: Tensor, k: int) -> Tensor:
    """Indices of the k smallest non-negative values, in order, the lowest index winning a tie."""
    # topk breaks ties arbitrarily, so leave it none. Non-negative floats sort as their bits do.
    size = values.shape[2]
    keys = values.view(torch.int32).long() * size + torch.arange(size, device=values.device)
    return keys.topk(k, dim=2, largest=False).indices
