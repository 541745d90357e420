"""NumPy's NPY, and NPZ, which is a ZIP archive of NPY files."""

import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from point2vec.formats.arrays import StoredArray, read_arrays
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry, Request


def read(path: Path, request: Request) -> Geometry:
    with parsing("NPY"):
        return read_arrays({"": _describe(lambda: path.open("rb"))}, path, request)


def read_archive(path: Path, request: Request) -> Geometry:
    with path.open("rb") as file, parsing("NPZ"), zipfile.ZipFile(file) as archive:
        arrays = {
            name.removesuffix(".npy"): _describe(partial(archive.open, name))
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        return read_arrays(arrays, path, request)


def _describe(open_file: Callable[[], IO[bytes]]) -> StoredArray:
    def load() -> np.ndarray:
        with open_file() as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with open_file() as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return StoredArray(shape, dtype, load)
