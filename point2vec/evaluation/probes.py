"""How well a frozen encoder's embeddings separate classes, and a classifier from them."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import gen_batches
from torch import Tensor
from torch.optim.swa_utils import update_bn

from point2vec.cloud import SIZE_WIDTH, sizes_in
from point2vec.data.batches import evaluation_batches
from point2vec.data.catalog import strata, stratified_share
from point2vec.data.corpus import Splits
from point2vec.data.packing import CloudSet
from point2vec.data.preprocessing import Preprocessing, without_strays
from point2vec.evaluation.regression import fit_line
from point2vec.model.inference import run_in_batches
from point2vec.model.loading import ModelFile
from point2vec.model.manifest import Manifest
from point2vec.model.model import Model, build
from point2vec.model.seen import TrainingRecord, of_every_class
from point2vec.nn.encoder import Encoder, EncoderConfig
from point2vec.nn.heads import ClassifierConfig
from point2vec.utils.display import progress
from point2vec.utils.errors import require

_CONTROL_CLOUDS = 1024  # from which the stricter control takes its statistics
_REGRESSION_C = 0.1
SVM_C = 0.012
MOST_CLASSES = 2000
MOST_EXACT_ROWS = 20_000  # for libsvm, whose time grows with their square
_MOST_PAIRED_CLASSES = 200  # with more, one call of libsvm for all of the pairs is faster
_NUMBERS_AT_ONCE = 2**29 / 24  # half a gigabyte, as liblinear takes 24 bytes for each
_QUERIES_AT_ONCE = 256
_MOST_FOLDS, _FEWEST_NUMBERS = 20, 4


class Embedded(NamedTuple):
    embeddings: np.ndarray  # (clouds, D)
    labels: np.ndarray  # (clouds,)

    def take(self, rows: np.ndarray) -> "Embedded":
        return Embedded(self.embeddings[rows], self.labels[rows])


class Trial(NamedTuple):
    fitted: Embedded
    scored: Embedded

    def with_share(self, share: float, seed: int) -> "Trial":
        """With only this share of the labels to fit on."""
        kept = stratified_share(self.fitted.labels, share, seed)
        return Trial(self.fitted.take(kept), self.scored)


def joined(parts: list[Embedded]) -> Embedded:
    return Embedded(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]


def folds_of(clouds: Embedded, twins: np.ndarray, count: int, seed: int) -> list[Trial]:
    """Each class is spread over the folds. Clouds with the same fingerprint stay together."""
    most = np.unique(strata(clouds.labels), return_counts=True)[1].max()
    most = min(most, len(np.unique(twins)), _MOST_FOLDS)
    require(count <= most, f"--folds can be at most {most} for these clouds.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # it is still scored
        folds = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
        splits = list(folds.split(twins, strata(clouds.labels), twins))
    return [Trial(clouds.take(rest), clouds.take(own)) for rest, own in splits if len(own)]


def probe_splits(corpus: Splits[CloudSet], name: str, prefer: str) -> tuple[CloudSet, CloudSet]:
    """The clouds to fit on, and those to score."""
    if corpus.has_numbers:
        is_enough = len(corpus.train) >= _FEWEST_NUMBERS
        require(is_enough, f"{name}: has too few clouds to fit a number.")
        return corpus.train, corpus.to_evaluate(prefer)
    held_out, classes = corpus.held_out(prefer), len(np.unique(corpus.train.labels))
    require(
        classes <= MOST_CLASSES,
        f"{name}: has {classes:,} classes, and a probe takes at most {MOST_CLASSES:,}, since it "
        "fits every pair of them. Is each cloud in a folder of its own?",
    )
    require(
        classes > 1 and (held_out or corpus.left_out),
        f"{name}: a probe needs two or more classes, with several clouds each to fit on.",
    )
    return corpus.train, corpus.to_evaluate(prefer)


def embed_with(
    encoders: Mapping[str, Encoder], clouds: CloudSet, how: Preprocessing, batch_size: int
) -> dict[str, Embedded]:
    """By each of several encoders of one architecture. They share the work of sampling."""

    def embed(points: Tensor) -> Tensor:
        return torch.stack([_embedded(one, how, points) for one in encoders.values()], dim=1)

    device = next(next(iter(encoders.values())).parameters()).device
    indices = progress(evaluation_batches(len(clouds), batch_size, 0, 1), "Embedding")
    # A subset maps the cache anew, so the pages that have been read do not pile up.
    batches = (clouds.subset(some).batches(how.num_points)[[*range(len(some))]] for some in indices)
    rows = run_in_batches(embed, batches, len(clouds), how, device)
    return {name: Embedded(rows[:, place], clouds.labels) for place, name in enumerate(encoders)}


def _embedded(encoder: Encoder, how: Preprocessing, points: Tensor) -> Tensor:
    return torch.cat([how.over_poses(encoder.embed, points), sizes_in(points, how.channels)], dim=1)


def untrained_encoders(
    config: EncoderConfig, how: Preprocessing, train: CloudSet, seed: int, device: torch.device
) -> dict[str, Encoder]:
    """The controls, which show how much of a probe's score was learnt.

    The stricter one has the same random weights, and BatchNorm's statistics from `train`. Any
    training run gives an encoder those statistics, even one that learns nothing.
    """
    torch.manual_seed(seed)
    untrained, _ = Manifest("pretrain", config, how).build()
    stricter, batches = copy.deepcopy(untrained.to(device).eval()), train.batches(how.num_points)
    chosen = np.random.default_rng(seed).permutation(len(train))[:_CONTROL_CLOUDS]
    pieces = (batches[some.tolist()] for some in np.array_split(chosen, -(-len(chosen) // 32)))
    samples = (how.sample(batch.to(device).inputs(how))[0] for batch in pieces)
    update_bn(([stricter.group(points)] for points in samples), stricter)
    return {"untrained": untrained, "stricter_control": stricter}


def _svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    """As in `SVC`, a plane between each pair of classes casts a vote, and a tie goes to the first.

    The votes are counted here because `SVC.predict` visits every support vector for every row, and
    `OneVsOneClassifier` keeps every pair's answer for every row.
    """
    classes, is_exact = np.unique(train.labels), len(train.labels) <= MOST_EXACT_ROWS
    if is_exact and len(classes) > _MOST_PAIRED_CLASSES:
        return SVC(kernel="linear", C=SVM_C).fit(*train).predict(test)
    fit = _exact_plane if is_exact else _approximate_plane
    members = [np.flatnonzero(train.labels == label) for label in classes]
    votes = np.zeros((len(test), len(classes)), np.int32)
    for first, own in enumerate(progress(members[:-1], "Fitting")):
        planes = np.stack([fit(train, own, rival) for rival in members[first + 1 :]])
        for rows in gen_batches(len(test), _QUERIES_AT_ONCE):
            rival_wins = test[rows] @ planes[:, :-1].T + planes[:, -1] >= 0
            votes[rows, first] += (~rival_wins).sum(axis=1)
            votes[rows, first + 1 :] += rival_wins
    return classes[votes.argmax(axis=1)]


def _exact_plane(train: Embedded, own: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """The weights and then the bias of a plane that is positive on the `rival` rows."""
    machine = SVC(kernel="linear", C=SVM_C).fit(*train.take(np.r_[own, rival]))
    return np.append(machine.coef_, machine.intercept_)


def _approximate_plane(train: Embedded, own: np.ndarray, rival: np.ndarray) -> np.ndarray:
    """The same by liblinear. A large pair is dealt into shares, whose planes are averaged."""
    count = math.ceil((len(own) + len(rival)) * train.embeddings.shape[1] / _NUMBERS_AT_ONCE)
    planes = []
    for index in range(count):
        # However rare a class is, it has rows in each share, and they carry its whole cost.
        first, second = (rows[index % len(rows) :: count] for rows in (own, rival))
        costs = {0: SVM_C * len(own) / len(first), 1: SVM_C * len(rival) / len(second)}
        share = train.embeddings[np.r_[first, second]].astype(np.float64)
        # liblinear penalises the bias, and libsvm does not. Centring and scaling make that slight.
        centre = share.mean(axis=0)
        share -= centre
        machine = LinearSVC(loss="hinge", class_weight=costs, intercept_scaling=5, random_state=0)
        machine.set_params(tol=0.1, max_iter=10_000).fit(share, np.arange(len(share)) >= len(first))
        planes.append(np.append(machine.coef_, machine.intercept_ - machine.coef_ @ centre))
    return np.mean(planes, axis=0)


def _standardised_svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    scaler = StandardScaler()
    for rows in gen_batches(len(train.labels), MOST_EXACT_ROWS):  # it copies them as float64
        scaler.partial_fit(train.embeddings[rows])
    scale = scaler.transform
    return _svm(Embedded(scale(train.embeddings), train.labels), scale(test))


def _nearest_neighbour(train: Embedded, test: np.ndarray) -> np.ndarray:
    """By cosine. scikit-learn's classifier would take three gigabytes for a large set."""
    directions = normalize(train.embeddings).T
    pieces = progress([*gen_batches(len(test), _QUERIES_AT_ONCE)], "Searching")
    nearest = [(normalize(test[rows]) @ directions).argmax(axis=1) for rows in pieces]
    return train.labels[np.concatenate(nearest)]


