"""The `model` section of a config, for each task."""

from dataclasses import dataclass, field
from typing import Literal

from point2vec.augmentation import AugmentConfig
from point2vec.datasets.preparation import MOST_POINTS
from point2vec.errors import require
from point2vec.nn.encoder import EncoderConfig, TransformerEncoderConfig
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig
from point2vec.nn.lora import LoraConfig
from point2vec.nn.scene_head import SceneHeadConfig
from point2vec.objectives.base import ObjectiveConfig
from point2vec.objectives.point2vec import Point2VecConfig
from point2vec.training.optimizer import OptimizerConfig


@dataclass(frozen=True)
class TaskConfig:
    num_points: int = 1024
    """Points sampled from each cloud, or voxels in each crop of a scene."""
    encoder: EncoderConfig = field(default_factory=TransformerEncoderConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    pretrained_ckpt_path: str | None = None
    """Start from this file's encoder: its weights and its architecture."""
    compile: bool = False
    """Compile the training step with torch.compile."""
    cuda_graphs: bool = False
    """Replay the compiled step as CUDA graphs. It needs model.compile, and a GPU."""
    fix_estimated_stepping_batches: int | None = None
    """Not needed, and without effect. Accepted for scripts written for the original code."""

    def __post_init__(self) -> None:
        least = max(self.encoder.num_patches, self.encoder.patch_size)
        require(
            least <= self.num_points <= MOST_POINTS,
            f"model.num_points must lie between {least} (model.encoder.num_patches and patch_size) "
            f"and {MOST_POINTS}.",
        )
        require(self.compile or not self.cuda_graphs, "model.cuda_graphs needs model.compile true.")


@dataclass(frozen=True)
class PretrainConfig(TaskConfig):
    """Pretraining."""

    objective: ObjectiveConfig = field(default_factory=Point2VecConfig)


@dataclass(frozen=True)
class FineTuneConfig(TaskConfig):
    frozen_epochs: int | Literal["all"] = 0
    """Keep the transformer frozen for this many epochs, or "all". The rest of the model trains."""
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class ClassifyConfig(FineTuneConfig):
    """Classification."""

    head: ClassifierConfig = field(default_factory=ClassifierConfig)
    label_smoothing: float = 0.2
    """Label smoothing of the cross-entropy."""
    votes: int = 1
    """In `test`, average the probabilities of this many passes with different sampling starts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.votes > 0, "model.votes must be positive.")
        require(0 <= self.label_smoothing < 1, "model.label_smoothing must be in [0, 1).")


@dataclass(frozen=True)
class SegmentConfig(FineTuneConfig):
    """Part segmentation."""

    head: SegmenterConfig = field(default_factory=SegmenterConfig)


@dataclass(frozen=True)
class SegmentScenesConfig(FineTuneConfig):
    """A class for every point of a scene."""

    head: SceneHeadConfig = field(default_factory=SceneHeadConfig)
    iou_weight: float = 1.0
    """Weight of a loss on the mean IoU, in which each class counts alike, beside cross-entropy."""
    label_smoothing: float = 0.0
    """Label smoothing of the cross-entropy."""
    estimate_shares: bool | None = None
    """Estimate how common each class is from unlabelled points, and predict accordingly.
    By default when under a tenth of the training points have a label."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.label_smoothing < 1, "model.label_smoothing must be in [0, 1).")
        require(self.iou_weight >= 0, "model.iou_weight must not be negative.")
        require(
            self.head.neighbours <= self.num_points,
            "model.head.neighbours must not exceed model.num_points.",
        )
        require(
            self.augment.sampling == AugmentConfig.sampling
            and not (self.augment.crop or self.augment.drop or self.augment.tumble),
            "model.augment.sampling, crop, drop and tumble are not for segment_scenes, which uses "
            "each crop whole and upright.",
        )


TASK_CONFIGS: dict[str, type[TaskConfig]] = {
    "pretrain": PretrainConfig,
    "classify": ClassifyConfig,
    "segment": SegmentConfig,
    "segment_scenes": SegmentScenesConfig,
}
