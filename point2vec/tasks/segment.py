"""Part segmentation: a label for each point."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from point2vec.datasets.cloud_set import Batch
from point2vec.datasets.corpus import Corpus
from point2vec.errors import UserError
from point2vec.evaluation import metrics
from point2vec.evaluation.tables import write_csv
from point2vec.nn.segmenter import QUERIES_AT_ONCE, Segmenter, SegmenterConfig, Shapes
from point2vec.tasks.fine_tune import FineTune, FineTuneConfig
from point2vec.transforms import augment, sample_for_evaluation, take


@dataclass(frozen=True)
class SegmentConfig(FineTuneConfig):
    """Part segmentation."""

    head: SegmenterConfig = field(default_factory=SegmenterConfig)


class Verdict(NamedTuple):
    category: int
    iou: float
    accuracy: float
    loss: float


class Segment(FineTune):
    Config = SegmentConfig
    name = "segment"
    main_figure = "instance_miou"

    def __init__(self, config: SegmentConfig, corpus: Corpus, seed: int) -> None:
        super().__init__(config, corpus, seed)
        if corpus.parts is None:
            raise UserError(
                "Segmentation needs a label for each point: use ShapeNetPart, or text files with "
                "--data.label_column."
            )
        self.parts = corpus.parts
        names = corpus.class_names or ("object",)
        self.manifest = replace(
            self.manifest, head=config.head, class_names=names, parts=self.parts
        )
        self.head = Segmenter(config.head, config.encoder.dim, config.encoder.depth, self.parts)
        self.compares_clouds = self.head.category is not None
        self._require_gradients(True)

    def unused_modules(self) -> list[nn.Module]:
        transformer = self.encoder.transformer
        return [transformer.norm, *list(transformer.blocks)[max(self.head.layers) + 1 :]]

    def forward(self, points: Tensor, categories: Tensor) -> Tensor:
        return self.head(self.encoder, points, categories).float()

    def train_on(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.parts is not None
        index = self.sample(batch)
        points = take(batch.points, index)
        points = augment(points, self.config.augment, self.preprocessing.unit_sphere)
        logits = self.training_forward(self, points, batch.labels).flatten(0, 1)
        return {"train_loss": self._loss(logits, take(batch.parts, index).flatten())}

    def _loss(self, logits: Tensor, parts: Tensor) -> Tensor:
        return F.cross_entropy(logits, torch.searchsorted(self.head.labels, parts))

    def judge(self, batch: Batch) -> list[Verdict]:
        """Score every point of each shape, also those that the encoder's sample left out."""
        clouds = self.data.held_out("test" if self.trainer.testing else "val")
        settings, categories = self.preprocessing, batch.labels.clamp_min(0)
        points, frame = sample_for_evaluation(
            batch.points, settings.num_points, settings.unit_sphere
        )
        shapes = self.head.describe(self.encoder, points, categories)
        verdicts = []
        for row, category in enumerate(categories.tolist()):
            cloud, truth = clouds.cloud(batch.indices[row])
            assert truth is not None
            queries = torch.from_numpy(cloud).to(self.device)
            queries = (queries - frame.centre[row]) / frame.radius[row]
            shape = Shapes(*(values[row, None] for values in shapes))
            pieces = queries.split(QUERIES_AT_ONCE)
            logits = torch.cat([self.head.classify(shape, piece[None])[0] for piece in pieces])
            predicted = self.head.best_labels(logits, category).cpu().numpy()
            iou = metrics.shape_iou(truth, predicted, self.parts[category])
            loss = self._loss(logits.float(), torch.from_numpy(truth).to(self.device)).item()
            verdicts.append(Verdict(category, iou, (predicted == truth).mean(), loss))
        return verdicts

    def score(self, results: list[Verdict]) -> dict[str, float]:
        categories, ious, accuracies, losses = map(np.array, zip(*results, strict=True))
        others = {"point_acc": float(accuracies.mean()), "loss": float(losses.mean())}
        return metrics.mean_ious(ious, categories) | others

    def write_details(self, folder: Path) -> None:
        categories, ious, _, _ = map(np.array, zip(*self.results, strict=True))
        rows = [
            (self.manifest.class_names[category], (categories == category).sum(), iou)
            for category, iou in metrics.class_means(ious, categories).items()
        ]
        write_csv(folder / "per_class.csv", [("category", "shapes", "miou"), *rows])
