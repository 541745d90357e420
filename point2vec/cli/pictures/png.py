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
_PANEL_INCHES = 3.4
_LEGEND_ROW_INCHES = 0.17
# Turns points with z up into how far right, up and near they are, from 35° round and 22° above.
_CAMERA = Rotation.from_euler("zx", [-90 - 35, 22 - 90], degrees=True)


def write_clouds(panels: Sequence[Panel], path: Path) -> None:
    count = len(panels)
    rows = max(1, math.isqrt(count * 3 // 4))  # a little wider than tall
    columns = math.ceil(count / rows)
    longest_legend = max(len(panel.legend or ()) for panel in panels)
    legend_height = math.ceil(longest_legend / 2) * _LEGEND_ROW_INCHES
    width = columns * _PANEL_INCHES
    height = rows * (_PANEL_INCHES + legend_height)
    figure = Figure(figsize=(width, height), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, aspect="equal", adjustable="datalim")
        _draw_panel(axes, panel)
    sharp_dpi = np.clip(1600 / width, 130, 300)
    most_dpi = _MOST_PIXELS / max(width, height)
    figure.savefig(path, format="png", dpi=min(sharp_dpi, most_dpi))


def write_map(embedding_map: EmbeddingMap, path: Path) -> None:
    title, positions, _, groups = embedding_map
    palette = {group: label_colour(number) for number, group in enumerate(groups)}
    colours = np.empty((len(positions), 3))
    for group, rows in groups.items():
        colours[rows] = np.divide(palette[group], 255)
    figure = Figure(figsize=(7, 7))
    axes = figure.add_subplot(title=title, xticks=[], yticks=[])
    _draw_dots(axes, positions, colours)
    axes.set_aspect("equal", adjustable="datalim")
    axes.spines[:].set_color("0.85")
    columns = math.ceil(len(groups) / 30)
    _legend(axes, palette, 60, loc="upper left", bbox_to_anchor=(1, 1), ncols=columns)
    figure.savefig(path, format="png", dpi=170, bbox_inches="tight")


def _draw_dots(axes: Axes, positions: np.ndarray, colours: np.ndarray) -> None:
    count = len(positions)
    order = np.random.default_rng(0).permutation(count)  # no group hides the others
    least_area = 5 if count < 20_000 else 1
    area = np.clip(15_000 / count, least_area, 60)
    outline = 0.3 if area > 1 else 0.0
    x, y = positions[order].T
    axes.scatter(x, y, c=colours[order], s=area, edgecolors="white", linewidths=outline)


def _draw_panel(axes: Axes, panel: Panel) -> None:
    if panel.is_scene:
        _draw_from_above(axes, panel)
    else:
        _draw_cloud(axes, panel)
    axes.set_axis_off()
    title = _shortened(panel.title, 44)
    axes.set_title(title, fontsize=9, pad=2, parse_math=False)
    if panel.legend:
        _legend(axes, panel.legend, 20, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2)


def _draw_cloud(axes: Axes, panel: Panel) -> None:
    rows = thinned_rows(len(panel.points), _MOST_POINTS)
    upright = panel.normalised("z", rows)
    viewed = _CAMERA.apply(upright)
    order = np.argsort(viewed[:, 2])  # near points are painted over far ones
    right, up, nearness = viewed[order].T
    shade = np.interp(nearness, [-0.8, 0.6], [0.7, 1.0])  # and are brighter, to give depth
    rows = rows[order]
    colours = _shaded(panel.colours[rows], shade)
    area = np.clip(26_000 / len(rows), 1.5, 22)
    outlines = 0.75 * colours
    axes.scatter(right, up, c=colours, s=area, edgecolors=outlines, linewidths=area / 50)


def _draw_from_above(axes: Axes, panel: Panel) -> None:
    count = len(panel.points)
    order = np.argsort(panel.points[:, 2])
    x, y, _ = panel.normalised("z", order).T
    shade = np.linspace(0.85, 1.0, count)  # higher points are brighter, and painted last
    colours = _shaded(panel.colours[order], shade)
    area = np.clip(110_000 / count, 0.5, 22)
    axes.scatter(x, y, c=colours, s=area, linewidths=0)


def _shaded(colours: np.ndarray, shade: np.ndarray) -> np.ndarray:
    """Bytes (N, 3) and brightness (N,) -> matplotlib's colours, from 0 to 1."""
    return colours / 255 * shade[:, None]


def _legend(axes: Axes, palette: dict[str, Colour], longest_name: int, **placement: Any) -> None:
    dots = []
    for colour in palette.values():
        rgb = np.array(colour) / 255
        dots.append(Line2D([], [], marker="o", linestyle="", color=rgb))
    blanks = [""] * len(dots)
    legend = axes.legend(dots, blanks, frameon=False, fontsize=8, **placement)
    # Set afterwards, since some versions of matplotlib drop names that start with an underscore.
    for text, name in zip(legend.get_texts(), palette, strict=True):
        text.set(text=_shortened(name, longest_name), parse_math=False)


def _shortened(name: str, limit: int) -> str:
    """The name without its middle if it is too long, and without bytes that did not decode."""
    name = name.encode(errors="replace").decode()
    if len(name) <= limit:
        return name
    start = name[: limit // 3]
    end = name[1 - limit * 2 // 3 :]
    return f"{start}…{end}"
