"""From a file to its points: picks the reader, and checks what it returns."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.formats import (
    arrays,
    base,
    beside,
    e57,
    gltf,
    gltf_asset,
    las,
    meshes,
    pcd,
    ply,
    ptx,
    raw,
    tensors,
    text,
)
from point2vec.formats.attributes import field_name, standardize
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.checks import checked_cloud, to_metres, whole_numbers
from point2vec.formats.decoding import read_text as read_text
from point2vec.utils.errors import NoPoints, UserError, require, warn
from point2vec.utils.files import file_state

LAS_SUFFIXES = las.SUFFIXES
# A reader's UserError continues a sentence that starts with the file's path.
Reader = Callable[[Path, ReadOptions], Geometry]
_ARRAY_READERS: dict[str, Reader] = {
    **dict.fromkeys(tensors.SUFFIXES, tensors.read),
    ".h5": arrays.read_hdf5,
    ".hdf5": arrays.read_hdf5,
    ".npy": beside.read_npy,
    ".npz": arrays.read_npz,
}
_TABLE_READERS: dict[str, Reader] = {  # these take `columns`
    **dict.fromkeys(text.SUFFIXES, text.read),
    **_ARRAY_READERS,
    ".bin": raw.read,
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
        label_column: What holds a label for each point: the name of a column or field, or in text
            and arrays an index from 0, or from -1 at the end. "labels" is also a label file
            beside the points, such as NAME.labels, NAME.seg or segment.npy.
        columns: What the columns of text, an array or raw binary are. Either name them in order,
            as in "id,x,y,z,intensity", or pick them by index or header name, as in "1,2,3" or
            "x=East,y=North,z=Height".
        attributes: Whether to read colour, normals and the other fields.
    """
    if columns is not None and not isinstance(columns, str):
        columns = tuple(columns)
    options = ReadOptions(columns, label_column, attributes)
    if isinstance(label_column, str):
        options = with_label_file(Path(path), options)
    return read_with(path, options)


def read_with(path: str | os.PathLike[str], options: ReadOptions) -> Cloud:
    file = Path(path)
    label_field = _label_field(file, options)
    if label_field is not None:
        options = replace(options, label_column=None, attributes=True)
    with base.blaming(path), np.errstate(all="ignore"):  # damage gives any number; checks follow
        geometry = _read_geometry(file, options)
        cloud = checked_cloud(geometry, path, options)
        if label_field is not None or options.label_file is not None:
            require(cloud.kind == "points", "is a mesh, and labels are read for points only.")
        if label_field is not None:
            cloud = with_labels(cloud, label_field)
        return cloud


def read_scan(path: Path, options: ReadOptions, in_metres: bool = True) -> Iterator[Cloud]:
    """A scene's points in pieces and in metres. Only LAS and LAZ are never whole in memory.

    `parts` are the field or the column `label_column`. By default they are the classification, or
    else a label file beside the scan. An empty cell is -1.
    """
    options = with_label_file(path, options)
    is_by_default = options.label_file is not None and options.label_column is None
    # Or a prediction that lies beside the true labels would be given those.
    if is_by_default and _is_classified(path, options):
        warn(
            f"{options.label_file}: passed over, since {path.name} has a classification. To take "
            "the labels from it, give --label_column labels, or data.label_column in `fit`."
        )
        options = replace(options, label_file=None)
    yield from _pieces(path, options, in_metres)


def _pieces(path: Path, options: ReadOptions, in_metres: bool) -> Iterator[Cloud]:
    label_field = _label_field(path, options)
    if label_field is not None:
        options = replace(options, label_column=None, attributes=True)
    read_pieces = _las_pieces if path.suffix.lower() in LAS_SUFFIXES else _single_piece
    with suppress(NoPoints), base.blaming(path), np.errstate(all="ignore"):
        for piece in read_pieces(path, options, in_metres):
            if piece.parts is None:
                piece = with_labels(piece, label_field)
            yield piece


def _label_field(path: Path, options: ReadOptions) -> int | str | None:
    """`label_column`, if it is to be looked for among the attributes, and not by the reader."""
    column = options.label_column
    if column is None or options.label_file is not None:
        return None
    suffix = path.suffix.lower()
    is_array_column = suffix in _ARRAY_READERS and isinstance(column, int)
    if suffix in text.SUFFIXES or is_array_column:
        return None
    return column


def with_label_file(path: Path, options: ReadOptions) -> ReadOptions:
    """With the label file beside the cloud, if it has one and `label_column` names nothing else."""
    label_file = beside.find_label_file(path)
    if label_file is None or not beside.is_chosen(label_file, options.label_column):
        return options
    return replace(options, label_file=label_file)


def _is_classified(path: Path, options: ReadOptions) -> bool:
    """Whether the scan itself has any code but 0."""
    options = replace(options, label_file=None, attributes=True)
    if path.suffix.lower() in text.SUFFIXES:
        with base.blaming(path):
            if not text.has_classification(path, options):  # which spares parsing it twice
                return False
    with warnings.catch_warnings(action="ignore"):  # the reading that follows gives them
        for piece in _pieces(path, options, in_metres=False):
            if piece.parts is not None and piece.parts.any():
                return True
    return False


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


def cloud_state(path: Path, label_file: Path | None = None) -> list[object]:
    """Values that change when the cloud in a file does, for use as the key of a cache."""
    state: list[object] = list(file_state(path))
    files = gltf_asset.linked_files(path) + beside.field_files(path)
    if label_file is not None:
        files.append(label_file)
    for file in files:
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
    _warn_of_unused_columns(suffix, options)
    if options.label_file is None:
        return READERS[suffix](path, options)
    geometry = READERS[suffix](path, replace(options, label_column=None))
    labels = beside.read_labels(options.label_file, len(geometry.vertices))
    return replace(geometry, labels=labels)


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
        labels = None
        if options.label_file is not None:
            labels = beside.read_labels(options.label_file, blocks.header.point_count)
        start = 0
        for block in blocks.read(options.attributes):
            end = start + len(block.vertices)
            parts = None if labels is None else whole_numbers(labels[start:end])
            start = end
            unit = None
            if in_metres:
                block, unit = to_metres(block, options.unit)
            # Whether 16 bits hold 8-bit colours shows only in the whole file; see `file_scaling`.
            fields = dict(block.fields)
            for name in _COLORS:
                if name in fields:
                    fields[name] = fields[name] / 65535
            yield Cloud(block.vertices, parts=parts, attributes=standardize(fields), unit=unit)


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
