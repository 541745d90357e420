"""Self-supervised pretraining, with any objective. docs/method.md explains a step."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from point2vec.data.augmentation import Augmentation
from point2vec.data.batches import Batch
from point2vec.model.inference import embed_in_any_pose
from point2vec.model.loading import ModelFile
from point2vec.nn.features import choose_layers
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.base import ObjectiveConfig, Outcome, View
from point2vec.objectives.point2vec import Point2VecConfig
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.ops import take
from point2vec.train.linear_probes import probes_of_the_data
from point2vec.train.schedule import seeded
from point2vec.train.step_callbacks import TellProgress
from point2vec.train.tasks.base import Task
from point2vec.train.tasks.blueprint import Blueprint, Labels
from point2vec.utils.errors import UserError, require


class Pretrain(Task[dict[str, float]]):
    name = "pretrain"
    teacher_key = "model.objective.teacher"

    def __init__(
        self,
        *,
        objective: ObjectiveConfig = Point2VecConfig(),
        layers: str | int | list[int] | None = None,
        **settings: Any,
    ) -> None:
        """Learns an encoder without labels.

        Args:
            objective: What the encoder learns to do.
            layers: The layers that the model's embedding joins: last, all, or numbers such as
                2,3. By default the pretrained file's, or the last.
        """
        super().__init__(**settings)
        self.config.objective = objective = OBJECTIVES.named(objective)
        self.config.layers = layers
        require(
            self.config.pretrained_ckpt_path or objective.name != "restore",
            "The objective restore needs a teacher that knows something already: give "
            "model.pretrained_ckpt_path.",
        )
        require(
            not (self.config.augment.clutter and getattr(objective, "patch_weight", 0)),
            "model.objective.patch_weight cannot pair the patches of model.augment.clutter.",
        )
        self.build()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        views = [self.draw_view(batch, augmentation) for augmentation in self.augmentations]
        outcome = self.training_forward(self, views)  # `forward`, which may be compiled
        terms = _terms(outcome, prefix="train_")
        self.log_means(train_loss=outcome.loss, **terms, **_spreads(outcome))
        return outcome.loss

    def draw_view(self, batch: Batch, augmentation: Augmentation) -> View:
        """Sample `num_points` of each cloud, and augment them."""
        rows = self.draw_rows(batch, augmentation)
        source = take(batch.inputs(self.preprocessing), rows)
        points = self.augment(source, augmentation)
        return View(points, source[..., :3], batch.extras_at(rows))

    def forward(self, views: list[View]) -> Outcome:
        outcome = self.objective(self.encoder, views)
        if not isinstance(outcome, Outcome) or outcome.loss.ndim:
            raise UserError(
                f"{self.config.objective.name}: `forward` must return Outcome(loss), where the "
                "loss is a tensor of one number."
            )
        return outcome

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The embeddings (B, D), as `Model.embed` gives them."""
        points = self.sample(batch)
        return embed_in_any_pose(self.encoder, self.manifest.layers, self.preprocessing, points)

    # The objective

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        require(
            blueprint.preprocessing.voxel_size is None or blueprint.parts is None,
            "Pretraining uses no labels: leave data.classes for -c segment_scenes.",
        )
        return (), None

    def build_extras(self) -> None:
        config = self.config
        self.evaluates = "crops" if self.manifest.is_for_scenes else "clouds"
        self.objective = OBJECTIVES[config.objective.name](config.objective, self.encoder)
        self._choose_layers()
        self.compares_clouds = self.objective.compares_clouds
        self.augmentations: list[Augmentation] = []  # one for each view
        for settings in self.objective.view_settings(config.augment):
            if settings is config.augment:
                self.augmentations.append(self.augmentation)
            else:
                self.augmentations.append(type(self.augmentation)(settings))
        self._check_objective()

    def _choose_layers(self) -> None:
        """They can be checked only once the encoder is built."""
        layers = self.blueprint.layers
        pretrained = self.blueprint.pretrained
        if self.config.layers is not None:
            layers = choose_layers(self.config.layers, self.encoder)
        elif pretrained is not None and not self.manifest.is_for_scenes:
            layers = pretrained.manifest.layers
        self.blueprint = replace(self.blueprint, layers=layers)
        self.manifest = replace(self.manifest, layers=layers)
        self.objective.embed_layers(self.encoder, layers)

    def _check_objective(self) -> None:
        """Mistakes in a plug-in that would train without an error, and learn nothing."""
        name = self.config.objective.name
        require(
            set(self.objective.parameters()).isdisjoint(self.encoder.parameters()),
            f"{name} keeps the encoder, or a part of it. It is handed the encoder at each step.",
        )
        held = {module for module in self.objective.modules() if isinstance(module, Teacher)}
        followed = {teacher for teacher, _ in self.teachers()}
        require(
            followed == held,
            f"{name}: `teachers` must return each Teacher that it holds, with its student.",
        )
        has_settings = isinstance(getattr(self.config.objective, "teacher", None), TeacherConfig)
        require(
            has_settings or not followed,
            f"{name} has a teacher, so its Config needs a field `teacher: TeacherConfig`.",
        )

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        return self.objective.teachers(self.encoder)

    def teacher_config(self) -> TeacherConfig:
        return self.config.objective.teacher

    def configure_callbacks(self) -> list[Callback]:
        return [*super().configure_callbacks(), TellProgress(), *probes_of_the_data(self.trainer)]

    def load_weights(self, checkpoint: ModelFile, strict: bool = True) -> None:
        """So that `validate` computes the loss as it was at that step."""
        super().load_weights(checkpoint, strict)
        total_steps = (checkpoint.run or {}).get("total_steps")
        self.objective.step = checkpoint.step
        self.objective.progress = checkpoint.step / total_steps if total_steps else 1.0

    # Validation

    def evaluate(self, batch: Batch, seed: int) -> list[dict[str, float]]:
        """The first view is not augmented."""
        points = self.sample(batch)
        with seeded(seed, points.device):  # the same masks at every validation
            views = [View(points, points[..., :3], self._extras_of_the_sample(batch))]
            for augmentation in self.augmentations[1:]:
                views.append(self.draw_view(batch, augmentation))
            outcome = self(views)
        metrics = {"loss": outcome.loss, **_terms(outcome)}
        numbers = {name: value.item() for name, value in metrics.items()}
        return [numbers] * len(points)

    def _extras_of_the_sample(self, batch: Batch) -> dict[str, Tensor]:
        if not batch.point_extras:
            return dict(batch.extras or {})
        # The rows' numbers go through the sampling as a further channel.
        count = batch.points.shape[1]
        numbers = torch.arange(count, device=self.device).expand(len(batch.points), count)
        sampled, _ = self.preprocessing.sample(torch.cat([batch.points, numbers[..., None]], -1))
        return batch.extras_at(sampled[..., -1].long())

    def summarise(self, results: list[dict[str, float]]) -> dict[str, float]:
        names = dict.fromkeys(name for result in results for name in result)
        means = {}
        for name in names:
            values = [result[name] for result in results if name in result]
            means[name] = float(np.mean(values))
        return means


