"""Part segmentation: a label for each point."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.data.batches import Batch
from point2vec.data.items import prepared_batch
from point2vec.evaluation import metrics
from point2vec.nn.heads import Segmenter, SegmenterConfig
from point2vec.ops import take
from point2vec.train.tasks.blueprint import Blueprint, Labels
from point2vec.train.tasks.fine_tune import FineTune
from point2vec.utils.errors import require
from point2vec.utils.files import write_csv


class ShapeScore(NamedTuple):
    category: int
    iou: float
    accuracy: float
    loss: float


class Segment(FineTune[ShapeScore]):
    name = "segment"
    best_by = "val_instance_miou"
    head: Segmenter

    def __init__(
        self,
        *,
        head: SegmenterConfig = SegmenterConfig(),
        classes: int | list[str] | None = None,
        parts: int | list[int] | list[list[int]] | None = None,
        **settings: Any,
    ) -> None:
        """Learns a part for each point.

        Args:
            head: The network that gives each point its part.
            classes: The categories' number or names, for data that does not tell them.
            parts: The part labels, likewise: a number, a list, or a list for each category.
        """
        super().__init__(**settings)
        require(not self.config.augment.clutter, "model.augment.clutter would belong to no part.")
        self.config.head = head
        self.config.classes = classes
        self.config.parts = parts
        self.take_labels(classes, parts)
        self.build()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        assert batch.parts is not None
        rows = self.draw_rows(batch)
        points = self.augment(take(batch.inputs(self.preprocessing), rows))
        logits = self.training_forward(self, points, self._categories(batch))  # `forward`
        loss = self._cross_entropy(logits.flatten(0, 1), take(batch.parts, rows).flatten())
        self.log_means(train_loss=loss)
        return loss

    def forward(self, points: Tensor, categories: Tensor) -> Tensor:
        return self.head(self.encoder, points, categories).float()

    def _categories(self, batch: Batch) -> Tensor:
        return batch.labels if len(self.parts) > 1 else torch.zeros_like(batch.labels)

    def _cross_entropy(self, logits: Tensor, parts: Tensor) -> Tensor:
        return F.cross_entropy(logits, torch.searchsorted(self.head.labels, parts))

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[Tensor]:
        """Each cloud's logits (N, labels), for all of its points and the sorted part labels.

        The parts of other categories get minus infinity.
        """
        if len(self.parts) > 1:
            self.require_classes(batch)
        predictions = []
        categories = self._categories(batch).tolist()
        for logits, category in zip(self._logits_of_every_point(batch), categories, strict=True):
            predictions.append(logits.where(self.head.allowed[category], -torch.inf))
        return predictions

    def _logits_of_every_point(self, batch: Batch) -> Iterable[Tensor]:
        """Also of the points that the encoder's sample leaves out."""
        preprocessing = self.preprocessing
        inputs = batch.inputs(preprocessing)
        samples, frame = preprocessing.sample(inputs)
        categories = self._categories(batch).tolist()
        for row, category in enumerate(categories):
            cloud = batch.whole[row]
            queries = torch.from_numpy(cloud.points).to(self.device)
            queries = queries - frame.centre[row]
            queries = queries / frame.radius[row]
            sample = samples[row, None]
            classify = partial(self.head.logits_of, self.encoder, category)
            yield preprocessing.over_poses(classify, sample, queries)

    @property
    def collate(self) -> Callable[[Iterable[Any]], Batch]:
        return partial(prepared_batch, self.preprocessing, keep_whole=True)

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        require(
            blueprint.parts is not None,
            "Segmentation needs a label for each point: use ShapeNetPart, label files such as "
            "NAME.seg, or --data.label_column. With a DataModule of your own, give --model.parts. "
            "In Python, give from_config `parts=` or `data=`.",
        )
        return blueprint.class_names or ("object",), blueprint.parts

    def build_extras(self) -> None:
        super().build_extras()
        self.parts = self.manifest.parts or ()
        self.compares_clouds = self.head.category is not None
        # The head reads some blocks' outputs only, and DDP must not wait for what comes after.
        unused = set(self.encoder.transformer.parameters())
        unused -= self.encoder.weights_behind(self.head.layers)
        for weight in unused:
            weight.requires_grad_(False)

    def check_labels(self, batch: Batch) -> None:
        super().check_labels(batch)
        if len(self.parts) > 1:
            self.require_classes(batch)
        require(
            batch.parts is not None,
            "Each cloud needs a label for each point, as in (cloud, parts).",
        )
        for cloud, category in zip(batch.whole, self._categories(batch).tolist(), strict=True):
            allowed = list(self.parts[category])
            strange = np.setdiff1d(np.asarray(cloud.parts), allowed).tolist()
            require(
                not strange,
                f"A cloud has the part labels {strange}, but its category's are {allowed}.",
            )

    def evaluate(self, batch: Batch, seed: int) -> list[ShapeScore]:
        categories = self._categories(batch).tolist()
        scores = []
        for row, logits in enumerate(self._logits_of_every_point(batch)):
            category = categories[row]
            truth = np.array(batch.whole[row].parts, np.int64)
            predicted = self.head.best_labels(logits, category).cpu().numpy()
            iou = metrics.shape_iou(truth, predicted, self.parts[category])
            accuracy = (predicted == truth).mean()
            loss = self._cross_entropy(logits.float(), torch.from_numpy(truth).to(self.device))
            scores.append(ShapeScore(category, iou, accuracy, loss.item()))
        return scores

    def summarise(self, results: list[ShapeScore]) -> dict[str, float]:
        categories = np.array([result.category for result in results])
        ious = np.array([result.iou for result in results])
        scores = metrics.mean_ious(ious, categories)
        scores["point_acc"] = float(np.mean([result.accuracy for result in results]))
        scores["loss"] = float(np.mean([result.loss for result in results]))
        return scores

    def write_details(self, folder: Path, evaluated: Any) -> None:
        categories = np.array([result.category for result in self.results])
        ious = np.array([result.iou for result in self.results])
        rows: list[tuple[object, ...]] = [("category", "shapes", "miou")]
        mean_ious = metrics.class_means(ious, categories)
        for category, iou in mean_ious.items():
            name = self.manifest.class_names[category]
            shape_count = np.sum(categories == category)
            rows.append((name, shape_count, iou))
        write_csv(folder / "per_class.csv", rows)
