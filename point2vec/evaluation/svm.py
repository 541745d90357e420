"""scikit-learn's `SVC(kernel="linear")`, with the same predictions in a fraction of the time.

libsvm fits one machine for each pair of classes, on one core, and spends most of its time on
single dot products. Here the pairs run side by side, and each gets its dot products (its Gram
matrix) from one matrix product. The Gram matrix of the whole set is never built.
"""

from itertools import combinations
from multiprocessing.pool import ThreadPool
from typing import NamedTuple

import numpy as np
import sklearn
import torch
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from point2vec.progress import progress

_LARGEST_GRAM_CLASS = 2048  # a larger class leaves the dot products to libsvm, to save memory
_MOST_CLASSES = 200  # with more, the pairs are so many that one call for all of them is faster
_WORKING_BYTES = 512 * 2**20  # for the pairs that are being fitted at one time
_ROWS_AT_ONCE = 256


class _Class(NamedTuple):
    rows: np.ndarray  # (n, D)
    gram: np.ndarray | None  # (n, n), shared by all of the class's pairs


def predict(train: np.ndarray, labels: np.ndarray, test: np.ndarray, cost: float) -> np.ndarray:
    """Fit on `train` (n, D) with C = `cost`, and give the class of each row of `test`."""
    names, sizes = np.unique(labels, return_counts=True)
    if len(names) > _MOST_CLASSES:
        return SVC(kernel="linear", C=cost).fit(train, labels).predict(test)
    pairs = list(combinations(range(len(names)), 2))
    with ThreadPool(_workers(sizes)) as pool, threadpool_limits(1, user_api="blas"):
        classes = pool.map(lambda name: _class_of(train[labels == name]), names)
        fitted = pool.imap(lambda pair: _fit_pair(classes[pair[0]], classes[pair[1]], cost), pairs)
        planes = np.stack([next(fitted) for _ in progress(pairs, "Fitting")])
    pieces = np.split(test, range(_ROWS_AT_ONCE, len(test), _ROWS_AT_ONCE))
    return names[np.concatenate([_vote(rows, planes, np.array(pairs)) for rows in pieces])]


def _workers(sizes: np.ndarray) -> int:
    largest_pair = int(np.sort(sizes)[-2:].sum())
    return max(1, min(torch.get_num_threads(), _WORKING_BYTES // (8 * largest_pair**2)))


def _class_of(rows: np.ndarray) -> _Class:
    if len(rows) > _LARGEST_GRAM_CLASS:
        return _Class(rows, None)
    exact = rows.astype(np.float64)  # as libsvm computes
    return _Class(rows, exact @ exact.T)


def _fit_pair(first: _Class, second: _Class, cost: float) -> np.ndarray:
    """The weights and then the bias, (D + 1,), of a plane that is negative on `first`'s side."""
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


def _vote(rows: np.ndarray, planes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The class that wins the most pairs. As in libsvm, a tie goes to the first."""
    sides = rows @ planes[:, :-1].T + planes[:, -1]
    winners = np.where(sides < 0, pairs[:, 0], pairs[:, 1])
    return np.array([np.bincount(own).argmax() for own in winners])
