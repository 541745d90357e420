"""What the training of all tasks shares: the batch, the schedule, the optimizer and evaluation."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist
from jsonargparse import set_parsing_settings
from pytorch_lightning import Callback
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor

from point2vec.cloud import Cloud
from point2vec.data.augmentation import Augmentation, draw_rows
from point2vec.data.batches import Batch, Split
from point2vec.data.corpus import Splits
from point2vec.data.items import prepared_batch
from point2vec.nn.fast.batch_norm import replace_sync_batch_norms
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.train.config_keys import REGISTRIES
from point2vec.train.lightning_private import ignore_stored_hyperparameters
from point2vec.train.logging import CloudResults, log_agreed
from point2vec.train.optimizer import Optimization
from point2vec.train.schedule import Plan, plan_of, seed_from
from point2vec.train.step_callbacks import CheckBatches, LogMeans, UpdateTeachers
from point2vec.train.tasks.blueprint import given_labels
from point2vec.train.tasks.building import BuildableTask
from point2vec.train.trainer import callbacks_of, in_float32, prepare_for_task
from point2vec.utils.cpu import adapt_spinning
from point2vec.utils.display import Rows
from point2vec.utils.errors import require

Result = TypeVar("Result")
_ONE_LOADER = "A task evaluates on one loader. Join your data sets into one."

# For a user's own LightningCLI: these settings take a `class_path`, but never from a checkpoint.
set_parsing_settings(
    subclasses_enabled=[registry.base_config for registry in REGISTRIES.values()],
    docstring_parse_attribute_docstrings=True,
)
ignore_stored_hyperparameters(BuildableTask)


class Task(BuildableTask, Generic[Result]):
    """A task gives `forward`, which may be compiled, its steps, and the methods that follow."""

    best_by: ClassVar[str | None] = None  # the metric by which an epoch is best
    evaluates = "clouds"
    compares_clouds = False  # True where BatchNorm runs over whole clouds, and so needs two
    teacher_key = ""  # the setting that holds the teachers' decay
    uses_optimizer_settings = False  # until our `configure_optimizers` has run
    plan: Plan

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.step_metrics: dict[str, Tensor] = {}  # until `LogMeans` takes them
        self.results: list[Result] = []  # of the latest evaluation, in the data set's order
        self._cloud_results = CloudResults[Result]()

    # What each task gives

    def evaluate(self, batch: Batch, seed: int) -> list[Result]:
        """One result for each cloud."""
        raise NotImplementedError

    def summarise(self, results: list[Result]) -> dict[str, float]:
        raise NotImplementedError

    def class_table(self) -> Rows:
        """Each class's scores in the latest evaluation, if they are few enough to print."""
        return []

    def write_details(self, folder: Path, evaluated: Any) -> None:
        """Tables and pictures of the latest evaluation. `evaluated` is its split, if it is ours."""

    def check_labels(self, batch: Batch) -> None:
        """Refuse labels that would otherwise fail on the device, with no word of the cause."""

    def training_split(self, splits: Splits[Any]) -> Split:
        """What a DataModule should draw the training batches from."""
        return splits.train

    def teacher_config(self) -> TeacherConfig:
        raise NotImplementedError

    # Batches

    @property
    def collate(self) -> Callable[[Iterable[Any]], Batch]:
        """Like `point2vec.collate`, but it also prepares the clouds, in the loader's workers."""
        return partial(prepared_batch, self.preprocessing)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        batch = self.as_batch(batch)
        is_from_a_loader = batch.indices is None  # a DataModule's labels were checked as a whole
        if is_from_a_loader and not self.trainer.predicting:
            self.check_labels(batch)
        return batch

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        if isinstance(batch, list):  # a DataModule's own hook has taken the place of ours
            batch = self.on_before_batch_transfer(batch)
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def as_batch(self, batch: Any) -> Batch:
        if self.device.type == "cpu":
            adapt_spinning(torch.get_num_threads())
        if isinstance(batch, Batch):
            return batch
        require(
            isinstance(batch, list) and all(isinstance(cloud, Cloud) for cloud in batch),
            "Give the DataLoader collate_fn=point2vec.collate.",
        )
        return self.collate(batch)

    def draw_rows(self, batch: Batch, augmentation: Augmentation | None = None) -> Tensor:
        """The rows (B, num_points) that training takes of each cloud."""
        augmentation = augmentation or self.augmentation
        return draw_rows(batch.points, batch.lengths, self.config.num_points, augmentation.config)

    def augment(self, points: Tensor, augmentation: Augmentation | None = None) -> Tensor:
        augmentation = augmentation or self.augmentation
        preprocessing = self.preprocessing
        points = preprocessing.in_a_random_pose(points)
        return augmentation(points, preprocessing.unit_sphere, preprocessing.channels)

    def sample(self, batch: Batch, vote: int = 0) -> Tensor:
        """The points (B, num_points, 3 + C) that evaluation takes: the same ones every time."""
        points, _ = self.preprocessing.sample(batch.inputs(self.preprocessing), vote)
        return points

    # The schedule and the optimizer

    def setup(self, stage: str) -> None:
        prepare_for_task(self.trainer)
        self.require_data()
        if stage != "fit":
            return
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        require(
            on_gpu or not self.config.cuda_graphs, "model.cuda_graphs needs a GPU. Set it to false."
        )
        require(
            any(isinstance(callback, UpdateTeachers) for callback in callbacks_of(self.trainer)),
            f"{type(self).__name__}.configure_callbacks must return those of "
            "super().configure_callbacks() too. They log the metrics and move the teacher.",
        )
        self.plan = plan_of(self.trainer)

    def require_data(self) -> None:
        """Finish building a task whose data is no `point2vec.DataModule`, which would have."""
        if self.awaits_data:
            data = getattr(self.trainer, "datamodule", None)
            self.adapt_to_data(self.preprocessing, labels_of(data))

    def configure_callbacks(self) -> list[Callback]:
        return [CheckBatches(), UpdateTeachers(), LogMeans()]

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self.uses_optimizer_settings = True
        apart = set(self.encoder.parameters())
        for module in self.modules():
            if isinstance(module, Teacher):
                apart.update(module.parameters())
        others = [weight for weight in self.parameters() if weight not in apart]
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        optimization = Optimization(self.config.optimizer, **self.blueprint.stock_classes)
        return optimization.configure(self.encoder, others, self.plan, fused=not clips_mixed)

    @property
    def lr(self) -> float:
        """The peak learning rate. Lightning's `Tuner.lr_find` sets it."""
        return self.config.optimizer.lr

    @lr.setter
    def lr(self, rate: float) -> None:
        require(
            not self.blueprint.stock_classes.get("optimizer"),
            "This task has an optimizer of your choice, whose rate is optimizer.lr.",
        )
        self.config.optimizer = replace(self.config.optimizer, lr=float(rate))
        self.hparams["optimizer"] = asdict(self.config.optimizer)

    # Training

    def log_means(self, **metrics: Tensor) -> None:
        """Like `self.log_dict`, but each row of the log has the means since the row before.

        It costs far less than `self.log`, and waits for the device only when a row is written.
        """
        self.step_metrics |= metrics

    def compute_losses(self, batch: Batch | list[Cloud]) -> dict[str, Tensor]:
        """`train_loss` and other metrics, for a batch from `collate` or a DataModule."""
        if not isinstance(batch, Batch):
            batch = self.as_batch(batch)
            self.check_labels(batch)
            batch = batch.to(self.device)
        earlier = self.step_metrics
        metrics: dict[str, Tensor] = {}
        self.step_metrics = metrics
        try:
            self.built_in_class().training_step(self, batch, 0)
        finally:
            self.step_metrics = earlier
        return metrics

    def require_two_clouds(self, has_two: bool) -> None:
        require(
            has_two or not self.compares_clouds,
            "This model's BatchNorm needs at least 2 clouds a batch on each device, and gets 1. "
            "Raise --data.batch_size or --data.global_batch_size, or the loader's batch_size.",
        )

    def on_train_start(self) -> None:
        replace_sync_batch_norms(self)
        if self.trainer.world_size > 1:  # after `seed_everything`, all ranks would draw alike
            seed_from(torch.initial_seed(), self.global_rank, self.global_step)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx % self.trainer.accumulate_grad_batches == 0:
            self.zero_grad()  # Lightning would keep the old gradients through the forward pass

    def on_train_end(self) -> None:
        self.share_buffers()

    def share_buffers(self) -> None:
        """Unsynchronised BatchNorm leaves each rank its own statistics; rank 0's are saved."""
        if self.trainer.world_size == 1:
            return
        for buffer in self.buffers():
            if buffer.is_floating_point():
                dist.broadcast(buffer, src=0)

    # Evaluation

    def on_validation_start(self) -> None:
        self.share_buffers()

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        require(dataloader_idx == 0, _ONE_LOADER)
        if batch.indices == []:  # it only keeps this rank in step with the others
            return
        seed = batch.indices[0] if batch.indices else batch_idx
        # A run trains in mixed precision for speed, and must choose its best model by true scores.
        is_fitting = self.trainer.state.fn == "fit"
        with in_float32(self.device) if is_fitting else nullcontext():
            results = self.evaluate(batch, seed)
        self._cloud_results.add(self.trainer, batch.indices, results)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        require(dataloader_idx == 0, _ONE_LOADER)
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _log_evaluation(self, stage: str) -> None:
        self.results = self._cloud_results.gather(self.trainer)
        if not self.results:  # a user's own step has logged what it wants
            return
        metrics = self.summarise(self.results)
        log_agreed(self, {f"{stage}_{name}": value for name, value in metrics.items()})


def labels_of(data: object) -> Any:
    """A user's own DataModule may tell its `class_names` and `parts`, as attributes."""
    return given_labels(getattr(data, "class_names", None), getattr(data, "parts", None))
