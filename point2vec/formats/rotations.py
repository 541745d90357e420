"""Rotations as scan and scene formats store them."""

import numpy as np

from point2vec.errors import require


def from_quaternion(w: float, x: float, y: float, z: float) -> np.ndarray:
    """The matrix (3, 3) that rotates a column vector."""
    squared_length = w * w + x * x + y * y + z * z
    require(squared_length > 0, "is damaged: a rotation is not a quaternion")
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]], np.float64)
    return np.eye(3) + 2 * (w * cross + cross @ cross) / squared_length
