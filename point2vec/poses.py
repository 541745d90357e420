"""For `up_axis any`. A cloud on its principal axes may still lie in four ways. Internal.

Training draws one of them, and evaluation averages over all, so the pose in the file has no effect.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from point2vec.channels import Channel, count_columns, first_column

_HALF_TURNS = (1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)


def pose_signs(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    """A row (4, 3 + C) for each pose, by which to multiply points and their channels."""
    at, rows = first_column(channels, "normal"), []
    for turn in _HALF_TURNS:
        rows.append([*turn, *[1] * count_columns(channels)])
        if at is not None:
            rows[-1][at : at + 3] = turn
    return points.new_tensor(rows)


def in_a_random_pose(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    drawn = torch.randint(len(_HALF_TURNS), (len(points), 1), device=points.device)
    return points * pose_signs(points, channels)[drawn]


def mean_over_poses(
    compute: Callable[..., Tensor], channels: Sequence[Channel], *clouds: Tensor
) -> Tensor:
    """`compute(*clouds)`, with all of them turned alike. The first has the channels, if any has."""
    poses = pose_signs(clouds[0], channels)
    results = [compute(*(one * signs[: one.shape[-1]] for one in clouds)) for signs in poses]
    return torch.stack(results).mean(0)
