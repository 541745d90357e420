"""Self-supervised pretraining, with any objective."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from point2vec.checkpoints.stored import Stored
from point2vec.datasets.cloud_set import Batch, CloudSet
from point2vec.datasets.corpus import Corpus
from point2vec.errors import warn
from point2vec.evaluation import probes
from point2vec.objectives import OBJECTIVES
from point2vec.objectives.objective import ObjectiveConfig, Outcome, View
from point2vec.objectives.point2vec import Point2VecConfig
from point2vec.tasks.task import Task, TaskConfig
from point2vec.training import ranks
from point2vec.training.optimizer import step_was_skipped
from point2vec.training.schedule import ramp
from point2vec.training.signals import stop_if_signalled
from point2vec.transforms import augment, sample_for_evaluation, take

# Below these spreads over a cloud's patches, the model no longer tells patches apart.
_HEALTHY = {"prediction_std": 0.01, "target_std": 0.1}
_UPDATES_KEY = "point2vec_teacher_updates"


@dataclass(frozen=True)
class PretrainConfig(TaskConfig):
    """Pretraining."""

    objective: ObjectiveConfig = field(default_factory=Point2VecConfig)


class Pretrain(Task):
    Config = PretrainConfig
    name = "pretrain"

    def __init__(self, config: PretrainConfig, corpus: Corpus, seed: int) -> None:
        super().__init__(config, corpus, seed)
        self.objective = OBJECTIVES[config.objective.name](config.objective, self.encoder)
        self.compares_clouds = self.objective.compares_clouds
        self.probe_sets: dict[str, tuple[CloudSet, CloudSet]] = {}
        self.teacher_updates = 0
        self.collapsed: set[str] = set()

    def start_from(self, pretrained: Stored) -> None:
        super().start_from(pretrained)
        for teacher, student in self.objective.teachers(self.encoder):
            teacher.average.load_state_dict(student.state_dict())

    def forward(self, views: list[View]) -> Outcome:
        return self.objective(self.encoder, views)

    def train_on(self, batch: Batch) -> dict[str, Tensor]:
        views = [self._view(batch) for _ in range(self.objective.views)]
        outcome = self.training_forward(self, views)
        figures = {"train_loss": outcome.loss}
        if outcome.predictions is not None and outcome.targets is not None:
            figures["prediction_std"] = _spread(outcome.predictions)
            figures["target_std"] = _spread(outcome.targets)
        return figures

    def _view(self, batch: Batch) -> View:
        source = take(batch.points, self.sample(batch))
        return View(augment(source, self.config.augment, self.preprocessing.unit_sphere), source)

    # The teacher

    def configure_optimizers(self) -> Optimizer:
        optimizer = super().configure_optimizers()
        # Lightning's hooks also fire while gradients accumulate, and after an overflow.
        optimizer.register_step_post_hook(self._update_teachers)
        return optimizer

    def decay(self, update: int) -> float:
        settings = self.config.objective.teacher
        steps = self.plan.span(settings.ramp_epochs, at_most=1.0, otherwise=0.25)
        return ramp(update, steps, settings.decay_start, settings.decay_end) if update else 0.0

    def _update_teachers(self, optimizer: Optimizer, *_: Any) -> None:
        pairs = self.objective.teachers(self.encoder)
        if pairs and not step_was_skipped(optimizer):
            for teacher, student in pairs:
                teacher.follow(student, self.decay(self.teacher_updates))
            self.teacher_updates += 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[_UPDATES_KEY] = self.teacher_updates

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.teacher_updates = checkpoint[_UPDATES_KEY]

    def log_training(self, figures: dict[str, float]) -> None:
        if self.teacher_updates:
            figures["ema_decay"] = self.decay(self.teacher_updates - 1)
        super().log_training(figures)
        for name, least in _HEALTHY.items():
            if figures.get(name, least) < least and name not in self.collapsed:
                self.collapsed.add(name)
                warn(
                    f"Collapse: {name} is {figures[name]:.2g} at step {self.global_step}, and "
                    f"should stay above {least}. Unless it recovers, this run learns nothing: "
                    "lower the learning rate, or raise the teacher's decay."
                )

    # Validation

    def judge(self, batch: Batch) -> list[float]:
        settings = self.preprocessing
        points, _ = sample_for_evaluation(batch.points, settings.num_points, settings.unit_sphere)
        torch.manual_seed(batch.indices[0])  # the same masks at every validation
        views = [View(points, points)]
        views += [self._view(batch) for _ in range(self.objective.views - 1)]
        return [self(views).loss.item()] * len(points)

    def score(self, results: list[float]) -> dict[str, float]:
        return {"loss": float(np.mean(results))}

    def further_figures(self) -> dict[str, float]:
        figures = {}
        for name, (train, test) in self.probe_sets.items():
            embedded = self._embed(train), self._embed(test)
            for probe in ("svm", "svm_standardised"):
                figures[f"probe_{name}_{probe}"] = ranks.on_main_rank(
                    partial(probes.score, probe, *embedded),
                    heartbeat=partial(stop_if_signalled, self.trainer),
                )
        return figures

    def _embed(self, clouds: CloudSet) -> probes.Embedded:
        own: dict[int, np.ndarray] = {}
        for batch in self.data.evaluation_loader(clouds):
            embeddings = probes.embed_batch(self.encoder, batch, self.preprocessing)
            own.update(zip(batch.indices, embeddings, strict=False))  # a filler has no indices
            stop_if_signalled(self.trainer)
        return probes.Embedded(np.stack(ranks.gather_in_order(own)), clouds.labels)


def _spread(features: Tensor) -> Tensor:
    """Each channel's standard deviation over a cloud's patches (B, P, C), averaged."""
    features = features.detach().float()
    squares = (features - features.mean(1, keepdim=True)).square().sum(1)
    return (squares / max(features.shape[1] - 1, 1)).sqrt().mean()
