"""Check a back end against the plain one on a small input."""

from __future__ import annotations

import torch

from point2vec.ops.backends import Kernels
from point2vec.ops.backends import torch as plain


def find_disagreement(kernels: Kernels, device: torch.device) -> str | None:
    """Say which op differs from the plain version, or return None if all agree."""
    # On a lattice every distance is exact however a back end rounds, so the indices must be
    # equal. Ties and duplicates are common there too.
    generator = torch.Generator().manual_seed(0)
    lattice = torch.randint(8, (2, 208, 3), generator=generator, device="cpu").float()
    points, queries = lattice[:, :200].contiguous(), lattice[:, 200:].contiguous()
    queries[:, 0] += 16  # an empty ball
    calls = {
        "farthest_point_sample": (points, 12, torch.tensor([0, 199], device="cpu")),
        "knn": (queries, points, 6),
        "ball_query": (queries, points, 6, 1.5),
    }
    for op, arguments in calls.items():
        moved = [x.to(device) if isinstance(x, torch.Tensor) else x for x in arguments]
        if not torch.equal(getattr(kernels, op)(*moved).cpu(), getattr(plain, op)(*arguments)):
            return f"its {op} disagrees with the plain version"
    return None
