"""Which clouds each rank sees. Both samplers yield lists of indices.

They are DistributedSamplers so that a stock Trainer does not divide their work once more.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler


@dataclass
class TrainingSampler(DistributedSampler[list[int]]):
    """Cuts each shuffled epoch into global batches, and those into the ranks' shares.

    The order follows from the seed and the optimizer step alone. So a resumed run continues
    where it stopped, and every step sees the same clouds on any number of devices.
    """

    length: int
    batch_size: int
    accumulation: int
    steps_per_epoch: int
    rank: int
    world_size: int
    seed: int
    current_step: Callable[[], int]
    is_endless: bool = False  # each epoch has items of its own, which are numbered on
    labels: np.ndarray | None = None  # given if every class is to come equally often

    def __len__(self) -> int:
        global_batch_size = self.batch_size * self.world_size * self.accumulation
        return self.length // global_batch_size * self.accumulation

    def __iter__(self) -> Iterator[list[int]]:
        epoch, step = divmod(self.current_step(), self.steps_per_epoch)
        random = np.random.default_rng([self.seed, epoch])
        order = random.permutation(self.length)
        if self.labels is not None:
            order = random.permutation(_balanced(order, self.labels))
        order += epoch * self.length * self.is_endless
        for batch in range(step * self.accumulation, len(self)):
            first = (batch * self.world_size + self.rank) * self.batch_size
            yield order[first : first + self.batch_size].tolist()


def _balanced(order: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As many clouds again. A rare class repeats its own, and a common one leaves some out."""
    classes = np.unique(labels)
    share = -(-len(order) // len(classes))
    return np.concatenate([np.resize(order[labels[order] == label], share) for label in classes])


@dataclass
class EvaluationSampler(DistributedSampler[list[int]]):
    batches: list[list[int]]

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def evaluation_batches(length: int, batch_size: int, rank: int, world_size: int) -> list[list[int]]:
    """Deal out the same batches whatever the number of ranks, so that each cloud counts once.

    A rank that comes up short gets an empty batch, and so stays in step with the others.
    """
    batches = [list(range(i, min(i + batch_size, length))) for i in range(0, length, batch_size)]
    batches += [[] for _ in range(-len(batches) % world_size)]
    return batches[rank::world_size]
