"""What a reader is asked for, and what it finds in a file."""

from dataclasses import dataclass, field

import numpy as np

from point2vec.formats.columns import Columns
from point2vec.formats.units import Units

Fields = dict[str, np.ndarray]


@dataclass(frozen=True)
class Request:
    """The options of `read_cloud`."""

    columns: Columns | None = None
    label_column: int | str | None = None
    attributes: bool = True


@dataclass(frozen=True, eq=False)
class Geometry:
    """The unchecked content of a file. With triangles it is a mesh."""

    vertices: np.ndarray  # float64 (V, 3)
    triangles: np.ndarray | None = None  # integer (T, 3), rows of `vertices`
    fields: Fields = field(default_factory=dict)  # (V, ...), as the file names and scales them
    triangle_fields: Fields = field(default_factory=dict)  # (T, ...)
    labels: np.ndarray | None = None  # float64 (V,)
    placeholders: int = 0  # how many of the NaN rows never held a point, such as a scan's sky
    units: Units = field(default_factory=Units)


def join(parts: list[Geometry]) -> Geometry:
    """The scans or parts of one file, in order. Only the fields that all of them have are kept."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
    triangles = [
        part.triangles + start
        for part, start in zip(parts, starts, strict=True)
        if part.triangles is not None
    ]
    fields = {
        name: np.concatenate([part.fields[name] for part in parts])
        for name, first in parts[0].fields.items()
        if all(name in p.fields and p.fields[name].shape[1:] == first.shape[1:] for p in parts)
    }
    return Geometry(
        np.concatenate([part.vertices for part in parts]),
        np.concatenate(triangles) if triangles else None,
        fields,
        placeholders=sum(part.placeholders for part in parts),
    )
