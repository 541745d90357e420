"""Coloured points as binary PLY, for viewers such as CloudCompare and MeshLab."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from point2vec.cli.pictures.panels import Panel

_PROPERTIES = dict.fromkeys("xyz", "double") | dict.fromkeys(["red", "green", "blue"], "uchar")
_NUMPY_TYPES = {"double": "<f8", "uchar": "u1", "int": "<i4"}
_SPACING = 2.2  # between the centres of clouds of radius 1


def write_clouds(panels: Sequence[Panel], path: Path) -> None:
    """Write every point in order. One cloud keeps its frame; several stand in a row."""
    properties = _PROPERTIES if panels[0].labels is None else _PROPERTIES | {"label": "int"}
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "comment Drawn by point2vec",
        f"element vertex {sum(len(panel.points) for panel in panels)}",
        *(f"property {kind} {name}" for name, kind in properties.items()),
        "end_header\n",
    ]
    vertex = np.dtype([(name, _NUMPY_TYPES[kind]) for name, kind in properties.items()])
    with path.open("wb") as file:
        file.write("\n".join(header).encode())
        for place, panel in enumerate(panels):
            points = panel.points if len(panels) == 1 else _in_row(panel, place)
            labels = [] if panel.labels is None else [panel.labels]
            np.rec.fromarrays([*points.T, *panel.colours.T, *labels], dtype=vertex).tofile(file)


def _in_row(panel: Panel, place: int) -> np.ndarray:
    points = panel.normalised(panel.up_axis)
    points[:, 1 if panel.up_axis == "x" else 0] += place * _SPACING
    return points
