"""Opens the description and the arrays of a glTF or GLB file."""

import base64
import json
import struct
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np

from point2vec.errors import require
from point2vec.formats.limits import check_count
from point2vec.formats.records import check_bytes_left

_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT2": 4, "MAT3": 9, "MAT4": 16}


class Asset:
    """A file's description, and its buffers, each of which is read on first use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._buffers: dict[int, bytes] = {}
        with path.open("rb") as file:
            if file.peek(4)[:4] != b"glTF":
                self.description = json.loads(file.read())
            else:
                version, size, json_size = struct.unpack("<4xIII4x", file.read(20))
                require(version == 2, f"is GLB of version {version}. Export it as version 2.")
                check_bytes_left(file, max(size - file.tell(), json_size))
                self.description = json.loads(file.read(json_size))
                file.read(8)  # the length and type of the binary chunk
                if "uri" not in (self.description.get("buffers") or [{}])[0]:
                    self._buffers[0] = file.read()
        version = str(self.description.get("asset", {}).get("version", "2"))
        require(version.startswith("2"), f"is glTF {version:.9}. Export it as version 2.")

    def item(self, kind: str, index: int) -> dict[str, Any]:
        require(index >= 0, f"is damaged: it refers to number {index} of its {kind}")
        return self.description[kind][index]

    def stored_bytes(self) -> int:
        """The size of the file and of the buffers beside it."""
        uris = {buffer.get("uri", "data:") for buffer in self.description.get("buffers", [])}
        files = {self._beside(uri) for uri in uris if not uri.startswith("data:")}
        return sum(path.stat().st_size for path in (self.path, *files))

    def count(self, accessor: int) -> int:
        count = self.item("accessors", accessor)["count"]
        check_count(count, "points or indices")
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
            values[changed] = self._view(sparse["values"], kind, (count, width))
        if accessor.get("normalized") and values.dtype.kind != "f":
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values

    def _view(self, source: dict[str, Any], kind: int, shape: tuple[int, int]) -> np.ndarray:
        view, dtype = self.item("bufferViews", source["bufferView"]), np.dtype(_TYPES[kind])
        start, row_bytes = view.get("byteOffset", 0), shape[1] * dtype.itemsize
        stride = view.get("byteStride") or row_bytes
        require(start >= 0 and stride >= row_bytes, "is damaged: its arrays overlap")
        data = memoryview(self._buffer(view["buffer"]))[start : start + view["byteLength"]]
        # NumPy refuses a view that reaches beyond the data.
        return np.ndarray(shape, dtype, data, source.get("byteOffset", 0), (stride, dtype.itemsize))

    def _buffer(self, index: int) -> bytes:
        if index not in self._buffers:
            buffer = self.item("buffers", index)
            if buffer["uri"].startswith("data:"):
                data = base64.b64decode(buffer["uri"].partition(",")[2])
            else:
                data = self._beside(buffer["uri"]).read_bytes()
            require(
                len(data) >= buffer["byteLength"], f"has a truncated buffer, {buffer['uri']:.60}"
            )
            self._buffers[index] = data
        return self._buffers[index]

    def _beside(self, uri: str) -> Path:
        """A file must not make us open a URL, or whatever else is on the disk."""
        relative = Path(unquote(uri))
        require(
            not (urlsplit(uri).scheme or relative.anchor or ".." in relative.parts),
            f"keeps data outside its folder, at {uri:.80}. Export it as one GLB.",
        )
        path = self.path.parent / relative
        require(path.is_file(), f"keeps data in another file, {uri:.80}, which is missing")
        return path
