"""Draws points from a procedural shape's surface, evenly by area, in a compiled kernel."""

import numpy as np

from point2vec.data.shapes.composition import Part
from point2vec.data.shapes.templates import templates
from point2vec.ops.numba_jit import kernel, subroutine

# The kernel takes each part as a row of numbers: the fields of `Part`, in these columns.
_TEMPLATE = 0
_HALF_SIZES = 1  # three columns
_CENTRE = 4  # three columns
_AXIS = 7
_TILT_AXIS = 8
_TILT = 9
_TURN = 10
_MIRROR_X = 11
_MIRROR_Z = 12


def sample_parts(parts: list[Part], count: int, random: np.random.Generator) -> np.ndarray:
    """Independent points (count, 3) on the surface of the parts."""
    rows = []
    for template, half_sizes, centre, *pose in parts:
        rows.append([template, *half_sizes, *centre, *pose])
    bank = templates()
    draws = random.random((count, 3))
    points = np.empty((count, 3))
    _sample(np.array(rows), bank.triangles, bank.starts, draws, points)
    return points


@kernel
def _sample(
    parts: np.ndarray, bank: np.ndarray, starts: np.ndarray, draws: np.ndarray, points: np.ndarray
) -> None:
    """Fill `points`. Of each point's three draws, one picks a triangle and two a spot on it."""
    triangles, areas = _place_triangles(parts, bank, starts)
    cumulative_areas = areas.cumsum()
    targets = draws[:, 0] * cumulative_areas[-1]
    chosen = np.searchsorted(cumulative_areas, targets)
    for index, triangle in enumerate(chosen):
        u = draws[index, 1]
        v = draws[index, 2]
        if u + v > 1:  # fold the far half of the parallelogram back onto the triangle
            u = 1 - u
            v = 1 - v
        for axis in range(3):
            origin = triangles[triangle, 0, axis]
            first_edge = triangles[triangle, 1, axis] - origin
            second_edge = triangles[triangle, 2, axis] - origin
            points[index, axis] = origin + u * first_edge + v * second_edge


@subroutine
def _place_triangles(
    parts: np.ndarray, bank: np.ndarray, starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The triangles (T, 3, 3) of all parts in their places, and twice their areas (T,)."""
    part_templates = parts[:, _TEMPLATE].astype(np.int64)
    triangle_counts = starts[part_templates + 1] - starts[part_templates]
    total = triangle_counts.sum()
    triangles = np.empty((total, 3, 3))
    areas = np.empty(total)
    target = 0
    for index, template in enumerate(part_templates):
        matrix = _affine_map(parts[index])
        for source in range(starts[template], starts[template + 1]):
            for corner in range(3):
                x = bank[source, corner, 0]
                y = bank[source, corner, 1]
                z = bank[source, corner, 2]
                for axis in range(3):
                    linear = x * matrix[0, axis] + y * matrix[1, axis] + z * matrix[2, axis]
                    triangles[target, corner, axis] = linear + matrix[3, axis]
            areas[target] = _double_area(triangles, target)
            target += 1
    return triangles, areas


@subroutine
def _affine_map(part: np.ndarray) -> np.ndarray:
    """Where a part takes its template's x, y and z axes and its origin: (4, 3)."""
    matrix = np.zeros((4, 3))
    for template_axis in range(3):
        axis = (template_axis + int(part[_AXIS]) + 2) % 3
        matrix[template_axis, axis] = part[_HALF_SIZES + axis]
    _rotate(matrix, int(part[_TILT_AXIS]), part[_TILT])
    matrix[3] = part[_CENTRE : _CENTRE + 3]
    _rotate(matrix, 1, part[_TURN])
    matrix[:, 0] *= part[_MIRROR_X]
    matrix[:, 2] *= part[_MIRROR_Z]
    return matrix


@subroutine
def _rotate(vectors: np.ndarray, axis: int, angle: float) -> None:
    first = (axis + 1) % 3
    second = (axis + 2) % 3
    cos = np.cos(angle)
    sin = np.sin(angle)
    for row in range(len(vectors)):
        u = vectors[row, first]
        v = vectors[row, second]
        vectors[row, first] = u * cos - v * sin
        vectors[row, second] = u * sin + v * cos


@subroutine
def _double_area(triangles: np.ndarray, index: int) -> float:
    """The length of the cross product of the edges `a` and `b`, which leave the first corner."""
    squared_length = 0.0
    for axis in range(3):
        u = (axis + 1) % 3
        v = (axis + 2) % 3
        origin_u = triangles[index, 0, u]
        origin_v = triangles[index, 0, v]
        a_u = triangles[index, 1, u] - origin_u
        a_v = triangles[index, 1, v] - origin_v
        b_u = triangles[index, 2, u] - origin_u
        b_v = triangles[index, 2, v] - origin_v
        squared_length += (a_u * b_v - a_v * b_u) ** 2
    return squared_length**0.5
