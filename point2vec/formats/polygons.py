"""Cuts a mesh's faces into triangles."""

import numpy as np
from numpy.typing import ArrayLike

from point2vec.errors import require
from point2vec.formats.limits import MAX_CONCAVE_CORNERS


def check_corners(corners: ArrayLike, vertex_count: int) -> np.ndarray:
    """The corners as int64, if each is the number of a vertex."""
    given = np.asarray(corners)
    whole = given.astype(np.int64, copy=False)
    require(
        ((whole >= 0) & (whole < vertex_count) & (whole == given)).all(),
        f"is damaged: a face uses a vertex other than the {vertex_count} that exist",
    )
    return whole


def face_of_each_triangle(sizes: np.ndarray) -> np.ndarray:
    """A face of n corners gives n - 2 triangles, which follow one another."""
    return np.repeat(np.arange(len(sizes)), np.maximum(sizes - 2, 0))


def strip_triangles(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) for strips, in which each corner makes one with the two before it."""
    position = _positions(sizes)
    last = np.flatnonzero(position >= 2)
    is_odd = position[last] % 2  # every second triangle runs the other way round
    return corners[np.stack([last - 2 + is_odd, last - 1 - is_odd, last], axis=1)]


def triangulate(vertices: np.ndarray, corners: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Triangles (T, 3) for faces whose `corners` follow one another, `sizes[i]` for face i."""
    corners, sizes = check_corners(corners, len(vertices)), np.asarray(sizes, np.int64)
    if (sizes == 3).all():
        return corners.reshape(-1, 3)

    # A fan joins a face's first corner to each edge that does not touch it.
    starts = np.cumsum(sizes) - sizes
    last = np.flatnonzero(_positions(sizes) >= 2)  # (T,)
    face = face_of_each_triangle(sizes)
    triangles = corners[np.stack([starts[face], last - 1, last], axis=1)]

    # Where a concave face's fan leaves the face, a triangle points against the face's normal.
    normals = _normals(vertices[triangles])
    face_normals = np.zeros((len(sizes), 3))
    np.add.at(face_normals, face, normals)
    concave = np.unique(face[(normals * face_normals[face]).sum(axis=1) < 0])
    firsts = np.searchsorted(face, concave)

    is_quad = sizes[concave] == 4  # these only need their other diagonal
    quads = starts[concave[is_quad], None]
    triangles[firsts[is_quad]] = corners[quads + np.array([1, 2, 3])]
    triangles[firsts[is_quad] + 1] = corners[quads + np.array([3, 0, 1])]
    for index, first in zip(concave[~is_quad], firsts[~is_quad], strict=True):
        ring = corners[starts[index] : starts[index] + sizes[index]]
        ears = _clip_ears(vertices[ring], face_normals[index])
        triangles[first : first + len(ring) - 2] = ring[0]  # corners in a line leave some unused
        triangles[first : first + len(ears)] = ring[ears]
    return triangles


def _positions(sizes: np.ndarray) -> np.ndarray:
    """Each corner's number within its face."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def _normals(triangles: np.ndarray) -> np.ndarray:
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def _clip_ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) of the outline's rows, which run the same way round as it does."""
    from mapbox_earcut import triangulate_float64

    require(
        len(outline) <= MAX_CONCAVE_CORNERS,
        f"has a concave face of {len(outline):,} corners, and the limit is "
        f"{MAX_CONCAVE_CORNERS:,}. Export it as triangles.",
    )
    axis = int(np.abs(normal).argmax())
    flat = np.ascontiguousarray((outline - outline[0])[:, [axis - 2, axis - 1]])
    ears = triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
    return ears if normal[axis] > 0 else ears[:, ::-1]  # earcut's run anticlockwise
