"""Finds the coordinates in files that hold plain arrays."""

import math
from collections.abc import Collection

import numpy as np

from point2vec.errors import require
from point2vec.formats.limits import check_count

AXES = ("x", "y", "z")
ARRAY_NAMES = ("points", "xyz", "pos", "coord", "coords", "data")


def choose_array(names: Collection[str]) -> str:
    """The only array of a container, or else the only one that is named like a cloud."""
    require(names, "holds no arrays")
    chosen = [n for n in names if len(names) == 1 or n.split("/")[-1].lower() in ARRAY_NAMES]
    require(
        len(chosen) == 1,
        f"holds several arrays ({', '.join(names):.200}). "
        f"Exactly one must be called {' or '.join(ARRAY_NAMES)}.",
    )
    return chosen[0]


def check_array(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse, from its header alone, an array that is not one cloud."""
    require(not dtype.hasobject, "holds Python objects, which are unsafe to load. Save numbers.")
    if dtype.names:
        fields = {name.lower(): dtype[name] for name in dtype.names}
        require(
            all(axis in fields and fields[axis].kind in "fiu" for axis in AXES),
            f"needs numeric fields x, y and z, but has {', '.join(dtype.names):.200}",
        )
        shape = (*shape, 3)
    else:
        require(dtype.kind in "fiu", f"holds values of type {dtype}, not real numbers")
    require(math.prod(shape), "holds no points")
    require(len(shape) in (2, 3) and shape[-1] >= 3, f"holds an array of shape {shape}, not (N, 3)")
    require(
        len(shape) == 2 or shape[0] == 1,
        f"holds several clouds, as an array of shape {shape}. Save one (N, 3) cloud a file.",
    )
    check_count(shape[-2])
    check_one_point_a_row(*shape[-2:])


def check_one_point_a_row(rows: int, columns: int) -> None:
    """Points may have a few more values than x, y and z; a wider table is something else."""
    require(
        columns <= min(max(rows, 12), 64),
        f"has {rows} rows of {columns} values, but a row must be one point. Is it transposed?",
    )


def coordinates(array: np.ndarray) -> np.ndarray:
    """Copy float64 (N, 3) out of the fields x, y and z, or else out of the first columns."""
    if array.dtype.names:
        names = {name.lower(): name for name in array.dtype.names}
        return np.stack([array[names[axis]].ravel() for axis in AXES], axis=1, dtype=np.float64)
    return np.array(array[..., :3], np.float64, order="C").reshape(-1, 3)
