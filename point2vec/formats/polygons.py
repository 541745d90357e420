"""Cuts a mesh's faces into triangles."""

import numpy as np
from numpy.typing import ArrayLike

from point2vec.errors import require


def check_corners(corners: np.ndarray, vertex_count: int) -> None:
    require(
        ((corners >= 0) & (corners < vertex_count)).all(),
        f"is damaged: a face uses a vertex other than the {vertex_count} that exist",
    )


def triangulate(vertices: np.ndarray, corners: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Triangles (T, 3) for faces whose `corners` follow one another, `sizes[i]` for face i."""
    corners, sizes = np.asarray(corners, np.int64), np.asarray(sizes, np.int64)
    check_corners(corners, len(vertices))
    if (sizes == 3).all():
        return corners.reshape(-1, 3)

    # A fan joins a face's first corner to each edge that does not touch it.
    starts = np.cumsum(sizes) - sizes
    face_of_corner = np.repeat(np.arange(len(sizes)), sizes)
    position = np.arange(len(corners)) - starts[face_of_corner]
    last = np.flatnonzero(position >= 2)  # (T,)
    face = face_of_corner[last]
    triangles = corners[np.stack([starts[face], last - 1, last], axis=1)]

    # Where a concave face's fan leaves the face, a triangle points against the face's normal.
    a, b, c = vertices[triangles.T]
    normals = np.cross(b - a, c - a)
    face_normals = np.zeros((len(sizes), 3))
    np.add.at(face_normals, face, normals)
    for concave in np.unique(face[(normals * face_normals[face]).sum(axis=1) < 0]):
        ring = corners[starts[concave] : starts[concave] + sizes[concave]]
        first = np.searchsorted(face, concave)
        ears = _clip_ears(_flatten(vertices[ring], face_normals[concave]))
        triangles[first : first + len(ears)] = ring[ears]
    return triangles


def _flatten(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Project a face along an axis to complex numbers that run anticlockwise."""
    axis = np.abs(normal).argmax()
    return outline[:, axis - 2] + 1j * np.sign(normal[axis]) * outline[:, axis - 1]


def _clip_ears(outline: np.ndarray) -> list[list[int]]:
    """Cut off, one at a time, a convex corner whose triangle holds no other corner."""
    ring, ears, misses = list(range(len(outline))), [], 0
    while len(ring) >= 3:
        # Only an outline that crosses itself has no ear. It has no inside either, so cut anywhere.
        if misses > len(ring) or _is_ear(outline[ring]):
            ears.append(ring[:3])
            del ring[1]
            misses = 0
        else:
            misses += 1
        ring.append(ring.pop(0))
    return ears


def _is_ear(outline: np.ndarray) -> bool:
    def left_of(start: complex, end: complex, points: np.ndarray) -> np.ndarray:
        return (np.conj(end - start) * (points - start)).imag >= 0

    a, b, c = outline[:3]
    others = outline[(outline != a) & (outline != b) & (outline != c)]
    inside = left_of(a, b, others) & left_of(b, c, others) & left_of(c, a, others)
    return bool(left_of(a, b, c) and not inside.any())
