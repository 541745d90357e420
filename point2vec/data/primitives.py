"""Surfaces of triangles, from which the generated and the procedural shapes are built. y is up."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Surface = NDArray[np.float64]  # (triangles, 3 corners, xyz)
Assembly = dict[str, list[Surface]]  # part name -> its pieces
_ANGLES = np.linspace(0, 2 * np.pi, 17)  # a circle has 16 sides
_COS = np.cos(_ANGLES)
_SIN = np.sin(_ANGLES)
_TUBE_COS = _COS[::2]  # the cross-section of a thin tube has 8
_TUBE_SIN = _SIN[::2]
_PLANE_OF_ROTATION = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}


def lathe(radii: ArrayLike, heights: ArrayLike) -> Surface:
    """A profile spun about the y axis. A radius of 0 closes an end."""
    radius = np.asarray(radii)[:, None]
    height = np.asarray(heights)[:, None]
    return triangulate(radius * _COS, height, radius * _SIN)


def loft(
    half_widths: ArrayLike, half_depths: ArrayLike, heights: ArrayLike, squareness: float
) -> Surface:
    """Like `lathe`, with cross-sections between an ellipse (0) and a rectangle (1)."""
    reach = np.maximum(np.abs(_COS), np.abs(_SIN)) ** -squareness
    x = np.asarray(half_widths)[:, None] * reach * _COS
    z = np.asarray(half_depths)[:, None] * reach * _SIN
    return triangulate(x, np.asarray(heights)[:, None], z)


def disc(radius: float, bottom: float, top: float) -> Surface:
    """A closed upright cylinder."""
    radii = [0, radius, radius, 0]
    heights = [bottom, bottom, top, top]
    return lathe(radii, heights)


def box(centre: ArrayLike, size: ArrayLike) -> Surface:
    return _CUBE * np.asarray(size) + np.asarray(centre)


def ellipsoid(centre: ArrayLike, radii: ArrayLike) -> Surface:
    return _SPHERE * np.asarray(radii) + np.asarray(centre)


def rod(start: ArrayLike, end: ArrayLike, radius: float, taper: float = 1.0) -> Surface:
    """An open tube between two points, `taper` times as thick at its end as at its start."""
    along = np.subtract(end, start)
    start_ring = radius * _unit_ring(along)
    end_ring = taper * start_ring + along
    rings = np.stack([start_ring, end_ring]) + np.asarray(start)
    x, y, z = rings.transpose(2, 0, 1)
    return triangulate(x, y, z)


def _unit_ring(direction: np.ndarray) -> np.ndarray:
    """The corners of a tube's cross-section, of radius 1 and at right angles to a direction."""
    basis = np.linalg.svd(direction[None]).Vh  # its first vector lies along the direction
    _, first, second = basis
    return _TUBE_COS[:, None] * first + _TUBE_SIN[:, None] * second


def arc(radius: float, thickness: float, start: float, stop: float) -> Surface:
    """A piece of a torus in the xy plane, between two angles from the x axis."""
    angle = np.linspace(start, stop, 13)[:, None]
    from_axis = radius + thickness * _TUBE_COS
    x = from_axis * np.cos(angle)
    y = from_axis * np.sin(angle)
    z = thickness * _TUBE_SIN
    return triangulate(x, y, z)


def outline(random: np.random.Generator, count: int) -> np.ndarray:
    """`count` widths between 0 and 1, interpolated between a few random knots."""
    knot_count = random.integers(2, 6)
    inner_positions = np.sort(random.random(knot_count - 2))
    knot_positions = [0, *inner_positions, 1]
    knot_widths = random.uniform(0.1, 1, knot_count)
    positions = np.linspace(0, 1, count)
    return np.interp(positions, knot_positions, knot_widths)


def shifted(surface: Surface, x: float = 0, y: float = 0, z: float = 0) -> Surface:
    return surface + np.array([x, y, z])


def turned(surface: Surface, axis: str, angle: float) -> Surface:
    """Rotated about the axis "x", "y" or "z", by the right-hand rule."""
    first, second = _PLANE_OF_ROTATION[axis]
    cos = np.cos(angle)
    sin = np.sin(angle)
    rotation = np.eye(3)
    rotation[first, first] = cos
    rotation[first, second] = sin
    rotation[second, first] = -sin
    rotation[second, second] = cos
    corners = surface.reshape(-1, 3) @ rotation
    return corners.reshape(surface.shape)


def mirrored(pieces: Sequence[Surface], axis: str) -> list[Surface]:
    """The pieces, and their mirror images along an axis."""
    signs = np.ones(3)
    signs["xyz".index(axis)] = -1
    images = [piece * signs for piece in pieces]
    return [*pieces, *images]


def radial(piece: Surface, count: int) -> list[Surface]:
    """Copies spaced evenly about the y axis."""
    copies = []
    for index in range(count):
        angle = 2 * np.pi * index / count
        copies.append(turned(piece, "y", angle))
    return copies


def triangulate(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> Surface:
    """Two triangles for each cell of a grid. The coordinates broadcast to the shape of `x`."""
    grid = np.empty((*x.shape, 3))
    grid[..., 0] = x
    grid[..., 1] = y
    grid[..., 2] = z
    top_left = grid[:-1, :-1]
    top_right = grid[:-1, 1:]
    bottom_right = grid[1:, 1:]
    bottom_left = grid[1:, :-1]
    upper_triangles = [top_left, top_right, bottom_right]
    lower_triangles = [top_left, bottom_right, bottom_left]
    corners = np.concatenate(upper_triangles + lower_triangles, axis=-1)
    return corners.reshape(-1, 3, 3)


def _unit_cube() -> Surface:
    """A square profile spun through the four corners, and closed at both ends."""
    half_widths = [0, 0.5, 0.5, 0]
    x = np.outer(half_widths, [1, -1, -1, 1, 1])
    y = np.array([-0.5, -0.5, 0.5, 0.5])
    z = np.outer(half_widths, [1, 1, -1, -1, 1])
    return triangulate(x, y[:, None], z)


_CUBE = _unit_cube()
_SPHERE = lathe(_SIN[:9], _COS[:9])


def sample_surface(
    surface: Surface, count: int, random: np.random.Generator
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Independent points (count, 3), and the triangle that each lies on (count,)."""
    origins = surface[:, 0]
    first_edges = surface[:, 1] - origins
    second_edges = surface[:, 2] - origins
    normals = np.cross(first_edges, second_edges)
    areas = np.linalg.norm(normals, axis=1)
    triangles = random.choice(len(surface), count, p=areas / areas.sum())
    u, v = random.random((2, count, 1))
    is_outside = u + v > 1  # fold the far half of the parallelogram back onto the triangle
    u = np.where(is_outside, 1 - u, u)
    v = np.where(is_outside, 1 - v, v)
    points = origins[triangles] + u * first_edges[triangles] + v * second_edges[triangles]
    return points, triangles
