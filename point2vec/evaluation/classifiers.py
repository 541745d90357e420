"""The simple classifiers that a probe fits on embeddings: a linear SVM, and nearest neighbours."""

import math
import warnings
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
from sklearn import config_context
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC, LinearSVC
from sklearn.utils import gen_batches
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits

from point2vec.utils.cpu import usable_cpus
from point2vec.utils.display import progress

SVM_C = 0.012
KNN_TEMPERATURE = 0.07
MOST_EXACT_ROWS = 20_000  # for libsvm, whose time grows with their square
_MOST_PAIRED_CLASSES = 200  # with more, there are more planes than support vectors
# Beyond these, calling scikit-learn for each pair of classes costs more than it saves.
_FEWEST_ROWS_TO_SPLIT = 2000
_MOST_SPLIT_CLASSES = 100
_NUMBERS_AT_ONCE = 2**29 / 24  # half a gigabyte, as liblinear takes 24 bytes for each
_QUERIES_AT_ONCE = 256


class Embedded(NamedTuple):
    embeddings: np.ndarray  # (clouds, D)
    labels: np.ndarray  # (clouds,)

    def take(self, rows: np.ndarray) -> "Embedded":
        return Embedded(self.embeddings[rows], self.labels[rows])


def svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    """The class of each test embedding, by the paper's linear SVM."""
    classes = np.unique(train.labels)
    if len(classes) == 1:  # as in a fold without the only cloud of the other class
        return np.repeat(classes, len(test))
    if len(train.labels) > MOST_EXACT_ROWS:
        return _vote(_approximate_planes(train, classes), classes, test)
    is_large = len(train.labels) >= _FEWEST_ROWS_TO_SPLIT
    if is_large and len(classes) <= _MOST_SPLIT_CLASSES:
        return _vote(_planes_in_parallel(train, classes), classes, test)
    machine = SVC(kernel="linear", C=SVM_C)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # few labels will do
        machine.fit(train.embeddings, train.labels)
    if len(classes) > _MOST_PAIRED_CLASSES:
        return machine.predict(test)
    return _vote(_planes_of(machine), classes, test)


def standardised_svm(train: Embedded, test: np.ndarray) -> np.ndarray:
    scaler = StandardScaler()
    for rows in gen_batches(len(train.labels), MOST_EXACT_ROWS):  # it copies them as float64
        scaler.partial_fit(train.embeddings[rows])
    standardised = Embedded(scaler.transform(train.embeddings), train.labels)
    return svm(standardised, scaler.transform(test))


def _vote(
    planes_by_class: Iterable[np.ndarray], classes: np.ndarray, test: np.ndarray
) -> np.ndarray:
    """What `SVC.predict` gives, which is many times slower: it visits every support vector.

    Each class comes with a plane against every later class, as rows of weights and a bias. A plane
    votes for the earlier class on its positive side, and a tie goes to the first class.
    """
    votes = np.zeros((len(test), len(classes)), np.int32)
    for first, planes in enumerate(planes_by_class):
        weights = planes[:, :-1].T
        biases = planes[:, -1]
        later = slice(first + 1, None)
        for rows in gen_batches(len(test), _QUERIES_AT_ONCE):
            margins = test[rows] @ weights + biases
            first_wins = margins > 0
            votes[rows, first] += first_wins.sum(axis=1)
            votes[rows, later] += ~first_wins
    return classes[votes.argmax(axis=1)]


def _planes_of(machine: SVC) -> list[np.ndarray]:
    planes = np.column_stack([machine.coef_, machine.intercept_])
    count = len(machine.classes_)
    if count == 2:  # scikit-learn's one plane is then positive for the second class
        return [-planes]
    return _by_first_class(planes, count)


def _by_first_class(planes: np.ndarray, class_count: int) -> list[np.ndarray]:
    later_classes = np.arange(class_count - 1, 1, -1)
    return np.split(planes, later_classes.cumsum())


