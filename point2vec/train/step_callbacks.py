"""What happens around each training step under any Trainer. A task adds these by itself."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from point2vec.data.batches import Batch
from point2vec.train import ranks
from point2vec.train.datamodule import as_task
from point2vec.train.logging import EVALUATION_PREFIXES, RunningMeans, exact, position
from point2vec.train.optimizer import step_was_skipped
from point2vec.train.schedule import ramp
from point2vec.train.trainer import callbacks_of
from point2vec.utils.errors import require, warn

# Below these spreads over a cloud's patches, the model no longer tells patches apart.
_LEAST_HEALTHY = {"prediction_std": 0.01, "target_std": 0.1}
_BATCHES_TO_COMPARE = 4
_CPU = torch.device("cpu")


class UpdateTeachers(Callback):
    """The exponential moving average: each teacher follows its student after every optimizer step.

    The update is a hook of the optimizer. The count of updates stays on the task, so that a loaded
    task goes on where it was.
    """

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not task.teachers():
            return
        config = task.teacher_config()
        self._ramp_steps = 0
        if config.decay_start != config.decay_end:
            key = f"{task.teacher_key}.ramp_epochs"
            self._ramp_steps = task.plan.span(key, config.ramp_epochs, at_most=1.0, otherwise=0.25)
        # Lightning's hooks also fire while gradients accumulate, and after an overflow. The
        # optimizer is the trainer's, so that this holds for any `configure_optimizers`.
        trainer.optimizers[0].register_step_post_hook(partial(self._update, task))

    def decay(self, task: Any) -> float:
        """For the coming update. The first one copies the student."""
        if not task.teacher_updates:
            return 0.0
        config = task.teacher_config()
        return ramp(task.teacher_updates, self._ramp_steps, config.decay_start, config.decay_end)

    def _update(self, task: Any, optimizer: Optimizer, *_: Any) -> None:
        if step_was_skipped(optimizer):
            return
        decay = self.decay(task)
        for teacher, student in task.teachers():
            teacher.follow(student, decay)
        task.teacher_updates += 1


class TellProgress(Callback):
    """Sets the objective's `step` and `progress`."""

    def on_train_batch_start(self, trainer: Trainer, task: Any, *_: Any) -> None:
        self._tell(task, as_tensors=task.config.compile)  # a new number would compile anew

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        if trainer.state.fn == "fit":
            self._tell(task, as_tensors=False)

    def _tell(self, task: Any, as_tensors: bool) -> None:
        step = task.global_step
        progress = min(step / task.plan.total_steps, 1.0)
        if as_tensors:
            step = torch.full((), step, device=task.device)
            progress = torch.full((), progress, device=task.device)
        task.objective.step = step
        task.objective.progress = progress


class LogMeans(Callback):
    """Logs what a step gives to `log_means`, with the rate and the decay, and warns of a collapse.

    A row has the means since the row before, over all ranks.
    """

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self._means = RunningMeans()
        self._collapsed: set[str] = set()

    def on_train_batch_start(
        self, trainer: Trainer, task: Any, batch: Batch, batch_idx: int
    ) -> None:
        self._clouds = len(batch.points)
        is_full = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        self._ends_a_step = is_full or trainer.is_last_batch

    def on_before_backward(self, trainer: Trainer, task: Any, loss: Tensor) -> None:
        metrics = task.step_metrics
        task.step_metrics = {}
        if "train_loss" not in metrics:  # a user's own step
            metrics["train_loss"] = loss * trainer.accumulate_grad_batches
        self._means.add(metrics, self._clouds)
        every = getattr(trainer, "log_every_n_steps", 0)  # 0 in a barebones Trainer
        if not (self._ends_a_step and every):
            return

        step = trainer.global_step + 1
        if step % every == 0 or step == task.plan.total_steps:
            self._log_row(trainer, task, step)
        elif _is_read_between_rows(trainer):
            _log_numbers(task, position(trainer, step))
            task.log_dict(self._means.on_this_rank())
        else:
            return
        _log_numbers(task, _schedule(trainer, task))

    def _log_row(self, trainer: Trainer, task: Any, step: int) -> None:
        means = self._means.over_ranks(step)
        self._means = RunningMeans()
        self._warn_of_collapse(means, step)
        speed = means.pop("clouds_per_second")
        _log_numbers(task, position(trainer, step) | means)
        task.log("loss", means["train_loss"], prog_bar=True, logger=False)
        task.log("clouds_per_second", speed, prog_bar=True)

    def _warn_of_collapse(self, means: dict[str, float], step: int) -> None:
        for name, least in _LEAST_HEALTHY.items():
            if means.get(name, least) < least and name not in self._collapsed:
                self._collapsed.add(name)
                warn(
                    f"Collapse: {name} is {means[name]:.2g} at step {step}, and "
                    f"should stay above {least}. Unless it recovers, this run learns nothing: "
                    "lower the learning rate, or raise the teacher's decay."
                )