# Each gives a class for every test embedding.
PROBES: dict[str, Callable[[Embedded, np.ndarray], np.ndarray]] = {
    "svm": _svm,
    "svm_standardised": _standardised_svm,
    "knn": _nearest_neighbour,
}


def score(probe: str, train: Embedded, test: Embedded) -> float:
    """The accuracy on `test` of a probe that is fitted on `train`."""
    require(
        np.isfinite(train.embeddings).all() and np.isfinite(test.embeddings).all(),
        "The embeddings hold NaN or infinite values, so the encoder has diverged. "
        "Train with a lower learning rate, or in bf16 or float32 and not in fp16.",
    )
    return float(np.mean(PROBES[probe](train, test.embeddings) == test.labels))


def score_on_each(
    encoders: Mapping[str, Encoder],
    fitted: Mapping[str, Embedded],
    sets: Iterable[CloudSet],
    how: Preprocessing,
    batch_size: int,
) -> dict[str, list[float]]:
    """Each encoder's accuracy on each set, with one standardised SVM for all of the sets."""
    embedded = [embed_with(encoders, clouds, how, batch_size) for clouds in sets]
    accuracies = {}
    for name in encoders:
        embeddings, labels = zip(*(of_set.pop(name) for of_set in embedded), strict=True)
        found = _standardised_svm(fitted[name], np.concatenate(embeddings))
        pieces = np.split(found, np.cumsum([*map(len, labels)])[:-1])
        accuracies[name] = [float(np.mean(a == b)) for a, b in zip(pieces, labels, strict=True)]
    return accuracies


