"""NumPy's NPY, and NPZ, which is a ZIP archive of NPY files."""

import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from point2vec.formats.arrays import check_array, choose_array, coordinates
from point2vec.formats.damage import parsing
from point2vec.formats.geometry import Geometry


def read(path: Path) -> Geometry:
    with path.open("rb") as file, parsing("NPY"):
        return _read_array(file)


def read_archive(path: Path) -> Geometry:
    with path.open("rb") as file, parsing("NPZ"), zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        with archive.open(f"{choose_array(names)}.npy") as member:
            return _read_array(member)


def _read_array(file: IO[bytes]) -> Geometry:
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    check_array(shape, dtype)
    file.seek(0)
    return Geometry(coordinates(np.lib.format.read_array(file, allow_pickle=False)))
