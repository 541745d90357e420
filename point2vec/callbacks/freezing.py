"""Keeps the transformer still while the rest of the model finds its feet."""

from typing import Any, Literal

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from point2vec.training.planning import plan_of
from point2vec.training.task_protocol import as_task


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
        plan = plan_of(trainer)
        is_endless = self._epochs == "all"
        self._until = plan.total_steps if is_endless else int(self._epochs) * plan.steps_per_epoch
        transformer = as_task(task).encoder.transformer
        self._parameters = [weight for weight in transformer.parameters() if weight.requires_grad]
        # DDP only ever synchronises what needs a gradient when it wraps the model.
        self._require_gradients(self._until < plan.total_steps)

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
