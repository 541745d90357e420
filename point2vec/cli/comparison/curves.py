"""One picture of the runs' curves: each group's mean, in a band of one standard deviation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.cli.comparison.cells import label_text
from point2vec.cli.comparison.run_table import SeedGroup

_PANELS_A_ROW = 3
_FEWEST_POINTS_WITHOUT_MARKERS = 10


def plotted_metrics(groups: Sequence[SeedGroup], metrics: Sequence[str]) -> list[str]:
    """A run of `test` or `validate` has no curves."""
    logged: set[str] = set()
    for group in groups:
        for run in group.runs:
            if "train_loss" in run.curves or run.kind == "stock":
                logged.update(run.curves)
    names = dict.fromkeys(["train_loss", *metrics])
    return [name for name in names if name in logged]


def save_curves(groups: Sequence[SeedGroup], metrics: Sequence[str], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    columns = min(len(metrics), _PANELS_A_ROW)
    rows = math.ceil(len(metrics) / _PANELS_A_ROW)
    width = max(3.6 * columns, 6)
    height = 2.8 * rows + 0.25 * len(groups)
    figure = Figure(figsize=(width, height), layout="constrained")
    lines = {}
    for place, metric in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, place, xlabel="step")
        panel.set_title(metric, parse_math=False)
        for number, group in enumerate(groups):
            is_logged = all(metric in run.curves for run in group.runs)
            if is_logged:
                colour = f"C{number}"
                lines[number] = _draw(panel, group, metric, colour)
    titles = [_title(groups[number]) for number in lines]
    legend = figure.legend(lines.values(), titles, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a path may hold dollar signs
    figure.savefig(path, dpi=150, bbox_inches="tight")


def _draw(panel: Any, group: SeedGroup, metric: str, colour: str) -> Any:
    """Draw the steps that all of the group's runs have logged, and return the line."""
    curves = [run.curves[metric] for run in group.runs]
    steps = curves[0][:, 0]
    for curve in curves:
        steps = np.intersect1d(steps, curve[:, 0])
    values = np.empty((len(curves), len(steps)))
    for index, curve in enumerate(curves):
        values[index] = np.interp(steps, *curve.T)
    mean = values.mean(0)
    style = "-" if group.first.is_finished else ":"
    if len(steps) < _FEWEST_POINTS_WITHOUT_MARKERS:
        style += "o"
    (line,) = panel.plot(steps, mean, style, color=colour, markersize=3)
    if len(curves) > 1:
        spread = values.std(0, ddof=1)
        low = mean - spread
        high = mean + spread
        panel.fill_between(steps, low, high, color=colour, alpha=0.2, linewidth=0)
    return line


def _title(group: SeedGroup) -> str:
    title = label_text(group.label)
    return title if group.first.is_finished else f"{title} (unfinished)"
