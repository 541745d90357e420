"""Points on a surface, spread evenly by area."""

import numpy as np
from numpy.typing import NDArray

from point2vec.datasets.shapes.primitives import Surface


def sample_surface(
    surface: Surface, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Independent points (count, 3), and the triangle that each lies on (count,)."""
    origins = surface[:, 0]
    first, second = surface[:, 1] - origins, surface[:, 2] - origins
    areas = np.linalg.norm(np.cross(first, second), axis=1)
    chosen = random.choice(len(surface), count, p=areas / areas.sum())
    u, v = random.random((2, count, 1))
    outside = u + v > 1  # fold the far half of the parallelogram back onto the triangle
    u, v = np.where(outside, 1 - u, u), np.where(outside, 1 - v, v)
    return origins[chosen] + u * first[chosen] + v * second[chosen], chosen
