"""Points on a composed shape, uniform by area. It is compiled, so that training need not wait."""

import numpy as np

from point2vec.datasets.procedural.composing import Part
from point2vec.datasets.procedural.templates import templates
from point2vec.ops.numba_backend import kernel, subroutine


def sample_parts(parts: list[Part], count: int, random: np.random.Generator) -> np.ndarray:
    numbers, bank = np.array([part.numbers() for part in parts]), templates()
    points = np.empty((count, 3))
    _sample(numbers, bank.triangles, bank.starts, random.random((count, 3)), points)
    return points


@kernel
def _sample(
    parts: np.ndarray, bank: np.ndarray, starts: np.ndarray, draws: np.ndarray, points: np.ndarray
) -> None:
    chosen = parts[:, 0].astype(np.int64)
    corners = np.empty(((starts[chosen + 1] - starts[chosen]).sum(), 3, 3))
    areas, done = np.empty(len(corners)), 0
    for index, template in enumerate(chosen):
        placing = _placing(parts[index])
        for triangle in range(starts[template], starts[template + 1]):
            for corner in range(3):
                x, y, z = (
                    bank[triangle, corner, 0],
                    bank[triangle, corner, 1],
                    bank[triangle, corner, 2],
                )
                for axis in range(3):
                    moved = x * placing[0, axis] + y * placing[1, axis] + z * placing[2, axis]
                    corners[done, corner, axis] = moved + placing[3, axis]
            areas[done] = _area(corners, done)
            done += 1
    ends = areas.cumsum()
    for index, triangle in enumerate(np.searchsorted(ends, draws[:, 0] * ends[-1])):
        u, v = draws[index, 1], draws[index, 2]
        if u + v > 1:  # fold the far half of the parallelogram back onto the triangle
            u, v = 1 - u, 1 - v
        for axis in range(3):
            a, b, c = (
                corners[triangle, 0, axis],
                corners[triangle, 1, axis],
                corners[triangle, 2, axis],
            )
            points[index, axis] = a + u * (b - a) + v * (c - a)


@subroutine
def _placing(part: np.ndarray) -> np.ndarray:
    """Where a part takes the x, y and z axes and the origin: (4, 3). See `Part.numbers`."""
    placing = np.zeros((4, 3))
    for own in range(3):
        axis = (own + int(part[7]) + 2) % 3
        placing[own, axis] = part[1 + axis]
    _rotate(placing, int(part[8]), part[9])
    placing[3] = part[4:7]
    _rotate(placing, 1, part[10])
    placing[:, 0] *= part[11]
    placing[:, 2] *= part[12]
    return placing


@subroutine
def _rotate(vectors: np.ndarray, axis: int, angle: float) -> None:
    first, second, cos, sin = (axis + 1) % 3, (axis + 2) % 3, np.cos(angle), np.sin(angle)
    for row in range(len(vectors)):
        a, b = vectors[row, first], vectors[row, second]
        vectors[row, first], vectors[row, second] = a * cos - b * sin, a * sin + b * cos


@subroutine
def _area(corners: np.ndarray, triangle: int) -> float:
    """Twice the area: the length of the cross product of two edges."""
    squares = 0.0
    for axis in range(3):
        first, second = (axis + 1) % 3, (axis + 2) % 3
        a, b = corners[triangle, 0, first], corners[triangle, 0, second]
        along = (corners[triangle, 1, first] - a) * (corners[triangle, 2, second] - b)
        squares += (
            along - (corners[triangle, 1, second] - b) * (corners[triangle, 2, first] - a)
        ) ** 2
    return squares**0.5
