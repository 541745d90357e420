"""GLB, through trimesh."""

import json
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from point2vec.errors import require
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count
from point2vec.formats.polygons import check_corners
from point2vec.formats.records import check_bytes_left

_TRIANGLE_FAN = 6
_GEOMETRY_EXTENSIONS = ("draco", "meshopt", "quantization", "gpu_instancing")


def read(path: Path) -> Geometry:
    import trimesh
    from trimesh.exchange.gltf import load_glb

    with path.open("rb") as file, parsing("GLB"):
        _check_supported(_read_description(file))
        file.seek(0)
        # Without a resolver, trimesh has no way to open another file or a URL.
        loaded = load_glb(file, resolver=None, skip_materials=True)
        graph = trimesh.scene.transforms.SceneGraph(loaded["base_frame"], repair_rigid=None)
        for edge in loaded["graph"]:
            graph.update(**edge)

        # Nodes place the parts, and may place one part many times.
        nodes = [graph[node] for node in sorted(graph.nodes_geometry)]
        placed = [(matrix, loaded["geometry"][name]) for matrix, name in nodes]
        meshes = [(matrix, part) for matrix, part in placed if "faces" in part]
        placed = meshes or [(matrix, part) for matrix, part in placed if "entities" not in part]
        require(placed, "holds no faces and no points")
        check_count(sum(len(part["vertices"]) for _, part in placed))
        check_count(sum(len(part["faces"]) for _, part in meshes), "faces")

        vertices, triangles, start = [], [], 0
        for matrix, part in placed:
            vertices.append(part["vertices"] @ matrix[:3, :3].T + matrix[:3, 3])
            if meshes:
                check_corners(part["faces"], len(part["vertices"]))
                triangles.append(part["faces"].astype(np.int64) + start)
            start += len(part["vertices"])
        return Geometry(np.concatenate(vertices), np.concatenate(triangles) if meshes else None)


def _read_description(file: BinaryIO) -> dict[str, Any]:
    magic, version, size, json_size = struct.unpack("<4sIII4x", file.read(20))
    require(magic == b"glTF" and version == 2, "is not a GLB file of version 2")
    check_bytes_left(file, max(size - file.tell(), json_size))
    return json.loads(file.read(json_size))


def _check_supported(description: dict[str, Any]) -> None:
    """Refuse what trimesh would skip, or fill with zeros."""
    for buffer in description.get("buffers", []):
        require(
            buffer.get("uri", "data:").startswith("data:"),
            "keeps data in another file. Export it as one self-contained GLB.",
        )
    for extension in description.get("extensionsUsed", []):
        require(
            not any(name in extension for name in _GEOMETRY_EXTENSIONS),
            f"uses {extension}. Export it without compression and GPU instancing.",
        )
    accessors = description.get("accessors", [])
    for accessor in accessors:
        check_count(accessor["count"], "points or indices")
    for mesh in description.get("meshes", []):
        for primitive in mesh["primitives"]:
            positions = accessors[primitive["attributes"]["POSITION"]]
            require(
                primitive.get("mode") != _TRIANGLE_FAN
                and "bufferView" in positions
                and "sparse" not in positions,
                "has triangle fans or sparse positions. Export it as plain triangles.",
            )
