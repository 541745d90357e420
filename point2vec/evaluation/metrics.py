"""Accuracy, IoU and R², as fractions, and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

_CELL_POINTS = 20  # the side of a cell when there are many classes


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts (classes, classes); rows are the truth."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def class_means(values: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """The mean of `values` for each class that occurs."""
    return {int(label): float(values[labels == label].mean()) for label in np.unique(labels)}


def accuracies(truth: np.ndarray, ranked: np.ndarray) -> dict[str, float]:
    """`ranked` (clouds, up to 3) holds each cloud's likeliest classes, best first."""
    correct = ranked[:, 0] == truth
    return {
        "acc": float(correct.mean()),
        "mean_class_acc": float(np.mean(list(class_means(correct, truth).values()))),
        "top3_acc": float((ranked == truth[:, None]).any(1).mean()),
    }


def interval(accuracy: float, count: int) -> tuple[float, float]:
    """Wilson's, in which the accuracy on all such clouds lies 19 times in 20."""
    from scipy.stats import binomtest  # slow to import

    low, high = binomtest(round(accuracy * count), count).proportion_ci(method="wilson")
    return float(low), float(high)


def interval_text(accuracy: float, count: int) -> str:
    return "({:.1f} to {:.1f})".format(*100 * np.array(interval(accuracy, count))) if count else ""


def regression_scores(truth: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """R² is the share of the variance that is explained, and 0 if there is none to explain."""
    errors, variance = predicted - truth, truth.var()
    r2 = 1 - np.mean(errors**2) / variance if variance else 0.0
    return {"r2": float(r2), "mean_error": float(np.abs(errors).mean())}


def class_scores(counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each class's scores, from a confusion matrix. One that would divide by zero is NaN."""
    right, true, predicted = counts.diagonal(), counts.sum(1), counts.sum(0)
    with np.errstate(invalid="ignore"):
        return {
            "iou": right / (true + predicted - right),
            "precision": right / predicted,
            "recall": right / true,
            "f1": 2 * right / (true + predicted),
        }


def mean_of_known(scores: np.ndarray) -> float:
    """A class that neither occurs nor is predicted does not count."""
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if known.size else 0.0


def shape_iou(truth: np.ndarray, predicted: np.ndarray, parts: Sequence[int]) -> float:
    """Mean IoU over a category's `parts`. One that is absent from both labellings counts 1."""
    scores = []
    for part in parts:
        union = ((truth == part) | (predicted == part)).sum()
        scores.append(((truth == part) & (predicted == part)).sum() / union if union else 1.0)
    return float(np.mean(scores))


def mean_ious(ious: np.ndarray, categories: np.ndarray) -> dict[str, float]:
    return {
        "instance_miou": float(ious.mean()),
        "category_miou": float(np.mean(list(class_means(ious, categories).values()))),
    }


def save_confusion_matrix(counts: np.ndarray, class_names: Sequence[str], path: str | Path) -> None:
    """Save counts (K, K), whose rows are the true classes, as a PNG.

    A cell is shaded by its share of its row, so that rare classes show as clearly as common ones.
    """
    from matplotlib.colors import PowerNorm  # slow to import
    from matplotlib.figure import Figure
    from sklearn.metrics import ConfusionMatrixDisplay

    names = [name.encode(errors="replace").decode() for name in class_names]  # from folder names
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    inches = np.clip(len(names) * _CELL_POINTS / 72, 3.5, 24)
    figure = Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1), title=f"{np.trace(counts):,} of {counts.sum():,} correct")
    shading = {"cmap": "Blues", "norm": PowerNorm(0.5, 0, 1)}  # the root brings out small errors
    display = ConfusionMatrixDisplay(shares, display_labels=names)
    display.plot(ax=axes, im_kw=shading, xticks_rotation=90, include_values=False, colorbar=False)
    for label in axes.get_xticklabels() + axes.get_yticklabels():
        label.set_parse_math(False)

    cell_points = 72 * inches / len(names)
    for row, column in np.argwhere(counts):  # scikit-learn would fill the empty cells too
        text = str(counts[row, column])
        size = min(12, 1.3 * cell_points / max(3, len(text)))
        colour = "white" if shares[row, column] > 0.35 else "black"
        axes.text(column, row, text, color=colour, size=size, ha="center", va="center")
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")
