"""From a file to its points: picks the reader, and checks what it returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import NOT_PROJECTED, UNLABELLED, Cloud
from point2vec.formats import arrays, base, gltf, las, meshes, pcd, ply, scanners, text
from point2vec.formats.attributes import field_name, standardize
from point2vec.formats.base import Geometry, ReadOptions, Units
from point2vec.formats.decoding import read_text as read_text
from point2vec.utils.errors import NoPoints, UserError, require, warn
from point2vec.utils.files import file_state

LAS_SUFFIXES = las.SUFFIXES
# A reader's UserError continues a sentence that starts with the file's path.
Reader = Callable[[Path, ReadOptions], Geometry]
_TABLE_READERS: dict[str, Reader] = {  # these take `columns`
    **dict.fromkeys(text.SUFFIXES, text.read),
    ".bin": arrays.read_raw,
    ".h5": arrays.read_hdf5,
    ".hdf5": arrays.read_hdf5,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
}
READERS: dict[str, Reader] = {
    **_TABLE_READERS,
    **dict.fromkeys(LAS_SUFFIXES, las.read),
    ".e57": scanners.read_e57,
    ".glb": gltf.read,
    ".gltf": gltf.read,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".pcd": pcd.read,
    ".ply": ply.read,
    ".ptx": scanners.read_ptx,
    ".stl": meshes.read_stl,
}
SUFFIXES = frozenset(READERS)

_COLORS = ("red", "green", "blue")
_PILE = 10  # points at 0 0 0; fewer may be real, and do no harm
_COLMAP_TABLES = ("cameras", "images", "rigs", "frames")


def read_points(
    path: str | os.PathLike[str], *, columns: str | Sequence[str | int] | None = None
) -> np.ndarray:
    """Read a file as float64 (N, 3) in its own frame. A mesh is sampled on its surface.

    `columns` is as for `read_cloud`. Invalid points are dropped with a warning. Any other
    problem is a `UserError`.
    """
    cloud = read_cloud(path, columns=columns, attributes=False)
    if cloud.metres[0] != cloud.metres[1]:  # a bare array cannot tell a model so
        warn(f"{path}: z has another unit than x and y. Give a model the path, not these points.")
    return cloud.points


def read_cloud(
    path: str | os.PathLike[str],
    label_column: int | str | None = None,
    *,
    columns: str | Sequence[str | int] | None = None,
    attributes: bool = True,
) -> Cloud:
    """Like `read_points`, but with all else that the file says about its points.

    Args:
        path: The file.
        label_column: A text file's column that holds a label for each point: an index from 0,
            or from -1 at the end, or a name.
        columns: What the columns of text, an array or raw binary are. Either name them in order,
            as in "id,x,y,z,intensity", or pick them by index or header name, as in "1,2,3" or
            "x=East,y=North,z=Height".
        attributes: Whether to read colour, normals and the other fields.
    """
    given = columns if columns is None or isinstance(columns, str) else tuple(columns)
    return read_with(path, ReadOptions(given, label_column, attributes))


def read_with(path: str | os.PathLike[str], options: ReadOptions) -> Cloud:
    with base.blaming(path), np.errstate(all="ignore"):  # damage gives any number; checks follow
        return _checked_cloud(_read_geometry(Path(path), options), path, options)


def read_scan(path: Path, options: ReadOptions, in_metres: bool = True) -> Iterator[Cloud]:
    """A scene's points in pieces and in metres. Only LAS and LAZ are never whole in memory.

    `parts` are the field or the text column `label_column`, and by default the classification.
    An empty cell is -1.
    """
    labels = options.label_column
    if path.suffix.lower() not in text.SUFFIXES:  # the labels are then among the attributes
        options = replace(options, label_column=None, attributes=options.attributes or bool(labels))
    with suppress(NoPoints), base.blaming(path), np.errstate(all="ignore"):
        for piece in _pieces(path, options, in_metres):
            yield piece if piece.parts is not None else with_labels(piece, labels)


def is_companion(path: Path) -> bool:
    """Whether a folder's listing should pass over this file.

    Such are the buffer of a .gltf file beside it, and COLMAP's tables beside its points3D.
    """
    if path.stem in _COLMAP_TABLES and path.with_stem("points3D").exists():
        return True
    if path.suffix.lower() != ".bin":
        return False
    return path.name in gltf.buffers_in(path.parent.absolute(), path.parent.stat().st_mtime_ns)


def cloud_state(path: Path) -> list[object]:
    """What changes when the cloud in a file does."""
    return [value for file in (path, *gltf.linked_files(path)) for value in file_state(file)]


def _read_geometry(path: Path, options: ReadOptions) -> Geometry:
    require(path.exists(), "does not exist")
    require(path.is_file(), "is not a file")
    suffix = path.suffix.lower()
    require(suffix in READERS, f"has an unknown format. Readable are {' '.join(sorted(READERS))}")
    require(path.stat().st_size, "is empty")
    if options.label_column is not None and suffix not in text.SUFFIXES:
        raise UserError("has no label column: labels are read from text files only")
    _warn_of_unused_columns(suffix, options)
    return READERS[suffix](path, options)


def _warn_of_unused_columns(suffix: str, options: ReadOptions) -> None:
    """Without the path, so that a folder of such files warns once."""
    if options.naming and suffix not in _TABLE_READERS:
        warn(f"--columns does not apply to {suffix} files, which say where their coordinates are.")


def _checked_cloud(geometry: Geometry, path: object, options: ReadOptions) -> Cloud:
    base.check_count(len(geometry.vertices))
    finite, total = _finite_rows(geometry.vertices), len(geometry.vertices)
    dropped = 0 if finite is None else total - np.count_nonzero(finite)
    if geometry.triangles is not None and len(geometry.triangles):
        require(  # OFF is for meshes alone, so its faces count
            (unused := _count_unused(geometry)) <= total / 2 or str(path).lower().endswith(".off"),
            f"is ambiguous: it has faces, but {unused} of its {total} vertices belong to no face. "
            "Export it without faces to read the points, or without those vertices for the mesh.",
        )
        cloud = meshes.sample_surface(geometry, options.attributes)
    else:
        is_zero = _at_origin(geometry.vertices)
        if _PILE <= (zeros := np.count_nonzero(is_zero)) < total - dropped:
            finite = ~is_zero if finite is None else finite & ~is_zero
            warn(f"{path}: dropped {zeros} of {total} points at 0 0 0, which marks invalid pixels")
        cloud = _point_cloud(geometry, finite, options.verbatim)
    if dropped > geometry.placeholders:
        what = "points" if cloud.kind == "points" else "vertices and their faces"
        warn(f"{path}: dropped {dropped} of {total} {what} as non-finite (empty, NaN or infinite)")
    across, up = (unit.metres for unit in geometry.units)
    metres = (None if _looks_geographic(cloud.points) else across, up)
    return replace(cloud, name=str(path), metres=metres, unit=_name_of(geometry.units))


def _finite_rows(vertices: np.ndarray) -> np.ndarray | None:
    """Which rows are finite, or None if all are."""
    base.require_points(len(vertices))
    is_finite = np.isfinite(vertices)
    if is_finite.all():
        return None
    finite = is_finite.all(axis=1)
    require(finite.any(), f"holds no finite points: all {len(finite)} are NaN or infinite")
    return finite


def _point_cloud(geometry: Geometry, finite: np.ndarray | None, verbatim: bool) -> Cloud:
    kept = slice(None) if finite is None else finite
    points = np.ascontiguousarray(geometry.vertices[kept])
    if (points[-1] == points[0]).all() and (points == points[0]).all():
        raise UserError("is degenerate: it has only one distinct point")
    labels = None if geometry.labels is None else _whole_numbers(geometry.labels[kept])
    fields = {name: values[kept] for name, values in geometry.fields.items()}
    return Cloud(points, parts=labels, attributes=standardize(fields, verbatim), finite=finite)


def _whole_numbers(values: np.ndarray) -> np.ndarray:
    labels = values.astype(np.int64)
    if (wrong := values[labels != values]).size:
        raise UserError(f"has the label {wrong[0]}, not a whole number. Is the label column right?")
    return labels


def _pieces(path: Path, options: ReadOptions, in_metres: bool) -> Iterator[Cloud]:
    def converted(geometry: Geometry) -> tuple[Geometry, str | None]:
        return _in_metres(geometry, options.unit) if in_metres else (geometry, None)

    if path.suffix.lower() not in LAS_SUFFIXES:
        geometry, unit = converted(_read_geometry(path, options))
        if geometry.labels is not None:
            geometry = replace(geometry, labels=np.nan_to_num(geometry.labels, nan=UNLABELLED))
        cloud = _checked_cloud(geometry, path, options)
        require(cloud.kind == "points", "is a mesh, such as an object. A scene is a scan's points.")
        yield replace(cloud, unit=unit)
        return
    _warn_of_unused_columns(path.suffix.lower(), options)
    with path.open("rb") as file:
        for block in las.Blocks(file, path, in_threads=options.in_threads).read(options.attributes):
            # Whether 16 bits hold 8-bit colours shows only in the whole file; see `file_scaling`.
            colors = {name: block.fields[name] / 65535 for name in _COLORS if name in block.fields}
            geometry, unit = converted(block)
            attributes = standardize(block.fields | colors)
            yield Cloud(geometry.vertices, attributes=attributes, unit=unit)


def _in_metres(geometry: Geometry, given: str | None) -> tuple[Geometry, str | None]:
    """And the name of the unit that it had, if the file or the user has told."""
    units = geometry.units
    if given is not None:
        require(
            units.across in (base.UNSTATED, unit := base.UNITS[given]),
            f"is in {units.across.name}, as it says itself, and not in {unit.name}. The unit that "
            "you give is for files that state none.",
        )
        units = Units(unit, unit) if units.across == base.UNSTATED else units
    across, up = (unit.metres for unit in units)
    if across is None or up is None or _looks_geographic(geometry.vertices):
        raise UserError(
            f"{NOT_PROJECTED}, and a scene is cut up by the metre. Project it first, as with "
            "`pdal translate` and its reprojection filter."
        )
    points = geometry.vertices if across == up == 1 else geometry.vertices * [across, across, up]
    return replace(geometry, vertices=points, units=Units()), _name_of(units)


def _name_of(units: Units) -> str | None:
    names = dict.fromkeys(unit.name for unit in units)
    return None if units.across == base.UNSTATED else ", z in ".join(names)


def with_labels(cloud: Cloud, field: int | str | None) -> Cloud:
    """With this field, or else with any classification, as its `parts`."""
    name = "classification" if field is None else field_name(str(field))
    codes = cloud.attributes.get("classification" if name == "class" else name)
    is_whole = codes is not None and codes.ndim == 1
    if codes is not None and codes.dtype.kind not in "biu":
        codes = np.nan_to_num(codes, nan=UNLABELLED)
        is_whole = is_whole and (codes % 1 == 0).all()
    if codes is None or not is_whole:
        require(
            field is None,
            f"has no field {field} of whole numbers for data.label_column. Its fields: "
            f"{', '.join(cloud.attributes) or 'none'}.",
        )
        return cloud
    return replace(cloud, parts=codes.astype(np.int64))


def _count_unused(mesh: Geometry) -> int:
    is_unused = np.ones(len(mesh.vertices), bool)
    is_unused[mesh.triangles] = False
    return int(np.count_nonzero(is_unused))


def _at_origin(points: np.ndarray) -> np.ndarray:
    is_zero = points[:, 0] == 0
    return is_zero & (points[:, 1] == 0) & (points[:, 2] == 0) if is_zero.any() else is_zero


def _looks_geographic(points: np.ndarray) -> bool:
    """A degree is 111 km, so a scene in degrees and metres is far taller than it is wide."""
    if not len(points):
        return False
    sample = points[:: 1 + len(points) // 64]
    (x, y, _), (x_range, y_range, z_range) = sample[0].tolist(), np.ptp(sample, axis=0).tolist()
    return 0 < 1000 * max(x_range, y_range) < z_range and 1 < max(abs(x), abs(y)) <= 360
