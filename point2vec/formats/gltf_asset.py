"""The container of glTF and GLB: its description in JSON, its buffers, and the arrays in them."""

import base64
import json
import re
import sys
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote

import numpy as np

from point2vec.formats import base
from point2vec.formats.base import check_bytes_left, read_struct
from point2vec.utils.errors import UserError, require

_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}
_UNREADABLE_EXTENSION = re.compile(r"\w{0,20}(draco|meshopt|gpu_instancing)\w{0,20}")

# The schema of the parts of a description that we use. A key that ends in ? may be missing, a
# list of one entry stands for a list of any length, and a set lists the allowed values.
_VIEWED = {"bufferView": int, "byteOffset?": int}
_ROWS = {**_VIEWED, "componentType": {5121, 5123, 5125}}
_ARRAY = {"bufferView?": int, "byteOffset?": int, "componentType": {*_TYPES}, "type": {*_WIDTHS}}
_POSE = {"translation?": [float] * 3, "rotation?": [float] * 4, "scale?": [float] * 3}
_SCHEMA = {
    "scenes": [{"nodes?": [int]}],
    "nodes": [{"children?": [int], "mesh?": int, "matrix?": [float] * 16, **_POSE}],
    "meshes": [{"primitives": [{"attributes": {}, "indices?": int, "mode?": int}]}],
    "accessors": [
        {**_ARRAY, "count": int, "sparse?": {"count": int, "indices": _ROWS, "values": _VIEWED}}
    ],
    "bufferViews": [{"buffer": int, "byteLength": int, "byteOffset?": int, "byteStride?": int}],
    "buffers": [{"byteLength?": int, "uri?": str}],
}


class Asset:
    """A file's description, and its buffers, each of which is read on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, bytes] = {}
        with path.open("rb") as file:
            self.description = _read_description(file)
            file.read(8)  # the length and type of a GLB's binary chunk
            self._binary_chunk = file.read()
        _check_description(self.description)

    def item(self, kind: str, index: object) -> dict[str, Any]:
        items = self.description.get(kind, [])
        exists = isinstance(index, int) and 0 <= index < len(items)
        if not exists:
            raise UserError(f"is damaged: it refers to number {index!r:.40} of its {kind}")
        return items[index]

    def count(self, accessor: int) -> int:
        count = self.item("accessors", accessor)["count"]
        base.check_count(count, "points or indices")
        return count

    def array(self, index: int) -> np.ndarray:
        """An accessor's values, (count, width)."""
        accessor = self.item("accessors", index)
        component_type = accessor["componentType"]
        width = _WIDTHS[accessor["type"]]
        sparse = accessor.get("sparse")
        require("bufferView" in accessor or sparse, "is damaged: one of its arrays has no data")
        shape = (self.count(index), width)
        if "bufferView" in accessor:
            values = self._view(accessor, component_type, shape)
        else:
            values = np.zeros(shape, _TYPES[component_type])
        if sparse:
            values = values.copy()
            self._apply_sparse(values, sparse, component_type)
        if accessor.get("normalized") and values.dtype.kind != "f":
            full_scale = np.iinfo(values.dtype).max
            return np.maximum(values / full_scale, -1)
        return values

    def files(self) -> list[Path]:
        """The file itself, and the files beside it that hold its buffers."""
        linked = [self._beside(uri) for uri in _external_uris(self.description)]
        return [self.path, *linked]

    def _apply_sparse(
        self, values: np.ndarray, sparse: dict[str, Any], component_type: int
    ) -> None:
        """Overwrite the rows that a sparse accessor lists."""
        count = sparse["count"]
        indices = sparse["indices"]
        index_type = indices["componentType"]
        rows = self._view(indices, index_type, (count, 1)).ravel()
        require((rows < len(values)).all(), "is damaged: a sparse array has too few rows")
        shape = (count, values.shape[1])
        values[rows] = self._view(sparse["values"], component_type, shape)

    def _view(
        self, source: dict[str, Any], component_type: int, shape: tuple[int, int]
    ) -> np.ndarray:
        """The array that `source` points to within a buffer, without a copy."""
        view = self.item("bufferViews", source["bufferView"])
        dtype = np.dtype(_TYPES[component_type])
        count, width = shape
        row_bytes = width * dtype.itemsize
        stride = view.get("byteStride") or row_bytes
        require(stride >= row_bytes, "is damaged: its arrays overlap")

        buffer = memoryview(self._buffer(view["buffer"]))
        view_start = view.get("byteOffset", 0)
        view_end = view_start + view["byteLength"]
        data = buffer[view_start:view_end]

        offset = source.get("byteOffset", 0)
        end = offset
        if count:
            end += (count - 1) * stride + row_bytes
        require(end <= len(data), "is truncated or damaged: an array lacks its values")
        return np.ndarray(shape, dtype, data, offset, (stride, dtype.itemsize))

    def _buffer(self, index: int) -> bytes:
        if index in self._buffers:
            return self._buffers[index]
        buffer = self.item("buffers", index)
        uri = buffer.get("uri")
        if uri is None:  # only the first buffer can be a GLB's binary chunk
            return self._binary_chunk if index == 0 else b""
        data = self._read_uri(uri)
        stated_size = buffer.get("byteLength", 0)
        if len(data) < stated_size:
            raise UserError(f"has a truncated buffer, {uri:.60}")
        self._buffers[index] = data
        return data

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            _, _, encoded = uri.partition(",")
            with base.parsing("glTF 2"):
                return base64.b64decode(encoded)
        try:
            return self._beside(uri).read_bytes()
        except OSError as error:
            raise UserError(f"cannot be read ({error.strerror}: {uri:.80})") from error

    def _beside(self, uri: str) -> Path:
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
    is_binary = file.read(4) == b"glTF"
    file.seek(0)
    json_size = -1  # to the end of the file
    if is_binary:
        version, size, json_size = read_struct(file, "<4xIII4x")
        if version != 2:
            raise UserError(f"is GLB of version {version}. Export it as version 2.")
        check_bytes_left(file, max(size - file.tell(), json_size))
    with base.parsing("glTF 2"):
        return json.loads(file.read(json_size), object_hook=_without_nulls)


