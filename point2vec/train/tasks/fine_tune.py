"""What the supervised tasks share: a head, and an encoder that may be frozen or adapted."""

from dataclasses import replace
from typing import Any, Literal, Self

from pytorch_lightning import Callback
from torch import nn

from point2vec.data.batches import Batch
from point2vec.nn.lora import ADAPTER_KEYS, LoraConfig, add_adapters
from point2vec.train.step_callbacks import FreezeTransformer
from point2vec.train.tasks.base import Result, Task
from point2vec.train.tasks.blueprint import given_labels
from point2vec.utils.errors import require, warn


class FineTune(Task[Result]):
    def __init__(
        self,
        *,
        frozen_epochs: int | Literal["all"] = 0,
        lora: LoraConfig = LoraConfig(),
        **settings: Any,
    ) -> None:
        """The settings of every supervised task.

        Args:
            frozen_epochs: Keep the transformer frozen for this many epochs, or "all". The rest of
                the model trains.
            lora: Low-rank adapters, which train in place of the encoder.
        """
        super().__init__(**settings)
        self.config.frozen_epochs = frozen_epochs
        self.config.lora = lora

    def take_labels(self, classes: Any, parts: Any = None) -> None:
        """Those that the constructor is given. Data that has its own must agree with them."""
        class_names, part_labels = given_labels(classes, parts)
        blueprint = self.blueprint
        if not blueprint.class_names and blueprint.parts is None:
            self.blueprint = replace(blueprint, class_names=class_names, parts=part_labels)
            return
        is_count = isinstance(classes, int) and classes == len(blueprint.class_names)
        require(
            classes is None or is_count or class_names == blueprint.class_names,
            f"model.classes is {classes}, but the data has {', '.join(blueprint.class_names)}.",
        )
        require(
            parts is None or part_labels == blueprint.parts,
            f"model.parts is {parts}, but the data has {blueprint.parts}.",
        )

    @property
    def lacks_labels(self) -> bool:
        blueprint = self.blueprint
        return self.awaits_data and not blueprint.class_names and blueprint.parts is None

    def build_extras(self) -> None:
        has_adapters = any(key.endswith(ADAPTER_KEYS) for key in self.encoder.state_dict())
        if self.config.lora.rank and not has_adapters:
            self.encoder.requires_grad_(False)
            add_adapters(self.encoder.transformer, self.config.lora)
            self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.config.lora.rank:  # frozen means BatchNorm's statistics too
            for module in self.encoder.modules():
                if isinstance(module, nn.modules.batchnorm._BatchNorm):
                    module.eval()
        return self

    def configure_callbacks(self) -> list[Callback]:
        callbacks = super().configure_callbacks()
        if self.config.frozen_epochs:
            callbacks.append(FreezeTransformer(self.config.frozen_epochs))
        return callbacks

    def on_fit_start(self) -> None:
        freezes = {"frozen_epochs": self.config.frozen_epochs, "lora.rank": self.config.lora.rank}
        for key, value in freezes.items():
            if value and self.config.pretrained_ckpt_path is None:
                warn(
                    f"model.{key} freezes an untrained transformer. "
                    "Give --model.pretrained_ckpt_path, or add -c from_scratch."
                )

    def check_labels(self, batch: Batch) -> None:
        require(not batch.label_problem, batch.label_problem)

    def require_classes(self, batch: Batch) -> None:
        count = len(self.manifest.class_names)
        labels = batch.labels
        require(
            labels.min() >= 0 and labels.max() < count,
            f"Each cloud needs a label from 0 to {count - 1}, as in (cloud, label). "
            f"This batch has {labels.unique().tolist()}, where -1 stands for none.",
        )


def source_of(evaluated: Any, index: int) -> tuple[str, int]:
    """A cloud's file and its number within that. A user's loader tells only its place."""
    return ("", index) if evaluated is None else evaluated.source(index)
