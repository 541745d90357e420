"""One picture of the curves of several runs."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from point2vec.runs.comparing import SeedGroup

_PANELS_A_ROW = 3


def plotted_metrics(groups: Sequence[SeedGroup], metrics: Sequence[str]) -> list[str]:
    """A run of `test` or `validate` has no curves."""
    runs = [run for group in groups for run in group.runs if "train_loss" in run.curves]
    names = dict.fromkeys(["train_loss", *metrics])
    return [name for name in names if any(name in run.curves for run in runs)]


def save_curves(groups: Sequence[SeedGroup], metrics: Sequence[str], path: Path) -> None:
    """A line for each group's mean, in a band of one standard deviation."""
    columns, rows = min(len(metrics), _PANELS_A_ROW), -(-len(metrics) // _PANELS_A_ROW)
    figure = Figure(
        figsize=(max(3.6 * columns, 6), 2.8 * rows + 0.25 * len(groups)), layout="constrained"
    )
    lines = {}
    for place, name in enumerate(metrics, 1):
        panel = figure.add_subplot(rows, columns, place, xlabel="step")
        panel.set_title(name, parse_math=False)
        for number, group in enumerate(groups):
            if all(name in run.curves for run in group.runs):
                curves, colour = [run.curves[name] for run in group.runs], f"C{number}"
                steps = reduce(np.intersect1d, [curve[:, 0] for curve in curves])
                values = np.array([np.interp(steps, *curve.T) for curve in curves])
                mean, style = values.mean(0), "-" if group.runs[0].is_finished else ":"
                marker = "o" if len(steps) < 10 else ""
                (lines[number],) = panel.plot(
                    steps, mean, style + marker, color=colour, markersize=3
                )
                if len(curves) > 1:
                    spread = values.std(0, ddof=1)
                    panel.fill_between(
                        steps, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0
                    )
    titles = [_title(groups[number]) for number in lines]
    legend = figure.legend(lines.values(), titles, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # a path may hold dollar signs
    figure.savefig(path, dpi=150, bbox_inches="tight")


def _title(group: SeedGroup) -> str:
    title = ", ".join(f"{name} {value}" for name, value in group.label.items())
    return title if group.runs[0].is_finished else f"{title} (unfinished)"