def _check_description(description: Any) -> None:
    require(_fits(description, {"asset?": {}}), "is not glTF: it has no description")
    metadata = description.get("asset", {})
    version = str(metadata.get("version", "2"))
    if not version.startswith("2"):
        raise UserError(f"is glTF {version:.9}. Export it as version 2.")
    extensions = str(description.get("extensionsUsed"))
    unreadable = _UNREADABLE_EXTENSION.search(extensions)
    if unreadable:
        raise UserError(f"uses {unreadable[0]}. Export it without compression and GPU instancing.")
    for key, schema in _SCHEMA.items():
        if key in description and not _fits(description[key], schema):
            raise UserError(f"is damaged: its {key} are not as glTF 2 prescribes")


def _external_uris(description: dict[str, Any]) -> list[str]:
    """The addresses of the buffers that are kept in other files."""
    uris = set()
    for buffer in description.get("buffers", []):
        uri = buffer.get("uri")
        if uri is not None and not uri.startswith("data:"):
            uris.add(uri)
    return sorted(uris)


def _is_local(uri: str) -> bool:
    """A file must not make us open a URL, or whatever else is on the disk."""
    relative = Path(unquote(uri))
    is_url = re.match(r"\s*[a-zA-Z][\w+.-]*:", uri)
    leaves_folder = relative.anchor or ".." in relative.parts
    return not (is_url or leaves_folder or "\0" in str(relative))


def _without_nulls(members: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value is not None}


def _fits(value: Any, schema: Any) -> bool:
    """Whether a part of the description matches its part of `_SCHEMA`."""
    match schema:
        case dict():
            return isinstance(value, dict) and _members_fit(value, schema)
        case list():
            if not isinstance(value, list):
                return False
            has_fixed_length = len(schema) > 1
            if has_fixed_length and len(value) != len(schema):
                return False
            return all(_fits(entry, schema[0]) for entry in value)
        case set():
            return isinstance(value, int | str) and value in schema
    if schema is float:
        is_number = isinstance(value, int | float)
        return is_number and abs(value) <= sys.float_info.max
    if schema is int:
        return type(value) is int and 0 <= value < 2**53
    return isinstance(value, str)


def _members_fit(members: dict[str, Any], schema: dict[str, Any]) -> bool:
    for key, member_schema in schema.items():
        name = key.removesuffix("?")
        is_optional = key.endswith("?")
        if name in members:
            if not _fits(members[name], member_schema):
                return False
        elif not is_optional:
            return False
    return True


def linked_files(path: Path) -> list[Path]:
    """The other files in which a glTF file keeps its data, even those that are missing."""
    # Reading the file itself reports what is wrong with it.
    with suppress(OSError, ValueError, TypeError, AttributeError, MemoryError):
        is_gltf = path.suffix.lower() in (".glb", ".gltf")
        if is_gltf and path.is_file():
            with path.open("rb") as file:
                description = _read_description(file)
            uris = _external_uris(description)
            local_uris = filter(_is_local, uris)
            return [path.parent / unquote(uri) for uri in local_uris]
    return []


@lru_cache(maxsize=64)  # so that a folder of many .bin files is listed once, until it changes
def buffers_in(folder: Path, modified: int) -> frozenset[str]:
    """The names of the files in which a folder's glTF files keep their data."""
    names = set()
    for path in folder.glob("*.[gG][lL]*"):
        for linked in linked_files(path):
            names.add(linked.name)
    return frozenset(names)
