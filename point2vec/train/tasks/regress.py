"""A number for each cloud."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.cloud import SIZE, Parts
from point2vec.data.batches import Batch
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import metrics
from point2vec.evaluation.regression import fit_line, save_scatter
from point2vec.nn.heads import Regressor
from point2vec.ops import take
from point2vec.train.config_schema import RegressConfig
from point2vec.train.tasks.base import FineTune, Labels
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv


class Estimate(NamedTuple):
    true: float
    predicted: float


class Regress(FineTune[RegressConfig, Estimate]):
    """Learns a table's column of numbers. Build it with `from_config` and a DataModule."""

    name = "regress"
    best_by = "val_mean_error"
    head: Regressor

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            len(names) == 1 and SIZE in how.channel_names,
            "Give --data.labels a table, and --data.target its column of numbers. In Python, give "
            "DataModule `labels=` and `target=`, and from_config `data=`.",
        )
        return names, None

    def setup(self, stage: str) -> None:
        """The head starts from what the sizes alone can tell, and learns the rest."""
        super().setup(stage)
        self.compares_clouds = self.config.head.kind == "mlp"
        if stage == "fit" and not self.head.spread:
            corpus = getattr(self.trainer.datamodule, "corpus", None)  # type: ignore[attr-defined]
            require(corpus, "Regress takes its numbers from a DataModule with `target=`.")
            assert corpus is not None
            sizes, targets = corpus.train.sizes(), corpus.train.labels
            line = fit_line(sizes, targets)
            scaled = np.log(targets) if line.is_log else targets
            self.head.start_at(*line, spread=(scaled - sizes @ line.weights).std() or 1.0)

    def forward(self, points: Tensor) -> Tensor:
        return self.head.on_its_scale(self.encoder, points)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        points = self.augment(take(batch.inputs(self.preprocessing), self.draw_rows(batch)))
        targets = torch.where(self.head.is_log, batch.labels.log(), batch.labels)
        errors = (self.training_forward(self, points)[:, 0] - targets) / self.head.spread
        return {"train_loss": F.smooth_l1_loss(errors, torch.zeros_like(errors))}

    def evaluate(self, batch: Batch, seed: int) -> list[Estimate]:
        how = self.preprocessing
        points, _ = how.sample(batch.inputs(how))
        found = how.over_poses(lambda posed: self.head(self.encoder, posed), points)[:, 0]
        return list(map(Estimate, batch.labels.tolist(), found.tolist()))

    def summarise(self, results: list[Estimate]) -> dict[str, float]:
        return metrics.regression_scores(*np.transpose(results))

    def write_details(self, folder: Path, evaluated: CloudSet) -> None:
        rows = [(evaluated.source(index)[0], *one) for index, one in enumerate(self.results)]
        write_csv(folder / "predictions.csv", [("file", *Estimate._fields), *rows])
        with replacing(folder / "predicted_against_true.png") as draft:
            truth, predicted = np.transpose(self.results)
            save_scatter(truth, predicted, self.manifest.class_names[0], draft)