def score_trials(probe: str, trials: list[Trial]) -> float:
    counts = [len(trial.scored.labels) for trial in trials]
    return float(np.average([score(probe, *trial) for trial in trials], weights=counts))


def with_linear_head(
    model: Model,
    sets: list[CloudSet],
    clouds: Embedded,
    corpus: Splits[CloudSet],
    seen: TrainingRecord,
    sees_size: bool,
) -> Model:
    """`clouds` are the `sets` end to end, as `model` embeds them."""
    how, names = corpus.preprocessing, corpus.class_names
    head: dict[str, Any] = {}
    if corpus.has_numbers:
        line = fit_line(*clouds)
        weight, bias = line.weights[None], np.zeros(1)
        head = {"centre": line.bias, "spread": 1.0, "is_log": line.is_log}
        head["of_sizes"] = [0.0] * SIZE_WIDTH
    else:
        weight, bias, classes = _logistic_regression(clouds)
        names = tuple(names[x] for x in classes)
    task, config = "regress" if corpus.has_numbers else "classify", ClassifierConfig(kind="linear")
    manifest = Manifest(task, model.manifest.encoder, how, config, names)
    head |= {"layers.0.weight": weight, "layers.0.bias": bias}
    weights = model.encoder.state_dict(prefix="encoder.")
    weights |= {f"head.{key}": torch.tensor(value) for key, value in head.items()}
    made = build(ModelFile(Path("probe"), "probe", manifest, weights, seen=seen))
    if not corpus.has_numbers:
        made.to(next(model.parameters()).device)
        _remember(made, sets, clouds, model.head is not None, sees_size)
    return made.cpu()


def _remember(
    classifier: Model, sets: list[CloudSet], clouds: Embedded, is_tuned: bool, sees_size: bool
) -> None:
    """A fine-tuned encoder may know these clouds by heart, so an early block judges for it."""
    how, device = classifier.manifest.preprocessing, next(classifier.parameters()).device

    def embed(points: Tensor) -> Tensor:
        return classifier.head.pool_twice(classifier.encoder, points.to(device), is_tuned)[1]

    rows = of_every_class(clouds.labels)
    found = clouds.embeddings[rows]
    places = [(of, row) for of in sets for row in range(len(of))]
    places = [places[row] for row in rows]
    sized = (without_strays(of.cloud(row)).points for of, row in places) if sees_size else None
    if is_tuned:
        batches = (of.batches(how.num_points)[[row]] for of, row in places)
        found = run_in_batches(partial(how.over_poses, embed), batches, len(rows), how, device)
    classifier.seen = classifier.seen.with_embeddings(found, sized, embed, how, is_tuned)
    classifier.unknown = classifier.seen.unknown(classifier.head.shape_width)


def _logistic_regression(clouds: Embedded) -> tuple[np.ndarray, ...]:
    """Unlike an SVM it gives probabilities. Each class counts alike."""
    scaler = StandardScaler()
    regression = LogisticRegression(C=_REGRESSION_C, class_weight="balanced", max_iter=1000)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few labels will do
        regression.fit(scaler.fit_transform(clouds.embeddings), clouds.labels)
    weight = regression.coef_ / scaler.scale_  # the scaling goes into the layer
    bias = regression.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # of two classes, scikit-learn scores the second against the first
        weight, bias = np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2
    return weight, bias, regression.classes_
