"""What a run logs: the means of its steps, and the results of its evaluations."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Sized
from typing import Generic, TypeVar

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from point2vec.evaluation.metrics import interval
from point2vec.train import ranks
from point2vec.utils.errors import require

EVALUATION_PREFIXES = ("val_", "test_", "probe_", "val/", "test/")
_SHOWN_IN_THE_BAR = ("val_loss", "val_acc", "val_instance_miou", "val_miou")
T = TypeVar("T")


class RunningMeans:
    """Sums the metrics on their device, so that only a step that logs a row waits for it."""

    def __init__(self) -> None:
        # By the names that a step logs together. An objective may log a term in some steps only.
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._batches: Counter[str] = Counter()
        self._clouds = 0
        self._began = time.perf_counter()

    def add(self, metrics: dict[str, Tensor], clouds: int) -> None:
        names = tuple(metrics)
        values = torch.stack([value.detach().float() for value in metrics.values()])
        self._sums[names] = self._sums[names] + values if names in self._sums else values
        self._batches.update(names)
        self._clouds += clouds

    def on_this_rank(self) -> dict[str, Tensor]:
        means: dict[str, Tensor] = {}
        for names, sums in self._sums.items():
            for name, total in zip(names, sums, strict=True):
                means[name] = means.get(name, 0) + total / self._batches[name]
        return means

    def over_ranks(self, step: int) -> dict[str, float]:
        """Every rank must call this equally often."""
        rank_means: dict[str, float] = defaultdict(float)
        for names, sums in self._sums.items():
            for name, total in zip(names, sums.tolist(), strict=True):
                rank_means[name] += total / self._batches[name]
        all_ranks = ranks.gather(rank_means)
        means = {}
        for name in rank_means:
            values = [of_rank[name] for of_rank in all_ranks if name in of_rank]
            means[name] = sum(values) / len(values)
        require(
            math.isfinite(means["train_loss"]),
            f"Training diverged: the loss is {means['train_loss']} by step {step}. "
            "Lower --model.optimizer.lr, or use a --trainer.precision with more range.",
        )
        seconds = time.perf_counter() - self._began
        means["clouds_per_second"] = self._clouds * len(all_ranks) / seconds
        return means


def exact(value: float, device: torch.device) -> Tensor:
    """`self.log` would round a plain number to float32."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs lack float64
    return torch.tensor(value, dtype=dtype, device=device)


def position(trainer: Trainer, step: int) -> dict[str, float]:
    """Lightning files a row under its `step`. By itself it would count one fewer."""
    return {"epoch": trainer.current_epoch, "step": step}


def log_agreed(task: LightningModule, metrics: Mapping[str, float]) -> None:
    """Log, at the end of an evaluation, numbers that every rank has."""
    if task.trainer.state.fn == "fit":
        metrics = {**position(task.trainer, task.global_step), **metrics}
    for name, value in metrics.items():
        task.log(
            name,
            exact(value, task.device),
            prog_bar=name in _SHOWN_IN_THE_BAR,
            reduce_fx="max",  # the maximum of equal numbers is exact, and their mean may be rounded
            sync_dist=True,
        )


def describe(metrics: Mapping[str, float], clouds: int = 0) -> str:
    """Given the number of `clouds`, each accuracy that counts clouds has its 95% interval."""
    texts = []
    for name, value in metrics.items():
        text = f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}"
        _, _, metric = name.partition("_")
        if clouds and metric in ("acc", "top3_acc"):
            low, high = interval(value, clouds)
            text += f" (95%: {low:.3f} to {high:.3f})"
        texts.append(text)
    return ", ".join(texts)


def evaluation_metrics(logged: Mapping[str, Tensor]) -> dict[str, float]:
    """Those of `trainer.callback_metrics` that an evaluation logged."""
    metrics = {}
    for prefix in EVALUATION_PREFIXES:
        for name, value in logged.items():
            if name.startswith(prefix):
                metrics[name] = value.item()
    return metrics


def is_validating_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class EvaluationListener(Callback):
    """Hears of each validation, and of each probe in a run that has no validation data."""

    def on_evaluation(self, trainer: Trainer, row: dict[str, float]) -> None:
        """`row` has the epoch, the step and the metrics."""
        raise NotImplementedError

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        if not trainer.sanity_checking:
            metrics = evaluation_metrics(trainer.callback_metrics)
            self.on_evaluation(trainer, position(trainer, trainer.global_step) | metrics)


class CloudResults(Generic[T]):
    """One result for each cloud of an evaluation, however the clouds were dealt to the ranks."""

    def __init__(self) -> None:
        self._rank_results: dict[int, T] = {}

    def add(self, trainer: Trainer, indices: list[int] | None, results: Sequence[T]) -> None:
        """A stock loader gives no indices, but its DistributedSampler deals clouds out in turn."""
        if indices is None:
            done = len(self._rank_results)
            turns = range(done, done + len(results))
            indices = [turn * trainer.world_size + trainer.global_rank for turn in turns]
        self._rank_results.update(zip(indices, results, strict=True))

    def gather(self, trainer: Trainer) -> list[T]:
        """All ranks' results in the data set's order, without the repeats that pad a sampler."""
        results = ranks.gather_in_order(self._rank_results)
        self._rank_results = {}
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        if isinstance(loader, list):
            loader = loader[0]
        sampler = getattr(loader, "sampler", None)
        dataset = getattr(sampler, "dataset", None)
        if isinstance(sampler, DistributedSampler) and isinstance(dataset, Sized):
            return results[: len(dataset)]
        return results
