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

_MOST_POINTS_IN_PANEL, _MOST_POINTS_IN_PAGE = 50_000, 1_000_000
_MOST_POINTS_IN_SCENE = 200_000
_MOST_WITHOUT_WEBGL = 10_000  # a browser crawls with more dots than this as SVG
_MARGIN = dict.fromkeys("lrtb", 0)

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
    traces = [
        {
            "type": "scattergl" if is_large else "scatter",
            "mode": "markers",
            "name": _literal(group),
            "x": positions[rows, 0].tolist(),
            "y": positions[rows, 1].tolist(),
            "text": [f"{_literal(names[row])}<br>{_literal(group)}" for row in rows],
            "hoverinfo": "text",
            "marker": dots | {"color": _css(label_colour(number))},
        }
        for number, (group, rows) in enumerate(groups.items())
    ]
    layout = {
        "xaxis": {"visible": False},
        "yaxis": {"visible": False, "scaleanchor": "x"},
        "showlegend": True,
        "margin": _MARGIN,
    }
    hint = "Hover for a name, drag to zoom, double-click to reset"
    _write_page(hint, [escape(title)], [{"data": traces, "layout": layout}], path)


def _cloud_plot(panel: Panel, limit: int) -> Plot:
    rows = thinned_rows(len(panel.points), limit)
    x, y, z = panel.normalised("z", rows).round(4).T.tolist()
    marker = {
        "color": [_css(colour) for colour in panel.colours[rows].tolist()],
        "size": min(5, max(1.5, 160 / len(rows) ** 0.5)),
    }
    trace = {"type": "scatter3d", "mode": "markers", "hoverinfo": "skip", "marker": marker}
    scene = {f"{axis}axis": {"visible": False, "range": [-1, 1]} for axis in "xyz"}
    eye = (0, -0.7, 0.8) if panel.is_scene else (1.05, 0.74, 0.52)
    view = {"aspectmode": "cube", "camera": {"eye": dict(zip("xyz", eye, strict=True))}}
    return {
        "data": [trace | {"x": x, "y": y, "z": z}],
        "layout": {"scene": scene | view, "margin": _MARGIN},
    }


def _legend(panel: Panel) -> str:
    entries = (
        f'<li><i style="background: {_css(colour)}"></i>{escape(name)}</li>'
        for name, colour in (panel.legend or {}).items()
    )
    return f"<ul>{''.join(entries)}</ul>"


def _write_page(hint: str, captions: list[str], plots: list[Plot], path: Path) -> None:
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    page = template.substitute(
        hint=hint,
        figures="\n".join(
            f"<figure hidden><figcaption>{caption}</figcaption><div></div></figure>"
            for caption in captions
        ),
        plotly=get_plotlyjs(),
        plots=json.dumps(plots, separators=(",", ":")).replace("<", r"\u003c"),  # no </script>
    )
    path.write_text(page, encoding="utf-8", errors="replace")  # a file name may not have decoded


def _literal(name: str) -> str:
    """Disarm what plotly reads in a label: tags, entities, %{templates} and $mathematics$."""
    return "".join(f"&#{ord(letter)};" if letter in "<>&%$" else letter for letter in name)


def _css(colour: Iterable[int]) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)
