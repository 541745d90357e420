"""Random draws that follow from a position in the run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_from(*position: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The same draws every time, after which the caller's own draws go on where they were."""
    if device.type == "cpu":
        forked = torch.random.fork_rng(devices=[])
    else:
        forked = torch.random.fork_rng(devices=[device], device_type=device.type)
    with forked:
        torch.manual_seed(seed)
        yield
