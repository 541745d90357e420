"""Classification of whole clouds."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from point2vec.cloud import Parts
from point2vec.data.batches import Batch
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation import metrics
from point2vec.model.manifest import Manifest
from point2vec.model.seen import AT_ONCE, MOST_EMBEDDINGS, TrainingRecord, of_every_class
from point2vec.nn.heads import Classifier
from point2vec.ops import take
from point2vec.train.callbacks import evaluating
from point2vec.train.config_schema import ClassifyConfig
from point2vec.train.datamodule import DataModule
from point2vec.train.optimizer import Optimization
from point2vec.train.tasks.base import FineTune, Labels
from point2vec.utils.display import Rows
from point2vec.utils.errors import require
from point2vec.utils.files import replacing, write_csv

_MOST_PRINTED_CLASSES = 50


class Prediction(NamedTuple):
    label: int
    ranked: list[int]  # the three likeliest classes
    loss: float
    is_unknown: bool = False


class Classify(FineTune[ClassifyConfig, Prediction]):
    """Learns a class for each cloud. Build it with `from_config`."""

    name = "classify"
    best_by = "val_acc"

    head: Classifier

    @staticmethod
    def labels_to_learn(how: Preprocessing, names: tuple[str, ...], parts: Parts | None) -> Labels:
        require(
            len(names) > 1,
            "Classification needs two or more classes: give --data.data_dir a folder for each. "
            "In Python, give from_config `classes=` or `data=`.",
        )
        return names, None

    def __init__(
        self, config: ClassifyConfig, manifest: Manifest, optimization: Optimization
    ) -> None:
        super().__init__(config, manifest, optimization)
        self.compares_clouds = config.head.kind == "mlp"
        self._samples: dict[int, Tensor] = {}  # of training clouds, as evaluation would see them
        self._unknown: Callable[[Tensor], Tensor] | None = None

    def on_train_start(self) -> None:
        super().on_train_start()
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, DataModule):
            train, self._samples = data.corpus.train, {}
            rows, batches = of_every_class(train.labels), train.batches(self.config.num_points)
            for first in range(0, len(rows), AT_ONCE):
                self._remember(batches[rows[first : first + AT_ONCE].tolist()])

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Batch:
        batch = super().on_before_batch_transfer(batch)
        if self.training and batch.indices is None:  # from a loader of the user's
            self._remember(batch)
        return batch

    def _remember(self, batch: Batch) -> None:
        if len(self._samples) < MOST_EMBEDDINGS:
            samples = self.preprocessing.sample(batch.inputs(self.preprocessing))[0].cpu()
            self._samples |= {hash(one.numpy().tobytes()): one for one in samples}  # each once

    def seen_so_far(self) -> TrainingRecord:
        """With the training clouds as the present weights see them."""
        if not self._samples:
            return self.seen
        samples, how = torch.stack([*self._samples.values()][:MOST_EMBEDDINGS]), self.preprocessing
        with evaluating(self), torch.no_grad():
            embed = partial(self._embed, True)
            found = torch.cat([how.over_poses(embed, some) for some in samples.split(AT_ONCE)])
            sized = samples.numpy() if how.shows_size else None
            return self.seen.with_embeddings(found.cpu().numpy(), sized, embed, how, is_early=True)

    def _embed(self, early: bool, points: Tensor) -> Tensor:
        return self.head.pool_twice(self.encoder, points.to(self.device), early)[1].float()

    def forward(self, points: Tensor) -> Tensor:
        return self.head(self.encoder, points).float()

    def check_labels(self, batch: Batch) -> None:
        self.require_classes(batch)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        points = self.augment(take(batch.inputs(self.preprocessing), self.draw_rows(batch)))
        logits = self.training_forward(self, points)
        return {
            "train_loss": self._cross_entropy(logits, batch.labels).mean(),
            "train_acc": (logits.argmax(1) == batch.labels).float().mean(),
        }

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.config.label_smoothing
        return F.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="none")

    def on_test_start(self) -> None:
        self.seen = self.seen_so_far()
        unknown = self.seen.unknown(self.head.shape_width)
        self._unknown = unknown and unknown.to(self.device).forward

    def on_test_end(self) -> None:
        self._unknown = None

    def evaluate(self, batch: Batch, seed: int) -> list[Prediction]:
        how = self.preprocessing
        found = self.predictions(batch, self.config.votes if self.trainer.testing else 1)
        if self._unknown is None:
            return found
        embed = partial(self._embed, bool(self.seen.is_early))
        are_unknown = self._unknown(how.over_poses(embed, how.sample(batch.inputs(how))[0]))
        return [
            x._replace(is_unknown=odd) for x, odd in zip(found, are_unknown.tolist(), strict=True)
        ]

    def predictions(self, batch: Batch, votes: int) -> list[Prediction]:
        how = self.preprocessing
        samples = (how.sample(batch.inputs(how), vote)[0] for vote in range(votes))
        passes = [how.over_poses(self, points).log_softmax(1) for points in samples]
        logits = torch.stack(passes).logsumexp(0)  # the log of the summed probabilities
        ranked = logits.argsort(dim=1, descending=True, stable=True)[:, :3]
        losses = self._cross_entropy(logits, batch.labels)
        return list(map(Prediction, batch.labels.tolist(), ranked.tolist(), losses.tolist()))

    def summarise(self, results: list[Prediction]) -> dict[str, float]:
        truth, ranked, losses, are_unknown = map(np.array, zip(*results, strict=True))
        scores = {**metrics.accuracies(truth, ranked), "loss": float(losses.mean())}
        return scores if self._unknown is None else scores | {"unknown": float(are_unknown.mean())}

    def class_table(self) -> Rows:
        table = self._class_scores()
        return table if len(table) <= 1 + _MOST_PRINTED_CLASSES else []

    def _counts(self) -> np.ndarray:
        truth, ranked, *_ = map(np.array, zip(*self.results, strict=True))
        return metrics.confusion_matrix(truth, ranked[:, 0], len(self.manifest.class_names))

    def _class_scores(self) -> Rows:
        """Of the classes that occur or are predicted. A class's accuracy is its recall."""
        counts = self._counts()
        scores, occurs = metrics.class_scores(counts), counts.sum(0) + counts.sum(1) > 0
        columns = {"class": self.manifest.class_names, "clouds": counts.sum(1)}
        columns |= {"correct": counts.diagonal(), "accuracy": scores["recall"]}
        columns |= {name: scores[name] for name in ("precision", "recall", "f1")}
        columns["95% interval"] = [*map(metrics.interval_text, scores["recall"], counts.sum(1))]
        return [tuple(columns), *compress(zip(*columns.values(), strict=True), occurs)]

    def write_details(self, folder: Path, evaluated: CloudSet) -> None:
        names = self.manifest.class_names
        write_csv(folder / "per_class.csv", self._class_scores())
        mistakes = [
            (*evaluated.source(index), names[label], names[ranked[0]])
            for index, (label, ranked, *_) in enumerate(self.results)
            if ranked[0] != label
        ]
        write_csv(
            folder / "misclassified.csv", [("file", "cloud", "class", "predicted"), *mistakes]
        )
        with replacing(folder / "confusion_matrix.png") as draft:
            metrics.save_confusion_matrix(self._counts(), names, draft)
