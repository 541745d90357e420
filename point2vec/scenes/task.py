"""A class for every point of a scene."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import Tensor, nn

from point2vec.cloud import UNLABELLED, Parts, count_columns
from point2vec.data.batches import Batch, Split
from point2vec.data.config import EXAMPLE_CLASSES, REST
from point2vec.data.corpus import Splits
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import metrics
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import Manifest
from point2vec.nn.ground import Ground
from point2vec.nn.scene_head import SceneHead, SceneHeadConfig, fitted_weights
from point2vec.objectives.teacher import Teacher
from point2vec.scenes.adaptation import Adaptation
from point2vec.scenes.batches import WholeTiles
from point2vec.scenes.callbacks import SAMPLE, EstimateClassShares, ShowChanges
from point2vec.scenes.codes import GROUND, is_noise, to_classes
from point2vec.scenes.predict import SceneRunner
from point2vec.scenes.simulated import SimulatedSet
from point2vec.scenes.tile import Tile
from point2vec.train.config_schema import SegmentScenesConfig
from point2vec.train.optimizer import Optimization
from point2vec.train.tasks.base import FineTune, Labels
from point2vec.train.tasks.teaching import Teaching
from point2vec.utils.display import Rows
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv

Confusion = list[list[int]]  # rows are the true classes


class SegmentScenes(
    Teaching[SegmentScenesConfig, Confusion], FineTune[SegmentScenesConfig, Confusion]
):
    """Learns a class for each point of a scan. Build it with `from_config`."""

    name = "segment_scenes"
    best_by = "val_miou"
    evaluates = "tile(s)"
    teacher_group = "adapt"
    head: SceneHead

    def __init__(
        self, config: SegmentScenesConfig, manifest: Manifest, optimization: Optimization
    ) -> None:
        super().__init__(config, manifest, optimization)
        self.adaptation = None
        if config.adapt.weight:
            (of_ground,) = to_classes(np.array([GROUND]), manifest.parts or ()).tolist()
            self.adaptation = Adaptation(config.adapt, self.encoder, self.head, SAMPLE, of_ground)

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        own = self.adaptation
        return [] if own is None else [(own.encoder, self.encoder), (own.head, self.head)]

    def start_from(self, pretrained: ModelFile) -> None:
        super().start_from(pretrained)
        theirs, ours = pretrained.manifest, self.manifest
        if isinstance(theirs.head, SceneHeadConfig):
            require(
                replace(theirs.head, dropout=self.config.head.dropout) == self.config.head,
                f"{pretrained.path}: has another model.head. Leave those settings out.",
            )
            columns = [count_columns(of.preprocessing.channels) for of in (theirs, ours)]
            weights = fitted_weights(pretrained.weights, theirs.parts, ours.parts, *columns)
            replace(pretrained, weights=weights).load_into(self.head, "head")
        require(
            theirs.head or self.adaptation is None,
            f"{pretrained.path}: is only pretrained, and has no classes to adapt.",
        )
        self.copy_students()

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            parts is not None,
            f"Say which codes make up each class, as in {EXAMPLE_CLASSES}. "
            "`point2vec inspect TILES --scenes` lists the codes. In Python, give DataModule "
            "`classes=`, and from_config `data=`.",
        )
        return names, parts

    def training_split(self, corpus: Splits[Any]) -> Split:
        tiles = replace(corpus.train, is_wide=self.head.is_wide)
        if self.adaptation is None:
            return tiles
        return SimulatedSet.beside(tiles, corpus.preprocessing)

    def configure_callbacks(self) -> list[Callback]:
        estimates = self.config.estimate_shares
        own: list[Callback] = (
            [] if estimates is False else [EstimateClassShares(always=bool(estimates))]
        )
        return [
            *super().configure_callbacks(),
            *(own if self.adaptation is None else [ShowChanges()]),
        ]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if isinstance(batch, WholeTiles) else super().on_before_batch_transfer(batch)

    def forward(self, points: Tensor, ground: Ground, asked: Tensor, anchors: Tensor) -> Tensor:
        return self.head(self.encoder, points, ground, asked, anchors).float()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.asked is not None
        anchors, labels, *ground = batch.asked
        inputs, sizes = batch.inputs(self.preprocessing), [ground[0].shape[1], labels.shape[1]]

        def view(crops: slice, points: Tensor) -> tuple[Tensor, Ground, Tensor, Tensor]:
            shown, asked = points.split(sizes, 1)
            return shown, Ground(*(of[crops] for of in ground)), asked, anchors[crops]

        if self.adaptation is None:
            logits = self.training_forward(self, *view(slice(None), self.augment(inputs)))
            return {"train_loss": self._of_labels(logits, labels)}
        third = len(inputs) // 3  # simulated crops, thinned real ones, and the same ones whole
        for_student, for_teacher = slice(2 * third), slice(2 * third, None)
        logits = self.training_forward(self, *view(for_student, self.augment(inputs[for_student])))
        of_teacher = self.adaptation(logits[third:], *view(for_teacher, inputs[for_teacher]))
        loss = self._of_labels(logits[:third], labels[:third]) + of_teacher
        return {"train_loss": loss, "teacher_loss": of_teacher}

    def _of_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = logits.flatten(0, 1), labels.flatten()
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
        return loss + self.config.iou_weight * (1 - soft_miou(logits, labels))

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
        # Few references mark their noise, so finding some is no reason to average in a 0.
        sizes = zip(self.manifest.class_names, counts.sum(1), strict=True)
        is_the_users = [name != REST and (size > 0 or not is_noise(name)) for name, size in sizes]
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
