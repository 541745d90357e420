"""Files of bare numbers: NumPy's NPY and NPZ, HDF5, and raw binary."""

import math
import struct
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from point2vec.formats import base, records
from point2vec.formats.attributes import named_fields
from point2vec.formats.base import AXES, Geometry, Naming, ReadOptions, parse_columns
from point2vec.formats.columns import (
    REMEDY,
    check_first_is_x,
    check_one_point_a_row,
    find_axes,
    named_units,
    rename,
)
from point2vec.utils.errors import UserError, require, warn

ARRAY_NAMES = ("points", "xyz", "pos", "coord", "coords", "data")
_TOP_ROWS = slice(200)
_SMALLEST_CLOUD = 32  # a shorter row of an (H, W, 3) array is hardly a cloud of its own
_BLOCK_BYTES = 1 << 24
_BLOCK_CHUNKS = 1000  # HDF5 needs kilobytes for each chunk of one read
_FEW_CHUNKS = 100_000
_RAW_SAMPLE_BYTES = 1 << 18
_RAW_REMEDY = (
    "Name every value of a point with --columns, as in --columns x,y,z,intensity. "
    "Values are float32, unless a name has a type, as in x:float64."
)
_COLMAP_POINT = np.dtype(
    [("point3d_id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")]
)


@dataclass(frozen=True)
class StoredArray:
    """What a header says about an array, and the ways to get its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    load: Callable[[], np.ndarray]
    # Some columns (or with none, all) of some rows, where the format can leave the others alone.
    load_part: Callable[[list[int], slice], np.ndarray] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_npy(path: Path, options: ReadOptions) -> Geometry:
    return _read_arrays({"": _describe_npy(lambda: path.open("rb"), "NPY")}, path, options)


def read_npz(path: Path, options: ReadOptions) -> Geometry:
    with base.parsing("NPZ"):
        archive = zipfile.ZipFile(path)
    with archive:
        arrays = {
            name.removesuffix(".npy"): _describe_npy(partial(archive.open, name), "NPZ")
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        return _read_arrays(arrays, path, options)


def _describe_npy(open_file: Callable[[], IO[bytes]], format_name: str) -> StoredArray:
    def load() -> np.ndarray:
        with base.parsing(format_name), open_file() as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    with base.parsing(format_name), open_file() as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return StoredArray(shape, dtype, load)


def read_hdf5(path: Path, options: ReadOptions) -> Geometry:
    with open_hdf5(path) as arrays:
        return _read_arrays(arrays, path, options)


@contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, StoredArray]]:
    """A file's arrays by name. Links to other files are not followed."""
    import h5py

    with ExitStack() as stack:
        with base.parsing("HDF5"):
            file, arrays = stack.enter_context(h5py.File(path, "r")), {}
            names: list[str] = []
            file.visit(names.append)
            for name in names:
                if isinstance(item := file[name], h5py.Dataset):
                    load = partial(_load_hdf5, item, path)
                    arrays[str(name)] = StoredArray(item.shape or (), item.dtype, load, load)
        yield arrays


