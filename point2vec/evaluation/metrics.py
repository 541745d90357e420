"""Accuracy and IoU, as fractions, from one result for each cloud."""

from collections.abc import Sequence

import numpy as np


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
