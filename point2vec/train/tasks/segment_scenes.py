"""A class for every point of a scene."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from point2vec.cloud import UNLABELLED, Parts
from point2vec.data.batches import Batch
from point2vec.data.config import EXAMPLE_CLASSES
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import metrics
from point2vec.scenes.batches import CropBatches, WholeTiles
from point2vec.scenes.codes import REST, to_classes
from point2vec.scenes.head import SceneHead
from point2vec.scenes.predict import SceneRunner
from point2vec.scenes.tile import Tile
from point2vec.train.callbacks import evaluating, is_last_step
from point2vec.train.config_schema import SegmentScenesConfig
from point2vec.train.logging import is_validating_in_fit
from point2vec.train.tasks.base import FineTune, Labels
from point2vec.utils.display import Rows
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv

Confusion = list[list[int]]  # rows are the true classes
SPARSE = 0.1  # the share of labelled points below which they are taken to be picked by class
_CROPS, _POINTS_A_CROP, _ITERATIONS = 100, 500, 30
_LEAST_SHARE = 1e-3  # so that no class is ruled out


class SegmentScenes(FineTune[SegmentScenesConfig, Confusion]):
    """Learns a class for each point of a scan. Build it with `from_config`."""

    name = "segment_scenes"
    best_by = "val_miou"
    evaluates = "tile(s)"
    head: SceneHead

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            parts is not None,
            f"Say which codes make up each class, as in {EXAMPLE_CLASSES}. "
            "`point2vec inspect TILES --scenes` lists the codes. In Python, give DataModule "
            "`classes=`, and from_config `data=`.",
        )
        return names, parts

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
        shown, asked = self.augment(batch.inputs(self.preprocessing)).split(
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
        runner = SceneRunner(self.encoder, self.head, self.preprocessing, batch.crops_at_once)
        return [self._confusion(runner, *one).tolist() for one in batch.tiles]

    def _confusion(self, runner: SceneRunner, tile: Tile, codes: Parts) -> np.ndarray:
        counts = np.zeros((len(codes),) * 2, np.int64)
        with runner.probabilities(tile) as probabilities:
            for points, shares in probabilities.runs():
                truth = to_classes(tile.array("codes")[points], codes)
                known = truth != UNLABELLED
                counts += metrics.confusion_matrix(
                    truth[known], shares[known].argmax(1), len(codes)
                )
        return counts

    def summarise(self, results: list[Confusion]) -> dict[str, float]:
        counts = np.sum(results, axis=0)
        is_the_users = [name != REST for name in self.manifest.class_names]
        ious = metrics.class_scores(counts)["iou"][is_the_users]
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
            metrics.save_confusion_matrix(counts, names, draft)


def soft_miou(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean IoU with probabilities in place of choices. A rare class counts as much as any."""
    is_known = (labels != UNLABELLED)[:, None]
    truth = F.one_hot(labels.clamp_min(0), logits.shape[1]) * is_known
    predicted = logits.softmax(1) * is_known
    both = (truth * predicted).sum(0)
    return ((both + 1) / ((truth + predicted).sum(0) - both + 1)).mean()


class EstimateClassShares(Callback):
    """Sets the head's `shift`, which corrects for labels that are no fair sample of the points.

    Somebody who clicks on 100 cars and 100 points of ground teaches a model that both are equally
    common, and it then finds cars everywhere. The true shares follow from its own predictions on
    unlabelled points, by expectation maximisation (Saerens, Latinne and Decaestecker, 2002).
    """

    def __init__(self, always: bool) -> None:
        self._always = always

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if is_last_step(trainer, task):
            self._estimate(trainer, task)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        if is_validating_in_fit(trainer):
            self._estimate(trainer, task)

    @torch.no_grad()
    def _estimate(self, trainer: Trainer, task: LightningModule) -> None:
        assert isinstance(task, SegmentScenes)
        batches, head = getattr(trainer.train_dataloader, "dataset", None), task.head
        assert isinstance(batches, CropBatches)
        if not self._always and batches.scenes.labelled_share() >= SPARSE:
            return
        random, logits = np.random.default_rng(0), list[Tensor]()
        with evaluating(task):
            runner = SceneRunner(task.encoder, head, task.preprocessing)
            for _ in range(_CROPS):
                tile, crop = batches.anywhere(random)
                asked = crop.asked(random.integers(crop.size, size=_POINTS_A_CROP))
                logits.append(runner.logits(tile, [crop])[0](asked))
        head.shift.copy_(prior_shift(torch.cat(logits).float(), head.labels_seen))


def prior_shift(logits: Tensor, labels_seen: Tensor) -> Tensor:
    """What to add to logits (N, classes) of a model that was taught these numbers of labels."""
    taught, shift = labels_seen / labels_seen.sum().clamp_min(1), torch.zeros_like(labels_seen)
    for _ in range(_ITERATIONS):
        shares = (logits + shift).softmax(1).mean(0).clamp_min(_LEAST_SHARE)
        shift = torch.where(taught > 0, (shares / taught).log(), 0)
    return shift
