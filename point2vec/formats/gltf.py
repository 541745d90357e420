"""glTF and GLB. trimesh drops the fields of points, and is quadratic in the depth of a scene."""

import base64
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from point2vec.formats import base
from point2vec.formats.base import Geometry, ReadOptions, check_bytes_left, read_struct
from point2vec.formats.meshes import check_corners, strip_triangles
from point2vec.utils.errors import UserError, require, warn

_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}
_POINTS, _TRIANGLES, _STRIP, _FAN = 0, 4, 5, 6
_LARGEST_MARKER = 0.25  # of the size of the cloud
# What we use of a description. A key with ? may be missing, and a list of one has any length.
_VIEWED = {"bufferView": int, "byteOffset?": int}
_ROWS = {**_VIEWED, "componentType": {5121, 5123, 5125}}
_ARRAY = {"bufferView?": int, "byteOffset?": int, "componentType": {*_TYPES}, "type": {*_WIDTHS}}
_POSE = {"translation?": [float] * 3, "rotation?": [float] * 4, "scale?": [float] * 3}
_FORMS = {
    "scenes": [{"nodes?": [int]}],
    "nodes": [{"children?": [int], "mesh?": int, "matrix?": [float] * 16, **_POSE}],
    "meshes": [{"primitives": [{"attributes": {}, "indices?": int, "mode?": int}]}],
    "accessors": [
        {**_ARRAY, "count": int, "sparse?": {"count": int, "indices": _ROWS, "values": _VIEWED}}
    ],
    "bufferViews": [{"buffer": int, "byteLength": int, "byteOffset?": int, "byteStride?": int}],
    "buffers": [{"byteLength?": int, "uri?": str}],
}

Primitive = dict[str, Any]
Placed = list[tuple[list[Primitive], np.ndarray]]  # a mesh's primitives, and its matrices (I, 4, 4)


class Asset:
    """A file's description, and its buffers, each of which is read on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, bytes] = {}
        with path.open("rb") as file:
            self.description = _read_description(file)
            file.read(8)  # the length and type of a GLB's binary chunk
            self._binary_chunk = file.read()
        require(_fits(self.description, {"asset?": {}}), "is not glTF: it has no description")
        version = str(self.description.get("asset", {}).get("version", "2"))
        require(version.startswith("2"), f"is glTF {version:.9}. Export it as version 2.")
        extensions = str(self.description.get("extensionsUsed"))
        if unread := re.search(r"\w{0,20}(draco|meshopt|gpu_instancing)\w{0,20}", extensions):
            raise UserError(f"uses {unread[0]}. Export it without compression and GPU instancing.")
        for key, form in _FORMS.items():
            is_sound = key not in self.description or _fits(self.description[key], form)
            require(is_sound, f"is damaged: its {key} are not as glTF 2 prescribes")

    def item(self, kind: str, index: object) -> dict[str, Any]:
        items = self.description.get(kind, [])
        exists = isinstance(index, int) and 0 <= index < len(items)
        require(exists, f"is damaged: it refers to number {index!r:.40} of its {kind}")
        return items[index]

    def count(self, accessor: int) -> int:
        count = self.item("accessors", accessor)["count"]
        base.check_count(count, "points or indices")
        return count

    def array(self, index: int) -> np.ndarray:
        """An accessor's values, (count, width)."""
        accessor = self.item("accessors", index)
        kind, width = accessor["componentType"], _WIDTHS[accessor["type"]]
        sparse = accessor.get("sparse")
        if "bufferView" in accessor:
            values = self._view(accessor, kind, (self.count(index), width))
        else:
            require(sparse, "is damaged: one of its arrays has no data")
            values = np.zeros((self.count(index), width), _TYPES[kind])
        if sparse:
            rows, count = sparse["indices"], sparse["count"]
            values = values.copy()
            changed = self._view(rows, rows["componentType"], (count, 1))[:, 0]
            require((changed < len(values)).all(), "is damaged: a sparse array has too few rows")
            values[changed] = self._view(sparse["values"], kind, (count, width))
        if accessor.get("normalized") and values.dtype.kind != "f":
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values

    def _view(self, source: dict[str, Any], kind: int, shape: tuple[int, int]) -> np.ndarray:
        view, dtype = self.item("bufferViews", source["bufferView"]), np.dtype(_TYPES[kind])
        start, row_bytes = view.get("byteOffset", 0), shape[1] * dtype.itemsize
        stride = view.get("byteStride") or row_bytes
        require(stride >= row_bytes, "is damaged: its arrays overlap")
        data = memoryview(self._buffer(view["buffer"]))[start : start + view["byteLength"]]
        offset = source.get("byteOffset", 0)
        end = offset + (shape[0] - 1) * stride + row_bytes if shape[0] else offset
        require(end <= len(data), "is truncated or damaged: an array lacks its values")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))

    def _buffer(self, index: int) -> bytes:
        if index not in self._buffers:
            buffer = self.item("buffers", index)
            if (uri := buffer.get("uri")) is None:
                return b"" if index else self._binary_chunk
            if uri.startswith("data:"):
                with base.parsing("glTF 2"):
                    data = base64.b64decode(uri.partition(",")[2])
            else:
                try:
                    data = self.beside(uri).read_bytes()
                except OSError as error:
                    raise UserError(f"cannot be read ({error.strerror}: {uri:.80})") from error
            require(len(data) >= buffer.get("byteLength", 0), f"has a truncated buffer, {uri:.60}")
            self._buffers[index] = data
        return self._buffers[index]

    def beside(self, uri: str) -> Path:
        if not _is_local(uri):
            raise UserError(f"keeps data outside its folder, at {uri:.80}. Export it as one GLB.")
        path = self.path.parent / unquote(uri)
        require(
            path.is_file(),
            f"cannot be read: it keeps data in another file, {uri:.80}, which is missing. "
            "Copy that file too.",
        )
        return path


