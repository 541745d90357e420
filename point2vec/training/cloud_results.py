"""One result for each cloud of an evaluation, however the clouds were dealt to the ranks."""

from collections.abc import Sequence, Sized
from typing import Generic, TypeVar

from pytorch_lightning import Trainer
from torch.utils.data import DistributedSampler

from point2vec.training import ranks

T = TypeVar("T")


class CloudResults(Generic[T]):
    def __init__(self) -> None:
        self.own: dict[int, T] = {}

    def add(self, trainer: Trainer, indices: list[int] | None, results: Sequence[T]) -> None:
        """A stock loader gives no indices, but its DistributedSampler deals clouds out in turn."""
        if indices is None:
            turns = range(len(self.own), len(self.own) + len(results))
            indices = [turn * trainer.world_size + trainer.global_rank for turn in turns]
        self.own.update(zip(indices, results, strict=True))

    def gather(self, trainer: Trainer) -> list[T]:
        """Everyone's results in the data set's order, without the repeats that pad a sampler."""
        results, self.own = ranks.gather_in_order(self.own), {}
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        sampler = getattr(loader[0] if isinstance(loader, list) else loader, "sampler", None)
        dataset = getattr(sampler, "dataset", None)
        if isinstance(sampler, DistributedSampler) and isinstance(dataset, Sized):
            return results[: len(dataset)]
        return results
