"""Callbacks that run a model of scenes on a sample of its training tiles, labelled or not."""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from point2vec.evaluation import metrics
from point2vec.scenes.batches import CropBatches
from point2vec.scenes.predict import SceneRunner
from point2vec.train.callbacks import evaluating, is_last_step
from point2vec.train.logging import is_validating_in_fit
from point2vec.utils.display import aligned, as_percentages

SPARSE = 0.1  # the share of labelled points below which they are taken to be picked by class
_CROPS, _POINTS_A_CROP = 100, 500
_ITERATIONS = 5  # with many more, the share of a rare class that is hard to tell dwindles away
SAMPLE = _CROPS * _POINTS_A_CROP
_LEAST_SHARE = 1e-3  # so that no class is ruled out


def _batches(trainer: Trainer) -> CropBatches:
    batches = getattr(trainer.train_dataloader, "dataset", None)
    assert isinstance(batches, CropBatches)
    return batches


@torch.no_grad()
def _logits_of_sample(trainer: Trainer, task: Any) -> Tensor:
    """(SAMPLE, classes), of the same points each time."""
    random, logits = np.random.default_rng(0), list[Tensor]()
    with evaluating(task):
        runner = SceneRunner(task.encoder, task.head, task.preprocessing)
        for _ in range(_CROPS):
            tile, crop = _batches(trainer).anywhere(random)
            asked = crop.asked(random.integers(crop.size, size=_POINTS_A_CROP))
            logits.append(runner.logits(tile, [crop])[0](asked))
    return torch.cat(logits).float()


class ShowChanges(Callback):
    """Without labels there is no score, but there is what adapting has done to the classes."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not trainer.global_step:
            task.adaptation.first_classes.copy_(_logits_of_sample(trainer, task).argmax(1))

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if not (is_last_step(trainer, task) and trainer.is_global_zero):
            return
        both = task.adaptation.first_classes.long(), _logits_of_sample(trainer, task).argmax(1)
        names = task.manifest.class_names
        counts = metrics.confusion_matrix(both[0].cpu().numpy(), both[1].cpu().numpy(), len(names))
        changed = SAMPLE - np.trace(counts)
        print(f"Of {SAMPLE:,} sampled points, {changed:,} ({changed / SAMPLE:.1%}) changed class:")
        rows = [(name, *row) for name, row in zip(names, counts, strict=True)]
        print(aligned(as_percentages([("from, to", *names), *rows])))


class EstimateClassShares(Callback):
    """Sets the head's `shift`, which corrects for labels that are no fair sample of the points.

    Somebody who clicks on 100 cars and 100 points of ground teaches a model that both are equally
    common, and it then finds cars everywhere. The true shares follow from its own predictions on
    unlabelled points, by expectation maximisation (Saerens, Latinne and Decaestecker, 2002).
    """

    def __init__(self, always: bool) -> None:
        self._always = always

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """Start at the labels' shares. Learning those would spoil a pretrained head's features."""
        if trainer.global_step or not self._is_wanted(trainer):
            return
        counts = torch.from_numpy(_batches(trainer).scenes.label_counts()).clamp_min(1)
        shares = _logits_of_sample(trainer, task).softmax(1).mean(0).clamp_min(_LEAST_SHARE)
        move = trainer.strategy.broadcast((counts / counts.sum() / shares.cpu()).log().tolist())
        task.head.decide[-1].bias.data += shares.new_tensor(move)

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if is_last_step(trainer, task):
            self._estimate(trainer, task)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        if is_validating_in_fit(trainer):
            self._estimate(trainer, task)

    def _is_wanted(self, trainer: Trainer) -> bool:
        return self._always or _batches(trainer).scenes.labelled_share() < SPARSE

    def _estimate(self, trainer: Trainer, task: Any) -> None:
        if self._is_wanted(trainer):
            shift = prior_shift(_logits_of_sample(trainer, task), task.head.labels_seen)
            task.head.shift.copy_(shift)


def prior_shift(logits: Tensor, labels_seen: Tensor) -> Tensor:
    """What to add to logits (N, classes) of a model that was taught these numbers of labels."""
    taught, shift = labels_seen / labels_seen.sum().clamp_min(1), torch.zeros_like(labels_seen)
    for _ in range(_ITERATIONS):
        shares = (logits + shift).softmax(1).mean(0).clamp_min(_LEAST_SHARE)
        shift = torch.where(taught > 0, (shares / taught).log(), 0)
    return shift
