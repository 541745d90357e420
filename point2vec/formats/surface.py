"""Samples a mesh's surface."""

import numpy as np

from point2vec.errors import require

MESH_SAMPLES = 8192  # as many as a ShapeNet55 cloud has


def sample_surface(vertices: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Draw (MESH_SAMPLES, 3) points uniformly by area, and the same ones every time."""
    triangles = triangles[np.isfinite(vertices).all(axis=1)[triangles].all(axis=1)]
    origins = vertices[triangles[:, 0]]  # (T, 3)
    edges = vertices[triangles[:, 1:]] - origins[:, None]  # (T, 2, 3)
    areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1) / 2
    require(np.isfinite(areas.sum()), "is damaged: its coordinates are too large for an area")
    require(areas.sum() > 0, "is degenerate: its faces have no area")

    generator = np.random.default_rng(0)
    chosen = generator.choice(len(areas), MESH_SAMPLES, p=areas / areas.sum())
    weights = generator.random((MESH_SAMPLES, 2, 1))
    # The two edges span a parallelogram: fold its far half back onto the triangle.
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    return origins[chosen] + (weights * edges[chosen]).sum(axis=1)
