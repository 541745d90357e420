"""Part segmentation: a label for each point."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.cloud import Parts
from point2vec.data.batches import Batch
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import metrics
from point2vec.model.manifest import Manifest
from point2vec.nn.heads import Segmenter
from point2vec.ops import take
from point2vec.train.config_schema import SegmentConfig
from point2vec.train.optimizer import Optimization
from point2vec.train.tasks.base import FineTune, Labels
from point2vec.utils.errors import require
from point2vec.utils.files import write_csv


class ShapeScore(NamedTuple):
    category: int
    iou: float
    accuracy: float
    loss: float


class Segment(FineTune[SegmentConfig, ShapeScore]):
    """Learns a part for each point. Build it with `from_config`."""

    name = "segment"
    best_by = "val_instance_miou"

    head: Segmenter

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            parts is not None,
            "Segmentation needs a label for each point: use ShapeNetPart, or text files with "
            "--data.label_column. In Python, give from_config `parts=` or `data=`.",
        )
        return names or ("object",), parts

    def __init__(
        self, config: SegmentConfig, manifest: Manifest, optimization: Optimization
    ) -> None:
        super().__init__(config, manifest, optimization)
        self.parts = manifest.parts or ()
        self.compares_clouds = self.head.category is not None
        # The head reads some blocks' outputs only, and DDP must not wait for what comes after.
        read = self.encoder.blocks[: max(self.head.layers) + 1]
        used = {weight for block in read for weight in block.parameters()}
        for weight in set(self.encoder.transformer.parameters()) - used:
            weight.requires_grad_(False)

    def check_labels(self, batch: Batch) -> None:
        if len(self.parts) > 1:
            self.require_classes(batch)
        require(batch.whole, "Each cloud needs a label for each point, as in (cloud, parts).")
        for cloud, category in zip(batch.whole, self._categories(batch).tolist(), strict=True):
            strange = np.setdiff1d(np.asarray(cloud.parts), self.parts[category]).tolist()
            require(
                not strange,
                f"A cloud has the part labels {strange}, but its category's are "
                f"{list(self.parts[category])}.",
            )

    def _categories(self, batch: Batch) -> Tensor:
        return batch.labels if len(self.parts) > 1 else torch.zeros_like(batch.labels)

    def forward(self, points: Tensor, categories: Tensor) -> Tensor:
        return self.head(self.encoder, points, categories).float()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.parts is not None
        index = self.draw_rows(batch)
        points = self.augment(take(batch.inputs(self.preprocessing), index))
        logits = self.training_forward(self, points, self._categories(batch)).flatten(0, 1)
        return {"train_loss": self._loss(logits, take(batch.parts, index).flatten())}

    def _loss(self, logits: Tensor, parts: Tensor) -> Tensor:
        return F.cross_entropy(logits, torch.searchsorted(self.head.labels, parts))

    def evaluate(self, batch: Batch, seed: int) -> list[ShapeScore]:
        """Score every point of each shape, also those that the encoder's sample left out."""
        how, categories = self.preprocessing, self._categories(batch)
        points, frame = how.sample(batch.inputs(how))
        scores = []
        for row, category in enumerate(categories.tolist()):
            truth = np.array(batch.whole[row].parts, np.int64)
            queries = torch.from_numpy(batch.whole[row].points).to(self.device)
            queries = (queries - frame.centre[row]) / frame.radius[row]
            compute = partial(self.head.logits_of, self.encoder, category)
            logits = how.over_poses(compute, points[row, None], queries)
            predicted = self.head.best_labels(logits, category).cpu().numpy()
            iou = metrics.shape_iou(truth, predicted, self.parts[category])
            loss = self._loss(logits.float(), torch.from_numpy(truth).to(self.device)).item()
            scores.append(ShapeScore(category, iou, (predicted == truth).mean(), loss))
        return scores

    def summarise(self, results: list[ShapeScore]) -> dict[str, float]:
        categories, ious, accuracies, losses = map(np.array, zip(*results, strict=True))
        others = {"point_acc": float(accuracies.mean()), "loss": float(losses.mean())}
        return metrics.mean_ious(ious, categories) | others

    def write_details(self, folder: Path, evaluated: Any) -> None:
        categories, ious, _, _ = map(np.array, zip(*self.results, strict=True))
        rows = [
            (self.manifest.class_names[category], (categories == category).sum(), iou)
            for category, iou in metrics.class_means(ious, categories).items()
        ]
        write_csv(folder / "per_class.csv", [("category", "shapes", "miou"), *rows])
