"""Files of bare numbers: NumPy's NPY and NPZ, and HDF5."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from point2vec.formats import base
from point2vec.formats.attributes import named_fields
from point2vec.formats.base import AXES, Geometry, ReadOptions
from point2vec.formats.columns import (
    REMEDY,
    check_first_is_x,
    check_one_point_a_row,
    find_axes,
    named_units,
    number_unnamed,
    rename,
)
from point2vec.utils.errors import UserError, require, warn

ARRAY_NAMES = ("points", "xyz", "pos", "coord", "coords", "data")
_TOP_ROWS = slice(200)
_SMALLEST_CLOUD = 32  # a shorter row of an (H, W, 3) array is hardly a cloud of its own
_BLOCK_BYTES = 1 << 24
_BLOCK_CHUNKS = 1000  # HDF5 needs kilobytes for each chunk of one read
_FEW_CHUNKS = 100_000
_SAMPLE_PIXELS = 4096


@dataclass(frozen=True)
class StoredArray:
    """What a header says about an array, and the ways to get its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    # Loads only the given columns and rows, if the format can. An empty list means all columns.
    load_part: Callable[[list[int], slice], np.ndarray] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def describe_npy(path: Path) -> StoredArray:
    return _describe_npy(lambda: path.open("rb"), "NPY")


def read_npz(path: Path, options: ReadOptions) -> Geometry:
    with base.parsing("NPZ"):
        archive = zipfile.ZipFile(path)
    with archive:
        arrays = {}
        for member in archive.namelist():
            if member.endswith(".npy"):
                name = member.removesuffix(".npy")
                open_member = partial(archive.open, member)
                arrays[name] = _describe_npy(open_member, "NPZ")
        return read_arrays(arrays, path, options)


def _describe_npy(open_file: Callable[[], IO[bytes]], format_name: str) -> StoredArray:
    def load() -> np.ndarray:
        with base.parsing(format_name), open_file() as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with base.parsing(format_name), open_file() as file:
        version = np.lib.format.read_magic(file)
        if version == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return StoredArray(shape, dtype, load)


def read_hdf5(path: Path, options: ReadOptions) -> Geometry:
    with open_hdf5(path) as arrays:
        return read_arrays(arrays, path, options)


@contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, StoredArray]]:
    """A file's arrays by name. Links to other files are not followed."""
    import h5py

    with ExitStack() as stack:
        with base.parsing("HDF5"):
            file = stack.enter_context(h5py.File(path, "r"))
            names: list[str] = []
            file.visit(names.append)
            arrays = {}
            for name in names:
                item = file[name]
                if isinstance(item, h5py.Dataset):
                    shape = item.shape or ()
                    load = partial(_load_hdf5, item, path)
                    arrays[str(name)] = StoredArray(shape, item.dtype, load, load)
        yield arrays


def _load_hdf5(
    array: Any, path: Path, columns: Sequence[int] = (), rows: slice = slice(None)
) -> np.ndarray:
    """The given rows and columns of an array, read in blocks. No `columns` means all of them."""
    with base.parsing("HDF5"):
        is_elsewhere = array.external or array.is_virtual
        chunk_shape = array.chunks
    require(not is_elsewhere, "keeps its points in other files")
    step = _rows_per_block(array, chunk_shape, path)

    row_shape = array.shape[1:]
    span = slice(None)  # from the first wanted column to the last
    is_contiguous = False
    if columns:
        row_shape = (*row_shape[:-1], len(columns))
        span = slice(min(columns), max(columns) + 1)
        span_columns = range(span.start, span.stop)
        is_contiguous = list(columns) == list(span_columns)

    first, end, _ = rows.indices(len(array))
    shape = (end - first, *row_shape)
    values = np.empty(shape, array.dtype)
    for start in range(first, end, step):
        stop = min(end, start + step)
        source = slice(start, stop)
        target = values[start - first : stop - first]
        with base.parsing("HDF5"):
            if not columns:
                target[:] = array[source]
            elif is_contiguous:
                array.read_direct(target, np.s_[source, ..., span])
            else:
                within_span = np.subtract(columns, span.start)
                target[:] = array[source, ..., span][..., within_span]
    return values


