"""Corrects a model of scenes for labels that are not a fair sample of the points.

Somebody who clicks on 100 cars and 100 points of ground teaches a model that both are equally
common, and it then finds cars everywhere. The true shares follow from its own predictions on
unlabelled points, by expectation maximisation (Saerens, Latinne and Decaestecker, 2002).
"""

from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from point2vec.datasets.scene_batches import CropBatches
from point2vec.inference.scenes import SceneRunner
from point2vec.nn.scene_head import SceneHead
from point2vec.training.planning import plan_of
from point2vec.training.task_protocol import as_task, evaluating

SPARSE = 0.1  # the share of labelled points below which they are taken to be picked by class
_CROPS, _POINTS_A_CROP, _ITERATIONS = 100, 500, 30
_LEAST_SHARE = 1e-3  # so that no class is ruled out


class EstimateClassShares(Callback):
    """Sets the head's `shift` before each validation and after the last step."""

    def __init__(self, always: bool) -> None:
        self._always = always

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._total_steps = plan_of(trainer).total_steps

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._total_steps or trainer.should_stop:
            self._estimate(trainer, task)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._estimate(trainer, task)

    @torch.no_grad()
    def _estimate(self, trainer: Trainer, task: LightningModule) -> None:
        batches, head = getattr(trainer.train_dataloader, "dataset", None), task.head
        assert isinstance(batches, CropBatches)
        assert isinstance(head, SceneHead)
        if not self._always and batches.scenes.labelled_share() >= SPARSE:
            return
        random, logits = np.random.default_rng(0), list[Tensor]()
        with evaluating(task):
            runner = SceneRunner(as_task(task).encoder, as_task(task).manifest.preprocessing)
            for _ in range(_CROPS):
                tile, crop = batches.anywhere(random, _POINTS_A_CROP)
                logits += runner.logits(head, tile, [crop])
        head.shift.copy_(prior_shift(torch.cat(logits).float(), head.labels_seen))


def prior_shift(logits: Tensor, labels_seen: Tensor) -> Tensor:
    """What to add to logits (N, classes) of a model that was taught these numbers of labels."""
    taught, shift = labels_seen / labels_seen.sum().clamp_min(1), torch.zeros_like(labels_seen)
    for _ in range(_ITERATIONS):
        shares = (logits + shift).softmax(1).mean(0).clamp_min(_LEAST_SHARE)
        shift = torch.where(taught > 0, (shares / taught).log(), 0)
    return shift