def _read_description(file: BinaryIO) -> Any:
    is_binary, json_size = file.read(4) == b"glTF", -1
    file.seek(0)
    if is_binary:
        version, size, json_size = read_struct(file, "<4xIII4x")
        require(version == 2, f"is GLB of version {version}. Export it as version 2.")
        check_bytes_left(file, max(size - file.tell(), json_size))
    with base.parsing("glTF 2"):
        return json.loads(file.read(json_size), object_hook=_without_nulls)


def _uris(description: dict[str, Any]) -> list[str]:
    """Those of the buffers that are kept in other files."""
    uris = {buffer.get("uri", "data:") for buffer in description.get("buffers", [])}
    return sorted(uri for uri in uris if not uri.startswith("data:"))


def _is_local(uri: str) -> bool:
    """A file must not make us open a URL, or whatever else is on the disk."""
    relative = Path(unquote(uri))
    is_url = re.match(r"\s*[a-zA-Z][\w+.-]*:", uri)
    return not (is_url or relative.anchor or ".." in relative.parts or "\0" in str(relative))


def _without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def _fits(value: Any, form: Any) -> bool:
    """Whether a part of the description has one of the `_FORMS`."""
    match form:
        case dict():
            return isinstance(value, dict) and all(
                _fits(value[name], part) if (name := key.rstrip("?")) in value else key != name
                for key, part in form.items()
            )
        case list():
            is_list = isinstance(value, list) and len(form) in (1, len(value))
            return is_list and all(_fits(entry, form[0]) for entry in value)
        case set():
            return isinstance(value, int | str) and value in form
    if form is float:
        return isinstance(value, int | float) and abs(value) <= sys.float_info.max
    return type(value) is form and (form is str or 0 <= value < 2**53)


def read(path: Path, options: ReadOptions) -> Geometry:
    asset = Asset(path)
    points, surfaces = _points_and_surfaces(asset)
    _check_size(asset, points + surfaces, options)
    loose, meshes = (
        [
            _place(base.join([_read_primitive(asset, p, options) for p in primitives]), matrices)
            for primitives, matrices in placed
        ]
        for placed in (points, surfaces)
    )
    geometry = base.join(loose or meshes)
    if loose and meshes:  # a reconstruction marks its cameras with small meshes
        copies = (
            np.split(m.vertices, len(at)) for m, (_, at) in zip(meshes, surfaces, strict=True)
        )
        require(
            _count_vertices(asset, surfaces) <= len(geometry.vertices)
            and max(map(_size, chain(*copies))) < _LARGEST_MARKER * _size(geometry.vertices),
            "has both points and meshes. Export the ones that you want on their own.",
        )
        warn(f"{path}: all points are read. Its small meshes are taken for markers, and left out.")
    return geometry


