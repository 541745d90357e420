"""Self-supervised pretraining, with any objective."""

import numpy as np
from torch import Tensor, nn

from point2vec.cloud import Parts
from point2vec.data.augmentation import Augmentation
from point2vec.data.batches import Batch
from point2vec.data.preprocessing import Preprocessing
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import Manifest
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.base import Outcome, View
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.train.config_schema import PretrainConfig
from point2vec.train.optimizer import Optimization
from point2vec.train.schedule import seeded
from point2vec.train.tasks.base import Labels
from point2vec.train.tasks.teaching import Teaching
from point2vec.utils.errors import UserError, require, warn

# Below these spreads over a cloud's patches, the model no longer tells patches apart.
_HEALTHY = {"prediction_std": 0.01, "target_std": 0.1}


class Pretrain(Teaching[PretrainConfig, float]):
    """Learns an encoder without labels. Build it with `from_config`."""

    name = "pretrain"
    teacher_group = "objective"

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            how.voxel_size is None or parts is None,
            "Pretraining uses no labels: leave data.classes for -c segment_scenes.",
        )
        return (), None

    def __init__(
        self, config: PretrainConfig, manifest: Manifest, optimization: Optimization
    ) -> None:
        super().__init__(config, manifest, optimization)
        self.evaluates = "crops" if manifest.is_for_scenes else "clouds"
        self.objective = OBJECTIVES[config.objective.name](config.objective, self.encoder)
        self.compares_clouds = self.objective.compares_clouds
        self._of_views = [
            self.augmentation if settings is config.augment else type(self.augmentation)(settings)
            for settings in self.objective.view_settings(config.augment)
        ]
        self._collapsed: set[str] = set()
        self._check_objective()

    def _check_objective(self) -> None:
        """Mistakes in a plug-in that would train without an error, and learn nothing."""
        name, modules = self.config.objective.name, list(self.objective.modules())
        require(
            set(self.objective.parameters()).isdisjoint(self.encoder.parameters()),
            f"{name} keeps the encoder, or a part of it. It is handed the encoder at each step.",
        )
        followed = {teacher for teacher, _ in self.objective.teachers(self.encoder)}
        require(
            followed == {module for module in modules if isinstance(module, Teacher)},
            f"{name}: `teachers` must return each Teacher that it holds, with its student.",
        )
        require(
            not followed or isinstance(getattr(self.config.objective, "teacher", 0), TeacherConfig),
            f"{name} has a teacher, so its Config needs a field `teacher: TeacherConfig`.",
        )

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        return self.objective.teachers(self.encoder)

    def start_from(self, pretrained: ModelFile) -> None:
        super().start_from(pretrained)
        self.copy_students()

    def forward(self, views: list[View]) -> Outcome:
        outcome = self.objective(self.encoder, views)
        if not isinstance(outcome, Outcome) or outcome.loss.ndim:
            raise UserError(
                f"{self.config.objective.name}: `forward` must return Outcome(loss), where the "
                "loss is a tensor of one number."
            )
        return outcome

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        if self._trainer is not None:
            self.objective.step = self.global_step
            self.objective.progress = self.global_step / self.plan.total_steps
        views = [self._view(batch, augmentation) for augmentation in self._of_views]
        outcome = self.training_forward(self, views)
        metrics = {"train_loss": outcome.loss}
        metrics |= {f"train_{name}": value for name, value in (outcome.metrics or {}).items()}
        if outcome.predictions is not None and outcome.targets is not None:
            metrics["prediction_std"] = _spread(outcome.predictions)
            metrics["target_std"] = _spread(outcome.targets)
        return metrics

    def _view(self, batch: Batch, augmentation: Augmentation) -> View:
        source = take(batch.inputs(self.preprocessing), self.draw_rows(batch, augmentation))
        return View(self.augment(source, augmentation), source[..., :3])

    def check_health(self, means: dict[str, float], step: int) -> None:
        for name, least in _HEALTHY.items():
            if means.get(name, least) < least and name not in self._collapsed:
                self._collapsed.add(name)
                warn(
                    f"Collapse: {name} is {means[name]:.2g} at step {step}, and "
                    f"should stay above {least}. Unless it recovers, this run learns nothing: "
                    "lower the learning rate, or raise the teacher's decay."
                )

    # Validation

    def evaluate(self, batch: Batch, seed: int) -> list[float]:
        points, _ = self.preprocessing.sample(batch.inputs(self.preprocessing))
        with seeded(seed, points.device):  # the same masks at every validation
            views = [View(points, points[..., :3])]
            views += [self._view(batch, augmentation) for augmentation in self._of_views[1:]]
            return [self(views).loss.item()] * len(points)

    def summarise(self, results: list[float]) -> dict[str, float]:
        return {"loss": float(np.mean(results))}


def _spread(features: Tensor) -> Tensor:
    """Each channel's standard deviation over a cloud's patches (B, P, C), averaged.

    Of one vector for each cloud, (B, C) or (B, 1, C), it is that over the clouds.
    """
    require(
        features.ndim in (2, 3), "An Outcome's predictions and targets are (B, P, C) or (B, C)."
    )
    features = features.detach().float()
    if features.ndim == 2 or features.shape[1] == 1:
        features = features.reshape(1, len(features), -1)
    squares = (features - features.mean(1, keepdim=True)).square().sum(1)
    return (squares / max(features.shape[1] - 1, 1)).sqrt().mean()
