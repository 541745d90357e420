"""The geometry of meshes: cutting faces into triangles, and sampling points on the surface."""

import numpy as np
from numpy.typing import ArrayLike

from point2vec.cloud import Cloud
from point2vec.formats import records
from point2vec.formats.attributes import standardize
from point2vec.formats.base import Fields, Geometry
from point2vec.utils.errors import require

MAX_CONCAVE_CORNERS = 10_000
MESH_SAMPLES = 8192  # as many as a ShapeNet55 cloud has
_BLOCK_TRIANGLES = 1 << 18
_MEASURED_ATTRIBUTES = ("color", "normal", "intensity")


def check_corners(corners: ArrayLike, vertex_count: int) -> np.ndarray:
    """The corners as int64, if each is the index of a vertex."""
    corners = np.asarray(corners)
    indices = corners.astype(np.int64, copy=False)
    is_valid = indices == corners
    is_valid &= indices >= 0
    is_valid &= indices < vertex_count
    require(
        is_valid.all(), f"is damaged: a face uses a vertex other than the {vertex_count} that exist"
    )
    return indices


def face_of_each_triangle(sizes: np.ndarray) -> np.ndarray:
    """A face of n corners gives n - 2 triangles, which follow one another."""
    triangle_counts = np.maximum(sizes - 2, 0)
    return np.repeat(np.arange(len(sizes)), triangle_counts)


def _positions_within(sizes: np.ndarray) -> np.ndarray:
    """The position of each corner within its face or strip."""
    return records.runs(np.zeros_like(sizes), sizes)


def strip_triangles(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) for strips, in which each corner makes one with the two before it."""
    positions = _positions_within(sizes)
    last = np.flatnonzero(positions >= 2)
    is_odd = positions[last] % 2  # every second triangle runs the other way round
    first = last - 2 + is_odd
    second = last - 1 - is_odd
    indices = np.stack([first, second, last], axis=1)
    return corners[indices]


def triangulate(vertices: np.ndarray, corners: ArrayLike, sizes: ArrayLike) -> np.ndarray:
    """Triangles (T, 3) for faces whose `corners` follow one another, `sizes[i]` for face i."""
    corners = check_corners(corners, len(vertices))
    sizes = np.asarray(sizes, np.int64)
    if (sizes == 3).all():
        return corners.reshape(-1, 3)

    # A fan joins a face's first corner to each edge that does not touch it.
    starts = np.cumsum(sizes) - sizes
    last = np.flatnonzero(_positions_within(sizes) >= 2)  # (T,)
    faces = face_of_each_triangle(sizes)  # (T,)
    triangles = np.stack([starts[faces], last - 1, last], axis=1)  # positions in `corners`
    triangles = corners[triangles]

    # Where a concave face's fan leaves the face, a triangle points against the face's normal.
    normals = _normals(vertices, triangles)
    face_normals = np.zeros((len(sizes), 3))
    np.add.at(face_normals, faces, normals)
    is_flipped = (normals * face_normals[faces]).sum(axis=1) < 0
    concave_faces = np.unique(faces[is_flipped])
    is_quad = sizes[concave_faces] == 4

    # A concave quad only needs its other diagonal.
    quads = concave_faces[is_quad]
    quad_starts = starts[quads, None]
    first_triangles = np.searchsorted(faces, quads)
    first_half = np.array([1, 2, 3])
    second_half = np.array([3, 0, 1])
    triangles[first_triangles] = corners[quad_starts + first_half]
    triangles[first_triangles + 1] = corners[quad_starts + second_half]

    polygons = concave_faces[~is_quad]
    first_triangles = np.searchsorted(faces, polygons)
    for face, first in zip(polygons, first_triangles, strict=True):
        start = starts[face]
        size = sizes[face]
        ring = corners[start : start + size]
        ears = _clip_ears(vertices[ring], face_normals[face])
        face_triangles = triangles[first : first + size - 2]
        face_triangles[:] = ring[0]  # corners in a line leave some triangles without an area
        face_triangles[: len(ears)] = ring[ears]
    return triangles


def _normals(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """The normals (T, 3). The length of each is twice its triangle's area."""
    first, second, third = vertices[triangles.T]
    return np.cross(second - first, third - first)