def _log_numbers(task: LightningModule, numbers: dict[str, float]) -> None:
    task.log_dict({name: exact(value, _CPU) for name, value in numbers.items()})


def _schedule(trainer: Trainer, task: Any) -> dict[str, float]:
    """What the coming optimizer step will use."""
    values = {"lr": trainer.optimizers[0].param_groups[0]["lr"]}
    for callback in callbacks_of(trainer):
        if isinstance(callback, UpdateTeachers) and task.teachers():
            values["ema_decay"] = callback.decay(task)
    return values


def _is_read_between_rows(trainer: Trainer) -> bool:
    """Whether this step's metrics may have a reader. `self.log` costs milliseconds a step."""
    callbacks = callbacks_of(trainer)
    if trainer.is_last_batch:
        return True
    if any(isinstance(callback, Timer) for callback in callbacks):  # a sudden stop logs a row
        return True
    for reader in (*callbacks, *trainer.lr_scheduler_configs):
        name = getattr(reader, "monitor", None)
        if isinstance(name, str) and not name.startswith(EVALUATION_PREFIXES):
            return True
    return False


class CheckBatches(Callback):
    """Looks after two things that a user's own loader may bring.

    A lone cloud that is left over at the end of an epoch uses BatchNorm's running statistics. A
    loader that gives every rank the same clouds, as an unsplit stream does, is refused.
    """

    def __init__(self) -> None:
        self._modes = ExitStack()

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        sampler = getattr(trainer.train_dataloader, "sampler", None)
        self._may_be_unsplit = trainer.world_size > 1 and not isinstance(
            sampler, DistributedSampler
        )
        self._equal_batches = 0

    def on_train_batch_start(
        self, trainer: Trainer, task: Any, batch: Batch, batch_idx: int
    ) -> None:
        if self._may_be_unsplit:
            self._compare_ranks(batch)
        if task.compares_clouds and len(batch.points) == 1:
            task.require_two_clouds(batch_idx > 0)
            kinds = nn.BatchNorm1d | nn.SyncBatchNorm
            norms = [module for module in task.modules() if isinstance(module, kinds)]
            self._modes.enter_context(evaluating(*norms))

    def on_train_batch_end(self, *_: Any) -> None:
        self._modes.close()

    def on_exception(self, *_: Any) -> None:
        self._modes.close()

    def _compare_ranks(self, batch: Batch) -> None:
        checksums = ranks.gather(batch.points.abs().sum().item())
        if len(set(checksums)) > 1:
            self._may_be_unsplit = False
            return
        self._equal_batches += 1
        require(
            self._equal_batches < _BATCHES_TO_COMPARE,
            "Every rank gets the same clouds, so the further devices add nothing. A stream must "
            "split itself by rank, as WebDataset's nodesplitter does. Any other loader needs "
            "trainer.use_distributed_sampler true.",
        )


class FreezeTransformer(Callback):
    """Freezes the encoder's transformer for the first `epochs` epochs, or for "all".

    Unlike setting `requires_grad` by hand, this keeps the ranks equal under DDP. A task installs it
    by itself when `model.frozen_epochs` is set.
    """

    def __init__(self, epochs: int | Literal["all"]) -> None:
        self._epochs = epochs
        self._parameters: list[nn.Parameter] = []

    def setup(self, trainer: Trainer, task: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        as_task(task).require_data()  # which may build the encoder anew
        weights = as_task(task).encoder.transformer.parameters()
        self._parameters = [weight for weight in weights if weight.requires_grad]
        # DDP only ever synchronises what needs a gradient when it wraps the model.
        self._require_gradients(self._epochs != "all")

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        steps = as_task(task).plan.steps_per_epoch
        self._until = math.inf if self._epochs == "all" else self._epochs * steps

    def on_train_batch_start(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if trainer.strategy.model is task:  # without DDP, the gradients need not be computed
            self._require_gradients(trainer.global_step >= self._until)

    def on_before_optimizer_step(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step < self._until:
            for weight in self._parameters:
                weight.grad = None  # not zero: weight decay would still move the weights

    def teardown(self, *_: Any, **__: Any) -> None:
        self._require_gradients(True)

    def on_exception(self, *_: Any) -> None:
        self.teardown()

    def _require_gradients(self, required: bool) -> None:
        for weight in self._parameters:
            weight.requires_grad_(required)


@contextmanager
def evaluating(*networks: nn.Module) -> Iterator[None]:
    """Afterwards each module is in its own mode again, which for a frozen one is not `train`."""
    modes = {module: module.training for network in networks for module in network.modules()}
    for network in networks:
        network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
