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
    properties = dict(_PROPERTIES)
    if panels[0].labels is not None:
        properties["label"] = "int"
    count = sum(len(panel.points) for panel in panels)
    fields = [(name, _NUMPY_TYPES[kind]) for name, kind in properties.items()]
    with path.open("wb") as file:
        file.write(_header(count, properties).encode())
        for index, panel in enumerate(panels):
            points = panel.points
            if len(panels) > 1:
                points = _in_row(panel, index)
            columns = [*points.T, *panel.colours.T]
            if panel.labels is not None:
                columns.append(panel.labels)
            vertices = np.rec.fromarrays(columns, dtype=np.dtype(fields))
            vertices.tofile(file)


def _header(count: int, properties: dict[str, str]) -> str:
    lines = [
        "ply",
        "format binary_little_endian 1.0",
        "comment Drawn by point2vec",
        f"element vertex {count}",
    ]
    for name, kind in properties.items():
        lines.append(f"property {kind} {name}")
    lines.append("end_header\n")
    return "\n".join(lines)


def _in_row(panel: Panel, index: int) -> np.ndarray:
    points = panel.normalised(panel.up_axis)
    horizontal_axis = 1 if panel.up_axis == "x" else 0
    points[:, horizontal_axis] += index * _SPACING
    return points
