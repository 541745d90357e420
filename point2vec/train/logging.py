"""What a run logs: means of its steps, results of its evaluations, metrics.csv, and W&B."""

import csv
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only
from torch import Tensor
from torch.utils.data import DistributedSampler

from point2vec.evaluation.metrics import interval
from point2vec.train import ranks
from point2vec.train.trainer import callbacks_of
from point2vec.utils.errors import UserError, require, warn
from point2vec.utils.files import replacing

_SHOWN_IN_THE_BAR = ("val_loss", "val_acc", "val_instance_miou", "val_miou")
_OF_EVALUATION = ("val_", "test_", "probe_")
_CPU = torch.device("cpu")
T = TypeVar("T")


class RunningMeans:
    """Sums the metrics on their device, so that only a step that logs a row waits for it."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.sums = torch.zeros(0)
        self.batches = self.clouds = 0
        self.began = time.perf_counter()

    def add(self, metrics: dict[str, Tensor], clouds: int) -> None:
        values = torch.stack([value.detach().float() for value in metrics.values()])
        self.sums = self.sums + values if self.batches else values
        self.names = list(metrics)
        self.batches += 1
        self.clouds += clouds

    def on_this_rank(self) -> dict[str, Tensor]:
        return dict(zip(self.names, self.sums / self.batches, strict=True))

    def over_ranks(self, step: int) -> dict[str, float]:
        """Every rank must call this equally often."""
        everyone = ranks.gather([total / self.batches for total in self.sums.tolist()])
        columns = zip(self.names, zip(*everyone, strict=True), strict=True)
        means = {name: sum(column) / len(column) for name, column in columns}
        require(
            math.isfinite(means["train_loss"]),
            f"Training diverged: the loss is {means['train_loss']} by step {step}. "
            "Lower --model.optimizer.lr, or use a --trainer.precision with more range.",
        )
        seconds = time.perf_counter() - self.began
        return means | {"clouds_per_second": self.clouds * len(everyone) / seconds}


def log_step(task: Any, step: int) -> None:
    """Metrics are means since the last row. A row also averages them over the ranks."""

    def log(numbers: Mapping[str, float]) -> None:
        task.log_dict({name: exact(value, _CPU) for name, value in numbers.items()})

    every = getattr(task.trainer, "log_every_n_steps", 0)
    if not every:  # barebones
        return
    if step % every == 0 or step == task.plan.total_steps:
        means, task.means = task.means.over_ranks(step), RunningMeans()
        task.check_health(means, step)
        speed = means.pop("clouds_per_second")
        log(position(task.trainer, step) | means)
        task.log("loss", means["train_loss"], prog_bar=True, logger=False)
        task.log("clouds_per_second", speed, prog_bar=True)
    elif _is_read_between_rows(task.trainer):
        log(position(task.trainer, step))
        task.log_dict(task.means.on_this_rank())
    else:
        return
    log(task.schedule_metrics())


def exact(value: float, device: torch.device) -> Tensor:
    """`self.log` would round a plain number to float32."""
    dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs lack float64
    return torch.tensor(value, dtype=dtype, device=device)


def position(trainer: Trainer, step: int) -> dict[str, float]:
    """Lightning files a row under its `step`. By itself it would count one fewer."""
    return {"epoch": trainer.current_epoch, "step": step}


def _is_read_between_rows(trainer: Trainer) -> bool:
    """Whether this step's metrics may have a reader. `self.log` costs milliseconds a step."""
    callbacks = callbacks_of(trainer)
    monitored = [getattr(callback, "monitor", None) for callback in callbacks]
    monitored += [config.monitor for config in trainer.lr_scheduler_configs]
    return (
        trainer.is_last_batch
        or any(isinstance(name, str) and not name.startswith(_OF_EVALUATION) for name in monitored)
        or any(isinstance(callback, Timer) for callback in callbacks)  # a sudden stop logs a row
    )


def log_agreed(task: LightningModule, metrics: Mapping[str, float]) -> None:
    """Log, at the end of an evaluation, numbers that every rank has."""
    if task.trainer.state.fn == "fit":
        metrics = {**position(task.trainer, task.global_step), **metrics}
    # The maximum of equal numbers is exact, where their mean may be rounded.
    log = partial(task.log, reduce_fx="max", sync_dist=True)
    for name, value in metrics.items():
        log(name, exact(value, task.device), prog_bar=name in _SHOWN_IN_THE_BAR)