def _terms(outcome: Outcome, prefix: str = "") -> dict[str, Tensor]:
    """What the objective logs beside its loss."""
    terms = {}
    for name, value in (outcome.metrics or {}).items():
        if not isinstance(value, Tensor):
            value = torch.full((), value, device=outcome.loss.device)
        require(value.ndim == 0, f"The Outcome's metric {name} must be a single number.")
        require(name != "loss", "The Outcome's loss is logged anyway. Name that metric otherwise.")
        terms[prefix + name] = value
    return terms


def _spreads(outcome: Outcome) -> dict[str, Tensor]:
    """They fall towards 0 when the model collapses."""
    if outcome.predictions is None or outcome.targets is None:
        return {}
    return {"prediction_std": _spread(outcome.predictions), "target_std": _spread(outcome.targets)}


def _spread(features: Tensor) -> Tensor:
    """Each channel's standard deviation over a cloud's patches (B, P, C), averaged.

    With one vector for each cloud, (B, C) or (B, 1, C), it is the deviation over the clouds.
    """
    require(
        features.ndim in (2, 3), "An Outcome's predictions and targets are (B, P, C) or (B, C)."
    )
    features = features.detach().float()
    if features.ndim == 2 or features.shape[1] == 1:
        features = features.reshape(1, len(features), -1)
    centred = features - features.mean(1, keepdim=True)
    variances = centred.square().sum(1) / max(features.shape[1] - 1, 1)
    return variances.sqrt().mean()
