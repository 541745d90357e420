"""What all tasks share: the encoder, the batch, the optimizer, the log and the checkpoint."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from point2vec.augmentation import AUGMENTATIONS, Augmentation, draw_rows
from point2vec.channels import count_columns, encode
from point2vec.checkpoints.manifest import MANIFEST_KEY, SETTINGS_KEY, Manifest
from point2vec.checkpoints.stored import Stored
from point2vec.cloud import Cloud
from point2vec.configuration.script import settings_for_script
from point2vec.configuration.settings import Settings
from point2vec.configuration.tasks import TaskConfig
from point2vec.datasets.batch import Batch
from point2vec.datasets.description import DataDescription
from point2vec.datasets.items import prepared_batch
from point2vec.errors import UserError, require
from point2vec.evaluation.tables import Rows
from point2vec.inference.model import Model, build
from point2vec.nn.encoder import Encoder, build_encoder
from point2vec.objectives.base import Objective
from point2vec.objectives.teacher import Teacher
from point2vec.poses import in_a_random_pose
from point2vec.settings import flatten, frozen
from point2vec.spinning import adapt_spinning
from point2vec.threads import share_cpu
from point2vec.training.cloud_results import CloudResults
from point2vec.training.compiling import compiled
from point2vec.training.datamodule import DataModule
from point2vec.training.lightning_private import build_ddp_on_the_steps_stream, logging_interval
from point2vec.training.logging import exact, is_read_between_rows, log_agreed, position
from point2vec.training.optimizer import Optimization
from point2vec.training.planning import plan_of
from point2vec.training.running_means import RunningMeans
from point2vec.training.schedule import Plan
from point2vec.training.seeding import seed_from
from point2vec.training.trainer import ignore_warnings_about_tasks

Config = TypeVar("Config", bound=TaskConfig)
Result = TypeVar("Result")
_CPU = torch.device("cpu")


class Task(LightningModule, Generic[Config, Result]):
    """A subclass gives `forward` (which may be compiled), `losses`, `evaluate`, `summarise`."""

    name: ClassVar[str]
    best_by: ClassVar[str | None] = None  # the metric by which an epoch is best
    evaluates = "clouds"
    compares_clouds = False  # True where BatchNorm runs over whole clouds, and so needs two
    plan: Plan

    def __init__(self, config: Config, data: DataDescription, optimization: Optimization) -> None:
        super().__init__()
        self.config, self.optimization = config, optimization
        self.preprocessing = data.preprocessing(config.num_points)
        self.encoder = build_encoder(config.encoder, count_columns(self.preprocessing.channels))
        self.augmentation = AUGMENTATIONS[config.augment.name](config.augment)
        self.manifest = Manifest("pretrain", config.encoder, self.preprocessing)  # so far, no head
        self.results: list[Result] = []  # of the latest evaluation, in the data set's order
        self._cloud_results = CloudResults[Result]()
        self._means = RunningMeans()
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
        usual = replace(settings.data_config, up_axis=settings.up_axis)
        if data is None:
            return cls.from_settings(settings, DataDescription.given(usual, classes, parts))
        require(classes is None and parts is None, "`data` already tells the classes and parts.")
        return cls.from_settings(settings, DataDescription.of(data.open(usual)))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | PathLike[str],
        map_location: str | torch.device = "cpu",
        *,
        objective: type[Objective] | str | None = None,
        encoder: type[Encoder] | str | None = None,
        augmentation: type[Augmentation] | str | None = None,
    ) -> Self:
        """The task as it was saved. Unlike Lightning's method, this imports nothing by itself."""
        plugins = {"objective": objective, "encoder": encoder, "augment": augmentation}
        settings = settings_for_script(cls.name, (), {}, plugins, checkpoint_path)
        assert settings.checkpoint is not None
        description = settings.checkpoint.manifest.describe_data()
        return cls.from_settings(settings, description).to(map_location)

    @classmethod
    def from_settings(cls, settings: Settings, data: DataDescription) -> Self:
        config: Any = settings.model_config
        start = settings.checkpoint or settings.pretrained
        known = start.manifest.preprocessing.channels if start else ()
        task = cls(config, data.with_channels(known), settings.optimization)
        if settings.pretrained is not None:
            task.start_from(settings.pretrained)
        if settings.checkpoint is not None:
            settings.checkpoint.require_same_head(task.manifest)
            task._load_weights(settings.checkpoint)
        return task

    def _load_weights(self, checkpoint: Stored) -> None:
        try:
            for part, module in self.named_children():
                checkpoint.load_into(module, part)
        except UserError as error:
            now, then = flatten({"model": asdict(self.config)}), checkpoint.settings
            changed = [key for key in now if frozen(then.get(key, now[key])) != now[key]]
            hint = f" These settings differ from its own: {', '.join(changed)}." if changed else ""
            raise UserError(f"{error}{hint}") from error

    def start_from(self, pretrained: Stored) -> None:
        widened = pretrained.merged().with_channels(self.preprocessing.channels)
        widened.load_into(self.encoder, "encoder", fresh_adapters=True)

    def to_model(self) -> Model:
        """A copy of the current weights for inference, on the CPU and with any adapters merged."""
        weights = {name: weight.cpu() for name, weight in self.state_dict().items()}
        return build(Stored(Path(type(self).__name__), "task", self.manifest, weights))

    # What a subclass gives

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

    def inputs(self, batch: Batch) -> Tensor:
        """The points, each followed by its channels: (B, N, 3 + C)."""
        return encode(batch.points, batch.attributes, self.preprocessing.channels)

    def sample(self, batch: Batch, augmentation: Augmentation | None = None) -> Tensor:
        """The rows (B, num_points) that training takes of each cloud."""
        config = (augmentation or self.augmentation).config
        return draw_rows(batch.points, batch.lengths, self.config.num_points, config)

    def augment(self, points: Tensor, augmentation: Augmentation | None = None) -> Tensor:
        how = self.preprocessing
        if how.up_axis == "any":
            points = in_a_random_pose(points, how.channels)
        return (augmentation or self.augmentation)(points, how.unit_sphere, how.channels)

    # The schedule

    def setup(self, stage: str) -> None:
        precision = self.trainer.precision
        require(
            precision in ("32-true", "bf16-mixed", "16-mixed"),
            f"The precision is {precision}, but geometry needs 32-true, bf16-mixed or 16-mixed.",
        )
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        require(
            on_gpu or stage != "fit" or not self.config.cuda_graphs,
            "model.cuda_graphs needs a GPU. Set it to false.",
        )
        ignore_warnings_about_tasks()
        share_cpu(self.trainer.num_devices)
        if stage == "fit":
            self.plan = plan_of(self.trainer)
            build_ddp_on_the_steps_stream(self.trainer)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        teachers = [module for module in self.modules() if isinstance(module, Teacher)]
        apart = {weight for module in (self.encoder, *teachers) for weight in module.parameters()}
        others = [weight for weight in self.parameters() if weight not in apart]
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        return self.optimization.configure(self.encoder, others, self.plan, fused=not clips_mixed)

    # Training

    def on_train_start(self) -> None:
        self._means = RunningMeans()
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
        with self._enough_clouds_for_batch_norm(batch, batch_idx):
            metrics = self.losses(batch)
        self._means.add(metrics, len(batch.points))
        trainer = self.trainer
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch:
            self._log_step(self.global_step + 1)
        return metrics["train_loss"]

    @contextmanager
    def _enough_clouds_for_batch_norm(self, batch: Batch, batch_idx: int) -> Iterator[None]:
        """A lone cloud that is left over at the end of an epoch uses the running statistics."""
        norms = []
        if self.compares_clouds and len(batch.points) == 1:
            self.require_two_clouds(batch_idx > 0)
            kinds = nn.BatchNorm1d | nn.SyncBatchNorm
            norms = [norm for norm in self.modules() if isinstance(norm, kinds) and norm.training]
        for norm in norms:
            norm.eval()
        yield
        for norm in norms:
            norm.train()

    def require_two_clouds(self, has_two: bool) -> None:
        require(
            has_two or not self.compares_clouds,
            "This model's BatchNorm needs at least 2 clouds a batch on each device, and gets 1. "
            "Raise --data.batch_size or --data.global_batch_size, or the loader's batch_size.",
        )

    def _log_step(self, step: int) -> None:
        """Metrics are means since the last row. A row also averages them over the ranks."""
        every = logging_interval(self.trainer)
        if not every:  # barebones
            return
        if step % every == 0 or step == self.plan.total_steps:
            means, self._means = self._means.over_ranks(step), RunningMeans()
            self.check_health(means, step)
            speed = means.pop("clouds_per_second")
            self._log_numbers(position(self, step) | means)
            self.log("loss", means["train_loss"], prog_bar=True, logger=False)
            self.log("clouds_per_second", speed, prog_bar=True)
        elif is_read_between_rows(self.trainer):
            self._log_numbers(position(self, step))
            self.log_dict(self._means.on_this_rank())
        else:
            return
        self._log_numbers(self.schedule_metrics())

    def _log_numbers(self, numbers: Mapping[str, float]) -> None:
        self.log_dict({name: exact(value, _CPU) for name, value in numbers.items()})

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
        checkpoint[SETTINGS_KEY] = json.dumps(flatten(settings))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if SETTINGS_KEY not in checkpoint and checkpoint.get("lr_schedulers") == []:  # format 1
            checkpoint["lr_schedulers"] = [{"last_epoch": checkpoint["global_step"]}]
