"""HDF5, through h5py."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from point2vec.errors import UserError, require
from point2vec.formats.arrays import check_array, choose_array, coordinates
from point2vec.formats.damage import damage_message, parsing
from point2vec.formats.geometry import Geometry

if TYPE_CHECKING:
    import h5py


def read(path: Path) -> Geometry:
    import h5py

    with parsing("HDF5"), h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)  # does not follow links to other files
        array = file[choose_array([n for n in names if isinstance(file[n], h5py.Dataset)])]
        require(not (array.external or array.is_virtual), "keeps its points in other files")
        check_array(array.shape, array.dtype)
        return Geometry(coordinates(array[()]))


@contextmanager
def open_hdf5(path: str | os.PathLike[str]) -> Iterator[h5py.File]:
    """Open a file to read. What h5py raises, also in the block, becomes a `UserError`."""
    import h5py

    require(Path(path).exists(), f"{path}: does not exist")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except Exception as error:
        if not _came_from_h5py(error):
            raise
        raise UserError(f"{path}: {damage_message('the expected HDF5', error)}") from error


def _came_from_h5py(error: Exception) -> bool:
    """h5py raises built-in types, so only the traceback tells its errors from the caller's."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("h5py.") for frame, _ in frames)
