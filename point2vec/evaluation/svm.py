"""scikit-learn's `SVC(kernel="linear")`, with the same predictions in a fraction of the time.

libsvm fits one machine for each pair of classes, on one core, and spends most of its time on
single dot products. Here the pairs run side by side, and each gets its dot products (its Gram
matrix) from one matrix product. The Gram matrix of the whole set is never built.

libsvm's time grows with the square of the rows, so a set that is larger than any benchmark goes to
liblinear. That solves the same problem for each pair in linear time, to a looser tolerance.
"""

import math
from collections.abc import Iterator
from itertools import combinations
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from sklearn.svm import SVC, LinearSVC
from threadpoolctl import threadpool_limits

from point2vec.utils.display import progress

MOST_EXACT_ROWS = 20_000
_LARGEST_GRAM_CLASS = 2048  # a larger class leaves the dot products to libsvm, to save memory
_MOST_PAIRED_CLASSES = 200  # with more, one call for all of the pairs is faster
_WORKING_BYTES = 512 * 2**20  # for the pairs that are being fitted at one time
_LIBLINEAR_BYTES = 24  # for each number: our float64 copy, and its own sparse one
_PAIRS_AT_ONCE, _ROWS_AT_ONCE = 1024, 2048

Pairs = list[tuple[int, int]]


class _Class(NamedTuple):
    rows: np.ndarray  # (n, D)
    gram: np.ndarray | None  # (n, n), shared by all of the class's pairs


def predict(train: np.ndarray, labels: np.ndarray, test: np.ndarray, cost: float) -> np.ndarray:
    """Fit on `train` (n, D) with C = `cost`, and give the class of each row of `test`."""
    names, is_exact = np.unique(labels), len(train) <= MOST_EXACT_ROWS
    if is_exact and len(names) > _MOST_PAIRED_CLASSES:
        return SVC(kernel="linear", C=cost).fit(train, labels).predict(test)
    members = [np.flatnonzero(labels == name) for name in names]
    pairs = list(combinations(range(len(names)), 2))
    planes = (_exact_planes if is_exact else _large_planes)(train, members, pairs, cost)
    votes, waiting = np.zeros((len(test), len(names)), np.int32), {}
    for pair, plane in zip(progress(pairs, "Fitting"), planes, strict=True):
        waiting[pair] = plane
        if len(waiting) == _PAIRS_AT_ONCE or pair == pairs[-1]:
            _add_votes(votes, test, waiting)
            waiting = {}
    return names[votes.argmax(axis=1)]  # as in libsvm, a tie goes to the first


def _exact_planes(
    train: np.ndarray, members: list[np.ndarray], pairs: Pairs, cost: float
) -> Iterator[np.ndarray]:
    """For each pair, the weights and then the bias of a plane that is negative on its first."""
    sizes = np.array([len(rows) for rows in members])
    with ThreadPool(_workers(sizes)) as pool, threadpool_limits(1, user_api="blas"):
        classes = pool.map(lambda rows: _class_of(train[rows]), members)
        planes = pool.imap(lambda pair: _fit_pair(classes[pair[0]], classes[pair[1]], cost), pairs)
        yield from planes


def _workers(sizes: np.ndarray) -> int:
    largest_pair = int(np.sort(sizes)[-2:].sum())
    return max(1, min(torch.get_num_threads(), _WORKING_BYTES // (8 * largest_pair**2)))


def _class_of(rows: np.ndarray) -> _Class:
    if len(rows) > _LARGEST_GRAM_CLASS:
        return _Class(rows, None)
    exact = rows.astype(np.float64)  # as libsvm computes
    return _Class(rows, exact @ exact.T)


def _fit_pair(first: _Class, second: _Class, cost: float) -> np.ndarray:
    count = len(first.rows)
    rows = np.concatenate([first.rows, second.rows], dtype=np.float64)
    is_second = np.arange(len(rows)) >= count
    if first.gram is None or second.gram is None:
        machine = SVC(kernel="linear", C=cost).fit(rows, is_second)
    else:
        cross = rows[:count] @ rows[count:].T
        gram = np.block([[first.gram, cross], [cross.T, second.gram]])
        with sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
            machine = SVC(kernel="precomputed", C=cost).fit(gram, is_second)
    return np.append(machine.dual_coef_[0] @ rows[machine.support_], machine.intercept_)


def _large_planes(
    train: np.ndarray, members: list[np.ndarray], pairs: Pairs, cost: float
) -> Iterator[np.ndarray]:
    """The same, on one thread: liblinear shuffles with one generator for the whole process.

    A pair that is too large for the memory is dealt into shares, whose planes are averaged.
    """
    for pair in pairs:
        both = [members[side] for side in pair]
        size = sum(map(len, both)) * train.shape[1] * _LIBLINEAR_BYTES
        count = math.ceil(size / _WORKING_BYTES)
        shares = ([_share(rows, index, count) for rows in both] for index in range(count))
        weights = [cost * len(rows) for rows in both]
        yield np.mean([_fit_share(train, share, weights) for share in shares], axis=0)


def _share(rows: np.ndarray, index: int, count: int) -> np.ndarray:
    return rows[index % len(rows) :: count]  # never empty, however rare the class


def _fit_share(train: np.ndarray, share: list[np.ndarray], weights: list[float]) -> np.ndarray:
    """`weights` is what each whole class costs, which its rows in the share carry together."""
    rows = train[np.concatenate(share)].astype(np.float64)
    # liblinear penalises the bias, which libsvm does not. Centring and scaling make that slight.
    centre = rows.mean(axis=0)
    rows -= centre
    machine = LinearSVC(
        loss="hinge",
        class_weight={side: weights[side] / len(share[side]) for side in (0, 1)},
        intercept_scaling=5,
        tol=0.1,
        max_iter=10_000,
        random_state=0,
    ).fit(rows, np.arange(len(rows)) >= len(share[0]))
    return np.append(machine.coef_[0], machine.intercept_ - machine.coef_[0] @ centre)


def _add_votes(
    votes: np.ndarray, test: np.ndarray, plane_of: dict[tuple[int, int], np.ndarray]
) -> None:
    pairs, planes = np.array(list(plane_of)), np.stack(list(plane_of.values()))
    for first in range(0, len(test), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        sides = test[rows] @ planes[:, :-1].T + planes[:, -1]
        winners = np.where(sides < 0, pairs[:, 0], pairs[:, 1])
        votes[rows] += np.array([np.bincount(own, minlength=votes.shape[1]) for own in winners])
