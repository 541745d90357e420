"""The points or surfaces of a glTF or GLB scene.

trimesh drops the fields of points, and is quadratic in the depth of a scene.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from point2vec.formats import base
from point2vec.formats.base import Fields, Geometry, ReadOptions
from point2vec.formats.gltf_asset import Asset
from point2vec.formats.surfaces import check_corners, strip_triangles
from point2vec.utils.errors import UserError, require, warn

# The modes of a primitive. The others are lines, which are not read.
_POINTS = 0
_TRIANGLES = 4
_STRIP = 5
_FAN = 6
_SURFACE_MODES = (_TRIANGLES, _STRIP, _FAN)
_LARGEST_MARKER = 0.25  # as a fraction of the size of the cloud

Primitive = dict[str, Any]


class _PlacedMesh(NamedTuple):
    primitives: list[Primitive]
    matrices: np.ndarray  # (I, 4, 4), one for each instance in the scene


def read(path: Path, options: ReadOptions) -> Geometry:
    asset = Asset(path)
    placed_points, placed_surfaces = _points_and_surfaces(asset)
    _check_size(asset, placed_points + placed_surfaces, options)
    clouds = [_read_instances(asset, mesh, options) for mesh in placed_points]
    surfaces = [_read_instances(asset, mesh, options) for mesh in placed_surfaces]
    geometry = base.join(clouds or surfaces)
    if clouds and surfaces:
        require(
            _are_markers(asset, placed_surfaces, surfaces, geometry.vertices),
            "has both points and meshes. Export the ones that you want on their own.",
        )
        warn(f"{path}: all points are read. Its small meshes are taken for markers, and left out.")
    return geometry


def _are_markers(
    asset: Asset, placed: list[_PlacedMesh], surfaces: list[Geometry], points: np.ndarray
) -> bool:
    """Whether the surfaces are as small as those with which a reconstruction marks its cameras."""
    if _count_vertices(asset, placed) > len(points):
        return False
    sizes = []
    for mesh, surface in zip(placed, surfaces, strict=True):
        for instance in np.split(surface.vertices, len(mesh.matrices)):
            sizes.append(_diagonal(instance))
    return max(sizes) < _LARGEST_MARKER * _diagonal(points)


def _diagonal(points: np.ndarray) -> float:
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    extent = high - low
    return float(np.linalg.norm(extent))


def _placements(asset: Asset) -> dict[int, list[np.ndarray]]:
    """The matrices with which the scene places each mesh. It may put one in many places."""
    placements = defaultdict(list)
    visited = set()
    roots = _root_nodes(asset)
    identity = np.eye(4)
    stack = [(index, identity) for index in reversed(roots)]
    while stack:
        index, parent_matrix = stack.pop()
        if index in visited:
            raise UserError(f"is damaged: its scene has node {index} more than once")
        visited.add(index)
        node = asset.item("nodes", index)
        matrix = parent_matrix @ _local_matrix(node)
        if "mesh" in node:
            placements[node["mesh"]].append(matrix)
        for child in reversed(node.get("children", [])):
            stack.append((child, matrix))
    return placements


def _root_nodes(asset: Asset) -> list[int]:
    """The nodes of the default scene, or without a scene all nodes that have no parent."""
    description = asset.description
    if description.get("scenes"):
        scene = asset.item("scenes", description.get("scene", 0))
        return scene.get("nodes", [])
    nodes = description.get("nodes", [])
    children = set()
    for node in nodes:
        children.update(node.get("children", []))
    return [index for index in range(len(nodes)) if index not in children]


def _local_matrix(node: dict[str, Any]) -> np.ndarray:
    if "matrix" in node:
        by_column = np.array(node["matrix"], np.float64)
        return by_column.reshape(4, 4).T
    scale = node.get("scale", (1, 1, 1))
    diagonal = np.array([*scale, 1], np.float64)
    matrix = np.diag(diagonal)
    if "rotation" in node:
        rotation = base.rotation_matrix(node["rotation"])
        scaling = matrix[:3, :3]
        matrix[:3, :3] = rotation @ scaling
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _points_and_surfaces(asset: Asset) -> tuple[list[_PlacedMesh], list[_PlacedMesh]]:
    points = []
    surfaces = []
    for index, matrices in _placements(asset).items():
        point_primitives = []
        surface_primitives = []
        for primitive in asset.item("meshes", index)["primitives"]:
            mode = _mode(primitive)
            if mode == _POINTS:
                point_primitives.append(primitive)
            elif mode in _SURFACE_MODES:
                surface_primitives.append(primitive)
        if _has_vertices(asset, point_primitives):
            points.append(_PlacedMesh(point_primitives, np.array(matrices)))
        if _has_vertices(asset, surface_primitives):
            surfaces.append(_PlacedMesh(surface_primitives, np.array(matrices)))
    require(points or surfaces, "holds no faces and no points")
    return points, surfaces


def _mode(primitive: Primitive) -> int:
    return primitive.get("mode", _TRIANGLES)


def _has_vertices(asset: Asset, primitives: list[Primitive]) -> bool:
    return any(_count_positions(asset, primitive) for primitive in primitives)


def _count_positions(asset: Asset, primitive: Primitive) -> int:
    accessor = primitive["attributes"].get("POSITION")
    return asset.count(accessor)


def _count_vertices(asset: Asset, placed: list[_PlacedMesh]) -> int:
    count = 0
    for primitives, matrices in placed:
        for primitive in primitives:
            count += len(matrices) * _count_positions(asset, primitive)
    return count


def _count_faces(asset: Asset, primitive: Primitive) -> int:
    """An upper bound for strips and fans."""
    if "indices" in primitive:
        corners = asset.count(primitive["indices"])
    else:
        corners = _count_positions(asset, primitive)
    mode = _mode(primitive)
    if mode == _POINTS:
        return 0
    if mode == _TRIANGLES:
        return corners // 3
    return corners


def _check_size(asset: Asset, placed: list[_PlacedMesh], options: ReadOptions) -> None:
    """A small file can place a large mesh many times, so count before anything is read."""
    base.check_count(_count_vertices(asset, placed))
    total_rows = 0
    total_faces = 0
    for primitives, matrices in placed:
        for primitive in primitives:
            if options.attributes:
                accessors = primitive["attributes"].values()
                rows = sum(asset.count(accessor) for accessor in accessors)
            else:
                rows = _count_positions(asset, primitive)
            total_rows += len(matrices) * rows
            total_faces += len(matrices) * _count_faces(asset, primitive)
    base.check_count(total_faces, "faces")
    size = (total_rows + total_faces) * base.POINT_BYTES
    base.check_unpacked_size(size, *asset.files())


def _read_instances(asset: Asset, placed: _PlacedMesh, options: ReadOptions) -> Geometry:
    mesh = base.join([_read_primitive(asset, part, options) for part in placed.primitives])
    return _place(mesh, placed.matrices)


def _read_primitive(asset: Asset, primitive: Primitive, options: ReadOptions) -> Geometry:
    accessors = dict(primitive["attributes"])
    position_accessor = accessors.pop("POSITION")
    vertices = asset.array(position_accessor).astype(np.float64)
    require(vertices.shape[1] == 3, "is damaged: its positions do not have three values")
    vertex_count = len(vertices)
    if "indices" in primitive:
        stored_indices = asset.array(primitive["indices"])
        indices = check_corners(stored_indices.ravel(), vertex_count)
    else:
        indices = np.arange(vertex_count)
    mode = _mode(primitive)
    triangles = _triangles(indices, mode)

    fields = {}
    if options.attributes:
        fields = _read_fields(asset, accessors, vertex_count)
    if mode == _POINTS and "indices" in primitive:
        vertices = vertices[indices]
        fields = {name: values[indices] for name, values in fields.items()}
    return Geometry(vertices, triangles, fields)


def _triangles(indices: np.ndarray, mode: int) -> np.ndarray | None:
    if mode == _TRIANGLES:
        require(len(indices) % 3 == 0, "is damaged: its last triangle lacks corners")
        return indices.reshape(-1, 3)
    if mode == _STRIP:
        sizes = np.array([len(indices)])
        return strip_triangles(indices, sizes)
    if mode == _FAN:
        third = indices[2:]
        second = indices[1:-1]
        first = indices[:1].repeat(len(third))
        return np.column_stack([first, second, third])
    return None


def _read_fields(asset: Asset, accessors: dict[str, int], vertex_count: int) -> Fields:
    fields = {}
    for name, accessor in accessors.items():
        values = asset.array(accessor)
        if len(values) != vertex_count:
            raise UserError(f"is damaged: {name:.40} has not a row for each vertex")
        if name == "COLOR_0":
            full_scale = 1
            if values.dtype.kind != "f":
                full_scale = np.iinfo(values.dtype).max
            values = values[:, :3] / full_scale
            name = "color"
        if values.shape[1] == 1:
            values = values[:, 0]
        name = name.lstrip("_").lower()  # an application's own attributes begin with _
        fields[name] = values
    if "normal" in fields:
        row_shape = fields["normal"].shape[1:]
        require(row_shape == (3,), "is damaged: its normals do not have three values")
    return fields


def _place(mesh: Geometry, matrices: np.ndarray) -> Geometry:
    """One copy of the mesh for each matrix."""
    copies = len(matrices)
    linear = matrices[:, :3, :3].transpose(0, 2, 1)  # for row vectors
    translations = matrices[:, None, :3, 3]
    vertices = mesh.vertices @ linear  # (I, V, 3)
    vertices += translations
    is_mirrored = np.linalg.det(linear) < 0

    fields = {}
    for name, values in mesh.fields.items():
        if name == "normal":
            fields[name] = _transform_normals(values, linear, is_mirrored)
        else:
            fields[name] = np.concatenate([values] * copies)

    triangles = None
    if mesh.triangles is not None:
        first_vertices = len(mesh.vertices) * np.arange(copies)
        triangles = mesh.triangles + first_vertices[:, None, None]  # (I, T, 3)
        triangles[is_mirrored] = triangles[is_mirrored, :, ::-1]
        triangles = triangles.reshape(-1, 3)
    return replace(mesh, vertices=vertices.reshape(-1, 3), triangles=triangles, fields=fields)


def _transform_normals(
    normals: np.ndarray, linear: np.ndarray, is_mirrored: np.ndarray
) -> np.ndarray:
    """Unit normals (I * V, 3) for the copies under the matrices `linear` (I, 3, 3)."""
    # The cofactors turn normals as the inverse's transpose does, and exist for any matrix.
    next_rows = np.roll(linear, -1, axis=1)
    rows_after_next = np.roll(linear, -2, axis=1)
    cofactors = np.cross(next_rows, rows_after_next)
    cofactors[is_mirrored] *= -1
    normals = (normals @ cofactors).reshape(-1, 3)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True)
    return normals / np.where(lengths > 0, lengths, 1)
