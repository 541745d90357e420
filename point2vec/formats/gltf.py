"""glTF and GLB. trimesh drops the fields of points, and is quadratic in the depth of a scene."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from point2vec.errors import require, warn
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry, Request, join
from point2vec.formats.gltf_data import Asset
from point2vec.formats.limits import POINT_BYTES, check_count, check_expansion
from point2vec.formats.polygons import check_corners, strip_triangles
from point2vec.formats.rotations import from_quaternion

_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_UNREAD_EXTENSIONS = ("draco", "meshopt", "gpu_instancing")

Primitive = dict[str, Any]
Placed = list[tuple[list[Primitive], np.ndarray]]  # a mesh's primitives, and its matrices (I, 4, 4)


def read(path: Path, request: Request) -> Geometry:
    with parsing("glTF 2"):
        asset = Asset(path)
        for extension in asset.description.get("extensionsUsed", []):
            require(
                not any(name in extension for name in _UNREAD_EXTENSIONS),
                f"uses {extension}. Export it without compression and GPU instancing.",
            )
        placed = _points_or_surfaces(asset)
        _check_size(asset, placed, request)
        return join(
            [
                _place(join([_read_primitive(asset, p, request) for p in primitives]), matrices)
                for primitives, matrices in placed
            ]
        )


def _placements(asset: Asset) -> dict[int, list[np.ndarray]]:
    """Where the scene puts each mesh. It may put one in many places."""
    nodes = asset.description.get("nodes", [])
    if asset.description.get("scenes"):
        roots = asset.item("scenes", asset.description.get("scene", 0)).get("nodes", [])
    else:
        children = {child for node in nodes for child in node.get("children", [])}
        roots = [index for index in range(len(nodes)) if index not in children]
    placements, seen = defaultdict(list), set()
    waiting = [(index, np.eye(4)) for index in reversed(roots)]
    while waiting:
        index, outer = waiting.pop()
        require(index not in seen, f"is damaged: its scene has node {index} more than once")
        seen.add(index)
        node = asset.item("nodes", index)
        matrix = outer @ _own_matrix(node)
        if "mesh" in node:
            placements[node["mesh"]].append(matrix)
        waiting += [(child, matrix) for child in reversed(node.get("children", []))]
    return placements


def _own_matrix(node: dict[str, Any]) -> np.ndarray:
    if "matrix" in node:
        return np.array(node["matrix"], np.float64).reshape(4, 4).T
    matrix = np.diag([*node.get("scale", (1, 1, 1)), 1.0])
    if "rotation" in node:
        x, y, z, w = node["rotation"]
        matrix[:3, :3] = from_quaternion(w, x, y, z) @ matrix[:3, :3]
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _points_or_surfaces(asset: Asset) -> Placed:
    """The kind that has more vertices: a reconstruction marks its cameras with small meshes."""
    points: Placed = []
    surfaces: Placed = []
    for mesh, matrices in _placements(asset).items():
        primitives = asset.item("meshes", mesh)["primitives"]
        for placed, modes in ((points, (_POINTS,)), (surfaces, (_TRIANGLES, _STRIP, _FAN))):
            if chosen := [p for p in primitives if p.get("mode", _TRIANGLES) in modes]:
                placed.append((chosen, np.array(matrices)))
    require(points or surfaces, "holds no faces and no points")
    loose, joined = _count_vertices(asset, points), _count_vertices(asset, surfaces)
    if loose and joined:
        warn(
            f"{asset.path}: has {loose:,} points, and meshes with {joined:,} vertices. Only the "
            f"{'points' if loose >= joined else 'meshes'} are read. Export the others on their own "
            "if you need them."
        )
    return points if loose >= joined and points else surfaces


def _count_vertices(asset: Asset, placed: Placed) -> int:
    return sum(
        len(matrices) * asset.count(primitive["attributes"]["POSITION"])
        for primitives, matrices in placed
        for primitive in primitives
    )


def _check_size(asset: Asset, placed: Placed, request: Request) -> None:
    check_count(_count_vertices(asset, placed))
    rows = faces = 0
    for primitives, matrices in placed:
        for primitive in primitives:
            vertices = asset.count(primitive["attributes"]["POSITION"])
            arrays = primitive["attributes"].values() if request.attributes else ()
            rows += len(matrices) * max(vertices, sum(map(asset.count, arrays)))
            corners = asset.count(primitive["indices"]) if "indices" in primitive else vertices
            mode = primitive.get("mode", _TRIANGLES)
            faces += len(matrices) * {_POINTS: 0, _TRIANGLES: corners // 3}.get(mode, corners)
    check_count(faces, "faces")
    check_expansion((rows + faces) * POINT_BYTES, asset.stored_bytes())


def _read_primitive(asset: Asset, primitive: Primitive, request: Request) -> Geometry:
    accessors = dict(primitive["attributes"])
    vertices = asset.array(accessors.pop("POSITION")).astype(np.float64)
    require(vertices.shape[1] == 3, "is damaged: its positions do not have three values")
    mode, triangles = primitive.get("mode", _TRIANGLES), None
    rows = np.arange(len(vertices))
    if "indices" in primitive:
        rows = check_corners(asset.array(primitive["indices"]).ravel(), len(vertices))
    if mode == _TRIANGLES:
        triangles = rows.reshape(-1, 3)
    elif mode == _STRIP:
        triangles = strip_triangles(rows, np.array([len(rows)]))
    elif mode == _FAN:
        triangles = np.column_stack([np.full_like(rows[2:], rows[0]), rows[1:-1], rows[2:]])

    kept = rows if mode == _POINTS and "indices" in primitive else slice(None)
    fields = {}
    for name, accessor in accessors.items() if request.attributes else ():
        values = asset.array(accessor)
        require(
            len(values) == len(vertices), f"is damaged: {name:.40} has not a row for each vertex"
        )
        if name == "COLOR_0":
            full = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
            name, values = "color", values[:, :3] / full
        fields[name.lstrip("_").lower()] = (values[:, 0] if values.shape[1] == 1 else values)[kept]
    return Geometry(vertices[kept], triangles, fields)


def _place(mesh: Geometry, matrices: np.ndarray) -> Geometry:
    """One copy of the mesh for each matrix."""
    linear = matrices[:, :3, :3].transpose(0, 2, 1)  # for row vectors
    vertices = mesh.vertices @ linear
    vertices += matrices[:, None, :3, 3]
    fields = {name: np.concatenate([v] * len(matrices)) for name, v in mesh.fields.items()}
    is_mirrored = np.linalg.det(linear) < 0
    if "normal" in fields:
        # The cofactors turn normals as the inverse's transpose does, and exist for any matrix.
        cofactors = np.cross(np.roll(linear, -1, axis=1), np.roll(linear, -2, axis=1))
        cofactors[is_mirrored] *= -1
        normals = (mesh.fields["normal"] @ cofactors).reshape(-1, 3)
        lengths = np.linalg.norm(normals, axis=1, keepdims=True)
        fields["normal"] = normals / np.where(lengths > 0, lengths, 1)
    triangles = None
    if mesh.triangles is not None:
        copies = mesh.triangles + len(mesh.vertices) * np.arange(len(matrices))[:, None, None]
        copies[is_mirrored] = copies[is_mirrored, :, ::-1]
        triangles = copies.reshape(-1, 3)
    return replace(mesh, vertices=vertices.reshape(-1, 3), triangles=triangles, fields=fields)
