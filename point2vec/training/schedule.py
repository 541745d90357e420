"""How long a run is, and its rate and decay at each step. Plain numbers: no tensors, no ranks."""

import math
from dataclasses import dataclass

from point2vec.errors import require, warn


@dataclass(frozen=True)
class Plan:
    batches_per_epoch: int  # on each rank
    steps_per_epoch: int
    total_steps: int

    def span(self, name: str, epochs: float | None, at_most: float, otherwise: float) -> int:
        """`epochs` in steps; or the share `otherwise` of the run, if that exceeds `at_most`."""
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

    As in Lightning, an int `limit_batches` is a count, a float is a share, and -1 is no limit.

    >>> plan_run(count_batches(41_952, world_size=4, batch_size=128), max_epochs=800).total_steps
    64800
    """
    limited = limit_batches if isinstance(limit_batches, int) else int(batches * limit_batches)
    batches = min(batches, limited)
    steps_per_epoch = math.ceil(batches / accumulation)
    limits = [max_steps] if max_steps != -1 else []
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
    return end if step >= steps else start + (end - start) * step / steps


def learning_rate(step: int, warmup: int, total: int, peak: float, floor: float) -> float:
    """A linear warm-up from `floor`, then a cosine back to it."""
    floor = min(floor, peak)
    if step < warmup:
        return ramp(step, warmup, floor, peak)
    progress = (step - warmup) / max(total - warmup, 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
