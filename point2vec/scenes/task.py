"""The task that learns a class for every point of a scene."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pytorch_lightning import Callback
from torch import Tensor, nn

from point2vec.cloud import UNLABELLED, Cloud, Parts, count_columns
from point2vec.data.augmentation import AugmentConfig
from point2vec.data.batches import Batch, Split
from point2vec.data.config import EXAMPLE_CLASSES, REST
from point2vec.data.corpus import Splits
from point2vec.evaluation import metrics
from point2vec.formats import ReadOptions
from point2vec.model.loading import ModelFile
from point2vec.nn.ground import Ground
from point2vec.nn.scene_head import FREE_HEAD_SETTINGS, SceneHead, SceneHeadConfig, fitted_weights
from point2vec.objectives.teacher import Teacher, TeacherConfig
from point2vec.scenes.adaptation import Adaptation, AdaptConfig, require_simulated
from point2vec.scenes.batches import WholeTiles
from point2vec.scenes.callbacks import (
    SAMPLE,
    CorrectSimulatedShares,
    EstimateClassShares,
    RequireSameMeaning,
    ShowChanges,
)
from point2vec.scenes.codes import GROUND, Keeping, is_noise, to_classes
from point2vec.scenes.footprints import keys_of
from point2vec.scenes.predict import SceneRunner
from point2vec.scenes.simulated import SimulatedSet
from point2vec.scenes.tile import Tile
from point2vec.scenes.vegetation import heights_for
from point2vec.train.tasks.blueprint import Blueprint, Labels
from point2vec.train.tasks.fine_tune import FineTune
from point2vec.utils.display import Rows
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv

Confusion = list[list[int]]  # rows are the true classes
Inputs = tuple[Tensor, Ground, Tensor, Tensor]  # the arguments of `forward`
_NOT_FOR_CROPS = ("sampling", "crop", "holes", "drop", "tumble", "tilt", "stretch", "clutter")


class SegmentScenes(FineTune[Confusion]):
    name = "segment_scenes"
    best_by = "val_miou"
    evaluates = "tile(s)"
    teacher_key = "model.adapt.teacher"
    head: SceneHead

    def __init__(
        self,
        *,
        head: SceneHeadConfig = SceneHeadConfig(),
        adapt: AdaptConfig = AdaptConfig(),
        iou_weight: float = 1.0,
        label_smoothing: float = 0.0,
        estimate_shares: bool | None = None,
        **settings: Any,
    ) -> None:
        """Learns a class for each point of a scan.

        Args:
            head: The head for scenes.
            adapt: Adapting to unlabelled tiles.
            iou_weight: Weight of a loss on the mean IoU, in which each class counts alike, beside
                cross-entropy.
            label_smoothing: Label smoothing of the cross-entropy.
            estimate_shares: Estimate how common each class is from unlabelled points, and predict
                accordingly. By default when under a tenth of the training points have a label.
        """
        super().__init__(**settings)
        pretrained = self.blueprint.pretrained
        if self.awaits_data and head == SceneHeadConfig() and pretrained is not None:
            stored_head = pretrained.manifest.head
            head = stored_head if isinstance(stored_head, SceneHeadConfig) else head
        self.config.head = head
        self.config.adapt = adapt
        self.config.iou_weight = iou_weight
        self.config.label_smoothing = label_smoothing
        self.config.estimate_shares = estimate_shares
        self._check_settings()
        self.build()

    def _check_settings(self) -> None:
        config = self.config
        require(0 <= config.label_smoothing < 1, "model.label_smoothing must be in [0, 1).")
        require(
            config.pretrained_ckpt_path or not config.adapt.weight,
            "model.adapt needs a model to adapt: give model.pretrained_ckpt_path.",
        )
        require(config.iou_weight >= 0, "model.iou_weight must not be negative.")
        require(
            config.head.neighbours <= config.num_points,
            "model.head.neighbours must not exceed model.num_points.",
        )
        for name in _NOT_FOR_CROPS:
            require(
                getattr(config.augment, name) == getattr(AugmentConfig, name),
                f"model.augment.{name} is not for segment_scenes, which uses each crop whole and "
                "upright.",
            )

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        if self.adaptation is not None:
            return self._adapting_step(batch, self.adaptation)
        assert batch.queries is not None
        points = self.augment(batch.inputs(self.preprocessing))
        logits = self.training_forward(self, *_inputs(batch, slice(None), points))  # `forward`
        loss = self._loss_on_labels(logits, batch.queries.labels)
        self.log_means(train_loss=loss)
        return loss

    def _adapting_step(self, batch: Batch, adaptation: Adaptation) -> Tensor:
        """The batch's thirds are simulated crops, thinned real crops, and the same ones whole."""
        assert batch.queries is not None
        points = batch.inputs(self.preprocessing)
        third = len(points) // 3
        for_student = slice(2 * third)
        for_teacher = slice(2 * third, None)

        augmented = self.augment(points[for_student])
        logits = self.training_forward(self, *_inputs(batch, for_student, augmented))
        teacher_inputs = _inputs(batch, for_teacher, points[for_teacher])
        teacher_loss = adaptation(logits[third:], self.head.shift, *teacher_inputs)
        loss = self._loss_on_labels(logits[:third], batch.queries.labels[:third]) + teacher_loss
        self.log_means(train_loss=loss, teacher_loss=teacher_loss)
        return loss

    def forward(self, points: Tensor, ground: Ground, queries: Tensor, anchors: Tensor) -> Tensor:
        return self.head(self.encoder, points, ground, queries, anchors).float()

    def _loss_on_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits = logits.flatten(0, 1)
        labels = labels.flatten()
        classes = torch.arange(logits.shape[1], device=labels.device)
        self.head.labels_seen += (labels[:, None] == classes).sum(0)
        summed = F.cross_entropy(
            logits,
            labels,
            ignore_index=UNLABELLED,
            reduction="sum",
            label_smoothing=self.config.label_smoothing,
        )
        cross_entropy = summed / (labels != UNLABELLED).sum().clamp_min(1)
        return cross_entropy + self.config.iou_weight * (1 - soft_miou(logits, labels))

    def predict_step(
        self, batch: list[Cloud], batch_idx: int, dataloader_idx: int = 0
    ) -> list[Tensor]:
        """Each scan's codes (N,), as `Model.segment` gives them."""
        is_axis_stated = not self.preprocessing.las_is_z_up
        runner = SceneRunner(
            self.encoder,
            self.head,
            self.preprocessing,
            checks_up_axis=not is_axis_stated,
            vegetation_heights=heights_for(self.manifest),
        )
        keeping = Keeping(self.manifest.scene_classes or {})
        results = [runner.classify(scan, ReadOptions(), keeping) for scan in batch]
        return [torch.from_numpy(result.codes.astype(np.int64)) for result in results]

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if not self.trainer.predicting:
            is_ready = isinstance(batch, WholeTiles)
            return batch if is_ready else super().on_before_batch_transfer(batch)
        require(
            isinstance(batch, list) and all(isinstance(scan, Cloud) for scan in batch),
            "To predict scenes, give the Trainer a DataLoader of scans or of their paths, with "
            "collate_fn=point2vec.collate.",
        )
        return batch

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """A scan stays on the host, and is sent a few crops at a time."""
        if self.trainer.predicting:
            return batch
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    # Building

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        require(
            blueprint.parts is not None,
            f"Say which codes make up each class, as in {EXAMPLE_CLASSES}. "
            "`point2vec inspect TILES --scenes` lists the codes. In Python, give DataModule "
            "`classes=`, and from_config `data=`.",
        )
        return blueprint.class_names, blueprint.parts

    def build_extras(self) -> None:
        super().build_extras()
        self.adaptation = None
        if self.config.adapt.weight:
            (ground,) = to_classes(np.array([GROUND]), self.manifest.parts or ()).tolist()
            self.adaptation = Adaptation(self.config.adapt, self.encoder, self.head, SAMPLE, ground)

    def teachers(self) -> list[tuple[Teacher, nn.Module]]:
        if self.adaptation is None:
            return []
        return [(self.adaptation.encoder, self.encoder), (self.adaptation.head, self.head)]

    def teacher_config(self) -> TeacherConfig:
        return self.config.adapt.teacher

    def start_from(self, pretrained: ModelFile) -> None:
        super().start_from(pretrained)
        stored = pretrained.manifest
        if not isinstance(stored.head, SceneHeadConfig):
            require(
                self.adaptation is None,
                f"{pretrained.path}: is only pretrained, and has no classes to adapt.",
            )
            return
        free = {name: getattr(self.config.head, name) for name in FREE_HEAD_SETTINGS}
        require(
            replace(stored.head, **free) == self.config.head,
            f"{pretrained.path}: has another model.head. Leave those settings out.",
        )
        stored_columns = count_columns(stored.preprocessing.channels)
        columns = count_columns(self.preprocessing.channels)
        weights = fitted_weights(
            pretrained.weights, stored.parts, self.manifest.parts, stored_columns, columns
        )
        replace(pretrained, weights=weights).load_into(self.head, "head")
        if self.adaptation is None:  # the new labels have shares of their own
            self.head.shift.zero_()

    def training_split(self, splits: Splits[Any]) -> Split:
        tiles = replace(splits.train, sight=self.config.head.sight)
        if self.adaptation is None:
            return tiles
        require_simulated(self.manifest.scene_classes or {})
        return SimulatedSet.beside(tiles, splits.preprocessing)

    def configure_callbacks(self) -> list[Callback]:
        callbacks = super().configure_callbacks()
        if self.config.adapt.weight:
            return [*callbacks, RequireSameMeaning(), ShowChanges()]
        callbacks.append(CorrectSimulatedShares())
        if self.config.estimate_shares is not False:
            callbacks.append(EstimateClassShares(always=bool(self.config.estimate_shares)))
        return callbacks

    # Evaluation

    def evaluate(self, batch: Any, seed: int) -> list[Confusion]:
        runner = SceneRunner(self.encoder, self.head, self.preprocessing, batch.crops_at_once)
        return [self._confusion(runner, tile, codes).tolist() for tile, codes in batch.tiles]

    def _confusion(self, runner: SceneRunner, tile: Tile, codes: Parts) -> np.ndarray:
        count = len(codes)
        counts = np.zeros((count, count), np.int64)
        predicted = np.zeros(tile.point_count, np.min_scalar_type(count))

        def record(points: np.ndarray, choices: np.ndarray) -> None:
            predicted[points] = choices[:, 0]

        first_codes = [class_codes[0] for class_codes in self.manifest.parts or ()]
        runner.choose(tile, first_codes, np.zeros(count, bool), record)
        for points in tile.pieces():
            truth = to_classes(tile.array("codes")[points], codes)
            is_labelled = truth != UNLABELLED
            if tile.trained_cells is not None:
                cells = keys_of(tile.array("points")[points])
                is_labelled &= ~np.isin(cells, tile.trained_cells)
            labels = predicted[points][is_labelled].astype(np.int64)
            counts += metrics.confusion_matrix(truth[is_labelled], labels, count)
        return counts

    def summarise(self, results: list[Confusion]) -> dict[str, float]:
        counts = np.sum(results, axis=0)
        is_averaged = []
        for name, points in zip(self.manifest.class_names, counts.sum(1), strict=True):
            # Few references mark their noise, so finding some is no reason to average in a 0.
            is_unmarked_noise = is_noise(name) and not points
            is_averaged.append(name != REST and not is_unmarked_noise)
        ious = metrics.class_scores(counts)["iou"][is_averaged]
        accuracy = np.trace(counts) / max(counts.sum(), 1)
        return {"miou": metrics.mean_of_known(ious), "point_acc": float(accuracy)}

    def class_table(self) -> Rows:
        counts = np.sum(self.results, axis=0)
        scores = metrics.class_scores(counts)
        rows = zip(self.manifest.class_names, counts.sum(1), *scores.values(), strict=True)
        return [("class", "points", *scores), *rows]

    def write_details(self, folder: Path, evaluated: Any) -> None:
        counts = np.sum(self.results, axis=0)
        names = self.manifest.class_names
        write_csv(folder / "per_class.csv", self.class_table())
        rows = [(name, *row) for name, row in zip(names, counts, strict=True)]
        write_csv(folder / "confusion_matrix.csv", [("true class, predicted as", *names), *rows])
        with replacing(folder / "confusion_matrix.png") as temp_path:
            metrics.save_confusion_matrix(counts, names, temp_path)


def _inputs(batch: Batch, crops: slice, points: Tensor) -> Inputs:
    """Of these crops of the batch. Their `points` are the encoder's, and then the queries."""
    queries = batch.queries
    assert queries is not None
    counts = [queries.heights.shape[1], queries.labels.shape[1]]
    encoder_points, query_points = points.split(counts, dim=1)
    ground = Ground(queries.heights[crops], queries.map[crops], queries.places[crops])
    return encoder_points, ground, query_points, queries.anchors[crops]


def soft_miou(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean IoU with probabilities in place of choices. A rare class counts as much as any."""
    is_labelled = (labels != UNLABELLED)[:, None]
    truth = F.one_hot(labels.clamp_min(0), logits.shape[1]) * is_labelled
    predicted = logits.softmax(1) * is_labelled
    intersection = (truth * predicted).sum(0)
    smoothed_intersection = intersection + 1
    smoothed_union = (truth + predicted).sum(0) - intersection + 1
    return (smoothed_intersection / smoothed_union).mean()
