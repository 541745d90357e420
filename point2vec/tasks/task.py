"""What all tasks share: the encoder, the schedule, repeatable randomness and the checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from point2vec.checkpoints.manifest import MANIFEST_KEY, RUN_KEY, Manifest
from point2vec.checkpoints.stored import Stored
from point2vec.datasets.cloud_set import Batch
from point2vec.datasets.corpus import Corpus
from point2vec.datasets.datamodule import DataModule
from point2vec.datasets.preparation import MOST_POINTS, Preprocessing
from point2vec.errors import require
from point2vec.nn.transformer_encoder import TransformerEncoderConfig, build_encoder
from point2vec.training import ranks
from point2vec.training.compiling import compiled
from point2vec.training.lightning_private import rewrite_progress
from point2vec.training.monitor import Window, record
from point2vec.training.optimizer import OptimizerConfig, make_optimizer, set_learning_rates
from point2vec.training.schedule import Plan, plan_run
from point2vec.transforms import AugmentConfig, sample_for_training


@dataclass(frozen=True)
class TaskConfig:
    num_points: int = 1024
    """Points sampled from each cloud."""
    encoder: TransformerEncoderConfig = field(default_factory=TransformerEncoderConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    pretrained_ckpt_path: str | None = None
    """Start from this file's encoder: its weights and its architecture."""
    compile: bool = False
    """Compile the training step with torch.compile."""
    fix_estimated_stepping_batches: int | None = None
    """Not needed, and without effect. Accepted for scripts written for the original code."""

    def __post_init__(self) -> None:
        least = max(self.encoder.num_patches, self.encoder.patch_size)
        require(
            least <= self.num_points <= MOST_POINTS,
            f"model.num_points must lie between {least} (model.encoder.num_patches and patch_size) "
            f"and {MOST_POINTS}.",
        )


class Task(LightningModule):
    """A subclass gives `forward` (the part that is compiled), `train_on`, `judge` and `score`."""

    Config: ClassVar[type[TaskConfig]]
    name: ClassVar[str]
    main_figure: ClassVar[str | None] = None  # the one by which an epoch is best
    compares_clouds = False  # True where BatchNorm runs over whole clouds, and so needs two
    plan: Plan

    def __init__(self, config: Any, corpus: Corpus, seed: int) -> None:
        super().__init__()
        self.config = config
        self.seed = seed
        self.encoder = build_encoder(config.encoder)
        self.preprocessing = Preprocessing(config.num_points, corpus.up_axis, corpus.scale)
        self.manifest = Manifest(self.name, config.encoder, self.preprocessing)
        self.provenance: dict[str, Any] = {}  # the settings of the run, for resuming it
        self.window = Window()
        self.logged_step = 0
        self.judged: dict[int, Any] = {}  # this rank's results in the evaluation under way
        self.results: list[Any] = []  # everyone's in the latest one, in the data set's order
        self.latest: dict[str, float] = {}
        self.best: dict[str, float] = {}
        # The unbound method, so that a deep copy runs on its own weights.
        self.training_forward = type(self).forward
        if config.compile:
            self.training_forward = compiled(type(self).forward)

    def train_on(self, batch: Batch) -> dict[str, Tensor]:
        """`train_loss`, and any other figures to log."""
        raise NotImplementedError

    def judge(self, batch: Batch) -> list[Any]:
        """One result for each cloud."""
        raise NotImplementedError

    def score(self, results: list[Any]) -> dict[str, float]:
        raise NotImplementedError

    def write_details(self, folder: Path) -> None:
        """Tables and pictures of the latest evaluation."""

    def start_from(self, pretrained: Stored) -> None:
        pretrained.load_into(self.encoder, "encoder")

    def sample(self, batch: Batch) -> Tensor:
        how = self.config.augment.sampling
        return sample_for_training(batch.points, batch.lengths, self.config.num_points, how)

    # The schedule

    def make_plan(self, trainer: Trainer, data: DataModule) -> Plan:
        """Arithmetic on this rank alone: no collective runs here."""
        batch_size = data.batch_size(trainer.world_size, trainer.accumulate_grad_batches)
        require(
            batch_size > 1 or not self.compares_clouds,
            "This model's BatchNorm needs at least 2 clouds a batch on each device, and gets 1. "
            "Raise --data.batch_size or --data.global_batch_size.",
        )
        return plan_run(
            len(data.corpus.train),
            trainer.world_size,
            batch_size,
            trainer.accumulate_grad_batches,
            trainer.limit_train_batches,
            trainer.max_epochs,
            trainer.max_steps,
        )

    @property
    def data(self) -> DataModule:
        trainer: Any = self.trainer
        return trainer.datamodule

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.plan = self.make_plan(self.trainer, self.data)

    def configure_optimizers(self) -> Optimizer:
        # Lightning cannot clip the gradients of a fused optimizer under mixed precision.
        clips_mixed = self.trainer.gradient_clip_val and "mixed" in self.trainer.precision
        return make_optimizer(self, self.config.optimizer, fused=not clips_mixed)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        set_learning_rates(optimizer, self.config.optimizer, self.plan, self.global_step)

    # Training

    def on_train_start(self) -> None:
        self.logged_step = self.global_step
        self.window.restart()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        """Draws follow from the position in the run, so no random state needs saving."""
        in_step = batch_idx % self.trainer.accumulate_grad_batches
        if in_step == 0:
            self.zero_grad()  # Lightning would keep the old gradients through the forward pass
        position = [self.seed, self.global_rank, self.global_step, in_step]
        torch.manual_seed(int(np.random.SeedSequence(position).generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        figures = self.train_on(batch)
        self.window.add(figures, len(batch.points))
        return figures["train_loss"]

    def on_train_batch_end(self, *_: Any) -> None:
        trainer: Any = self.trainer
        step = self.global_step
        is_last = step == self.plan.total_steps or trainer.should_stop
        if step != self.logged_step and (is_last or step % max(trainer.log_every_n_steps, 1) == 0):
            self.logged_step = step
            rate = trainer.optimizers[0].param_groups[0]["lr"]
            self.log_training({**self.window.close(step), "lr": rate})
        if is_last:  # validate the final weights, wherever in an epoch the run ends
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def log_training(self, figures: dict[str, float]) -> None:
        record(self.trainer, figures)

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
        if batch.indices:
            self.judged.update(zip(batch.indices, self.judge(batch), strict=True))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._conclude("val")

    def on_test_epoch_end(self) -> None:
        self._conclude("test")

    def further_figures(self) -> dict[str, float]:
        return {}

    def _conclude(self, stage: str) -> None:
        self.results, self.judged = ranks.gather_in_order(self.judged), {}
        if self.trainer.sanity_checking:
            return
        figures = {f"{stage}_{name}": value for name, value in self.score(self.results).items()}
        figures |= self.further_figures()
        record(self.trainer, figures)
        self.latest = figures
        if self.trainer.state.fn == "fit":
            self.latest = {"epoch": self.current_epoch, "step": self.global_step, **figures}
            key = f"val_{self.main_figure}"
            if self.main_figure and figures[key] > self.best.get(key, -1.0):
                self.best = self.latest
            if self.trainer.progress_bar_callback is not None:
                ranks.say(describe(self.latest))

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[MANIFEST_KEY] = self.manifest.to_json()
        checkpoint[RUN_KEY] = json.dumps({**self.provenance, "best": self.best})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        rewrite_progress(checkpoint, self.trainer, self.plan)


def describe(figures: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {value}" if isinstance(value, int) else f"{name} {value:.4f}"
        for name, value in figures.items()
    )
