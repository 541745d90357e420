"""How long a run is, and what follows from the step alone: rates, decays, draws and counters.

The plan is arithmetic on this rank. `trainer.estimated_stepping_batches` would run collectives, and
start the loader before a resumed run's state is restored.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning import Trainer
from pytorch_lightning.utilities import CombinedLoader

from point2vec.train.lightning_private import training_loader
from point2vec.utils.errors import require, warn


@dataclass(frozen=True)
class Plan:
    batches_per_epoch: int  # on each rank
    steps_per_epoch: int
    total_steps: int
    is_stream: bool = False  # its loader has no length, and the whole run counts as one epoch

    def span(self, name: str, epochs: float | None, at_most: float, otherwise: float) -> int:
        """`epochs` in steps; or the fraction `otherwise` of the run, if that exceeds `at_most`."""
        if epochs is not None and epochs * self.steps_per_epoch <= at_most * self.total_steps:
            return round(epochs * self.steps_per_epoch)
        steps = round(otherwise * self.total_steps)
        if epochs is not None:
            warn(
                f"{name} is {epochs:g}, which is too long for this run of "
                f"{self.total_steps / self.steps_per_epoch:.4g} epochs. It takes {otherwise:.0%} "
                f"of the run instead. To choose, give at most {at_most:.0%} of the run."
            )
        return steps


def plan_of(trainer: Trainer) -> Plan:
    """The plan of the `fit` that is under way. The task computes it once, and all ask the task."""
    loader = training_loader(trainer)
    require(
        not isinstance(loader, CombinedLoader | dict | list | tuple),
        "A task trains on one DataLoader, with collate_fn=point2vec.collate, or on a "
        "point2vec.DataModule.",
    )
    batches = sized_len(loader)
    if batches is not None:
        return plan_for(trainer, batches)
    if isinstance(trainer.limit_train_batches, int):  # which cuts a stream into epochs
        return plan_for(trainer, trainer.limit_train_batches)
    require(
        trainer.max_steps != -1,
        "The training loader has no length, so the schedule needs Trainer(max_steps=...) or a "
        "whole number as limit_train_batches.",
    )
    plan = plan_for(trainer, trainer.max_steps * trainer.accumulate_grad_batches)
    return replace(plan, is_stream=True)


def plan_for(trainer: Trainer, batches: int) -> Plan:
    return plan_run(
        batches,
        accumulation=trainer.accumulate_grad_batches,
        limit_batches=trainer.limit_train_batches,
        max_epochs=trainer.max_epochs,
        max_steps=trainer.max_steps,
    )


def count_batches(length: int, world_size: int, batch_size: int, accumulation: int = 1) -> int:
    """Batches an epoch on each rank, without the clouds that do not fill a global batch."""
    global_batch_size = batch_size * world_size * accumulation
    require(
        length >= global_batch_size,
        f"The run would have no steps: {length} training clouds do not fill one global batch of "
        f"{global_batch_size}. Lower --data.global_batch_size or --data.batch_size.",
    )
    return length // global_batch_size * accumulation


def plan_run(
    batches: int,
    accumulation: int = 1,
    limit_batches: float = 1.0,
    max_epochs: int | None = None,
    max_steps: int = -1,
) -> Plan:
    """Count the optimizer steps of a run whose loader has `batches` batches on each rank.

    As in Lightning, an int `limit_batches` is a count, a float is a fraction, and -1 is no limit.

    >>> plan_run(count_batches(41_952, world_size=4, batch_size=128), max_epochs=800).total_steps
    64800
    """
    if isinstance(limit_batches, int):
        batches = min(batches, limit_batches)
    else:
        batches = min(batches, int(batches * limit_batches))
    steps_per_epoch = math.ceil(batches / accumulation)
    limits = []
    if max_steps != -1:
        limits.append(max_steps)
    if max_epochs is not None and max_epochs != -1:
        limits.append(max_epochs * steps_per_epoch)
    require(limits, "The schedule needs an end: set --trainer.max_epochs or --trainer.max_steps.")
    require(
        steps_per_epoch > 0 and min(limits) > 0,
        "The run would have no steps. Raise trainer.max_epochs, max_steps or limit_train_batches, "
        "or give the loader enough clouds for a batch.",
    )
    return Plan(batches, steps_per_epoch, min(limits))


def ramp(step: int, steps: int, start: float, end: float) -> float:
    """Linear from `start` to `end` over `steps`, and then constant."""
    if step >= steps:
        return end
    return start + (end - start) * step / steps


def learning_rate(step: int, warmup: int, total: int, peak: float, floor: float) -> float:
    """A linear warm-up from `floor`, then a cosine back to it."""
    floor = min(floor, peak)
    if step < warmup:
        return ramp(step, warmup, floor, peak)
    progress = (step - warmup) / max(total - warmup, 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


def seed_from(*position: int) -> None:
    (seed,) = np.random.SeedSequence(position).generate_state(1)
    torch.manual_seed(int(seed))


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """The same draws every time, after which the caller's own draws go on where they were."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.manual_seed(seed)
        yield
