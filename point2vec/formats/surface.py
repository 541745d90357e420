"""Samples a mesh's surface."""

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import require
from point2vec.formats.attributes import standardize
from point2vec.formats.geometry import Fields, Geometry

MESH_SAMPLES = 8192  # as many as a ShapeNet55 cloud has
_BLOCK_TRIANGLES = 1 << 18


def sample_surface(mesh: Geometry, attributes: bool) -> Cloud:
    """Draw MESH_SAMPLES points uniformly by area, and the same ones every time."""
    vertices, triangles = mesh.vertices, mesh.triangles
    assert triangles is not None
    usable = np.flatnonzero(np.isfinite(vertices).all(axis=1)[triangles].all(axis=1))
    areas = np.empty(len(usable))
    for start in range(0, len(usable), _BLOCK_TRIANGLES):
        block = slice(start, start + _BLOCK_TRIANGLES)
        edges = _edges(vertices, triangles[usable[block]])
        areas[block] = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1) / 2
    require(np.isfinite(areas.sum()), "is damaged: its coordinates are too large for an area")
    require(areas.sum() > 0, "is degenerate: its faces have no area")

    generator = np.random.default_rng(0)
    chosen = usable[generator.choice(len(areas), MESH_SAMPLES, p=areas / areas.sum())]
    weights = generator.random((MESH_SAMPLES, 2, 1))
    # The two edges span a parallelogram: fold its far half back onto the triangle.
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    corners = triangles[chosen]  # (S, 3)
    edges = _edges(vertices, corners)
    points = vertices[corners[:, 0]] + (weights * edges).sum(axis=1)
    if not attributes:
        return Cloud(points, kind="mesh")

    shares = np.column_stack([1 - weights.sum(axis=1), weights[..., 0]])  # (S, 3)
    found = {name: values[chosen] for name, values in standardize(mesh.triangle_fields).items()}
    found |= _interpolate(standardize(mesh.fields), corners, shares)
    found["normal"] = _unit_normals(found.get("normal"), np.cross(edges[:, 0], edges[:, 1]))
    return Cloud(points, attributes=found, kind="mesh")


def _edges(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """From each triangle's first corner to the other two, (T, 2, 3)."""
    return vertices[triangles[:, 1:]] - vertices[triangles[:, :1]]


def _interpolate(attributes: Fields, corners: np.ndarray, shares: np.ndarray) -> Fields:
    """Blend measurements. Whole numbers may be classes, so they come from the nearest corner."""
    nearest = corners[np.arange(len(corners)), shares.argmax(axis=1)]
    blended = {}
    for name, values in attributes.items():
        around = values[corners]  # (S, 3, ...)
        is_measured = name in ("color", "normal", "intensity")
        if is_measured or (values.dtype.kind == "f" and (around % 1 > 0).any()):
            blended[name] = np.einsum("sc,sc...->s...", shares, around).astype(values.dtype)
        else:
            blended[name] = values[nearest]
    return blended


def _unit_normals(stored: np.ndarray | None, of_triangles: np.ndarray) -> np.ndarray:
    """The file's normals where it has any, and otherwise those of the surface itself."""
    normals = of_triangles
    if stored is not None:
        lengths = np.linalg.norm(stored, axis=1, keepdims=True)
        normals = np.where(np.isfinite(lengths) & (lengths > 0), stored, of_triangles)
    return (normals / np.linalg.norm(normals, axis=1, keepdims=True)).astype(np.float32)
