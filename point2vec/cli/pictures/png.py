"""Still pictures. A bare `Figure` needs no screen, and leaves pyplot's state alone."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from scipy.spatial.transform import Rotation

from point2vec.cli.pictures.maps import EmbeddingMap
from point2vec.cli.pictures.panels import Colour, Panel, label_colour, thinned_rows

_MOST_POINTS = 30_000  # in a panel
_MOST_PIXELS = 6000  # along a side of the picture
_PANEL_INCHES, _LEGEND_ROW_INCHES = 3.4, 0.17
# Turns points with z up into how far right, up and near they are, from 35° round and 22° above.
_CAMERA = Rotation.from_euler("zx", [-90 - 35, 22 - 90], degrees=True)


def write_clouds(panels: Sequence[Panel], path: Path) -> None:
    rows = max(1, math.isqrt(len(panels) * 3 // 4))  # a little wider than tall
    columns = math.ceil(len(panels) / rows)
    legend_rows = math.ceil(max(len(panel.legend or ()) for panel in panels) / 2)
    width = columns * _PANEL_INCHES
    height = rows * (_PANEL_INCHES + legend_rows * _LEGEND_ROW_INCHES)
    figure = Figure(figsize=(width, height), layout="constrained")
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place, aspect="equal", adjustable="datalim")
        (_draw_from_above if panel.is_scene else _draw_cloud)(axes, panel)
        axes.set_axis_off()
        axes.set_title(_shortened(panel.title, 44), fontsize=9, pad=2, parse_math=False)
        if panel.legend:
            _legend(axes, panel.legend, 20, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)
    dpi = min(np.clip(1600 / width, 130, 300), _MOST_PIXELS / max(width, height))
    figure.savefig(path, format="png", dpi=dpi)


def write_map(embedding_map: EmbeddingMap, path: Path) -> None:
    title, positions, _, groups = embedding_map
    palette = {group: label_colour(number) for number, group in enumerate(groups)}
    colours = np.empty((len(positions), 3))
    for group, rows in groups.items():
        colours[rows] = np.divide(palette[group], 255)
    order = np.random.default_rng(0).permutation(len(positions))  # no group hides the others
    area = np.clip(15_000 / len(positions), 5 if len(positions) < 20_000 else 1, 60)
    figure = Figure(figsize=(7, 7))
    axes = figure.add_subplot(title=title, xticks=[], yticks=[])
    x, y = positions[order].T
    axes.scatter(x, y, c=colours[order], s=area, edgecolors="white", linewidths=0.3 * (area > 1))
    axes.set_aspect("equal", adjustable="datalim")
    axes.spines[:].set_color("0.85")
    columns = math.ceil(len(groups) / 30)
    _legend(axes, palette, 60, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)
    figure.savefig(path, format="png", dpi=170, bbox_inches="tight")


def _draw_cloud(axes: Axes, panel: Panel) -> None:
    rows = thinned_rows(len(panel.points), _MOST_POINTS)
    right, up, nearness = _CAMERA.apply(panel.normalised("z", rows)).T
    order = np.argsort(nearness)  # near points are painted over far ones
    shade = np.interp(nearness, [-0.8, 0.6], [0.7, 1.0])  # and are brighter, to give depth
    colours = (panel.colours[rows] / 255 * shade[:, None])[order]
    area = np.clip(26_000 / len(rows), 1.5, 22)
    axes.scatter(
        right[order], up[order], c=colours, s=area, edgecolors=0.75 * colours, linewidths=area / 50
    )


def _draw_from_above(axes: Axes, panel: Panel) -> None:
    order = np.argsort(panel.points[:, 2])
    x, y, _ = panel.normalised("z", order).T
    shade = np.linspace(0.85, 1.0, len(order))  # higher points are brighter, and painted last
    area = np.clip(110_000 / len(order), 0.5, 22)
    axes.scatter(x, y, c=panel.colours[order] / 255 * shade[:, None], s=area, linewidths=0)


def _legend(axes: Axes, palette: dict[str, Colour], longest_name: int, **placement: Any) -> None:
    colours = np.array([*palette.values()]) / 255
    dots = [Line2D([], [], marker="o", linestyle="", color=colour) for colour in colours]
    legend = axes.legend(dots, [""] * len(dots), frameon=False, fontsize=8, **placement)
    # Set afterwards, since some versions of matplotlib drop names that start with an underscore.
    for text, name in zip(legend.get_texts(), palette, strict=True):
        text.set(text=_shortened(name, longest_name), parse_math=False)


def _shortened(name: str, limit: int) -> str:
    """The name without its middle if it is too long, and without bytes that did not decode."""
    name = name.encode(errors="replace").decode()
    return name if len(name) <= limit else f"{name[: limit // 3]}…{name[1 - limit * 2 // 3 :]}"
