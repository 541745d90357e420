"""pytorch3d's compiled ops, adapted to this package's rules for starts, ties and padding."""

import torch
from pytorch3d import ops
from torch import Tensor

DEVICES = ("cpu", "cuda")


def farthest_point_sample(points: Tensor, count: int, start: Tensor) -> Tensor:
    # pytorch3d starts at index 0. Move the start there, and keep the rest in order for the ties.
    size = points.shape[1]
    positions = torch.arange(size, device=points.device)
    is_shifted = positions <= start.unsqueeze(1)
    order = positions - is_shifted.long()  # (B, N)
    order[:, 0] = start
    reordered = points.take_along_dim(order.unsqueeze(2), dim=1)
    _, chosen = ops.sample_farthest_points(reordered, K=count)
    del reordered  # free this copy of the clouds
    original_indices = order.gather(1, chosen)
    return _replace_repeats(original_indices, size)


def knn(queries: Tensor, points: Tensor, k: int) -> Tensor:
    # pytorch3d's own sort is unstable. Sort by index, then stably by distance.
    neighbours = ops.knn_points(queries, points, K=k, return_sorted=False)
    indices, by_index = neighbours.idx.sort(dim=2)
    distances = neighbours.dists.gather(2, by_index)
    by_distance = distances.sort(dim=2, stable=True).indices
    return indices.gather(2, by_distance)


def ball_query(queries: Tensor, points: Tensor, k: int, radius: float) -> Tensor:
    groups = ops.ball_query(queries, points, K=k, radius=radius, return_nn=False).idx  # -1 pads
    first_member = groups[..., :1]
    nearest = knn(queries, points, 1)
    filler = torch.where(first_member < 0, nearest, first_member)
    return torch.where(groups < 0, filler, groups)


def _replace_repeats(chosen: Tensor, size: int) -> Tensor:
    """pytorch3d repeats an index once only duplicates are left. Take the lowest unused instead."""
    batch, count = chosen.shape
    steps = torch.arange(count, device=chosen.device)
    steps = steps.expand_as(chosen)
    first_step = chosen.new_full((batch, size), count)  # `count` for a point that is never chosen
    first_step.scatter_reduce_(1, chosen, steps, "amin")
    is_repeat = first_step.gather(1, chosen) < steps

    unused_first = first_step.sort(dim=1, descending=True, stable=True).indices
    repeat_number = is_repeat.cumsum(dim=1) - 1
    replacements = unused_first.gather(1, repeat_number.clamp(min=0))
    return torch.where(is_repeat, replacements, chosen)
