"""One coloured cloud of a picture."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Colour = tuple[int, int, int]


@dataclass
class Panel:
    title: str
    points: NDArray[np.float64]  # (N, 3), in the file's own frame
    colours: NDArray[np.uint8]  # (N, 3)
    up_axis: str  # "x", "y", "z" or "any"
    legend: dict[str, Colour] | None = None
    labels: NDArray[np.int64] | None = None  # (N,)
    is_scene: bool = False  # and so is seen from above

    def normalised(self, up_axis: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The points in `rows`, centred, fitted to the unit sphere and with `up_axis` up."""
        points = self.points[rows]
        points = points - (points.min(axis=0) + points.max(axis=0)) / 2
        radius = np.linalg.norm(points, axis=1).max() or 1.0
        wanted, own = ("xyz".index(axis.replace("any", "z")) for axis in (up_axis, self.up_axis))
        # Cycling the axes is a rotation, whereas swapping two would mirror the object.
        return np.roll(points / radius, wanted - own, axis=1)
