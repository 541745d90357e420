"""What the supervised tasks share: a head, and a transformer that may start out frozen."""

from dataclasses import dataclass
from typing import Literal

from torch import nn
from torch.optim import Optimizer

from point2vec.datasets.cloud_set import Batch
from point2vec.tasks.task import Task, TaskConfig


@dataclass(frozen=True)
class FineTuneConfig(TaskConfig):
    frozen_epochs: int | Literal["all"] = 0
    """Keep the transformer frozen for this many epochs, or "all". The rest of the model trains."""


class FineTune(Task):
    def unused_modules(self) -> list[nn.Module]:
        """Parts of the transformer that the head never reads, and DDP must not wait for."""
        return []

    def is_frozen(self, step: int) -> bool:
        epochs = self.config.frozen_epochs
        return epochs == "all" or step < epochs * self.plan.steps_per_epoch

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            # DDP only ever synchronises what needs a gradient when it wraps the model.
            self._require_gradients(not self.is_frozen(self.plan.total_steps - 1))

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self.config.frozen_epochs and self.trainer.strategy.model is self:  # without DDP
            self._require_gradients(not self.is_frozen(self.global_step))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(optimizer)
        if self.is_frozen(self.global_step):
            # None, not zero: weight decay would still move the weights.
            self.encoder.transformer.zero_grad(set_to_none=True)

    def _require_gradients(self, required: bool) -> None:
        self.encoder.transformer.requires_grad_(required)
        for module in self.unused_modules():
            module.requires_grad_(False)
