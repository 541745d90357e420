"""Check a back end against the plain one on small inputs."""

from __future__ import annotations

import torch
from torch import Tensor

from point2vec.ops.backends import Kernels
from point2vec.ops.backends import torch as plain

CLOUD_SIZES = (1000, 8200)  # kernels take another path for clouds that do not fit in registers


def find_disagreement(kernels: Kernels, device: torch.device) -> str | None:
    """Say which op differs from the plain version, or return None if all agree."""
    generator = torch.Generator().manual_seed(0)
    for size in CLOUD_SIZES:
        points, queries = _whole_numbers(size, generator), _whole_numbers(3, generator)
        queries[:, 0] += 512  # an empty ball
        calls = {
            "farthest_point_sample": (points, 6, torch.tensor([0, size - 1], device="cpu")),
            "knn": (queries, points, 4),
            "ball_query": (queries, points, 8, 50.0),
        }
        for op, arguments in calls.items():
            moved = [x.to(device) if isinstance(x, Tensor) else x for x in arguments]
            if not torch.equal(getattr(kernels, op)(*moved).cpu(), getattr(plain, op)(*arguments)):
                return f"its {op} disagrees with the plain version"
    return None


def _whole_numbers(size: int, generator: torch.Generator) -> Tensor:
    """Two clouds whose squared distances are exact in float32, however a back end rounds."""
    return torch.randint(512, (2, size, 3), generator=generator, dtype=torch.float32, device="cpu")