def describe(metrics: Mapping[str, float], clouds: int = 0) -> str:
    """Given the number of `clouds`, each accuracy that counts clouds has its 95% interval."""

    def told(name: str, value: float) -> str:
        if isinstance(value, int):
            return f"{name} {value}"
        if clouds and name.partition("_")[2] in ("acc", "top3_acc"):
            return "{} {:.4f} (95%: {:.3f} to {:.3f})".format(name, value, *interval(value, clouds))
        return f"{name} {value:.4f}"

    return ", ".join(told(*metric) for metric in metrics.items())


def evaluation_metrics(logged: Mapping[str, Tensor]) -> dict[str, float]:
    """Those of `trainer.callback_metrics` that an evaluation logged."""
    names = (name for kind in _OF_EVALUATION for name in logged if name.startswith(kind))
    return {name: logged[name].item() for name in names}


def latest_validation(trainer: Trainer) -> dict[str, float]:
    """The epoch, the step and the metrics."""
    return position(trainer, trainer.global_step) | evaluation_metrics(trainer.callback_metrics)


def is_validating_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class CloudResults(Generic[T]):
    """One result for each cloud of an evaluation, however the clouds were dealt to the ranks."""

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


class CsvLog(Logger):
    """metrics.csv. Unlike Lightning's logger, it continues a resumed run's rows and never lags.

    While a spreadsheet locks the file, as on Windows, the log goes on in a copy beside it.
    """

    name = version = ""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.csv"
        self.columns: list[str] = []
        self._file = self.path  # the one with all rows

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def continue_from(self, earlier: Path, step: int) -> None:
        """Begin with the rows of `earlier` up to `step`."""
        if _copy_of(earlier).is_file():  # that run ended while its file was locked
            earlier = _copy_of(earlier)
        if earlier.is_file():
            rows = [row for row in _read(earlier) if str(row.get("step")).isdecimal()]
            self._rewrite([row for row in rows if int(row["step"]) <= step])

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {"step": step, **metrics}
        if "epoch" in metrics:
            row["epoch"] = int(metrics["epoch"])  # `self.log` makes a float of everything
        self._move_back()
        if row.keys() <= set(self.columns):
            try:
                with self._file.open("a", newline="", encoding="utf-8") as file:
                    csv.DictWriter(file, self.columns).writerow(row)
                return
            except PermissionError:
                pass  # it is locked
            except OSError as error:
                raise UserError(f"{self._file}: cannot be written ({error.strerror}).") from error
        self._rewrite([*(_read(self._file) if self.columns else []), row])

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self._move_back()
        if self._file != self.path:
            warn(
                f"{self.path}: is open in another program, and lacks the latest rows. Close it, "
                f"and put {self._file.name} in its place, which has them all."
            )

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        """Through the copy, so that a locked file is found without losing a row."""
        self.columns = list(dict.fromkeys(column for row in rows for column in row))
        self._file = _copy_of(self.path)
        with replacing(self._file) as draft, draft.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self.columns)
            writer.writeheader()
            writer.writerows(rows)
        self._move_back()

    def _move_back(self) -> None:
        if self._file != self.path:
            with suppress(OSError):
                self._file = self._file.replace(self.path)


def _copy_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.new")


def _read(path: Path) -> list[dict[str, Any]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@contextmanager
def continuing_wandb(folder: Path, resumed: Mapping[str, Any] | None) -> Iterator[None]:
    """Keep W&B's files in the run's folder, and a resumed run in the same W&B run.

    What the user has set, in the environment or on the logger, wins.
    """
    defaults = {"WANDB_DIR": str(folder), "WANDB_RUN_ID": (resumed or {}).get("wandb_id")}
    ours = {key: str(value) for key, value in defaults.items() if value and key not in os.environ}
    was_running, exit_code = _current_run() is not None, 1
    os.environ.update(ours)
    try:
        yield
        exit_code = 0
    finally:  # or a later run in this process would log into this one
        if not was_running and _current_run() is not None:
            sys.modules["wandb"].finish(exit_code)
            sys.modules["wandb"].teardown()  # it reads the environment only once
        for key in ours:
            os.environ.pop(key, None)


def wandb_id(trainer: Trainer) -> str | None:
    return next((one.version for one in trainer.loggers if isinstance(one, WandbLogger)), None)


def _current_run() -> object:
    return getattr(sys.modules.get("wandb"), "run", None)
