"""What a reader finds in a file, and what the caller gets."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True, eq=False)
class Geometry:
    """The unchecked content of a file. With triangles it is a mesh."""

    vertices: np.ndarray  # float64 (V, 3)
    triangles: np.ndarray | None = None  # integer (T, 3), rows of `vertices`
    labels: np.ndarray | None = None  # float64 (V,)


@dataclass(frozen=True, eq=False)
class Cloud:
    """The finite points of a file, in its own order and frame, or samples of its surface."""

    points: np.ndarray  # float64 (N, 3)
    kind: Literal["points", "mesh"]
    labels: np.ndarray | None = None  # int64 (N,)
    finite: np.ndarray | None = None  # bool (the file's rows,); None if every row was kept
