"""A confusion matrix as a picture."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

_CELL_POINTS = 20  # the side of a cell when there are many classes


def save_confusion_matrix(counts: np.ndarray, class_names: Sequence[str], path: str | Path) -> None:
    """Save counts (K, K), whose rows are the true classes, as a PNG.

    A cell is shaded by its share of its row, so that rare classes show as clearly as common ones.
    """
    from matplotlib.colors import PowerNorm  # slow to import
    from matplotlib.figure import Figure

    classes = len(class_names)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    inches = np.clip(classes * _CELL_POINTS / 72, 3.5, 24)
    figure = Figure(figsize=(inches, inches))
    axes = figure.add_axes((0, 0, 1, 1), xlabel="Predicted class", ylabel="True class")
    axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))  # the root brings out small errors
    axes.set_title(f"{np.trace(counts):,} of {counts.sum():,} correct")

    names = [name.encode(errors="replace").decode() for name in class_names]  # from folder names
    axes.set_xticks(
        range(classes), names, parse_math=False, rotation=45, ha="right", rotation_mode="anchor"
    )
    axes.set_yticks(range(classes), names, parse_math=False)
    borders = np.arange(classes - 1) + 0.5
    axes.hlines(borders, -0.5, classes - 0.5, colors="white", linewidths=1)
    axes.vlines(borders, -0.5, classes - 0.5, colors="white", linewidths=1)
    axes.spines[:].set_visible(False)

    cell_points = 72 * inches / classes
    for row, column in np.argwhere(counts):
        text = str(counts[row, column])
        size = min(12, 1.3 * cell_points / max(3, len(text)))
        colour = "white" if shares[row, column] > 0.35 else "black"
        axes.text(column, row, text, color=colour, size=size, ha="center", va="center")
    figure.savefig(path, format="png", dpi=130, bbox_inches="tight")
