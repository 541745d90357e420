"""Coloured points as binary PLY, for viewers such as CloudCompare and MeshLab."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from point2vec.cli.pictures.panels import Panel

SIGNATURE = "comment Drawn by point2vec"  # tells our pictures from a user's scans
_COORDINATES = ("x", "y", "z")
_CHANNELS = ("red", "green", "blue")
_NUMPY_TYPES = {"double": "<f8", "uchar": "u1", "int": "<i4"}
_SPACING = 2.2  # between the centres of clouds of radius 1


def write_clouds(panels: Sequence[Panel], path: Path) -> None:
    """Write every point in order. One cloud keeps its frame; several stand in a row."""
    properties = dict.fromkeys(_COORDINATES, "double") | dict.fromkeys(_CHANNELS, "uchar")
    if any(panel.labels is not None for panel in panels):
        properties["label"] = "int"
    header = [
        "ply",
        "format binary_little_endian 1.0",
        SIGNATURE,
        f"element vertex {sum(len(panel.points) for panel in panels)}",
        *(f"property {kind} {name}" for name, kind in properties.items()),
        "end_header\n",
    ]
    vertex = np.dtype([(name, _NUMPY_TYPES[kind]) for name, kind in properties.items()])
    with path.open("wb") as file:
        file.write("\n".join(header).encode())
        for place, panel in enumerate(panels):
            points = panel.points if len(panels) == 1 else _in_row(panel, place, panels[0].up_axis)
            file.write(_vertices(points, panel, vertex).data)


def _in_row(panel: Panel, place: int, up_axis: str) -> np.ndarray:
    points = panel.normalised(up_axis)
    points[:, 1 if up_axis == "x" else 0] += place * _SPACING
    return points


def _vertices(points: np.ndarray, panel: Panel, vertex: np.dtype) -> np.ndarray:
    columns = dict(zip(_COORDINATES + _CHANNELS, [*points.T, *panel.colours.T], strict=True))
    columns["label"] = -1 if panel.labels is None else panel.labels
    vertices = np.empty(len(points), vertex)
    for name in vertex.names or ():
        vertices[name] = columns[name]
    return vertices
