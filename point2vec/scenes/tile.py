"""A scan on disk, sorted so that any crop of it can be read without the rest."""

import json
import mmap
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self
from weakref import WeakSet

import numpy as np

from point2vec.channels import Attributes

DESCRIPTION = "tile.json"
NO_CODE = -(2**31)
# One file each. Points are sorted by cell, then by voxel, and within a voxel from the lowest up.
OF_POINTS: dict[str, Any] = {
    "points": np.dtype((np.float64, 3)),  # metres, z up
    "codes": np.dtype(np.int32),  # the file's classes
    "rows": np.dtype(np.int64),  # each point's place in the file
}
_ARRAYS: dict[str, Any] = OF_POINTS | {
    "voxel_starts": np.dtype(np.int64),  # each voxel's first point, and then the number of points
    "cell_starts": np.dtype(np.int64),  # each cell's first voxel, and then the number of voxels
    "cell_keys": np.dtype(np.int64),
    "cell_lows": np.dtype(np.float32),  # the height of each cell's lowest point
}


@dataclass(frozen=True)
class Tile:
    folder: Path
    name: str
    voxel_size: float
    point_count: int
    voxel_count: int
    code_counts: dict[int, int]
    channels: dict[str, tuple[str, list[float], list[float]]]  # file, and its centre and spread
    readers: WeakSet[Generator] = field(default_factory=WeakSet, compare=False, repr=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        values = json.loads((folder / DESCRIPTION).read_text())
        return cls(folder, **values | {"code_counts": dict(values["code_counts"])})

    def close(self) -> None:
        """Stop the `readers` that were left halfway, whose threads still have its files mapped."""
        for reader in list(self.readers):
            reader.close()

    def array(self, name: str) -> np.ndarray:
        return self._map(name, _ARRAYS[name])

    def _map(self, name: str, dtype: Any) -> np.ndarray:
        """Anew each time, so that no open files and read pages pile up. np.memmap is slower."""
        with open(f"{self.folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)

    def left_out(self) -> np.ndarray:
        """The file's rows that have no finite coordinates. `rows` counts without them."""
        path = self.folder / "left_out"
        return np.fromfile(path, np.int64) if path.exists() else np.empty(0, np.int64)

    def attributes(self, rows: np.ndarray | slice) -> Attributes:
        attributes = {}
        for name, (file, centre, spread) in self.channels.items():
            values = self._map(file, np.float32).reshape(self.point_count, -1)[rows]
            attributes[name] = ((values - centre) / spread).astype(np.float32)
        return attributes
