"""A number from an embedding and the object's size, by ridge regression, and its picture."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from point2vec.cloud import SIZE_WIDTH
from point2vec.evaluation.metrics import regression_scores

_PENALTIES = np.logspace(-2, 7, 19)
_SIZE_WEIGHT = 30  # or the three sizes would be lost among hundreds of features


class Line(NamedTuple):
    weights: np.ndarray
    bias: float
    is_log: bool  # whether it gives the number's logarithm

    def predict(self, features: np.ndarray) -> np.ndarray:
        values = features @ self.weights + self.bias
        return np.exp(values) if self.is_log else values


def fit_line(features: np.ndarray, targets: np.ndarray) -> Line:
    """Fit the targets themselves or their logarithms, whichever predicts better.

    Features (N, D) end with the logarithms of the sizes, in which the logarithm of a volume or a
    mass is linear. The scale and the penalty are chosen by leaving one cloud out.
    """
    from sklearn.preprocessing import StandardScaler  # slow to import

    scaler = StandardScaler().fit(features)
    scaler.scale_[-SIZE_WIDTH:] /= _SIZE_WEIGHT
    standardised = scaler.transform(features.astype(np.float64))
    ridge, error = _fit_ridge(standardised, targets, is_log=False)
    is_log = False
    if targets.min() > 0:
        log_ridge, log_error = _fit_ridge(standardised, targets, is_log=True)
        if log_error < error:
            ridge = log_ridge
            is_log = True
    weights = ridge.coef_ / scaler.scale_
    bias = ridge.intercept_ - weights @ scaler.mean_
    return Line(weights, bias, is_log)


def _fit_ridge(features: np.ndarray, targets: np.ndarray, is_log: bool) -> tuple[Any, float]:
    """The fitted regression, and its mean error on left-out clouds, in the targets' own unit."""
    from sklearn.linear_model import RidgeCV  # slow to import

    # With `scoring`, it keeps each left-out cloud's prediction, and not just the error.
    ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    values = np.log(targets) if is_log else targets
    ridge.fit(features, values)
    best_penalty = _PENALTIES.searchsorted(ridge.alpha_)
    predicted = ridge.cv_results_[:, best_penalty]
    if is_log:
        predicted = np.exp(predicted.clip(max=80))
    errors = np.abs(predicted - targets)
    return ridge, errors.mean()


def save_scatter(truth: np.ndarray, predicted: np.ndarray, name: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    scores = regression_scores(truth, predicted)
    title = f"R² {scores['r2']:.3f}, mean error {scores['mean_error']:.3g}"
    figure = Figure(figsize=(4.5, 4.5))
    axes = figure.add_subplot(title=title, aspect="equal", adjustable="datalim")
    axes.set_xlabel(f"true {name}", parse_math=False)
    axes.set_ylabel(f"predicted {name}", parse_math=False)
    middle = truth.mean()
    axes.axline((middle, middle), slope=1, color="0.6", linewidth=1)
    axes.scatter(truth, predicted, s=12, alpha=0.7)
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")
