"""Classification of whole clouds."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.atomic import replacing
from point2vec.datasets.cloud_set import Batch
from point2vec.datasets.corpus import Corpus
from point2vec.errors import require
from point2vec.evaluation import metrics
from point2vec.evaluation.confusion import save_confusion_matrix
from point2vec.evaluation.tables import write_csv
from point2vec.nn.classifier import Classifier, ClassifierConfig
from point2vec.tasks.fine_tune import FineTune, FineTuneConfig
from point2vec.transforms import augment, sample_for_evaluation, take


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


class Verdict(NamedTuple):
    label: int
    ranked: list[int]  # the three likeliest classes
    loss: float


class Classify(FineTune):
    Config = ClassifyConfig
    name = "classify"
    main_figure = "acc"

    def __init__(self, config: ClassifyConfig, corpus: Corpus, seed: int) -> None:
        super().__init__(config, corpus, seed)
        require(
            len(corpus.class_names) > 1,
            "Classification needs two or more classes: give --data.data_dir a folder for each.",
        )
        self.manifest = replace(self.manifest, head=config.head, class_names=corpus.class_names)
        self.head = Classifier(config.head, config.encoder.dim, len(corpus.class_names))
        self.compares_clouds = config.head.kind == "mlp"

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.encoder, points).float()

    def train_on(self, batch: Batch) -> dict[str, Tensor]:
        points = take(batch.points, self.sample(batch))
        points = augment(points, self.config.augment, self.preprocessing.unit_sphere)
        logits = self.training_forward(self, points)
        return {
            "train_loss": self._losses(logits, batch.labels).mean(),
            "train_acc": (logits.argmax(1) == batch.labels).float().mean(),
        }

    def _losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")

    def judge(self, batch: Batch) -> list[Verdict]:
        count, unit_sphere = self.config.num_points, self.preprocessing.unit_sphere
        passes = [
            self(sample_for_evaluation(batch.points, count, unit_sphere, vote)[0]).log_softmax(1)
            for vote in range(self.config.votes if self.trainer.testing else 1)
        ]
        logits = torch.stack(passes).logsumexp(0)  # the log of the summed probabilities
        ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :3]
        losses = self._losses(logits, batch.labels)
        return list(map(Verdict, batch.labels.tolist(), ranked.tolist(), losses.tolist()))

    def score(self, results: list[Verdict]) -> dict[str, float]:
        truth, ranked, losses = map(np.array, zip(*results, strict=True))
        return {**metrics.accuracies(truth, ranked), "loss": float(losses.mean())}

    def write_details(self, folder: Path) -> None:
        truth, ranked, _ = map(np.array, zip(*self.results, strict=True))
        names = self.manifest.class_names
        counts = metrics.confusion_matrix(truth, ranked[:, 0], len(names))
        rows = [
            (names[label], counts[label].sum(), counts[label, label], accuracy)
            for label, accuracy in metrics.class_means(ranked[:, 0] == truth, truth).items()
        ]
        write_csv(folder / "per_class.csv", [("class", "clouds", "correct", "accuracy"), *rows])
        with replacing(folder / "confusion_matrix.png") as draft:
            save_confusion_matrix(counts, names, draft)