def _size(points: np.ndarray) -> float:
    return float(np.linalg.norm(np.nanmax(points, axis=0) - np.nanmin(points, axis=0)))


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
    matrix = np.diag(np.array([*node.get("scale", (1, 1, 1)), 1], np.float64))
    if "rotation" in node:
        matrix[:3, :3] = base.rotation_matrix(node["rotation"]) @ matrix[:3, :3]
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _points_and_surfaces(asset: Asset) -> tuple[Placed, Placed]:
    points: Placed = []
    surfaces: Placed = []
    for mesh, matrices in _placements(asset).items():
        primitives = asset.item("meshes", mesh)["primitives"]
        for placed, modes in ((points, (_POINTS,)), (surfaces, (_TRIANGLES, _STRIP, _FAN))):
            chosen = [p for p in primitives if p.get("mode", _TRIANGLES) in modes]
            if any(asset.count(p["attributes"].get("POSITION")) for p in chosen):
                placed.append((chosen, np.array(matrices)))
    require(points or surfaces, "holds no faces and no points")
    return points, surfaces


def _count_vertices(asset: Asset, placed: Placed) -> int:
    return sum(
        len(matrices) * asset.count(primitive["attributes"].get("POSITION"))
        for primitives, matrices in placed
        for primitive in primitives
    )


def _check_size(asset: Asset, placed: Placed, options: ReadOptions) -> None:
    base.check_count(_count_vertices(asset, placed))
    rows = faces = 0
    for primitives, matrices in placed:
        for primitive in primitives:
            vertices = asset.count(primitive["attributes"].get("POSITION"))
            arrays = primitive["attributes"].values() if options.attributes else ()
            rows += len(matrices) * max(vertices, sum(map(asset.count, arrays)))
            corners = asset.count(primitive["indices"]) if "indices" in primitive else vertices
            mode = primitive.get("mode", _TRIANGLES)
            faces += len(matrices) * {_POINTS: 0, _TRIANGLES: corners // 3}.get(mode, corners)
    base.check_count(faces, "faces")
    linked = map(asset.beside, _uris(asset.description))
    base.check_unpacked_size((rows + faces) * base.POINT_BYTES, asset.path, *linked)


def _read_primitive(asset: Asset, primitive: Primitive, options: ReadOptions) -> Geometry:
    accessors = dict(primitive["attributes"])
    vertices = asset.array(accessors.pop("POSITION")).astype(np.float64)
    require(vertices.shape[1] == 3, "is damaged: its positions do not have three values")
    mode, triangles = primitive.get("mode", _TRIANGLES), None
    rows = np.arange(len(vertices))
    if "indices" in primitive:
        rows = check_corners(asset.array(primitive["indices"]).ravel(), len(vertices))
    if mode == _TRIANGLES:
        require(len(rows) % 3 == 0, "is damaged: its last triangle lacks corners")
        triangles = rows.reshape(-1, 3)
    elif mode == _STRIP:
        triangles = strip_triangles(rows, np.array([len(rows)]))
    elif mode == _FAN:
        triangles = np.column_stack([rows[:1].repeat(len(rows[2:])), rows[1:-1], rows[2:]])

    kept = rows if mode == _POINTS and "indices" in primitive else slice(None)
    fields = {}
    for name, accessor in accessors.items() if options.attributes else ():
        values = asset.array(accessor)
        if len(values) != len(vertices):
            raise UserError(f"is damaged: {name:.40} has not a row for each vertex")
        if name == "COLOR_0":
            full = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
            name, values = "color", values[:, :3] / full
        fields[name.lstrip("_").lower()] = (values[:, 0] if values.shape[1] == 1 else values)[kept]
    has_normals = "normal" not in fields or fields["normal"].shape[1:] == (3,)
    require(has_normals, "is damaged: its normals do not have three values")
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


def linked_files(path: Path) -> list[Path]:
    """The other files in which a glTF file keeps its data, even those that are missing."""
    # Reading the file itself reports what is wrong with it.
    with suppress(OSError, ValueError, TypeError, AttributeError, MemoryError):
        if path.suffix.lower() in (".glb", ".gltf") and path.is_file():
            with path.open("rb") as file:
                uris = _uris(_read_description(file))
            return [path.parent / unquote(uri) for uri in uris if _is_local(uri)]
    return []


@lru_cache(maxsize=64)  # so that a folder of many .bin files is listed once, until it changes
def buffers_in(folder: Path, modified: int) -> frozenset[str]:
    """The names of the files in which a folder's glTF files keep their data."""
    return frozenset(one.name for path in folder.glob("*.[gG][lL]*") for one in linked_files(path))
