"""A class for every point of a scene."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import Tensor

from point2vec.atomic import replacing
from point2vec.callbacks.class_shares import EstimateClassShares
from point2vec.cloud import UNLABELLED
from point2vec.configuration.tasks import SegmentScenesConfig
from point2vec.datasets.batch import Batch
from point2vec.datasets.class_codes import EXAMPLE, to_classes
from point2vec.datasets.description import DataDescription
from point2vec.datasets.scene_batches import WholeTiles
from point2vec.errors import UserError
from point2vec.evaluation import metrics
from point2vec.evaluation.confusion import save_confusion_matrix
from point2vec.evaluation.tables import Rows, write_csv
from point2vec.inference.scenes import SceneRunner
from point2vec.nn.scene_head import SceneHead
from point2vec.scenes.tile import Tile
from point2vec.tasks.fine_tune import FineTune
from point2vec.training.optimizer import Optimization

Confusion = list[list[int]]  # rows are the true classes


class SegmentScenes(FineTune[SegmentScenesConfig, Confusion]):
    """Learns a class for each point of a scan. Build it with `from_config`."""

    name = "segment_scenes"
    best_by = "val_miou"
    evaluates = "tile(s)"
    head: SceneHead

    def __init__(
        self, config: SegmentScenesConfig, data: DataDescription, optimization: Optimization
    ) -> None:
        super().__init__(config, data, optimization)
        if data.parts is None:
            raise UserError(
                f"Say which codes make up each class, as in {EXAMPLE}. "
                "`point2vec inspect TILES --scenes` lists the codes. In Python, give DataModule "
                "`classes=`, and from_config `data=`."
            )
        self.codes = data.parts
        self.manifest = replace(
            self.manifest,
            task=self.name,
            head=config.head,
            class_names=data.class_names,
            parts=self.codes,
        )
        head = self.manifest.build_head(self.encoder)
        assert isinstance(head, SceneHead)
        self.head = head

    def configure_callbacks(self) -> list[Callback]:
        estimates = self.config.estimate_shares
        own = [] if estimates is False else [EstimateClassShares(always=bool(estimates))]
        return [*super().configure_callbacks(), *own]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if isinstance(batch, WholeTiles) else super().on_before_batch_transfer(batch)

    def forward(self, points: Tensor, heights: Tensor, asked: Tensor, anchors: Tensor) -> Tensor:
        return self.head(self.encoder, points, heights, asked, anchors).float()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.asked is not None
        heights, anchors, labels = batch.asked
        shown, asked = self.augment(self.inputs(batch)).split(
            [heights.shape[1], labels.shape[1]], 1
        )
        logits = self.training_forward(self, shown, heights, asked, anchors).flatten(0, 1)
        labels = labels.flatten()
        is_class = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        self.head.labels_seen += is_class.sum(0)
        loss = F.cross_entropy(
            logits,
            labels,
            ignore_index=UNLABELLED,
            reduction="sum",
            label_smoothing=self.config.label_smoothing,
        )
        loss = loss / (labels != UNLABELLED).sum().clamp_min(1)
        return {"train_loss": loss + self.config.iou_weight * (1 - soft_miou(logits, labels))}

    def evaluate(self, batch: Any, seed: int) -> list[Confusion]:
        runner = SceneRunner(self.encoder, self.preprocessing, batch.crops_at_once)
        return [self._confusion(runner, tile).tolist() for tile in batch.tiles]

    def _confusion(self, runner: SceneRunner, tile: Tile) -> np.ndarray:
        counts = np.zeros((len(self.codes),) * 2, np.int64)
        for points, probabilities in runner.probabilities(tile, self.head):
            truth = to_classes(tile.array("codes")[points], self.codes)
            known = truth != UNLABELLED
            predicted = probabilities.argmax(1)
            counts += metrics.confusion_matrix(truth[known], predicted[known], len(counts))
        return counts

    def summarise(self, results: list[Confusion]) -> dict[str, float]:
        counts = np.sum(results, axis=0)
        ious = metrics.class_scores(counts)["iou"]
        accuracy = np.trace(counts) / max(counts.sum(), 1)
        return {"miou": metrics.mean_of_known(ious), "point_acc": float(accuracy)}

    def class_table(self) -> Rows:
        counts = np.sum(self.results, axis=0)
        scores = metrics.class_scores(counts)
        rows = zip(self.manifest.class_names, counts.sum(1), *scores.values(), strict=True)
        return [("class", "points", *scores), *rows]

    def write_details(self, folder: Path, evaluated: Any) -> None:
        counts, names = np.sum(self.results, axis=0), self.manifest.class_names
        write_csv(folder / "per_class.csv", self.class_table())
        rows = [(name, *row) for name, row in zip(names, counts, strict=True)]
        write_csv(folder / "confusion_matrix.csv", [("true class, predicted as", *names), *rows])
        with replacing(folder / "confusion_matrix.png") as draft:
            save_confusion_matrix(counts, names, draft)


def soft_miou(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean IoU with probabilities in place of choices. A rare class counts as much as any."""
    is_known = (labels != UNLABELLED)[:, None]
    truth = F.one_hot(labels.clamp_min(0), logits.shape[1]) * is_known
    predicted = logits.softmax(1) * is_known
    both = (truth * predicted).sum(0)
    return ((both + 1) / ((truth + predicted).sum(0) - both + 1)).mean()
