"""Interactive pages that hold everything they need, plotly.js included."""

import json
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from point2vec.cli.pictures.maps import EmbeddingMap
from point2vec.cli.pictures.panels import Panel, label_colour, thinned_rows

_MOST_POINTS_IN_PAGE = 1_000_000
_MOST_POINTS_IN_PANEL = 50_000
_MOST_POINTS_IN_SCENE = 200_000
_MOST_WITHOUT_WEBGL = 10_000  # a browser crawls with more dots than this as SVG
_MARGIN = dict.fromkeys("lrtb", 0)
_EYE_FOR_SCENES = {"x": 0, "y": -0.7, "z": 0.8}
_EYE_FOR_OBJECTS = {"x": 1.05, "y": 0.74, "z": 0.52}
_ENTITIES = {ord(letter): f"&#{ord(letter)};" for letter in "<>&%$"}

Plot = dict[str, Any]  # the `data` and `layout` that plotly.js draws


def write_clouds(panels: Sequence[Panel], path: Path) -> None:
    most = _MOST_POINTS_IN_SCENE if panels[0].is_scene else _MOST_POINTS_IN_PANEL
    limit = min(most, _MOST_POINTS_IN_PAGE // len(panels))
    captions = [escape(panel.title) + _legend(panel) for panel in panels]
    plots = [_cloud_plot(panel, limit) for panel in panels]
    _write_page("Drag to rotate, scroll to zoom", captions, plots, path)


def write_map(embedding_map: EmbeddingMap, path: Path) -> None:
    title, positions, names, groups = embedding_map
    is_large = len(names) > _MOST_WITHOUT_WEBGL
    dots = {"size": 3 if is_large else 8, "opacity": 0.85}
    traces = []
    for number, (group, rows) in enumerate(groups.items()):
        group_name = _literal(group)
        trace = {
            "type": "scattergl" if is_large else "scatter",
            "mode": "markers",
            "name": group_name,
            "x": positions[rows, 0].tolist(),
            "y": positions[rows, 1].tolist(),
            "text": [f"{_literal(names[row])}<br>{group_name}" for row in rows],
            "hoverinfo": "text",
            "marker": dots | {"color": _css(label_colour(number))},
        }
        traces.append(trace)
    layout = {
        "xaxis": {"visible": False},
        "yaxis": {"visible": False, "scaleanchor": "x"},
        "showlegend": True,
        "margin": _MARGIN,
    }
    hint = "Hover for a name, drag to zoom, double-click to reset"
    plot = {"data": traces, "layout": layout}
    _write_page(hint, [escape(title)], [plot], path)


def _cloud_plot(panel: Panel, limit: int) -> Plot:
    rows = thinned_rows(len(panel.points), limit)
    points = panel.normalised("z", rows).round(4)
    x, y, z = points.T.tolist()
    colours = [_css(colour) for colour in panel.colours[rows].tolist()]
    spacing = 160 / len(rows) ** 0.5
    dot_size = min(5, max(1.5, spacing))
    trace = {
        "type": "scatter3d",
        "mode": "markers",
        "hoverinfo": "skip",
        "marker": {"color": colours, "size": dot_size},
        "x": x,
        "y": y,
        "z": z,
    }
    axis = {"visible": False, "range": [-1, 1]}
    eye = _EYE_FOR_SCENES if panel.is_scene else _EYE_FOR_OBJECTS
    scene = {
        "xaxis": axis,
        "yaxis": axis,
        "zaxis": axis,
        "aspectmode": "cube",
        "camera": {"eye": eye},
    }
    layout = {"scene": scene, "margin": _MARGIN}
    return {"data": [trace], "layout": layout}


def _legend(panel: Panel) -> str:
    entries = ""
    for name, colour in (panel.legend or {}).items():
        swatch = f'<i style="background: {_css(colour)}"></i>'
        entries += f"<li>{swatch}{escape(name)}</li>"
    return f"<ul>{entries}</ul>"


def _write_page(hint: str, captions: list[str], plots: list[Plot], path: Path) -> None:
    template_file = files(__package__).joinpath("page.html")
    template = Template(template_file.read_text(encoding="utf-8"))
    figures = []
    for caption in captions:
        figures.append(f"<figure hidden><figcaption>{caption}</figcaption><div></div></figure>")
    plots_json = json.dumps(plots, separators=(",", ":"))
    page = template.substitute(
        hint=hint,
        figures="\n".join(figures),
        plotly=get_plotlyjs(),
        plots=plots_json.replace("<", r"\u003c"),  # no </script>
    )
    path.write_text(page, encoding="utf-8", errors="replace")  # a file name may not have decoded


def _literal(name: str) -> str:
    """Disarm what plotly reads in a label: tags, entities, %{templates} and $mathematics$."""
    return name.translate(_ENTITIES)


def _css(colour: Iterable[int]) -> str:
    red, green, blue = colour
    return f"#{red:02x}{green:02x}{blue:02x}"
