"""Classification of whole clouds."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.data.batches import Batch
from point2vec.evaluation import metrics
from point2vec.nn.heads import Classifier, ClassifierConfig
from point2vec.ops import take
from point2vec.train.tasks.blueprint import Blueprint, Labels
from point2vec.train.tasks.fine_tune import source_of
from point2vec.train.tasks.whole_clouds import WholeCloudTask
from point2vec.utils.display import Rows
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv

_MOST_PRINTED_CLASSES = 50
_CLASS_COLUMNS = ("class", "clouds", "correct", "accuracy", "precision", "recall", "f1")


class Prediction(NamedTuple):
    label: int
    ranked: list[int]  # the three likeliest classes
    loss: float
    is_unknown: bool = False


class Classify(WholeCloudTask[Prediction]):
    name = "classify"
    best_by = "val_acc"
    head: Classifier

    def __init__(
        self,
        *,
        head: ClassifierConfig = ClassifierConfig(),
        label_smoothing: float = 0.2,
        votes: int = 1,
        classes: int | list[str] | None = None,
        **settings: Any,
    ) -> None:
        """Learns a class for each cloud.

        Args:
            head: The classifier on the pooled features.
            label_smoothing: Label smoothing of the cross-entropy.
            votes: In `test`, average the probabilities of this many passes with different
                sampling starts.
            classes: Their number or their names, for data that does not tell them.
        """
        super().__init__(**settings)
        require(votes > 0, "model.votes must be positive.")
        require(0 <= label_smoothing < 1, "model.label_smoothing must be in [0, 1).")
        self.config.head = head
        self.config.label_smoothing = label_smoothing
        self.config.votes = votes
        self.config.classes = classes
        self.compares_clouds = head.kind == "mlp"
        self.take_labels(classes)
        self.build()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        points = take(batch.inputs(self.preprocessing), self.draw_rows(batch))
        points = self.augment(points)
        logits = self.training_forward(self, points)  # `forward`, which may be compiled
        loss = self._cross_entropy(logits, batch.labels).mean()
        is_right = logits.argmax(1) == batch.labels
        self.log_means(train_loss=loss, train_acc=is_right.float().mean())
        return loss

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.encoder, points).float()

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The logits (B, classes), as `Model.logits` gives them."""
        return self.preprocessing.over_poses(self, self.sample(batch))

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        require(
            len(blueprint.class_names) > 1,
            "Classification needs two or more classes: give --data.data_dir a folder for each. "
            "With a DataModule of your own, give --model.classes. In Python, give from_config "
            "`classes=` or `data=`.",
        )
        return blueprint.class_names, None

    def check_labels(self, batch: Batch) -> None:
        super().check_labels(batch)
        self.require_classes(batch)

    # Evaluation

    def evaluate(self, batch: Batch, seed: int) -> list[Prediction]:
        votes = self.config.votes if self.trainer.testing else 1
        return self.predictions(batch, votes)

    def predictions(self, batch: Batch, votes: int) -> list[Prediction]:
        points = self.sample(batch)
        logits, are_unknown = self.judge(points, self)
        log_probabilities = [logits.log_softmax(1)]
        for vote in range(1, votes):
            points = self.sample(batch, vote)
            logits = self.preprocessing.over_poses(self, points)
            log_probabilities.append(logits.log_softmax(1))
        logits = torch.stack(log_probabilities).logsumexp(0)  # the log of the summed probabilities
        ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :3]
        losses = self._cross_entropy(logits, batch.labels)
        columns = batch.labels.tolist(), ranked.tolist(), losses.tolist(), are_unknown
        return [Prediction(*row) for row in zip(*columns, strict=True)]

    def summarise(self, results: list[Prediction]) -> dict[str, float]:
        truth = np.array([result.label for result in results])
        ranked = np.array([result.ranked for result in results])
        scores = metrics.accuracies(truth, ranked)
        scores["loss"] = float(np.mean([result.loss for result in results]))
        return scores | self.unknown_fraction(results)

    def class_table(self) -> Rows:
        table = self._class_scores()
        return table if len(table) <= 1 + _MOST_PRINTED_CLASSES else []

    def _confusion_matrix(self) -> np.ndarray:
        truth = np.array([result.label for result in self.results])
        predicted = np.array([result.ranked[0] for result in self.results])
        return metrics.confusion_matrix(truth, predicted, len(self.manifest.class_names))

    def _class_scores(self) -> Rows:
        """Of the classes that occur or are predicted. A class's accuracy is its recall."""
        counts = self._confusion_matrix()
        scores = metrics.class_scores(counts)
        rows: list[tuple[object, ...]] = [(*_CLASS_COLUMNS, "95% interval")]
        for label, name in enumerate(self.manifest.class_names):
            clouds = counts[label].sum()
            if not clouds and not counts[:, label].any():
                continue
            correct = counts[label, label]
            recall = scores["recall"][label]
            precision = scores["precision"][label]
            f1 = scores["f1"][label]
            interval = metrics.interval_text(recall, clouds)
            rows.append((name, clouds, correct, recall, precision, recall, f1, interval))
        return rows

    def write_details(self, folder: Path, evaluated: Any) -> None:
        names = self.manifest.class_names
        write_csv(folder / "per_class.csv", self._class_scores())
        mistakes: list[tuple[object, ...]] = [("file", "cloud", "class", "predicted")]
        for index, result in enumerate(self.results):
            predicted = result.ranked[0]
            if predicted != result.label:
                file, cloud = source_of(evaluated, index)
                mistakes.append((file, cloud, names[result.label], names[predicted]))
        write_csv(folder / "misclassified.csv", mistakes)
        with replacing(folder / "confusion_matrix.png") as temp_path:
            metrics.save_confusion_matrix(self._confusion_matrix(), names, temp_path)
