"""Exact sampling and neighbour search on batches of point clouds. See docs/python.md.

The checks here read shapes and types only, so they trace and never wait for a device.
"""

from __future__ import annotations  # pytorch3d is tested under Python 3.9

from numbers import Integral, Real

import torch
from torch import Tensor

from point2vec.ops.dispatch import check_backend_name, operators
from point2vec.utils.errors import UserError

__all__ = ["ball_query", "farthest_point_sample", "knn"]


def farthest_point_sample(
    points: Tensor, count: int, start: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Choose `count` points of each cloud, each the farthest from those chosen before it.

    `points` is (B, N, 3), and `start` (B,) holds the first choices, index 0 by default. Returns
    distinct int64 indices (B, count) in the order chosen. The lowest index wins a tie.

    >>> line = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [4, 0, 0], [9, 0, 0]]])
    >>> farthest_point_sample(line, 3)
    tensor([[0, 3, 2]])
    """
    _check_clouds("points", points)
    _check_count("count", count, points)
    if start is not None:
        _check_start(start, points)
    check_backend_name(backend)
    return operators.farthest_point_sample(points.detach(), count, start, backend)


def knn(queries: Tensor, points: Tensor, k: int, *, backend: str | None = None) -> Tensor:
    """Find the `k` points nearest to each query.

    `queries` is (B, Q, 3) and `points` (B, N, 3). Returns distinct int64 indices (B, Q, k),
    nearest first. The lowest index wins a tie.

    >>> line = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [4, 0, 0], [9, 0, 0]]])
    >>> knn(torch.tensor([[[3.0, 0, 0]]]), line, 2)
    tensor([[[2, 1]]])
    """
    _check_search(queries, points, k)
    check_backend_name(backend)
    return operators.knn(queries.detach(), points.detach(), k, backend)


def ball_query(
    queries: Tensor, points: Tensor, k: int, radius: float, *, backend: str | None = None
) -> Tensor:
    """Find the first `k` points, in index order, that are closer than `radius` to each query.

    `queries` is (B, Q, 3) and `points` (B, N, 3). Returns int64 indices (B, Q, k). A short group
    is filled with its first point, and an empty one with the point nearest to the query.

    >>> line = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [4, 0, 0], [9, 0, 0]]])
    >>> ball_query(torch.tensor([[[3.0, 0, 0]]]), line, 3, radius=2.5)
    tensor([[[1, 2, 1]]])
    """
    _check_search(queries, points, k)
    if not isinstance(radius, Real) or not radius > 0:
        raise UserError(f"radius must be a positive number, not {radius!r}.")
    check_backend_name(backend)
    return operators.ball_query(queries.detach(), points.detach(), k, radius, backend)


def take(values: Tensor, index: Tensor) -> Tensor:
    """Pick rows from each cloud: (B, N, *rest) at indices (B, *shape) -> (B, *shape, *rest).

    As for `torch.gather`, an index below 0 or above N - 1 is an error.
    """
    batch_size, length = values.shape[:2]
    if index.dtype == torch.int32:
        index = index.long()
    # Looking the rows up costs no more kernels than adding offsets would, and checks the bounds.
    all_rows = torch.arange(batch_size * length, device=index.device).view(batch_size, length)
    rows = all_rows.expand(index.shape[0], length).gather(1, index.flatten(1))
    picked = values.flatten(0, 1).index_select(0, rows.flatten())
    return picked.unflatten(0, index.shape)


def with_xyz(points: Tensor, xyz: Tensor) -> Tensor:
    """Move points (..., 3 + C) to the positions `xyz` (..., 3), and keep their C other channels."""
    if points.shape[-1] == 3:
        return xyz
    channels = points[..., 3:]
    return torch.cat([xyz, channels], dim=-1)


def _check_clouds(name: str, clouds: Tensor) -> None:
    if not isinstance(clouds, Tensor):
        raise UserError(
            f"{name} must be a torch.Tensor, not {type(clouds).__name__}. "
            "Convert it with torch.as_tensor."
        )
    if clouds.ndim != 3 or clouds.shape[2] != 3:
        raise UserError(
            f"{name} must have shape (B, N, 3), not {tuple(clouds.shape)}. "
            f"For a single cloud, pass {name}[None]."
        )
    if not clouds.is_floating_point():
        raise UserError(f"{name} must be floating point, not {clouds.dtype}. Pass {name}.float().")


def _check_count(name: str, count: int, points: Tensor) -> None:
    is_integer = isinstance(count, (Integral, torch.SymInt)) and not isinstance(count, bool)
    if not is_integer or count < 1:
        raise UserError(f"{name} must be a positive integer, not {count!r}.")
    size = points.shape[1]
    if count > size:
        raise UserError(
            f"{name} is {count}, but each cloud has only {size} points. "
            f"Lower {name} or pass more points."
        )


def _check_start(start: Tensor, points: Tensor) -> None:
    start_type = start.dtype if isinstance(start, Tensor) else type(start).__name__
    if start_type not in (torch.int32, torch.int64):
        raise UserError(f"start must be an int64 or int32 tensor, not {start_type}.")
    if start.shape != points.shape[:1]:
        raise UserError(
            f"start must have shape ({len(points)},), an index for each cloud, "
            f"not {tuple(start.shape)}."
        )
    _check_device("start", start, points)


def _check_search(queries: Tensor, points: Tensor, k: int) -> None:
    _check_clouds("queries", queries)
    _check_clouds("points", points)
    if queries.shape[0] != points.shape[0]:
        raise UserError(
            "queries and points must have the same batch size, "
            f"not {len(queries)} and {len(points)}."
        )
    _check_device("queries", queries, points)
    _check_count("k", k, points)


def _check_device(name: str, tensor: Tensor, points: Tensor) -> None:
    if tensor.device != points.device:
        raise UserError(
            f"{name} is on {tensor.device} but points is on {points.device}. "
            "Move them to one device."
        )
