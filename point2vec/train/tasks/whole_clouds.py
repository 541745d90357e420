"""What the tasks with one answer for a cloud share: they remember a sample of their clouds.

The model later tells by it whether a cloud is unknown, or lies on its side.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from point2vec.data.batches import Batch
from point2vec.data.catalog import strata
from point2vec.model.manifest import MANIFEST_KEY, SEEN_KEY
from point2vec.model.seen import AT_ONCE, MOST_EMBEDDINGS, TrainingRecord, of_every_class
from point2vec.nn.heads import Classifier
from point2vec.train.datamodule import DataModule
from point2vec.train.step_callbacks import evaluating
from point2vec.train.tasks.base import Result
from point2vec.train.tasks.fine_tune import FineTune


class _Embedded(NamedTuple):
    """A record with embeddings, and what it was made from."""

    record: TrainingRecord
    seen: TrainingRecord
    sample_count: int
    weight_sums: list[float]


class WholeCloudTask(FineTune[Result]):
    head: Classifier

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._samples: dict[int, Tensor] = {}  # of training clouds, as evaluation would see them
        self._embedded: _Embedded | None = None
        self._postpones = False
        self._unknown: Callable[[Tensor], Tensor] | None = None  # while testing
        self._is_early = False

    def on_train_start(self) -> None:
        super().on_train_start()
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DataModule):
            return
        self._samples = {}
        self._embedded = None
        train = data.splits.train
        rows = of_every_class(strata(train.labels)).tolist()
        batches = train.batches(self.config.num_points)
        for start in range(0, len(rows), AT_ONCE):
            self._remember(batches[rows[start : start + AT_ONCE]])

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Batch:
        batch = super().on_before_batch_transfer(batch)
        if self.trainer.training and batch.indices is None:  # from a loader of the user's
            self._remember(batch)
        return batch

    def _remember(self, batch: Batch) -> None:
        if len(self._samples) < MOST_EMBEDDINGS:
            for sample in self.sample(batch).cpu():
                self._samples[hash(sample.numpy().tobytes())] = sample  # so each counts once

    # Embedding the sample, once for any weights

    def seen_so_far(self) -> TrainingRecord:
        """With the training clouds as the present weights see them."""
        if not self._samples or self._postpones:
            return self.seen
        sources = self.seen, len(self._samples), self._weight_sums()
        if self._embedded is None or self._embedded[1:] != sources:
            self._embedded = _Embedded(self._embed_samples(), *sources)
        return self._embedded.record

    def _weight_sums(self) -> list[float]:
        """They change with any step, and with any weights that are loaded."""
        sums = [weight.float().sum() for weight in self.encoder.state_dict().values()]
        sums += [weight.float().sum() for weight in self.head.state_dict().values()]
        return torch.stack(sums).tolist()

    def _embed_samples(self) -> TrainingRecord:
        preprocessing = self.preprocessing
        samples = torch.stack(list(self._samples.values())[:MOST_EMBEDDINGS])
        embed = partial(self._embed, True)
        with evaluating(self):
            return self.seen.with_embeddings(
                samples, embed, preprocessing, preprocessing.shows_size, is_early=True
            )

    def _embed(self, early: bool, points: Tensor) -> Tensor:
        _, embeddings = self.head.pool_twice(self.encoder, points.to(self.device), early)
        return embeddings.float()

    @contextmanager
    def postponing_embeddings(self) -> Iterator[None]:
        """For a checkpoint that may never be written. If it is, `add_embeddings` completes it."""
        self._postpones = True
        try:
            yield
        finally:
            self._postpones = False

    def add_embeddings(self, checkpoint: dict[str, Any]) -> None:
        """Under the checkpoint's weights, which training may have left behind."""
        current = {name: weight.clone() for name, weight in self.state_dict().items()}
        self.load_state_dict(checkpoint["state_dict"])
        try:
            seen = self.seen_so_far()
        finally:
            self.load_state_dict(current)
        checkpoint[MANIFEST_KEY] = self.manifest.to_json(seen.needs_format_5)
        checkpoint[SEEN_KEY] = seen.to_tensors()

    # Evaluation

    def on_test_start(self) -> None:
        seen = self.seen_so_far()
        unknown = seen.unknown(self.head.shape_width, self.manifest.task)
        self._unknown = None if unknown is None else unknown.to(self.device).forward
        self._is_early = bool(seen.is_early)

    def on_test_end(self) -> None:
        self._unknown = None

    def judge(
        self, points: Tensor, answer: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[bool]]:
        """What `answer` gives over all poses, and while testing, whether each cloud is unknown."""
        over_poses = self.preprocessing.over_poses
        if self._unknown is None:
            return over_poses(answer, points), [False] * len(points)
        if self._has_own_forward():
            outputs = over_poses(answer, points)
            embeddings = over_poses(partial(self._embed, self._is_early), points)
        else:  # one pass gives both
            outputs, embeddings = self._outputs_and_embeddings(points)
        return outputs, self._unknown(embeddings).tolist()

    def _has_own_forward(self) -> bool:
        return type(self).forward is not self.built_in_class().forward

    def _outputs_and_embeddings(self, points: Tensor) -> tuple[Tensor, Tensor]:
        def in_one_pose(posed: Tensor) -> Tensor:
            outputs, embeddings = self.head.answer_and_embed(self.encoder, posed, self._is_early)
            return torch.cat([outputs.float(), embeddings.float()], dim=1)

        joined = self.preprocessing.over_poses(in_one_pose, points)
        count = len(self.manifest.class_names)
        return joined[:, :count], joined[:, count:]

    def unknown_fraction(self, results: list[Any]) -> dict[str, float]:
        """The metric `unknown`, if this evaluation looks for such clouds."""
        if self._unknown is None:
            return {}
        count = sum(result.is_unknown for result in results)
        return {"unknown": count / len(results)}
