"""Finds the cloud in files that hold plain arrays."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from point2vec.errors import require, warn
from point2vec.formats.attributes import named_fields
from point2vec.formats.axes import AXES, REMEDY, find_axes, named_units
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import (
    MAX_COLUMNS,
    POINT_BYTES,
    check_count,
    check_unpacked_size,
    require_points,
)
from point2vec.formats.unnamed import check_first_is_x, check_one_point_a_row

ARRAY_NAMES = ("points", "xyz", "pos", "coord", "coords", "data")
_TOP_ROWS = 200
_SMALLEST_CLOUD = 256  # a shorter row of an (H, W, 3) array is hardly a cloud of its own


@dataclass(frozen=True)
class StoredArray:
    """What a header says about an array, and the ways to get its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    # Some columns of the first so many rows, where the format can leave the others alone.
    load_part: Callable[[list[int], int], np.ndarray] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_arrays(arrays: dict[str, StoredArray], path: Path, request: Request) -> Geometry:
    """The cloud of a container. Arrays beside it that have a row for each point are its fields."""
    used, main = _choose(arrays)
    grid = _check_shape(main)
    group = used[0].rpartition("/")[0]
    beside = {
        name.rpartition("/")[2]: array
        for name, array in arrays.items()
        if request.attributes
        and name not in used
        and name.rpartition("/")[0] == group
        and array.dtype.kind in "fiub"
        and array.shape[: len(grid)] == grid
    }
    count = math.prod(grid)
    if main.dtype.names:
        check_unpacked_size(max(main.nbytes, count * POINT_BYTES), path)
        geometry = _read_records(main.load().ravel(), request)
    else:
        geometry = _read_matrix(main, count, path, request)
    if len(grid) == 2 and min(grid) > 1:
        _check_is_one_image(geometry.vertices.reshape(*grid, 3), path)

    check_unpacked_size(sum(array.nbytes for array in beside.values()), path)
    pairs = list(geometry.fields.items())
    for name, array in beside.items():
        per_point = array.shape[len(grid) :]
        pairs.append((name, array.load().reshape(count, *(() if per_point == (1,) else per_point))))
    return replace(geometry, fields=named_fields(pairs))


def _choose(arrays: dict[str, StoredArray]) -> tuple[list[str], StoredArray]:
    """The only array, the only one that is named like a cloud, or x, y and z joined."""
    require(arrays, "holds no arrays")
    short = {name: name.rpartition("/")[2].lower() for name in arrays}
    chosen = [name for name in arrays if len(arrays) == 1 or short[name] in ARRAY_NAMES]
    if len(chosen) == 1:
        return chosen, arrays[chosen[0]]
    axes = sorted((name for name in arrays if short[name] in AXES), key=short.__getitem__)
    parts = [arrays[name] for name in axes]
    require(
        not chosen
        and tuple(short[name] for name in axes) == AXES
        and all(part.shape == parts[0].shape and part.dtype.kind in "fiu" for part in parts),
        f"holds several arrays ({', '.join(arrays):.200}). Exactly one must be called "
        f"{' or '.join(ARRAY_NAMES)}, or three of one shape x, y and z.",
    )
    record = np.dtype([(axis, part.dtype) for axis, part in zip(AXES, parts, strict=True)])
    return axes, StoredArray(
        parts[0].shape, record, lambda: np.rec.fromarrays([p.load() for p in parts], dtype=record)
    )


def _check_shape(array: StoredArray) -> tuple[int, ...]:
    """Refuse, from its header alone, an array that is no cloud. Return (N,) or (H, W)."""
    dtype, shape = array.dtype, array.shape
    require(not dtype.hasobject, "holds Python objects, which are unsafe to load. Save numbers.")
    require(dtype.names or dtype.kind in "fiu", f"holds values of type {dtype}, not real numbers")
    require_points(math.prod(shape))
    grid = shape if dtype.names else shape[:-1]
    require(
        len(grid) in (1, 2) and (dtype.names or shape[-1] >= 3),
        f"holds an array of shape {shape}, not (N, 3)",
    )
    check_count(math.prod(grid))
    return grid


