"""From a file to its points: picks the reader, and checks what it returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.formats import (
    arrays,
    base,
    e57,
    gltf,
    gltf_asset,
    las,
    meshes,
    pcd,
    ply,
    ptx,
    raw,
    text,
)
from point2vec.formats.attributes import field_name, standardize
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.checks import checked_cloud, to_metres
from point2vec.formats.decoding import read_text as read_text
from point2vec.utils.errors import NoPoints, UserError, require, warn
from point2vec.utils.files import file_state

LAS_SUFFIXES = las.SUFFIXES
# A reader's UserError continues a sentence that starts with the file's path.
Reader = Callable[[Path, ReadOptions], Geometry]
_TABLE_READERS: dict[str, Reader] = {  # these take `columns`
    **dict.fromkeys(text.SUFFIXES, text.read),
    ".bin": raw.read,
    ".h5": arrays.read_hdf5,
    ".hdf5": arrays.read_hdf5,
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
}
READERS: dict[str, Reader] = {
    **_TABLE_READERS,
    **dict.fromkeys(LAS_SUFFIXES, las.read),
    ".e57": e57.read,
    ".glb": gltf.read,
    ".gltf": gltf.read,
    ".obj": meshes.read_obj,
    ".off": meshes.read_off,
    ".pcd": pcd.read,
    ".ply": ply.read,
    ".ptx": ptx.read,
    ".stl": meshes.read_stl,
}
SUFFIXES = frozenset(READERS)

_COLORS = ("red", "green", "blue")
_COLMAP_TABLES = ("cameras", "images", "rigs", "frames")


def read_points(
    path: str | os.PathLike[str], *, columns: str | Sequence[str | int] | None = None
) -> np.ndarray:
    """Read a file as float64 (N, 3) in its own frame. A mesh is sampled on its surface.

    `columns` is as for `read_cloud`. Invalid points are dropped with a warning. Any other
    problem is a `UserError`.
    """
    cloud = read_cloud(path, columns=columns, attributes=False)
    across, up = cloud.metres
    if across != up:  # a bare array cannot tell a model so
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
    if columns is not None and not isinstance(columns, str):
        columns = tuple(columns)
    options = ReadOptions(columns, label_column, attributes)
    return read_with(path, options)


def read_with(path: str | os.PathLike[str], options: ReadOptions) -> Cloud:
    with base.blaming(path), np.errstate(all="ignore"):  # damage gives any number; checks follow
        geometry = _read_geometry(Path(path), options)
        return checked_cloud(geometry, path, options)


def read_scan(path: Path, options: ReadOptions, in_metres: bool = True) -> Iterator[Cloud]:
    """A scene's points in pieces and in metres. Only LAS and LAZ are never whole in memory.

    `parts` are the field or the text column `label_column`, and by default the classification.
    An empty cell is -1.
    """
    label_column = options.label_column
    suffix = path.suffix.lower()
    if suffix not in text.SUFFIXES:  # the labels are then among the attributes
        needs_attributes = options.attributes or bool(label_column)
        options = replace(options, label_column=None, attributes=needs_attributes)
    read_pieces = _las_pieces if suffix in LAS_SUFFIXES else _single_piece
    with suppress(NoPoints), base.blaming(path), np.errstate(all="ignore"):
        for piece in read_pieces(path, options, in_metres):
            if piece.parts is None:
                piece = with_labels(piece, label_column)
            yield piece


def is_companion(path: Path) -> bool:
    """Whether a folder's listing should pass over this file.

    Such are the buffer of a .gltf file beside it, and COLMAP's tables beside its points3D.
    """
    if path.stem in _COLMAP_TABLES and path.with_stem("points3D").exists():
        return True
    if path.suffix.lower() != ".bin":
        return False
    folder = path.parent
    modified = folder.stat().st_mtime_ns
    return path.name in gltf_asset.buffers_in(folder.absolute(), modified)


def cloud_state(path: Path) -> list[object]:
    """Values that change when the cloud in a file does, for use as the key of a cache."""
    state: list[object] = list(file_state(path))
    for file in gltf_asset.linked_files(path):
        state.extend(file_state(file))
    return state


def _read_geometry(path: Path, options: ReadOptions) -> Geometry:
    require(path.exists(), "does not exist")
    require(path.is_file(), "is not a file")
    suffix = path.suffix.lower()
    if suffix not in READERS:
        readable = " ".join(sorted(READERS))
        raise UserError(f"has an unknown format. Readable are {readable}")
    require(path.stat().st_size, "is empty")
    if options.label_column is not None and suffix not in text.SUFFIXES:
        raise UserError("has no label column: labels are read from text files only")
    _warn_of_unused_columns(suffix, options)
    return READERS[suffix](path, options)


def _warn_of_unused_columns(suffix: str, options: ReadOptions) -> None:
    """The warning leaves out the path, so that a folder of such files warns once."""
    if options.naming and suffix not in _TABLE_READERS:
        warn(f"--columns does not apply to {suffix} files, which say where their coordinates are.")


def _single_piece(path: Path, options: ReadOptions, in_metres: bool) -> Iterator[Cloud]:
    geometry = _read_geometry(path, options)
    unit = None
    if in_metres:
        geometry, unit = to_metres(geometry, options.unit)
    if geometry.labels is not None:
        labels = np.nan_to_num(geometry.labels, nan=UNLABELLED)
        geometry = replace(geometry, labels=labels)
    cloud = checked_cloud(geometry, path, options)
    require(cloud.kind == "points", "is a mesh, such as an object. A scene is a scan's points.")
    yield replace(cloud, unit=unit)


def _las_pieces(path: Path, options: ReadOptions, in_metres: bool) -> Iterator[Cloud]:
    _warn_of_unused_columns(path.suffix.lower(), options)
    with path.open("rb") as file:
        blocks = las.Blocks(file, path, in_threads=options.in_threads)
        for block in blocks.read(options.attributes):
            unit = None
            if in_metres:
                block, unit = to_metres(block, options.unit)
            # Whether 16 bits hold 8-bit colours shows only in the whole file; see `file_scaling`.
            fields = dict(block.fields)
            for name in _COLORS:
                if name in fields:
                    fields[name] = fields[name] / 65535
            yield Cloud(block.vertices, attributes=standardize(fields), unit=unit)


def with_labels(cloud: Cloud, field: int | str | None) -> Cloud:
    """The cloud with this field as its `parts`. By default that is any classification it has."""
    name = "classification"
    if field is not None:
        name = field_name(str(field))
    if name == "class":
        name = "classification"
    labels = _as_labels(cloud.attributes.get(name))
    if labels is not None:
        return replace(cloud, parts=labels)
    available = ", ".join(cloud.attributes) or "none"
    require(
        field is None,
        f"has no field {field} of whole numbers for data.label_column. Its fields: {available}.",
    )
    return cloud


def _as_labels(codes: np.ndarray | None) -> np.ndarray | None:
    """A field as int64 (N,), or None unless it has one whole number for each point."""
    if codes is None or codes.ndim != 1:
        return None
    if codes.dtype.kind not in "biu":
        codes = np.nan_to_num(codes, nan=UNLABELLED)
        if not (codes % 1 == 0).all():
            return None
    return codes.astype(np.int64)
