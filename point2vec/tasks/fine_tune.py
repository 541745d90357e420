"""What the supervised tasks share: a head, and an encoder that may be frozen or adapted."""

from typing import Self, TypeVar

from pytorch_lightning import Callback
from torch import nn

from point2vec.callbacks.freezing import FreezeTransformer
from point2vec.configuration.tasks import FineTuneConfig
from point2vec.datasets.batch import Batch
from point2vec.datasets.description import DataDescription
from point2vec.errors import require, warn
from point2vec.nn.lora import add_adapters
from point2vec.tasks.task import Result, Task
from point2vec.training.optimizer import Optimization

Config = TypeVar("Config", bound=FineTuneConfig)


class FineTune(Task[Config, Result]):
    def __init__(self, config: Config, data: DataDescription, optimization: Optimization) -> None:
        super().__init__(config, data, optimization)
        if config.lora.rank:
            self.encoder.requires_grad_(False)
            add_adapters(self.encoder.transformer, config.lora)
            self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.lora.rank:  # frozen means BatchNorm's statistics too
            for module in self.encoder.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def configure_callbacks(self) -> list[Callback]:
        epochs = self.config.frozen_epochs
        return [FreezeTransformer(epochs)] if epochs else []

    def on_fit_start(self) -> None:
        freezes = {"frozen_epochs": self.config.frozen_epochs, "lora.rank": self.config.lora.rank}
        for key, value in freezes.items():
            if value and self.config.pretrained_ckpt_path is None:
                warn(
                    f"model.{key} freezes an untrained transformer. "
                    "Give --model.pretrained_ckpt_path, or add -c from_scratch."
                )

    def require_classes(self, batch: Batch) -> None:
        classes, labels = len(self.manifest.class_names), batch.labels
        require(
            labels.min() >= 0 and labels.max() < classes,
            f"Each cloud needs a label from 0 to {classes - 1}, as in (cloud, label). "
            f"This batch has {labels.unique().tolist()}, where -1 stands for none.",
        )