def _read_matrix(array: StoredArray, count: int, path: Path, request: Request) -> Geometry:
    width = array.shape[-1]
    names = list(AXES)
    if request.columns and width <= MAX_COLUMNS:
        names = request.columns.rename([""] * width)
    else:
        check_one_point_a_row(count, width)
    others = [i for i, name in enumerate(names) if request.attributes and name not in ("", *AXES)]
    wanted = [*map(names.index, AXES), *others]
    check_unpacked_size(max(count * len(wanted) * 8, 0 if array.load_part else array.nbytes), path)

    load_part = array.load_part or partial(_part, array.load())
    table = load_part(wanted, array.shape[0]).reshape(count, len(wanted))
    points = np.ascontiguousarray(table[:, :3], np.float64)
    if width > 3 and not request.columns:
        check_first_is_x(points, load_part([3], _TOP_ROWS).ravel(), width)
    return Geometry(points, fields={names[i]: table[:, n] for n, i in enumerate(others, 3)})


def _part(array: np.ndarray, columns: list[int], rows: int) -> np.ndarray:
    return array[:rows, ..., :3] if columns == [0, 1, 2] else array[:rows][..., columns]


def _read_records(records: np.ndarray, request: Request) -> Geometry:
    given: list[str] = []
    columns: list[np.ndarray] = []
    for name in records.dtype.names or ():
        if name.lower() in (*ARRAY_NAMES, "position") and records[name].shape[1:] == (3,):
            given += AXES
            columns += list(records[name].T)
        else:
            given.append(name)
            columns.append(records[name])
    is_unnamed = len(given) >= 3 and given == [f"f{i}" for i in range(len(given))]  # by NumPy
    names = request.columns.rename(given) if request.columns else given
    axes = [0, 1, 2] if is_unnamed and not request.columns else find_axes(names) or []
    require(
        axes and all(columns[i].ndim == 1 and columns[i].dtype.kind in "fiu" for i in axes),
        f"needs numeric fields x, y and z, but has {', '.join(given):.200}. {REMEDY}",
    )
    points = np.stack([columns[i] for i in axes], axis=1, dtype=np.float64)
    others = [i for i, c in enumerate(columns) if i not in axes and c.dtype.kind in "fiub"]
    if is_unnamed and not request.columns and 3 in others:
        check_first_is_x(points, columns[3].ravel(), len(columns))
    return Geometry(
        points,
        fields=named_fields((names[i], columns[i]) for i in others if request.attributes),
        units=named_units(given[axes[0]], given[axes[2]]),
    )


def _check_is_one_image(pixels: np.ndarray, path: Path) -> None:
    """(H, W, 3) may also be H clouds. In an image, a point is near its neighbours on both axes."""
    height, width = pixels.shape[:2]
    generator = np.random.default_rng(0)
    rows, columns = generator.integers((height - 1, width - 1), size=(4096, 2)).T
    here = pixels[rows, columns]
    down, across, anywhere = (
        _typical_distance(here, other)
        for other in (pixels[rows + 1, columns], pixels[rows, columns + 1], here[::-1])
    )
    if max(down, across) < anywhere / 2:
        return
    require(
        width < _SMALLEST_CLOUD and max(height, width) <= 4 * min(height, width),
        f"seems to hold several clouds: {height} of {width} points each. Save one (N, 3) cloud a "
        "file. If it is one organised cloud, save it as array.reshape(-1, 3).",
    )
    warn(f"{path}: is read as one cloud of {height} by {width} points, not as {height} clouds.")


def _typical_distance(these: np.ndarray, those: np.ndarray) -> float:
    is_valid = these.any(axis=1) & those.any(axis=1)  # 0 0 0 marks an invalid pixel, as NaN does
    distances = np.linalg.norm(these - those, axis=1)[is_valid]
    distances = distances[np.isfinite(distances)]
    return float(np.median(distances)) if len(distances) else 0.0
