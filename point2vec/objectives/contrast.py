"""InfoNCE (van den Oord et al., 2018): each cloud's target must be told from the other clouds'."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


def contrast(predictions: Tensor, rivals: Tensor, temperature: float) -> Tensor:
    """Of (M, B, C), whose targets are the first B of the `rivals` (R, C)."""
    cosines = F.normalize(predictions, dim=-1) @ F.normalize(rivals, dim=-1).T
    own = (cosines.float() / temperature).log_softmax(-1).diagonal(dim1=1, dim2=2)
    return -2 * temperature * own.mean()  # as in MoCo v3, this gives it the scale of BYOL's loss


def rivals_of(targets: Tensor, is_training: bool) -> Tensor:
    """Those of all ranks, this one's first, so that the number of devices does not matter.

    In validation the ranks are not in step, and each keeps to its own.
    """
    if not (is_training and dist.is_available() and dist.is_initialized()):
        return targets
    gathered = [torch.empty_like(targets) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, targets.contiguous())
    return torch.cat(gathered).roll(-dist.get_rank() * len(targets), dims=0)
