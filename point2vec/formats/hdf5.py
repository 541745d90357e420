"""HDF5, through h5py."""

from __future__ import annotations

import math
import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from point2vec.errors import UserError, require
from point2vec.formats.arrays import StoredArray, read_arrays
from point2vec.formats.damage import damage_message, parsing
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_unpacked_size

if TYPE_CHECKING:
    import h5py

_BLOCK_BYTES = 1 << 24
_BLOCK_CHUNKS = 1000  # HDF5 needs kilobytes for each chunk of one read
_FEW_CHUNKS = 100_000


def read(path: Path, request: Request) -> Geometry:
    import h5py

    with parsing("HDF5"), h5py.File(path, "r") as file:
        names: list[str] = []
        file.visit(names.append)  # does not follow links to other files
        arrays = {
            name: StoredArray(
                item.shape or (), item.dtype, partial(_load, item, path), partial(_load, item, path)
            )
            for name in names
            if isinstance(item := file[name], h5py.Dataset)
        }
        return read_arrays(arrays, path, request)


def _load(
    array: h5py.Dataset, path: Path, columns: Sequence[int] = (), count: int | None = None
) -> np.ndarray:
    """An array, or only some `columns` of its first `count` rows."""
    require(not (array.external or array.is_virtual), "keeps its points in other files")
    step = max(1, _BLOCK_BYTES // max(1, array.nbytes // len(array)))
    if array.chunks:
        check_unpacked_size(math.prod(array.chunks) * array.dtype.itemsize, path)
        down, *others = (-(-n // size) for n, size in zip(array.shape, array.chunks, strict=True))
        require(
            down * math.prod(others) <= max(_FEW_CHUNKS, path.stat().st_size),
            "is incomplete: it has more chunks than bytes, so most were never written",
        )
        bands = min(step // array.chunks[0], _BLOCK_CHUNKS // math.prod(others))
        step = array.chunks[0] * max(1, bands)  # so that no chunk is unpacked twice
    count = len(array) if count is None else min(count, len(array))
    values = np.empty(
        (count, *array.shape[1:-1], len(columns)) if columns else array.shape, array.dtype
    )
    span = slice(min(columns), max(columns) + 1) if columns else slice(None)
    for start in range(0, count, step):
        rows = slice(start, min(count, start + step))
        if not columns:
            values[rows] = array[rows]
        elif list(columns) == list(range(span.start, span.stop)):
            array.read_direct(values, np.s_[rows, ..., span], rows)
        else:
            values[rows] = array[rows, ..., span][..., np.subtract(columns, span.start)]
    return values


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
        raise UserError(f"{path}: {damage_message('the expected HDF5')}") from error


def _came_from_h5py(error: Exception) -> bool:
    """h5py raises built-in types, so only the traceback tells its errors from the caller's."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__", "").startswith("h5py.") for frame, _ in frames)
