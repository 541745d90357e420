"""Accuracy, IoU and R², as fractions, and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

_CELL_POINTS = 20  # the side of a cell when there are many classes


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts (classes, classes); rows are the truth."""
    cells = truth * classes + predicted
    counts = np.bincount(cells, minlength=classes**2)
    return counts.reshape(classes, classes)


def class_means(values: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """The mean of `values` for each class that occurs."""
    means = {}
    for label in np.unique(labels):
        class_values = values[labels == label]
        means[int(label)] = float(class_values.mean())
    return means


def _mean_over_classes(values: np.ndarray, labels: np.ndarray) -> float:
    means = list(class_means(values, labels).values())
    return float(np.mean(means))


def accuracies(truth: np.ndarray, ranked: np.ndarray) -> dict[str, float]:
    """`ranked` (clouds, up to 3) holds each cloud's likeliest classes, best first."""
    matches = ranked == truth[:, None]
    is_correct = matches[:, 0]
    is_in_top_3 = matches.any(1)
    return {
        "acc": float(is_correct.mean()),
        "mean_class_acc": _mean_over_classes(is_correct, truth),
        "top3_acc": float(is_in_top_3.mean()),
    }


def interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's 95% confidence interval for an accuracy that was measured on `count` clouds."""
    from scipy.stats import binomtest  # slow to import

    correct = round(accuracy * count)
    low, high = binomtest(correct, count).proportion_ci(method="wilson")
    return float(low), float(high)


def interval_text(accuracy: float, count: int) -> str:
    if not count:
        return ""
    low, high = interval(accuracy, count)
    return f"({100 * low:.1f} to {100 * high:.1f})"


def regression_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """R² is the fraction of the variance that is explained, and 0 if there is none to explain."""
    errors = predicted - truth
    variance = truth.var()
    r2 = 0.0
    if variance:
        r2 = 1 - np.mean(errors**2) / variance
    mean_error = np.abs(errors).mean()
    return {"r2": float(r2), "mean_error": float(mean_error)}


def class_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's scores, from a confusion matrix. One that would divide by zero is NaN."""
    correct = counts.diagonal()
    true = counts.sum(1)
    predicted = counts.sum(0)
    with np.errstate(invalid="ignore"):
        return {
            "iou": correct / (true + predicted - correct),
            "precision": correct / predicted,
            "recall": correct / true,
            "f1": 2 * correct / (true + predicted),
        }


def mean_of_known(scores: np.ndarray) -> float:
    """A class that neither occurs nor is predicted does not count."""
    known = scores[~np.isnan(scores)]
    if not known.size:
        return 0.0
    return float(known.mean())


def shape_iou(truth: np.ndarray, predicted: np.ndarray, parts: Sequence[int]) -> float:
    """Mean IoU over a category's `parts`. One that is absent from both labellings counts 1."""
    scores = []
    for part in parts:
        is_true = truth == part
        is_predicted = predicted == part
        intersection = (is_true & is_predicted).sum()
        union = (is_true | is_predicted).sum()
        iou = intersection / union if union else 1.0
        scores.append(iou)
    return float(np.mean(scores))


def mean_ious(ious: np.ndarray, categories: np.ndarray) -> dict[str, float]:
    return {
        "instance_miou": float(ious.mean()),
        "category_miou": _mean_over_classes(ious, categories),
    }


def save_confusion_matrix(counts: np.ndarray, class_names: Sequence[str], path: str | Path) -> None:
    """Save counts (K, K), whose rows are the true classes, as a PNG.

    A cell is shaded by its fraction of its row, so rare classes show as clearly as common ones.
    """
    from matplotlib.colors import PowerNorm  # slow to import
    from matplotlib.figure import Figure
    from sklearn.metrics import ConfusionMatrixDisplay

    names = [name.encode(errors="replace").decode() for name in class_names]  # from folder names
    row_totals = counts.sum(axis=1, keepdims=True)
    fractions = counts / np.maximum(row_totals, 1)
    inches = np.clip(len(names) * _CELL_POINTS / 72, 3.5, 24)
    correct = np.trace(counts)
    total = counts.sum()
    title = f"{correct:,} of {total:,} correct"
    figure = Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1), title=title)
    shading = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1)}  # the root brings out small errors
    display = ConfusionMatrixDisplay(fractions, display_labels=names)
    display.plot(ax=axes, im_kw=shading, xticks_rotation=90, include_values=False, colorbar=False)
    for label in axes.get_xticklabels() + axes.get_yticklabels():
        label.set_parse_math(False)
    cell_points = 72 * inches / len(names)
    _write_counts(axes, counts, fractions, cell_points)
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")


def _write_counts(axes: Any, counts: np.ndarray, fractions: np.ndarray, cell_points: float) -> None:
    """Only into the cells that have any: scikit-learn would fill the empty ones too."""
    for row, column in np.argwhere(counts):
        text = str(counts[row, column])
        digits = max(3, len(text))
        size = min(12, 1.3 * cell_points / digits)
        is_dark = fractions[row, column] > 0.35
        colour = "white" if is_dark else "black"
        axes.text(column, row, text, color=colour, size=size, ha="center", va="center")
