"""What a reader finds in a file."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Geometry:
    """The unchecked content of a file. With triangles it is a mesh."""

    vertices: np.ndarray  # float64 (V, 3)
    triangles: np.ndarray | None = None  # integer (T, 3), rows of `vertices`
    labels: np.ndarray | None = None  # float64 (V,)
