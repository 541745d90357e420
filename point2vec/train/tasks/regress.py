"""A number for each cloud."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.cloud import SIZE
from point2vec.data.batches import Batch
from point2vec.evaluation import metrics
from point2vec.evaluation.regression import fit_line, save_scatter
from point2vec.nn.heads import ClassifierConfig, Regressor
from point2vec.ops import take
from point2vec.train.datamodule import DataModule
from point2vec.train.tasks.blueprint import Blueprint, Labels
from point2vec.train.tasks.fine_tune import source_of
from point2vec.train.tasks.whole_clouds import WholeCloudTask
from point2vec.utils.errors import UserError, require
from point2vec.utils.files import replacing, write_csv


class Estimate(NamedTuple):
    true: float
    predicted: float
    is_unknown: bool = False


class Regress(WholeCloudTask[Estimate]):
    name = "regress"
    best_by = "val_mean_error"
    head: Regressor

    def __init__(self, *, head: ClassifierConfig = ClassifierConfig(), **settings: Any) -> None:
        """Learns a table's column of numbers, which a DataModule reads with `target=`.

        Args:
            head: The network on the pooled features.
        """
        super().__init__(**settings)
        self.config.head = head
        self.compares_clouds = head.kind == "mlp"
        self.build()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        points = take(batch.inputs(self.preprocessing), self.draw_rows(batch))
        points = self.augment(points)
        targets = torch.where(self.head.is_log, batch.labels.log(), batch.labels)
        predictions = self.training_forward(self, points)[:, 0]  # `forward`, perhaps compiled
        errors = (predictions - targets) / self.head.spread
        loss = F.smooth_l1_loss(errors, torch.zeros_like(errors))
        self.log_means(train_loss=loss)
        return loss

    def forward(self, points: Tensor) -> Tensor:
        return self.head.on_its_scale(self.encoder, points)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The numbers (B,), as `Model.predict` gives them, but for unknown clouds too."""
        estimate = partial(self.head, self.encoder)
        return self.preprocessing.over_poses(estimate, self.sample(batch))[:, 0]

    def labels_to_learn(self, blueprint: Blueprint) -> Labels:
        require(
            len(blueprint.class_names) == 1 and SIZE in blueprint.preprocessing.channel_names,
            "Give --data.labels a table, and --data.target its column of numbers. In Python, give "
            "DataModule `labels=` and `target=`, and from_config `data=`.",
        )
        return blueprint.class_names, None

    def setup(self, stage: str) -> None:
        """The head starts from what the sizes alone can tell, and learns the rest."""
        super().setup(stage)
        if stage != "fit" or self.head.spread:
            return
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DataModule):
            raise UserError("Regress takes its numbers from a DataModule with `target=`.")
        sizes = data.splits.train.sizes()
        targets = data.splits.train.labels
        line = fit_line(sizes, targets)
        scaled = np.log(targets) if line.is_log else targets
        residuals = scaled - sizes @ line.weights
        self.head.start_at(*line, spread=residuals.std() or 1.0)

    def evaluate(self, batch: Batch, seed: int) -> list[Estimate]:
        estimate = partial(self.head, self.encoder)
        predicted, are_unknown = self.judge(self.sample(batch), estimate)
        rows = zip(batch.labels.tolist(), predicted[:, 0].tolist(), are_unknown, strict=True)
        return [Estimate(*row) for row in rows]

    def summarise(self, results: list[Estimate]) -> dict[str, float]:
        truth, predicted, _ = np.transpose(results)
        return metrics.regression_scores(truth, predicted) | self.unknown_fraction(results)

    def write_details(self, folder: Path, evaluated: Any) -> None:
        rows: list[tuple[object, ...]] = [("file", "true", "predicted")]
        for index, estimate in enumerate(self.results):
            file, _ = source_of(evaluated, index)
            rows.append((file, estimate.true, estimate.predicted))
        write_csv(folder / "predictions.csv", rows)
        truth, predicted, _ = np.transpose(self.results)
        with replacing(folder / "predicted_against_true.png") as temp_path:
            save_scatter(truth, predicted, self.manifest.class_names[0], temp_path)