def _rows_per_block(array: Any, chunk_shape: tuple[int, ...] | None, path: Path) -> int:
    """How many rows to read at once: whole chunks, so that none is unpacked twice."""
    row_bytes = max(1, array.nbytes // len(array))
    rows = max(1, _BLOCK_BYTES // row_bytes)
    if not chunk_shape:
        return rows
    chunk_bytes = math.prod(chunk_shape) * array.dtype.itemsize
    base.check_unpacked_size(chunk_bytes, path)

    chunk_counts = []  # along each axis
    for length, chunk_length in zip(array.shape, chunk_shape, strict=True):
        chunk_counts.append((length + chunk_length - 1) // chunk_length)
    limit = max(_FEW_CHUNKS, path.stat().st_size)
    require(
        math.prod(chunk_counts) <= limit,
        "is incomplete: it has more chunks than bytes, so most were never written",
    )

    # A band is the chunks that hold the same rows.
    band_rows = chunk_shape[0]
    chunks_per_band = max(1, math.prod(chunk_counts[1:]))
    bands = min(rows // band_rows, _BLOCK_CHUNKS // chunks_per_band)
    return band_rows * max(1, bands)


def read_arrays(arrays: dict[str, StoredArray], path: Path, options: ReadOptions) -> Geometry:
    """The cloud of a container. Arrays beside it that have a row for each point are its fields."""
    cloud_names, cloud_array = _choose(arrays)
    grid = _check_shape(cloud_array)
    count = math.prod(grid)
    if cloud_array.dtype.names:
        size = max(cloud_array.nbytes, count * base.POINT_BYTES)
        base.check_unpacked_size(size, path)
        geometry = _read_records(cloud_array.load().ravel(), options)
    else:
        geometry = _read_matrix(cloud_array, count, path, options)
    if len(grid) == 2 and min(grid) > 1:
        pixels = geometry.vertices.reshape(*grid, 3)
        _check_is_one_image(pixels, path)

    field_arrays = {}
    if options.attributes:
        field_arrays = _arrays_beside(arrays, cloud_names, grid)
    size = sum(array.nbytes for array in field_arrays.values())
    base.check_unpacked_size(size, path)
    fields = list(geometry.fields.items())
    for name, array in field_arrays.items():
        point_shape = array.shape[len(grid) :]
        if point_shape == (1,):
            point_shape = ()
        values = array.load().reshape(count, *point_shape)
        fields.append((name, values))
    return replace(geometry, fields=named_fields(fields))


def _arrays_beside(
    arrays: dict[str, StoredArray], cloud_names: list[str], grid: tuple[int, ...]
) -> dict[str, StoredArray]:
    """The other numeric arrays in the cloud's group that have a row for each point."""
    cloud_group, _, _ = cloud_names[0].rpartition("/")
    beside = {}
    for name, array in arrays.items():
        group, _, short_name = name.rpartition("/")
        if name in cloud_names or group != cloud_group:
            continue
        is_numeric = array.dtype.kind in "fiub"
        is_per_point = array.shape[: len(grid)] == grid
        if is_numeric and is_per_point:
            beside[short_name] = array
    return beside


def _choose(arrays: dict[str, StoredArray]) -> tuple[list[str], StoredArray]:
    """The names of the arrays that hold the points, and the points as one array.

    That is the only array, the only one that is named like a cloud, or x, y and z joined.
    """
    require(arrays, "holds no arrays")
    cloud_names = [name for name in arrays if _short_name(name) in ARRAY_NAMES]
    if len(arrays) == 1:
        cloud_names = list(arrays)
    if len(cloud_names) == 1:
        return cloud_names, arrays[cloud_names[0]]

    axis_names = [name for name in arrays if _short_name(name) in AXES]
    axis_names.sort(key=_short_name)
    axes = [arrays[name] for name in axis_names]
    has_each_axis = tuple(map(_short_name, axis_names)) == AXES
    have_one_shape = len({axis.shape for axis in axes}) == 1
    are_numeric = all(axis.dtype.kind in "fiu" for axis in axes)
    require(
        not cloud_names and has_each_axis and have_one_shape and are_numeric,
        f"holds several arrays ({', '.join(arrays):.200}). Exactly one must be called "
        f"{' or '.join(ARRAY_NAMES)}, or three of one shape x, y and z.",
    )
    return axis_names, _joined(*axes)


def _short_name(name: str) -> str:
    """An array's name without its group, in lower case."""
    return name.rpartition("/")[2].lower()


def _joined(x: StoredArray, y: StoredArray, z: StoredArray) -> StoredArray:
    record = np.dtype({"names": AXES, "formats": [x.dtype, y.dtype, z.dtype]})

    def load() -> np.ndarray:
        columns = [x.load(), y.load(), z.load()]
        return np.rec.fromarrays(columns, dtype=record)

    return StoredArray(x.shape, record, load)


def _check_shape(array: StoredArray) -> tuple[int, ...]:
    """Refuse, from its header alone, an array that is no cloud. Return (N,) or (H, W)."""
    dtype = array.dtype
    shape = array.shape
    require(not dtype.hasobject, "holds Python objects, which are unsafe to load. Save numbers.")
    is_numeric = dtype.kind in "fiu"
    if not is_numeric and not dtype.names:
        raise UserError(f"holds values of type {dtype}, not real numbers")
    base.require_points(math.prod(shape))
    wrong_shape = f"holds an array of shape {shape}, not (N, 3)"
    if dtype.names:  # each element is a record with all of a point's values
        grid = shape
    else:
        require(shape and shape[-1] >= 3, wrong_shape)
        grid = shape[:-1]
    require(len(grid) in (1, 2), wrong_shape)
    base.check_count(math.prod(grid))
    return grid


def _read_matrix(array: StoredArray, count: int, path: Path, options: ReadOptions) -> Geometry:
    width = array.shape[-1]
    names = _column_names(count, width, options)
    wanted = [names.index(axis) for axis in AXES]
    label_column = _label_column(options, width, wanted)
    if label_column is not None:
        wanted.append(label_column)
    first_field = len(wanted)
    if options.attributes:
        for column, name in enumerate(names):
            if name and name not in AXES and column != label_column:
                wanted.append(column)

    size = count * len(wanted) * 8
    if array.load_part is None:
        size = max(size, array.nbytes)
    base.check_unpacked_size(size, path)
    load_part = array.load_part or partial(_select, array.load())
    table = load_part(wanted, slice(None))
    table = table.reshape(count, len(wanted))

    points = np.ascontiguousarray(table[:, :3], np.float64)
    if width > 3 and not options.naming:
        fourth_column = load_part([3], _TOP_ROWS).ravel()
        check_first_is_x(points, fourth_column, width)
    fields = {}
    for position, column in enumerate(wanted[first_field:], start=first_field):
        fields[names[column]] = table[:, position]
    labels = None
    if label_column is not None:
        labels = table[:, 3].astype(np.float64)
    return Geometry(points, fields=fields, labels=labels)


def _label_column(options: ReadOptions, width: int, axes: list[int]) -> int | None:
    """The index from 0 of the column of labels, if the user has picked one by its index."""
    column = options.label_column
    if not isinstance(column, int):
        return None
    require(-width <= column < width, f"has no label column {column}: it has {width} columns")
    require(column % width not in axes, f"has a coordinate in label column {column}")
    return column % width


def _column_names(count: int, width: int, options: ReadOptions) -> list[str]:
    """A name for each column of a matrix, or "" for a column that is not read."""
    if options.naming and width <= base.MAX_COLUMNS:
        names = rename([""] * width, options.naming)
    else:
        check_one_point_a_row(count, width)
        names = [""] * width
        names[:3] = AXES
    if options.verbatim:
        return number_unnamed(names)
    return names


def _select(array: np.ndarray, columns: list[int], rows: slice) -> np.ndarray:
    if columns == [0, 1, 2]:
        return array[rows, ..., :3]  # a view, which takes no memory
    return array[rows][..., columns]


def _read_records(table: np.ndarray, options: ReadOptions) -> Geometry:
    stored_names, columns = _record_columns(table)
    width = len(columns)
    names = stored_names
    is_unnamed = False
    if options.naming:
        names = rename(stored_names, options.naming)
    elif width >= 3:
        numpy_defaults = [f"f{index}" for index in range(width)]
        is_unnamed = stored_names == numpy_defaults

    axes = [0, 1, 2] if is_unnamed else find_axes(names)
    if axes is None or not all(_is_coordinate(columns[index]) for index in axes):
        listed = ", ".join(stored_names)
        raise UserError(f"needs numeric fields x, y and z, but has {listed:.200}. {REMEDY}")
    coordinates = [columns[index] for index in axes]
    points = np.stack(coordinates, axis=1, dtype=np.float64)

    field_indices = []
    for index, column in enumerate(columns):
        if index not in axes and column.dtype.kind in "fiub":
            field_indices.append(index)
    if is_unnamed and 3 in field_indices:
        check_first_is_x(points, columns[3].ravel(), width)
    labels = None
    label_column = _label_column(options, width, axes)
    if label_column is not None:
        is_usable = label_column in field_indices and columns[label_column].ndim == 1
        require(is_usable, f"has no single number for each point in label column {label_column}")
        labels = columns[label_column].astype(np.float64)
        field_indices.remove(label_column)
    fields = {}
    if options.attributes:
        fields = named_fields((names[index], columns[index]) for index in field_indices)
    units = named_units([stored_names[index] for index in axes])
    return Geometry(points, fields=fields, labels=labels, units=units)


def _record_columns(table: np.ndarray) -> tuple[list[str], list[np.ndarray]]:
    """The names and values of the fields of records. A field of positions becomes x, y and z."""
    names: list[str] = []
    columns: list[np.ndarray] = []
    for name in table.dtype.names or ():
        values = table[name]
        is_position = name.lower() in (*ARRAY_NAMES, "position")
        if is_position and values.shape[1:] == (3,):
            names.extend(AXES)
            columns.extend(values.T)
        else:
            names.append(name)
            columns.append(values)
    return names, columns


def _is_coordinate(column: np.ndarray) -> bool:
    return column.ndim == 1 and column.dtype.kind in "fiu"


def _check_is_one_image(pixels: np.ndarray, path: Path) -> None:
    """(H, W, 3) may also be H clouds. In an image, a point is near its neighbours on both axes."""
    height, width = pixels.shape[:2]
    generator = np.random.default_rng(0)
    last_pixel = (height - 1, width - 1)
    positions = generator.integers(last_pixel, size=(_SAMPLE_PIXELS, 2))
    rows, columns = positions.T
    sample = pixels[rows, columns]
    down = _median_distance(sample, pixels[rows + 1, columns])
    across = _median_distance(sample, pixels[rows, columns + 1])
    anywhere = _median_distance(sample, sample[::-1])
    if max(down, across) < anywhere / 2:
        return
    short_side, long_side = sorted([height, width])
    is_shaped_like_image = long_side <= 4 * short_side
    require(
        width < _SMALLEST_CLOUD and is_shaped_like_image,
        f"seems to hold several clouds: {height} of {width} points each. Save one (N, 3) cloud a "
        "file. If it is one organised cloud, save it as array.reshape(-1, 3).",
    )
    warn(f"{path}: is read as one cloud of {height} by {width} points, not as {height} clouds.")


def _median_distance(points: np.ndarray, partners: np.ndarray) -> float:
    """Invalid pixels, which are 0 0 0 or NaN, are left out."""
    is_valid = points.any(axis=1) & partners.any(axis=1)
    distances = np.linalg.norm(points - partners, axis=1)
    distances = distances[is_valid & np.isfinite(distances)]
    if not len(distances):
        return 0.0
    return float(np.median(distances))
