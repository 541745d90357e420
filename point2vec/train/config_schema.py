"""Which settings there are: each task's `model` section, and the groups that name a class."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from point2vec.data.augmentation import AUGMENTATIONS, AugmentConfig
from point2vec.data.config import DataConfig
from point2vec.data.preprocessing import MOST_POINTS
from point2vec.model.manifest import upgrade
from point2vec.nn.encoder import ENCODERS, EncoderConfig, TransformerEncoderConfig
from point2vec.nn.heads import ClassifierConfig, SegmenterConfig
from point2vec.nn.lora import LoraConfig
from point2vec.nn.scene_head import SceneHeadConfig
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.base import ObjectiveConfig
from point2vec.objectives.point2vec import Point2VecConfig
from point2vec.scenes.adaptation import AdaptConfig
from point2vec.train.optimizer import OptimizerConfig
from point2vec.utils.errors import require
from point2vec.utils.settings import Registry, flatten

Flat = dict[str, Any]  # settings by their dotted keys
# By their group under `model`.
REGISTRIES: dict[str, Registry[Any]] = {
    "encoder": ENCODERS,
    "augment": AUGMENTATIONS,
    "objective": OBJECTIVES,
}
STOCK_CLASSES = ("optimizer", "lr_scheduler")  # LightningCLI's own


@dataclass(frozen=True)
class TaskConfig:
    num_points: int = 1024
    """Points sampled from each cloud, or voxels in each crop of a scene."""
    encoder: EncoderConfig = field(default_factory=TransformerEncoderConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    pretrained_ckpt_path: str | None = None
    """Start from this file's encoder, and in a model of scenes from its head too."""
    compile: bool = False
    """Compile the training step with torch.compile."""
    cuda_graphs: bool = False
    """Replay the compiled step as CUDA graphs. It needs model.compile, and a GPU."""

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

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.pretrained_ckpt_path or self.objective.name != "restore",
            "The objective restore needs a teacher that knows something already: give "
            "model.pretrained_ckpt_path.",
        )
        require(
            not (self.augment.clutter and getattr(self.objective, "patch_weight", 0)),
            "model.objective.patch_weight cannot pair the patches of model.augment.clutter.",
        )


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
class RegressConfig(FineTuneConfig):
    """A number for each cloud."""

    head: ClassifierConfig = field(default_factory=ClassifierConfig)


@dataclass(frozen=True)
class SegmentConfig(FineTuneConfig):
    """Part segmentation."""

    head: SegmenterConfig = field(default_factory=SegmenterConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.augment.clutter, "model.augment.clutter would belong to no part.")


@dataclass(frozen=True)
class SegmentScenesConfig(FineTuneConfig):
    """A class for every point of a scene."""

    head: SceneHeadConfig = field(default_factory=SceneHeadConfig)
    adapt: AdaptConfig = field(default_factory=AdaptConfig)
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
        require(
            self.pretrained_ckpt_path or not self.adapt.weight,
            "model.adapt needs a model to adapt: give model.pretrained_ckpt_path.",
        )
        require(self.iou_weight >= 0, "model.iou_weight must not be negative.")
        require(
            self.head.neighbours <= self.num_points,
            "model.head.neighbours must not exceed model.num_points.",
        )
        for name in ("sampling", "crop", "holes", "drop", "tumble", "tilt", "stretch", "clutter"):
            require(
                getattr(self.augment, name) == getattr(AugmentConfig, name),
                f"model.augment.{name} is not for segment_scenes, which uses each crop whole and "
                "upright.",
            )


TASK_CONFIGS: dict[str, type[TaskConfig]] = {
    "pretrain": PretrainConfig,
    "classify": ClassifyConfig,
    "regress": RegressConfig,
    "segment": SegmentConfig,
    "segment_scenes": SegmentScenesConfig,
}


def with_defaults(settings: Flat) -> Flat:
    """A setting that is younger than a run or a result was at its default then."""
    usual = {"data": asdict(DataConfig())}
    if config := TASK_CONFIGS.get(str(settings.get("task"))):
        usual["model"] = asdict(config())
    defaults = json.loads(json.dumps(flatten(usual)))
    for group, registry in REGISTRIES.items():
        if settings.get(registry.key, registry.default) != registry.default:
            defaults = {k: v for k, v in defaults.items() if not k.startswith(f"model.{group}.")}
    return defaults | upgrade(dict(settings))
