"""pytorch3d's compiled ops, adapted to this package's rules for starts, ties and padding."""

import torch
from pytorch3d import ops
from torch import Tensor

DEVICES = ("cpu", "cuda")


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    # pytorch3d starts at index 0. Move the start there, and keep the rest in order for the ties.
    size = points.shape[1]
    positions = torch.arange(size, device=points.device)
    order = positions - (positions <= start[:, None]).long()  # (B, N)
    order[:, 0] = start
    _, chosen = ops.sample_farthest_points(points.take_along_dim(order[:, :, None], dim=1), K=count)
    return _replace_repeats(order.gather(1, chosen), size)


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    # pytorch3d's own sort is unstable. Sort by index, then stably by distance.
    found = ops.knn_points(queries, points, K=k, return_sorted=False)
    indices, by_index = found.idx.sort(dim=2)
    by_distance = found.dists.gather(2, by_index).sort(dim=2, stable=True).indices
    return indices.gather(2, by_distance)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    groups = ops.ball_query(queries, points, K=k, radius=radius, return_nn=False).idx  # -1 pads
    first = groups[:, :, :1]
    filler = torch.where(first < 0, knn(queries, points, 1), first)
    return torch.where(groups < 0, filler, groups)


def _replace_repeats(chosen: Tensor, size: int) -> Tensor:
    """pytorch3d repeats an index once only duplicates are left. Take the lowest unused instead."""
    batch, count = chosen.shape
    steps = torch.arange(count, device=chosen.device).expand(batch, count)
    first_step = chosen.new_full((batch, size), count).scatter_reduce(1, chosen, steps, "amin")
    is_repeat = first_step.gather(1, chosen) < steps
    unused_first = first_step.sort(dim=1, descending=True, stable=True).indices
    replacements = unused_first.gather(1, (is_repeat.cumsum(dim=1) - 1).clamp(min=0))
    return torch.where(is_repeat, replacements, chosen)
