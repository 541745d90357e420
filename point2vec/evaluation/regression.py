"""A number from an embedding and the object's size, by ridge regression, and its picture."""

from pathlib import Path
from typing import NamedTuple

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
    """Features (N, D) end with the logarithms of the sizes, to which a volume or a mass is linear
    on a logarithmic scale. That scale and the penalty are chosen by leaving one cloud out.
    """
    from sklearn.linear_model import RidgeCV  # slow to import
    from sklearn.preprocessing import StandardScaler

    scaler = StandardScaler().fit(features)
    scaler.scale_[-SIZE_WIDTH:] /= _SIZE_WEIGHT
    standard, found = scaler.transform(features.astype(np.float64)), []
    for is_log in (False, True) if targets.min() > 0 else (False,):
        # With `scoring`, it keeps each left-out cloud's prediction, and not just the error.
        ridge = RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
        ridge.fit(standard, np.log(targets) if is_log else targets)
        left_out = ridge.cv_results_[:, _PENALTIES.searchsorted(ridge.alpha_)]
        error = np.abs((np.exp(left_out.clip(max=80)) if is_log else left_out) - targets).mean()
        weights = ridge.coef_ / scaler.scale_
        found.append((error, Line(weights, ridge.intercept_ - weights @ scaler.mean_, is_log)))
    return min(found, key=lambda pair: pair[0])[1]


def save_scatter(truth: np.ndarray, predicted: np.ndarray, name: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    scores, figure = regression_scores(truth, predicted), Figure(figsize=(4.5, 4.5))
    title = f"R² {scores['r2']:.3f}, mean error {scores['mean_error']:.3g}"
    axes = figure.add_subplot(title=title, aspect="equal", adjustable="datalim")
    axes.set_xlabel(f"true {name}", parse_math=False)
    axes.set_ylabel(f"predicted {name}", parse_math=False)
    axes.axline((truth.mean(),) * 2, slope=1, color="0.6", linewidth=1)
    axes.scatter(truth, predicted, s=12, alpha=0.7)
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")
