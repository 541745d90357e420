"""Plain numbers through `self.log`, without being rounded to float32 on the way."""

from collections.abc import Mapping

import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor

from point2vec.training.lightning_private import callbacks_of

_SHOWN_IN_THE_BAR = ("val_loss", "val_acc", "val_instance_miou", "val_miou")
_OF_EVALUATION = ("val_", "test_", "probe_")


def exact(value: float, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs lack float64
    return torch.tensor(value, dtype=dtype, device=device)


def position(task: LightningModule, step: int) -> dict[str, float]:
    """Lightning files a row under its `step`. By itself it would count one fewer."""
    return {"epoch": task.current_epoch, "step": step}


def is_read_between_rows(trainer: Trainer) -> bool:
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
        metrics = {**position(task, task.global_step), **metrics}
    for name, value in metrics.items():
        # The maximum of equal numbers is exact, where their mean may be rounded.
        task.log(
            name,
            exact(value, task.device),
            prog_bar=name in _SHOWN_IN_THE_BAR,
            reduce_fx="max",
            sync_dist=True,
        )


def describe(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}"
        for name, value in metrics.items()
    )


def evaluation_metrics(logged: Mapping[str, Tensor]) -> dict[str, float]:
    """Those of `trainer.callback_metrics` that an evaluation logged."""
    names = (name for kind in _OF_EVALUATION for name in logged if name.startswith(kind))
    return {name: logged[name].item() for name in names}
