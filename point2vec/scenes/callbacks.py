"""Callbacks that run a model of scenes on a sample of its training tiles, labelled or not."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from point2vec.cloud import UNLABELLED
from point2vec.evaluation import metrics
from point2vec.scenes.adaptation import ADAPT_FIRST
from point2vec.scenes.batches import CropBatches
from point2vec.scenes.codes import is_noise
from point2vec.scenes.crops import cut
from point2vec.scenes.predict import SceneRunner
from point2vec.scenes.simulated import SimulatedBatches
from point2vec.scenes.simulator import REAL_ODDS
from point2vec.train.callbacks import is_last_step
from point2vec.train.logging import is_validating_in_fit
from point2vec.train.step_callbacks import evaluating
from point2vec.utils.display import aligned, as_percentages
from point2vec.utils.errors import require

SPARSE = 0.1  # the fraction of labelled points below which they are taken to be picked by class
_CROPS = 100
_POINTS_A_CROP = 500
SAMPLE = _CROPS * _POINTS_A_CROP
_ITERATIONS = 5  # with many more, the frequency of a rare class that is hard to tell dwindles away
_LEAST_FREQUENCY = 1e-3  # so that no class is ruled out
_COMMON = 0.02  # a class that is predicted for this fraction of the points can be judged
_LEAST_PRECISION = 0.05
_SELECTIVE = 2  # how many times more often a label is given within one true class than outside it


def _batches(trainer: Trainer) -> CropBatches:
    batches = getattr(trainer.train_dataloader, "dataset", None)
    assert isinstance(batches, CropBatches)
    return batches


@torch.no_grad()
def _logits_of_sample(trainer: Trainer, task: Any) -> Tensor:
    """The logits (SAMPLE, classes) of a sample of points, which is the same each time."""
    random = np.random.default_rng(0)
    batches = _batches(trainer)
    logits = []
    with evaluating(task):
        runner = SceneRunner(task.encoder, task.head, task.preprocessing)
        for _ in range(_CROPS):
            tile, crop = batches.anywhere(random)
            indices = random.integers(crop.size, size=_POINTS_A_CROP)
            queries = crop.queries(indices)
            (classify,) = runner.logits(tile, [crop])
            logits.append(classify(queries))
    return torch.cat(logits).float()


class CorrectSimulatedShares(Callback):
    """Sets the head's `shift`, if the labels come from simulated scans."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if not isinstance(_batches(trainer), SimulatedBatches):
            return
        for label, codes in enumerate(task.manifest.parts):
            odds = max(REAL_ODDS.get(code, 1.0) for code in codes)
            task.head.shift[label] = math.log(odds)


class RequireSameMeaning(Callback):
    """Refuses to adapt a model whose codes mean something else in simulated scans.

    If its houses have the code of water, the simulated labels would unteach them.
    """

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if trainer.global_step > 0:
            return
        counts = _confusion_on_simulated(_batches(trainer), task)
        classes = task.manifest.scene_classes
        contradicted = []
        for label, (name, codes) in enumerate(classes.items()):
            if 1 in codes or is_noise(name):  # these have no one look
                continue
            if _stands_for_another_class(counts, label):
                contradicted.append(f"{name} {list(codes)}")
        require(
            not contradicted,
            f"Adapting would erase the class(es) {', '.join(contradicted)}: it also trains on "
            f"simulated scans, in which the model finds them under other codes. {ADAPT_FIRST}",
        )


def _stands_for_another_class(counts: np.ndarray, label: int) -> bool:
    """Whether the model gives this label to the points of another class, and not just at random."""
    predicted = counts[:, label]
    is_common = predicted.sum() > _COMMON * counts.sum()
    is_wrong = predicted[label] < _LEAST_PRECISION * predicted.sum()
    if not (is_common and is_wrong):
        return False
    true_label = predicted.argmax()
    inside = counts[true_label].sum()
    outside = counts.sum() - inside
    hits = predicted[true_label]
    other_hits = predicted.sum() - hits
    return bool(hits * outside > _SELECTIVE * other_hits * inside)