def _load_hdf5(
    array: Any, path: Path, columns: Sequence[int] = (), rows: slice = slice(None)
) -> np.ndarray:
    """Some `rows` of an array, and of those all or only some `columns`."""
    with base.parsing("HDF5"):
        is_elsewhere, chunks = array.external or array.is_virtual, array.chunks
    require(not is_elsewhere, "keeps its points in other files")
    step = max(1, _BLOCK_BYTES // max(1, array.nbytes // len(array)))
    if chunks:
        base.check_unpacked_size(math.prod(chunks) * array.dtype.itemsize, path)
        down, *others = (-(-n // size) for n, size in zip(array.shape, chunks, strict=True))
        require(
            down * math.prod(others) <= max(_FEW_CHUNKS, path.stat().st_size),
            "is incomplete: it has more chunks than bytes, so most were never written",
        )
        bands = min(step // chunks[0], _BLOCK_CHUNKS // max(1, math.prod(others)))
        step = chunks[0] * max(1, bands)  # so that no chunk is unpacked twice
    first, end, _ = rows.indices(len(array))
    row_shape = (*array.shape[1:-1], len(columns)) if columns else array.shape[1:]
    values = np.empty((end - first, *row_shape), array.dtype)
    span = slice(min(columns), max(columns) + 1) if columns else slice(None)
    for start in range(first, end, step):
        source, target = slice(start, min(end, start + step)), values[start - first :][:step]
        with base.parsing("HDF5"):
            if not columns:
                target[:] = array[source]
            elif list(columns) == list(range(span.start, span.stop)):
                array.read_direct(target, np.s_[source, ..., span])
            else:
                target[:] = array[source, ..., span][..., np.subtract(columns, span.start)]
    return values


def _read_arrays(arrays: dict[str, StoredArray], path: Path, options: ReadOptions) -> Geometry:
    """The cloud of a container. Arrays beside it that have a row for each point are its fields."""
    used, main = _choose(arrays)
    grid = _check_shape(main)
    group = used[0].rpartition("/")[0]
    beside = {
        name.rpartition("/")[2]: array
        for name, array in arrays.items()
        if options.attributes
        and name not in used
        and name.rpartition("/")[0] == group
        and array.dtype.kind in "fiub"
        and array.shape[: len(grid)] == grid
    }
    count = math.prod(grid)
    if main.dtype.names:
        base.check_unpacked_size(max(main.nbytes, count * base.POINT_BYTES), path)
        geometry = _read_records(main.load().ravel(), options)
    else:
        geometry = _read_matrix(main, count, path, options)
    if len(grid) == 2 and min(grid) > 1:
        _check_is_one_image(geometry.vertices.reshape(*grid, 3), path)

    base.check_unpacked_size(sum(array.nbytes for array in beside.values()), path)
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
    base.require_points(math.prod(shape))
    grid = shape if dtype.names else shape[:-1]
    require(
        len(grid) in (1, 2) and (dtype.names or shape[-1] >= 3),
        f"holds an array of shape {shape}, not (N, 3)",
    )
    base.check_count(math.prod(grid))
    return grid


def _read_matrix(array: StoredArray, count: int, path: Path, options: ReadOptions) -> Geometry:
    width = array.shape[-1]
    if options.naming and width <= base.MAX_COLUMNS:
        names = rename([""] * width, options.naming)
    else:
        check_one_point_a_row(count, width)
        names = [*AXES, *[""] * (width - 3)]
    if options.verbatim:
        names = [name or f"column_{i}" for i, name in enumerate(names)]
    others = [i for i, name in enumerate(names) if options.attributes and name not in ("", *AXES)]
    wanted = [*map(names.index, AXES), *others]
    loaded = 0 if array.load_part else array.nbytes
    base.check_unpacked_size(max(count * len(wanted) * 8, loaded), path)

    load_part = array.load_part or partial(_part, array.load())
    table = load_part(wanted, slice(None)).reshape(count, len(wanted))
    points = np.ascontiguousarray(table[:, :3], np.float64)
    if width > 3 and not options.naming:
        check_first_is_x(points, load_part([3], _TOP_ROWS).ravel(), width)
    return Geometry(points, fields={names[i]: table[:, n] for n, i in enumerate(others, 3)})


def _part(array: np.ndarray, columns: list[int], rows: slice) -> np.ndarray:
    return array[rows, ..., :3] if columns == [0, 1, 2] else array[rows][..., columns]


def _read_records(table: np.ndarray, options: ReadOptions) -> Geometry:
    given: list[str] = []
    columns: list[np.ndarray] = []
    for name in table.dtype.names or ():
        if name.lower() in (*ARRAY_NAMES, "position") and table[name].shape[1:] == (3,):
            given += AXES
            columns += list(table[name].T)
        else:
            given.append(name)
            columns.append(table[name])
    is_unnamed = len(given) >= 3 and given == [f"f{i}" for i in range(len(given))]  # by NumPy
    names = rename(given, options.naming) if options.naming else given
    axes = [0, 1, 2] if is_unnamed and not options.naming else find_axes(names) or []
    require(
        axes and all(columns[i].ndim == 1 and columns[i].dtype.kind in "fiu" for i in axes),
        f"needs numeric fields x, y and z, but has {', '.join(given):.200}. {REMEDY}",
    )
    points = np.stack([columns[i] for i in axes], axis=1, dtype=np.float64)
    others = [i for i, c in enumerate(columns) if i not in axes and c.dtype.kind in "fiub"]
    if is_unnamed and not options.naming and 3 in others:
        check_first_is_x(points, columns[3].ravel(), len(columns))
    fields = named_fields((names[i], columns[i]) for i in others if options.attributes)
    return Geometry(points, fields=fields, units=named_units([given[i] for i in axes]))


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


def read_raw(path: Path, options: ReadOptions) -> Geometry:
    """Records as KITTI, nuScenes and ScanObjectNN keep them. Nothing in the file says so."""
    if path.stem == "points3D" and not options.naming:
        return _read_colmap(path, options)
    size = path.stat().st_size
    with path.open("rb") as file:
        top = file.read(_RAW_SAMPLE_BYTES)
        record = _raw_record(options.naming, _recognise(top, size, path.name))
        start = 4 if _starts_with_count(top, size, record.itemsize) else 0
        count, rest = divmod(size - start, record.itemsize)
        require(
            not rest,
            f"is truncated, or its points do not have {record.itemsize} bytes each. {_RAW_REMEDY}",
        )
        base.check_count(count)
        file.seek(start)
        points, fields = records.binary_table(file, count, record, options.attributes)
    require(
        _are_coordinates(points[:10_000]),
        f"is damaged, or its values are of another type: its coordinates are absurd. {_RAW_REMEDY}",
    )
    return Geometry(points, fields=fields)


def _raw_record(given: Naming | None, recognised: Naming | None) -> np.dtype:
    if (columns := given or recognised) is None:
        raise UserError(f"is ambiguous: raw binary does not say how long a point is. {_RAW_REMEDY}")
    require(columns.layout, f"is raw binary, so columns cannot be picked from it. {_RAW_REMEDY}")
    record = records.record_type(columns.layout, [np.dtype(name) for name in columns.types])
    if recognised and record.itemsize % (4 * len(recognised.layout)):
        raise UserError(
            f"seems to have {len(recognised.layout)} float32 values a point, but --columns "
            f"names {record.itemsize} bytes. {_RAW_REMEDY}"
        )
    return record


def _starts_with_count(top: bytes, size: int, point_bytes: int) -> bool:
    count, rest = divmod(size - 4, point_bytes)
    return (
        count > 0 and not rest and top[:4] in (struct.pack("<f", count), struct.pack("<I", count))
    )


def _recognise(top: bytes, size: int, name: str) -> Naming | None:
    """The one known layout that the content bears out."""
    if _starts_with_count(top, size, 44):
        return parse_columns("scanobjectnn")
    values = np.frombuffer(top, "<f4", len(top) // 4)
    fitting = [
        layout
        for layout, width in (("kitti", 4), ("nuscenes", 5))
        if not size % (4 * width) and _is_sweep(values[: len(values) // width * width], width)
    ]
    if not fitting and name.lower().endswith(".pcd.bin"):
        fitting = ["nuscenes"]
    return parse_columns(fitting[0]) if len(fitting) == 1 else None


def _is_sweep(values: np.ndarray, width: int) -> bool:
    """Whether rows of this width have three coordinates, an intensity, and perhaps a ring."""
    table = values.reshape(-1, width).astype(np.float64)
    table = table[np.isfinite(table).all(axis=1)]
    if len(table) < 12 or not _are_coordinates(table[:, :3]):
        return False
    is_byte = ((table >= 0) & (table <= 255) & (table % 1 == 0)).all(axis=0)
    is_share = ((table >= 0) & (table <= 1)).all(axis=0)
    could_be_intensity = is_byte | is_share
    if could_be_intensity[:3].all() or not could_be_intensity[3] or not is_byte[4:].all():
        return False
    # If a point were two or three such rows, those rows would differ in their spread.
    spread = table[:, :3].std(axis=0).sum()
    return all(
        table[first::step, :3].std(axis=0).sum() > spread / 2
        for step in (2, 3)
        for first in range(step)
    )


def _are_coordinates(points: np.ndarray) -> bool:
    """Bytes of another type give numbers of every magnitude."""
    sizes = np.abs(points[np.isfinite(points) & (points != 0)])
    return not len(sizes) or bool(np.mean((sizes > 1e12) | (sizes < 1e-30)) < 0.01)


def _read_colmap(path: Path, options: ReadOptions) -> Geometry:
    """COLMAP's points3D.bin. Its points3D.txt is read as text."""
    data = path.read_bytes()
    base.check_count(count := int.from_bytes(data[:8], "little"))
    base.require_points(count)
    starts: list[int] = []
    offset = 8
    while len(starts) < count and offset < len(data):
        starts.append(offset)
        offset += _COLMAP_POINT.itemsize
        # Each point is followed by the list of images that show it, with 8 bytes for each.
        offset += 8 + 8 * int.from_bytes(data[offset : offset + 8], "little")
    is_whole = len(starts) == count and offset == len(data)
    require(is_whole, "is truncated or damaged: its size does not fit its points")
    table = records.gather(data, np.array(starts), _COLMAP_POINT)
    names = ("point3d_id", "rgb", "error") if options.attributes else ()
    return Geometry(table["xyz"].astype(np.float64), fields={name: table[name] for name in names})
