"""What all tasks share: the network, the batch, the optimizer, the log and the checkpoint."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from point2vec.cloud import Cloud, Parts
from point2vec.data.augmentation import AUGMENTATIONS, Augmentation, draw_rows
from point2vec.data.batches import Batch, Split, prepared_batch
from point2vec.data.config import with_rest
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import MANIFEST_KEY, SEEN_KEY, SETTINGS_KEY, Manifest, upgrade
from point2vec.model.model import Model, build
from point2vec.model.seen import TrainingRecord
from point2vec.nn.encoder import Encoder
from point2vec.nn.lora import add_adapters
from point2vec.objectives.base import Objective
from point2vec.objectives.teacher import Teacher
from point2vec.train.callbacks import FreezeTransformer, evaluating
from point2vec.train.config import Settings, settings_for_script
from point2vec.train.config_schema import STOCK_CLASSES, FineTuneConfig, TaskConfig
from point2vec.train.datamodule import DataModule, given_labels
from point2vec.train.logging import CloudResults, RunningMeans, log_agreed, log_step
from point2vec.train.optimizer import Optimization
from point2vec.train.schedule import Plan, plan_of, seed_from
from point2vec.train.trainer import compiled, prepare_for_task
from point2vec.utils.cpu import adapt_spinning
from point2vec.utils.display import Rows
from point2vec.utils.errors import UserError, require, warn
from point2vec.utils.settings import flatten, frozen

Labels = tuple[tuple[str, ...], Parts | None]  # the classes' names, and each one's parts
Tuning = TypeVar("Tuning", bound=FineTuneConfig)
Config = TypeVar("Config", bound=TaskConfig)
Result = TypeVar("Result")


class Task(LightningModule, Generic[Config, Result]):
    """A subclass gives `forward`, which may be compiled, and the methods under "What it gives"."""

    name: ClassVar[str]
    best_by: ClassVar[str | None] = None  # the metric by which an epoch is best
    evaluates = "clouds"
    compares_clouds = False  # True where BatchNorm runs over whole clouds, and so needs two
    plan: Plan

    def __init__(self, config: Config, manifest: Manifest, optimization: Optimization) -> None:
        super().__init__()
        self.config, self.manifest, self.optimization = config, manifest, optimization
        self.preprocessing = manifest.preprocessing
        self.encoder, self.head = manifest.build()
        self.augmentation = AUGMENTATIONS[config.augment.name](config.augment)
        self.results: list[Result] = []  # of the latest evaluation, in the data set's order
        self._cloud_results = CloudResults[Result]()
        self.means = RunningMeans()
        self.seen = TrainingRecord()
        # The unbound method, so that a deep copy runs on its own weights.
        self.training_forward = type(self).forward
        if config.compile:
            self.training_forward = compiled(type(self).forward, config.cuda_graphs)

    # Building

    @classmethod
    def from_config(
        cls,
        *configs: str | PathLike[str],
        overrides: Mapping[str, Any] | None = None,
        data: DataModule | None = None,
        classes: int | Iterable[str] | None = None,
        parts: int | Iterable[int] | Iterable[Iterable[int]] | None = None,
        objective: type[Objective] | str | None = None,
        encoder: type[Encoder] | str | None = None,
        augmentation: type[Augmentation] | str | None = None,
    ) -> Self:
        """Build the task that these configs describe. Your Trainer and loader replace theirs.

        Args:
            configs: Shipped configs' names or YAML files. Later ones override earlier ones.
            overrides: Settings by their dotted keys, such as `{"model.optimizer.lr": 3e-4}`.
            data: A DataModule to take the classes, parts, channels, up axis and scale from.
            classes: Without `data`: a classifier's classes or a segmenter's categories, as a
                number or as names.
            parts: Without `data`: a segmenter's part labels, as a number, a list, or a list for
                each category.
            objective: Your own objective, as a class or an import path.
            encoder: Your own encoder, likewise.
            augmentation: Your own augmentation, likewise.
        """
        plugins = {"objective": objective, "encoder": encoder, "augment": augmentation}
        settings = settings_for_script(cls.name, configs, overrides or {}, plugins)
        how, codes = settings.preprocessing, settings.data_config.class_codes
        has_labels = classes is not None or parts is not None
        if data is not None:
            require(not has_labels, "`data` already tells the classes and parts.")
            if data.config.channels is not None:  # they take the place of the configs'
                how = replace(how, channels=settings.trained_channels)
            corpus = data.open(how, codes, is_new=how.voxel_size is not None)
            labels = corpus.class_names, corpus.parts
            return cls.from_settings(settings, corpus.preprocessing, *labels)
        if how.voxel_size is None:
            return cls.from_settings(settings, how, *given_labels(classes, parts))
        require(not has_labels, "The classes of scenes are data.classes.")
        codes = with_rest(codes) if codes else {}  # the data may hold points of no class
        return cls.from_settings(settings, how, (*codes,), (*codes.values(),) or None)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: str | torch.device = "cpu",
        *,
        objective: type[Objective] | str | None = None,
        encoder: type[Encoder] | str | None = None,
        augmentation: type[Augmentation] | str | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """The task as it was saved. Unlike Lightning's method, this imports nothing by itself.

        So classes of your own must be named again: an optimizer or a scheduler in `overrides`.
        """
        plugins = {"objective": objective, "encoder": encoder, "augment": augmentation}
        settings = settings_for_script(cls.name, (), overrides or {}, plugins, checkpoint_path)
        assert settings.checkpoint is not None
        saved = settings.checkpoint.manifest
        task = cls.from_settings(settings, saved.preprocessing, saved.class_names, saved.parts)
        return task.to(map_location)

    @classmethod
    def from_settings(
        cls, settings: Settings, how: Preprocessing, names: tuple[str, ...], parts: Parts | None
    ) -> Self:
        """For data that has had this preprocessing, and has these classes and parts."""
        config: Any = settings.model_config
        head, labels = getattr(config, "head", None), cls.labels_to_learn(how, names, parts)
        manifest = Manifest(cls.name, config.encoder, how, head, *labels)
        task = cls(config, manifest, settings.optimization)
        if settings.pretrained is not None:
            task.start_from(settings.pretrained)
        if settings.checkpoint is not None:
            settings.checkpoint.require_same_head(task.manifest)
            task._load_weights(settings.checkpoint)
        return task

    def _load_weights(self, checkpoint: ModelFile) -> None:
        self.seen = checkpoint.seen
        try:
            for part, module in self.named_children():
                checkpoint.load_into(module, part)
        except UserError as error:
            now, then = flatten({"model": asdict(self.config)}), checkpoint.settings
            changed = [key for key in now if frozen(then.get(key, now[key])) != now[key]]
            hint = f" These settings differ from its own: {', '.join(changed)}." if changed else ""
            raise UserError(f"{error}{hint}") from error

    def start_from(self, pretrained: ModelFile) -> None:
        widened = pretrained.merged().with_channels(self.preprocessing.channels)
        widened.load_into(self.encoder, "encoder", fresh_adapters=True)
        self.seen = TrainingRecord(pretrained.taught)

    def seen_so_far(self) -> TrainingRecord:
        return self.seen

    def to_model(self) -> Model:
        """A copy of the current weights for inference, on the CPU and with any adapters merged."""
        weights = {name: weight.cpu() for name, weight in self.state_dict().items()}
        path = Path(type(self).__name__)
        return build(ModelFile(path, "task", self.manifest, weights, seen=self.seen_so_far()))

    # What it gives

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        """Those of the data's that the head is built for."""
        raise NotImplementedError

    def training_split(self, corpus: Splits[Any]) -> Split:
        """What a DataModule should draw the training batches from."""
        return corpus.train

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """`train_loss`, and any other metrics to log."""
        raise NotImplementedError

    def evaluate(self, batch: Batch, seed: int) -> list[Result]:
        """One result for each cloud."""
        raise NotImplementedError

    def summarise(self, results: list[Result]) -> dict[str, float]:
        raise NotImplementedError

    def class_table(self) -> Rows:
        """Each class's scores in the latest evaluation, if they are few enough to print."""
        return []

    def write_details(self, folder: Path, evaluated: Any) -> None:
        """Tables and pictures of the latest evaluation, which was on the split `evaluated`."""

    def check_labels(self, batch: Batch) -> None:
        """Refuse labels that would otherwise fail on the device, with no word of the cause."""

    # Batches

    @property
    def collate(self) -> Callable[[Iterable[Any]], Batch]:
        """Like `point2vec.collate`, but it also prepares the clouds, in the loader's workers."""
        return partial(prepared_batch, self.preprocessing)

    def on_before_batch_transfer(
        self, batch: Batch | list[Cloud], dataloader_idx: int = 0
    ) -> Batch:
        if self.device.type == "cpu":
            adapt_spinning(torch.get_num_threads())
        if not isinstance(batch, Batch):
            require(
                isinstance(batch, list) and all(isinstance(cloud, Cloud) for cloud in batch),
                "Give the DataLoader collate_fn=point2vec.collate.",
            )
            batch = self.collate(batch)
        if batch.indices is None:  # a DataModule's labels were checked as a whole
            self.check_labels(batch)
        return batch

    def draw_rows(self, batch: Batch, augmentation: Augmentation | None = None) -> Tensor:
        """The rows (B, num_points) that training takes of each cloud."""
        config = (augmentation or self.augmentation).config
        return draw_rows(batch.points, batch.lengths, self.config.num_points, config)

    def augment(self, points: Tensor, augmentation: Augmentation | None = None) -> Tensor:
        how, move = self.preprocessing, augmentation or self.augmentation
        return move(how.in_a_random_pose(points), how.unit_sphere, how.channels)

    # The schedule

    def setup(self, stage: str) -> None:
        prepare_for_task(self.trainer)
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        require(
            on_gpu or stage != "fit" or not self.config.cuda_graphs,
            "model.cuda_graphs needs a GPU. Set it to false.",
        )
        if stage == "fit":
            self.plan = plan_of(self.trainer)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        teachers = [module for module in self.modules() if isinstance(module, Teacher)]
        apart = {weight for module in (self.encoder, *teachers) for weight in module.parameters()}
        others = [weight for weight in self.parameters() if weight not in apart]
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        return self.optimization.configure(self.encoder, others, self.plan, fused=not clips_mixed)

    # Training

    def on_train_start(self) -> None:
        self.means = RunningMeans()
        if self.trainer.world_size > 1:  # after `seed_everything`, all ranks would draw alike
            seed_from(torch.initial_seed(), self.global_rank, self.global_step)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would keep the old gradients through the forward pass

    def compute_losses(self, batch: Batch | list[Cloud]) -> dict[str, Tensor]:
        """`train_loss` and other metrics, for a batch from `collate` or a DataModule."""
        if not isinstance(batch, Batch):
            batch = self.on_before_batch_transfer(batch).to(self.device)
        return self.losses(batch)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        norms = []
        if self.compares_clouds and len(batch.points) == 1:
            # A lone cloud that is left over at the end of an epoch uses the running statistics.
            self.require_two_clouds(batch_idx > 0)
            kinds = nn.BatchNorm1d | nn.SyncBatchNorm
            norms = [norm for norm in self.modules() if isinstance(norm, kinds)]
        with evaluating(*norms):
            metrics = self.losses(batch)
        self.means.add(metrics, len(batch.points))
        trainer = self.trainer
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            log_step(self, self.global_step + 1)
        return metrics["train_loss"]

    def require_two_clouds(self, has_two: bool) -> None:
        require(
            has_two or not self.compares_clouds,
            "This model's BatchNorm needs at least 2 clouds a batch on each device, and gets 1. "
            "Raise --data.batch_size or --data.global_batch_size, or the loader's batch_size.",
        )

    def schedule_metrics(self) -> dict[str, float]:
        """What the coming optimizer step will use."""
        return {"lr": self.trainer.optimizers[0].param_groups[0]["lr"]}

    def check_health(self, means: dict[str, float], step: int) -> None:
        """Warn of a run that is going wrong."""

    def on_train_end(self) -> None:
        self._share_buffers()

    def _share_buffers(self) -> None:
        """Unsynchronised BatchNorm leaves each rank its own statistics; rank 0's are saved."""
        if self.trainer.world_size > 1:
            for buffer in self.buffers():
                if buffer.is_floating_point():
                    dist.broadcast(buffer, src=0)

    # Evaluation

    def on_validation_start(self) -> None:
        self._share_buffers()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch.indices != []:
            seed = batch.indices[0] if batch.indices else batch_idx
            self._cloud_results.add(self.trainer, batch.indices, self.evaluate(batch, seed))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, stage: str) -> None:
        self.results = self._cloud_results.gather(self.trainer)
        metrics = self.summarise(self.results)
        log_agreed(self, {f"{stage}_{name}": value for name, value in metrics.items()})

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[MANIFEST_KEY] = self.manifest.to_json()
        settings = {"task": self.name, "model": asdict(self.config)}
        settings |= {key: getattr(self.optimization, key) for key in STOCK_CLASSES}
        checkpoint[SETTINGS_KEY] = json.dumps(flatten(settings))
        checkpoint[SEEN_KEY] = self.seen_so_far().to_tensors()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint)
        self.seen = TrainingRecord.from_tensors(checkpoint.get(SEEN_KEY, {}), "The checkpoint")


class FineTune(Task[Tuning, Result]):
    """What the supervised tasks share: a head, and an encoder that may be frozen or adapted."""

    def __init__(self, config: Tuning, manifest: Manifest, optimization: Optimization) -> None:
        super().__init__(config, manifest, optimization)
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