def _planes_in_parallel(train: Embedded, classes: np.ndarray) -> list[np.ndarray]:
    """The planes of `SVC`, which fits one pair of classes after the other, on all cores."""
    members = [train.embeddings[train.labels == label] for label in classes]
    jobs = [delayed(_exact_plane)(*pair) for pair in combinations(members, 2)]
    # libsvm releases the GIL. The checks that scikit-learn is told to skip would hold it.
    unchecked = config_context(assume_finite=True, skip_parameter_validation=True)
    with unchecked, threadpool_limits(1, "blas"):
        planes = Parallel(usable_cpus(), backend="threading")(jobs)
    return _by_first_class(np.stack(planes), len(classes))


def _exact_plane(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    rows = np.concatenate([positives, negatives], dtype=np.float64)
    is_negative = np.arange(len(rows)) >= len(positives)
    machine = SVC(kernel="linear", C=SVM_C).fit(rows, is_negative)
    return -np.append(machine.coef_, machine.intercept_)


def _approximate_planes(train: Embedded, classes: np.ndarray) -> Iterator[np.ndarray]:
    """By liblinear. `OneVsOneClassifier` would copy a large pair whole, and predicts slowly."""
    members = [np.flatnonzero(train.labels == label) for label in classes]
    for first, positives in enumerate(progress(members[:-1], "Fitting")):
        planes = []
        for negatives in members[first + 1 :]:
            planes.append(_approximate_plane(train.embeddings, positives, negatives))
        yield np.stack(planes)


def _approximate_plane(
    embeddings: np.ndarray, positives: np.ndarray, negatives: np.ndarray
) -> np.ndarray:
    """A large pair of classes is dealt into shards, whose planes are averaged."""
    row_count = len(positives) + len(negatives)
    numbers = row_count * embeddings.shape[1]
    shards = math.ceil(numbers / _NUMBERS_AT_ONCE)
    planes = []
    for index in range(shards):
        first, first_cost = _shard(positives, index, shards)
        second, second_cost = _shard(negatives, index, shards)
        rows = np.concatenate([first, second])
        is_second = np.arange(len(rows)) >= len(first)
        features = embeddings[rows].astype(np.float64)
        # liblinear penalises the bias, and libsvm does not. Centring and scaling make that slight.
        centre = features.mean(axis=0)
        features -= centre
        machine = LinearSVC(
            loss="hinge",
            class_weight={0: first_cost, 1: second_cost},
            intercept_scaling=5,
            tol=0.1,
            max_iter=10_000,
            random_state=0,
        )
        machine.fit(features, is_second)
        bias = machine.intercept_ - machine.coef_ @ centre
        planes.append(np.append(machine.coef_, bias))
    return -np.mean(planes, axis=0)


def _shard(rows: np.ndarray, index: int, shards: int) -> tuple[np.ndarray, float]:
    """However rare a class is, it has rows in each shard, and they carry its whole cost."""
    start = index % len(rows)
    kept = rows[start::shards]
    return kept, SVM_C * len(rows) / len(kept)


def weighted_knn(train: Embedded, test: np.ndarray, k: int = 1) -> np.ndarray:
    """The protocol of DINO (Caron et al., 2021), after Wu et al. (2018).

    Each of the k most similar training embeddings, by cosine, votes for its class with the weight
    exp(similarity / 0.07). scikit-learn's classifier would take three gigabytes for a large set.
    """
    classes, train_classes = np.unique(train.labels, return_inverse=True)
    directions = normalize(train.embeddings).T
    pieces = list(gen_batches(len(test), _QUERIES_AT_ONCE))
    winners = []
    for rows in progress(pieces, "Searching"):
        similarities = normalize(test[rows]) @ directions  # (queries, training clouds)
        nearest = _largest(similarities, k)  # (queries, k)
        nearest_similarities = np.take_along_axis(similarities, nearest, axis=1)
        weights = np.exp(nearest_similarities / KNN_TEMPERATURE)
        queries = np.arange(len(nearest))[:, None]
        votes = np.zeros((len(nearest), len(classes)))
        nearest_classes = train_classes[nearest]
        np.add.at(votes, (queries, nearest_classes), weights)
        winners.append(votes.argmax(axis=1))
    return classes[np.concatenate(winners)]


def _largest(values: np.ndarray, k: int) -> np.ndarray:
    """The columns of each row's k largest values, in any order."""
    if k == 1:  # far faster, and the first of equal values wins
        return values.argmax(axis=1, keepdims=True)
    return values.argpartition(-k, axis=1)[:, -k:]
