"""For `up_axis any`. A cloud on its principal axes may still lie in four ways. Internal.

Training draws one of them, and evaluation averages over all, so the pose in the file has no effect.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from point2vec.channels import Channel

_POSES = 4  # as it is, and after half a turn about x, y or z


def pose_signs(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    """A row (4, 3 + C) for each pose, by which to multiply points and their channels."""
    # Computed on the device, since copying a table from the host would wait for a GPU.
    poses = torch.arange(_POSES, device=points.device)[:, None]
    turns = 2 * ((poses == 0) | (poses == poses[1:].T)).to(points.dtype) - 1
    columns = [turns]
    for channel in channels:
        own = turns if channel.name == "normal" else turns.new_ones(_POSES, channel.width)
        columns += [own, turns.new_ones(_POSES, 1)]
    return torch.cat(columns, dim=1)


def in_a_random_pose(points: Tensor, channels: Sequence[Channel]) -> Tensor:
    drawn = torch.randint(_POSES, (len(points), 1), device=points.device)
    return points * pose_signs(points, channels)[drawn]


def mean_over_poses(
    compute: Callable[..., Tensor], channels: Sequence[Channel], *clouds: Tensor
) -> Tensor:
    """`compute(*clouds)`, with all of them turned alike. The first has the channels, if any has."""
    poses = pose_signs(clouds[0], channels)
    results = [compute(*(one * signs[: one.shape[-1]] for one in clouds)) for signs in poses]
    return torch.stack(results).mean(0)