def _clip_ears(outline: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Triangles (T, 3) of the outline's rows, which run the same way round as it does."""
    from mapbox_earcut import triangulate_float64

    require(
        len(outline) <= MAX_CONCAVE_CORNERS,
        f"has a concave face of {len(outline):,} corners, and the limit is "
        f"{MAX_CONCAVE_CORNERS:,}. Export it as triangles.",
    )
    # Look at the face along the axis that is closest to its normal.
    axis = int(np.abs(normal).argmax())
    other_axes = [axis - 2, axis - 1]
    relative = outline - outline[0]
    flat = np.ascontiguousarray(relative[:, other_axes])
    ring_ends = np.array([len(flat)], np.uint32)
    ears = triangulate_float64(flat, ring_ends).reshape(-1, 3)
    if normal[axis] > 0:  # earcut's triangles run anticlockwise
        return ears
    return ears[:, ::-1]


def sample_surface(mesh: Geometry, with_attributes: bool) -> Cloud:
    """Draw MESH_SAMPLES points uniformly by area, and the same ones every time."""
    vertices = mesh.vertices
    triangles = mesh.triangles
    assert triangles is not None
    generator = np.random.default_rng(0)
    chosen = _draw_triangles(vertices, triangles, generator)  # (S,)
    corners = triangles[chosen]  # (S, 3)

    # The two edges span a parallelogram: fold its far half back onto the triangle.
    weights = generator.random((MESH_SAMPLES, 2, 1))
    is_outside = weights.sum(axis=1, keepdims=True) > 1
    weights = np.where(is_outside, 1 - weights, weights)
    origins = vertices[corners[:, 0]]  # (S, 3)
    other_corners = vertices[corners[:, 1:]]  # (S, 2, 3)
    edges = other_corners - origins[:, None]
    points = origins + (weights * edges).sum(axis=1)
    if not with_attributes:
        return Cloud(points, kind="mesh")

    attributes = {}
    for name, values in standardize(mesh.triangle_fields).items():
        attributes[name] = values[chosen]
    origin_weights = 1 - weights.sum(axis=1)
    barycentric = np.column_stack([origin_weights, weights[..., 0]])  # (S, 3)
    attributes |= _interpolate(standardize(mesh.fields), corners, barycentric)
    triangle_normals = _normals(vertices, corners)
    attributes["normal"] = _unit_normals(attributes.get("normal"), triangle_normals)
    return Cloud(points, attributes=attributes, kind="mesh")


def _draw_triangles(
    vertices: np.ndarray, triangles: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """The indices of MESH_SAMPLES finite triangles, drawn in proportion to their areas."""
    is_finite = np.isfinite(vertices).all(axis=1)
    usable = np.flatnonzero(is_finite[triangles].all(axis=1))
    areas = np.empty(len(usable))
    for start in range(0, len(usable), _BLOCK_TRIANGLES):
        block = slice(start, start + _BLOCK_TRIANGLES)
        areas[block] = _areas(vertices, triangles[usable[block]])
    total_area = areas.sum()
    require(np.isfinite(total_area), "is damaged: its coordinates are too large for an area")
    require(total_area > 0, "is degenerate: its faces have no area")
    drawn = generator.choice(len(areas), MESH_SAMPLES, p=areas / total_area)
    return usable[drawn]


def _areas(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    normals = _normals(vertices, triangles)
    return np.linalg.norm(normals, axis=1) / 2


def _unit_normals(stored_normals: np.ndarray | None, triangle_normals: np.ndarray) -> np.ndarray:
    """The file's normal wherever it has one, and elsewhere the triangle's."""
    normals = triangle_normals
    if stored_normals is not None:
        lengths = np.linalg.norm(stored_normals, axis=1, keepdims=True)
        is_usable = np.isfinite(lengths) & (lengths > 0)
        normals = np.where(is_usable, stored_normals, triangle_normals)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    return (normals / lengths).astype(np.float32)


def _interpolate(attributes: Fields, corners: np.ndarray, barycentric: np.ndarray) -> Fields:
    """Blend measurements. Whole numbers may be classes, so they come from the nearest corner."""
    samples = np.arange(len(corners))
    nearest = corners[samples, barycentric.argmax(axis=1)]
    interpolated = {}
    for name, values in attributes.items():
        corner_values = values[corners]  # (S, 3, ...)
        if name in _MEASURED_ATTRIBUTES or _has_fractions(corner_values):
            blended = np.einsum("sc,sc...->s...", barycentric, corner_values)
            interpolated[name] = blended.astype(values.dtype)
        else:
            interpolated[name] = values[nearest]
    return interpolated


def _has_fractions(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return False
    return bool((values % 1 > 0).any())