@torch.no_grad()
def _confusion_on_simulated(batches: CropBatches, task: Any) -> np.ndarray:
    """Rows are the simulated classes. The crops are from the scans that the first epoch needs."""
    random = np.random.default_rng(0)
    class_count = len(task.manifest.class_names)
    counts = np.zeros((class_count, class_count), int)
    with evaluating(task):
        runner = SceneRunner(task.encoder, task.head, task.preprocessing)
        for number in range(_CROPS // 4):
            tile, row, _ = batches.place(number, random)
            centre = tile.array("points")[row, :2]
            crop = cut(tile, centre, batches.num_points, shape=batches.shape)
            queries = crop.queries(random.integers(crop.size, size=_POINTS_A_CROP))
            (classify,) = runner.logits(tile, [crop])
            logits = classify(queries) + task.head.shift
            predicted = logits.argmax(1).cpu().numpy()
            labels = batches.labels(tile, queries.rows)
            is_labelled = labels != UNLABELLED
            counts += metrics.confusion_matrix(
                labels[is_labelled], predicted[is_labelled], class_count
            )
    return counts


class ShowChanges(Callback):
    """Prints how adapting has changed the predicted classes. Without labels there is no score."""

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        if trainer.global_step == 0:
            task.adaptation.first_classes.copy_(_classes_of_sample(trainer, task))

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if is_last_step(trainer, task) and trainer.is_global_zero:
            before = task.adaptation.first_classes.long()
            after = _classes_of_sample(trainer, task)
            _print_changes(before.cpu().numpy(), after.cpu().numpy(), task.manifest.class_names)


def _classes_of_sample(trainer: Trainer, task: Any) -> Tensor:
    logits = _logits_of_sample(trainer, task) + task.head.shift
    return logits.argmax(1)


def _print_changes(before: np.ndarray, after: np.ndarray, names: Sequence[str]) -> None:
    counts = metrics.confusion_matrix(before, after, len(names))
    changed = SAMPLE - np.trace(counts)
    fraction = changed / SAMPLE
    print(f"Of {SAMPLE:,} sampled points, {changed:,} ({fraction:.1%}) changed class:")
    header = "from, to", *names
    table = [header]
    for name, row in zip(names, counts, strict=True):
        table.append((name, *row))
    print(aligned(as_percentages(table)))


class EstimateClassShares(Callback):
    """Sets the head's `shift`, which corrects for labels that are no fair sample of the points.

    Somebody who clicks on 100 cars and 100 points of ground teaches a model that both are equally
    common, and it then finds cars everywhere. The classes' true frequencies follow from its
    predictions on unlabelled points, by expectation maximisation (Saerens, Latinne and
    Decaestecker, 2002).
    """

    def __init__(self, always: bool) -> None:
        self._always = always

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """Start the head at the labels' frequencies, since learning those spoils its features."""
        if trainer.global_step > 0 or not self._is_wanted(trainer):
            return
        label_counts = _batches(trainer).scenes.label_counts()
        counts = torch.from_numpy(label_counts).clamp_min(1)
        wanted = counts / counts.sum()
        logits = _logits_of_sample(trainer, task)
        predicted = _class_frequencies(logits)
        log_ratios = torch.log(wanted / predicted.cpu())
        correction = trainer.strategy.broadcast(log_ratios.tolist())
        last_layer = task.head.decide[-1]
        last_layer.bias.data += predicted.new_tensor(correction)

    def on_train_batch_end(self, trainer: Trainer, task: LightningModule, *_: Any) -> None:
        if is_last_step(trainer, task):
            self._estimate(trainer, task)

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        if is_validating_in_fit(trainer):
            self._estimate(trainer, task)

    def _is_wanted(self, trainer: Trainer) -> bool:
        if self._always:
            return True
        scenes = _batches(trainer).scenes
        return scenes.labelled_fraction() < SPARSE

    def _estimate(self, trainer: Trainer, task: Any) -> None:
        if self._is_wanted(trainer):
            logits = _logits_of_sample(trainer, task)
            shift = prior_shift(logits, task.head.labels_seen)
            task.head.shift.copy_(shift)


def prior_shift(logits: Tensor, labels_seen: Tensor) -> Tensor:
    """What to add to the logits (N, classes) of a model that trained on these numbers of labels."""
    total = labels_seen.sum().clamp_min(1)
    training_prior = labels_seen / total
    is_trained = training_prior > 0
    shift = torch.zeros_like(labels_seen)
    for _ in range(_ITERATIONS):
        prior = _class_frequencies(logits + shift)
        log_ratios = torch.log(prior / training_prior)
        shift = torch.where(is_trained, log_ratios, 0)
    return shift


def _class_frequencies(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(1)
    return probabilities.mean(0).clamp_min(_LEAST_FREQUENCY)
