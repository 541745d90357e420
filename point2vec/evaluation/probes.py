"""How well a frozen encoder's embeddings separate classes."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from torch.optim.swa_utils import update_bn

from point2vec.cloud import sizes_in
from point2vec.data.batches import Batch
from point2vec.data.catalog import strata, stratified_share
from point2vec.data.corpus import Splits
from point2vec.data.loaders import evaluation_batches
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing
from point2vec.evaluation.classifiers import Embedded, standardised_svm, svm, weighted_knn
from point2vec.evaluation.descriptor import describe
from point2vec.model.inference import embed_in_any_pose, run_in_batches, sample_batch
from point2vec.model.manifest import Manifest
from point2vec.nn.encoder import Encoder, EncoderConfig, Patches
from point2vec.nn.features import LayerNumbers
from point2vec.utils.display import progress
from point2vec.utils.errors import require

MOST_CLASSES = 2000
_CONTROL_CLOUDS = 1024  # from which the stricter control takes its statistics
_CONTROL_BATCH_SIZE = 32
_MOST_FOLDS = 20
_FEWEST_NUMBERS = 4

# Each gives a class for every test embedding.
PROBES: dict[str, Callable[[Embedded, np.ndarray], np.ndarray]] = {
    "svm": svm,
    "svm_standardised": standardised_svm,
    "knn": weighted_knn,
}
Embedder = Encoder | Callable[[Tensor], Tensor]  # the second has no layers to choose from


class Trial(NamedTuple):
    """The clouds that a probe is fitted on, and those that it is scored on."""

    fitted: Embedded
    scored: Embedded

    def with_fraction(self, fraction: float, seed: int) -> "Trial":
        """With only this fraction of the labels to fit on."""
        kept = stratified_share(self.fitted.labels, fraction, seed)
        return Trial(self.fitted.take(kept), self.scored)

    def with_last_columns(self, count: int) -> "Trial":
        fitted, scored = (Embedded(rows[:, -count:], labels) for rows, labels in self)
        return Trial(fitted, scored)


def joined(parts: list[Embedded]) -> Embedded:
    if len(parts) == 1:
        return parts[0]
    embeddings = np.concatenate([part.embeddings for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    return Embedded(embeddings, labels)


def folds_of(clouds: Embedded, groups: np.ndarray, count: int, seed: int) -> list[Trial]:
    """Each class is spread over the folds. The clouds of a group stay together."""
    classes = strata(clouds.labels)
    _, class_sizes = np.unique(classes, return_counts=True)
    distinct_clouds = len(np.unique(groups))
    most = min(class_sizes.max(), distinct_clouds, _MOST_FOLDS)
    require(count <= most, f"--folds can be at most {most} for these clouds.")
    folds = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # it is still scored
        splits = list(folds.split(groups, classes, groups=groups))
    trials = []
    for fitted_rows, scored_rows in splits:
        if len(scored_rows):
            fitted = clouds.take(fitted_rows)
            scored = clouds.take(scored_rows)
            trials.append(Trial(fitted, scored))
    return trials


def probe_splits(splits: Splits[CloudSet], name: str, prefer: str) -> tuple[CloudSet, CloudSet]:
    """The clouds to fit on, and those to score."""
    train = splits.train
    if splits.has_numbers:
        is_enough = len(train) >= _FEWEST_NUMBERS
        require(is_enough, f"{name}: has too few clouds to fit a number.")
        return train, splits.to_evaluate(prefer)
    held_out = splits.held_out(prefer)
    classes = len(np.unique(train.labels))
    require(
        classes <= MOST_CLASSES,
        f"{name}: has {classes:,} classes, and a probe takes at most {MOST_CLASSES:,}, since it "
        "fits every pair of them. Is each cloud in a folder of its own?",
    )
    require(
        classes > 1 and (held_out or splits.left_out),
        f"{name}: a probe needs two or more classes, with several clouds each to fit on.",
    )
    return train, splits.to_evaluate(prefer)


def embed_with(
    encoders: Mapping[str, Embedder],
    clouds: CloudSet,
    preprocessing: Preprocessing,
    batch_size: int,
    layers: LayerNumbers = None,
) -> dict[str, Embedded]:
    """The embeddings by several encoders, which share the work of sampling."""
    widths = {}

    def embed(points: Tensor) -> Tensor:
        sizes = sizes_in(points, preprocessing.channels)
        columns = []
        for name, encoder in encoders.items():
            if isinstance(encoder, Encoder):
                shapes = embed_in_any_pose(encoder, layers, preprocessing, points)
            else:
                shapes = preprocessing.over_poses(encoder, points)
            widths[name] = shapes.shape[1] + sizes.shape[1]
            columns += [shapes, sizes]
        return torch.cat(columns, dim=1)

    first_encoder, *_ = encoders.values()
    assert isinstance(first_encoder, Encoder)
    device = next(first_encoder.parameters()).device
    batches = _batches(clouds, preprocessing.num_points, batch_size)
    rows = run_in_batches(embed, batches, len(clouds), preprocessing, device)
    embedded = {}
    start = 0
    for name in encoders:
        end = start + widths.get(name, 0)  # there is no width without clouds
        embedded[name] = Embedded(rows[..., start:end], clouds.labels)
        start = end
    return embedded


def _batches(clouds: CloudSet, num_points: int, batch_size: int) -> Iterator[Batch]:
    all_indices = evaluation_batches(len(clouds), batch_size, 0, 1)
    for indices in progress(all_indices, "Embedding"):
        # A subset maps the cache anew, so the pages that have been read do not pile up.
        subset = clouds.subset(indices)
        all_rows = list(range(len(indices)))
        yield subset.batches(num_points)[all_rows]


def controls(
    config: EncoderConfig,
    preprocessing: Preprocessing,
    train: CloudSet,
    seed: int,
    device: torch.device,
) -> dict[str, Embedder]:
    """What a trained encoder is compared with: itself untrained, and no network at all."""
    untrained = untrained_encoders(config, preprocessing, train, seed, device)
    return {**untrained, "descriptor": describe}


def untrained_encoders(
    config: EncoderConfig,
    preprocessing: Preprocessing,
    train: CloudSet,
    seed: int,
    device: torch.device,
) -> dict[str, Encoder]:
    """Two encoders with random weights, which show how much of a probe's score was learnt.

    The stricter one has the same random weights, and BatchNorm's statistics from `train`. Any
    training run gives an encoder those statistics, even one that learns nothing.
    """
    torch.manual_seed(seed)
    untrained, _ = Manifest("pretrain", config, preprocessing).build()
    untrained.to(device).eval()
    stricter = copy.deepcopy(untrained)

    shuffled = np.random.default_rng(seed).permutation(len(train))
    chosen = shuffled[:_CONTROL_CLOUDS]
    batch_count = math.ceil(len(chosen) / _CONTROL_BATCH_SIZE)
    batches = train.batches(preprocessing.num_points)

    def inputs() -> Iterator[list[Patches]]:
        for indices in np.array_split(chosen, batch_count):
            batch = batches[indices.tolist()]
            points = sample_batch(batch, preprocessing, device)
            yield [stricter.group(points)]

    update_bn(inputs(), stricter)
    return {"untrained": untrained, "stricter_control": stricter}


def score(probe: str, train: Embedded, test: Embedded, k: int = 1) -> float:
    """The accuracy on `test` of a probe that is fitted on `train`. `k` is that of `knn`."""
    for clouds in (train, test):
        require(
            np.isfinite(clouds.embeddings).all(),
            "The embeddings hold NaN or infinite values, so the encoder has diverged. "
            "Train with a lower learning rate, or in bf16 or float32 and not in fp16.",
        )
    if probe == "knn":
        predicted = weighted_knn(train, test.embeddings, k)
    else:
        predicted = PROBES[probe](train, test.embeddings)
    return _accuracy(predicted, test.labels)


def score_trials(probe: str, trials: list[Trial], k: int = 1) -> float:
    """The accuracy over the scored clouds of all trials."""
    accuracies = []
    counts = []
    for fitted, scored in trials:
        accuracies.append(score(probe, fitted, scored, k))
        counts.append(len(scored.labels))
    return float(np.average(accuracies, weights=counts))


def score_on_each(
    encoders: Mapping[str, Embedder],
    fitted: Mapping[str, Embedded],
    sets: Iterable[CloudSet],
    preprocessing: Preprocessing,
    batch_size: int,
    layers: LayerNumbers = None,
) -> dict[str, list[float]]:
    """Each encoder's accuracy on each set, with one standardised SVM for all of the sets."""
    embedded_sets = []
    for clouds in sets:
        embedded = embed_with(encoders, clouds, preprocessing, batch_size, layers)
        embedded_sets.append(embedded)
    accuracies: dict[str, list[float]] = {}
    for name in encoders:
        parts = [embedded.pop(name) for embedded in embedded_sets]
        predicted = standardised_svm(fitted[name], joined(parts).embeddings)
        accuracies[name] = []
        start = 0
        for part in parts:
            end = start + len(part.labels)
            accuracy = _accuracy(predicted[start:end], part.labels)
            accuracies[name].append(accuracy)
            start = end
    return accuracies


def _accuracy(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(np.mean(predicted == truth))
