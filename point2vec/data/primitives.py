"""Surfaces of triangles, from which the generated and the procedural shapes are built. y is up."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Surface = NDArray[np.float64]  # (triangles, 3 corners, xyz)
Assembly = dict[str, list[Surface]]  # part name -> its pieces
_AROUND = np.linspace(0, 2 * np.pi, 17)
_COS, _SIN = np.cos(_AROUND), np.sin(_AROUND)


def lathe(radii: ArrayLike, heights: ArrayLike) -> Surface:
    """A profile spun about the y axis. A radius of 0 closes an end."""
    radius, height = np.asarray(radii)[:, None], np.asarray(heights)[:, None]
    return _triangulate(radius * _COS, height, radius * _SIN)


def disc(radius: float, bottom: float, top: float) -> Surface:
    """A closed upright cylinder."""
    return lathe([0, radius, radius, 0], [bottom, bottom, top, top])


def box(centre: ArrayLike, size: ArrayLike) -> Surface:
    return _CUBE * np.asarray(size) + np.asarray(centre)


def ellipsoid(centre: ArrayLike, radii: ArrayLike) -> Surface:
    return _SPHERE * np.asarray(radii) + np.asarray(centre)


def rod(start: ArrayLike, end: ArrayLike, radius: float, taper: float = 1.0) -> Surface:
    """An open tube between two points, `taper` times as thick at its end as at its start."""
    along = np.subtract(end, start)
    across = np.linalg.svd(along[None])[2][1:]  # two unit vectors at right angles to the rod
    ring = radius * (_COS[::2, None] * across[0] + _SIN[::2, None] * across[1])
    rings = np.stack([ring, taper * ring + along]) + np.asarray(start)
    return _triangulate(*rings.transpose(2, 0, 1))


def arc(radius: float, thickness: float, start: float, stop: float) -> Surface:
    """A piece of a torus in the xy plane, between two angles from the x axis."""
    angle = np.linspace(start, stop, 13)[:, None]
    reach = radius + thickness * _COS[::2]
    return _triangulate(reach * np.cos(angle), reach * np.sin(angle), thickness * _SIN[::2])


def turned(surface: Surface, axis: str, angle: float) -> Surface:
    """Rotated about the axis "x", "y" or "z", by the right-hand rule."""
    first, second = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}[axis]
    rotation = np.eye(3)
    rotation[first, first] = rotation[second, second] = np.cos(angle)
    rotation[first, second], rotation[second, first] = np.sin(angle), -np.sin(angle)
    return (surface.reshape(-1, 3) @ rotation).reshape(surface.shape)


def mirrored(pieces: Sequence[Surface], axis: str) -> list[Surface]:
    """The pieces, and their mirror images along an axis."""
    flip = np.array([-1 if name == axis else 1 for name in "xyz"])
    return [*pieces, *(piece * flip for piece in pieces)]


def radial(piece: Surface, count: int) -> list[Surface]:
    """Copies spaced evenly about the y axis."""
    return [turned(piece, "y", 2 * np.pi * index / count) for index in range(count)]


def _triangulate(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> Surface:
    """Two triangles for each cell of a grid. The coordinates broadcast to the shape of `x`."""
    grid = np.empty((*x.shape, 3))
    grid[..., 0], grid[..., 1], grid[..., 2] = x, y, z
    a, b, c, d = grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]
    return np.concatenate([a, b, c, a, c, d], axis=-1).reshape(-1, 3, 3)


_CUBE = _triangulate(  # a square spun through the four corners, closed at both ends
    np.outer([0, 0.5, 0.5, 0], [1, -1, -1, 1, 1]),
    np.array([[-0.5], [-0.5], [0.5], [0.5]]),
    np.outer([0, 0.5, 0.5, 0], [1, 1, -1, -1, 1]),
)
_SPHERE = lathe(_SIN[:9], _COS[:9])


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
