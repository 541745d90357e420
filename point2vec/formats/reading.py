"""Picks the reader for a file, and checks what it returns."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import UserError, require, warn
from point2vec.formats import e57, gltf, hdf5, las, npy, obj, off, pcd, ply, ptx, raw, stl, text
from point2vec.formats.attributes import standardize
from point2vec.formats.columns import parse_columns
from point2vec.formats.geometry import Geometry, Request
from point2vec.formats.limits import check_count, require_points
from point2vec.formats.pitfalls import find_pitfalls
from point2vec.formats.surface import sample_surface

TEXT_SUFFIXES = (
    ".asc",
    ".csv",
    ".neu",
    ".pts",
    ".tsv",
    ".txt",
    ".xyz",
    ".xyzi",
    ".xyzn",
    ".xyzrgb",
)
# A reader's UserError continues a sentence that starts with the file's path.
Reader = Callable[[Path, Request], Geometry]
_TABLE_READERS: dict[str, Reader] = {  # these take `columns`
    **dict.fromkeys(TEXT_SUFFIXES, text.read),
    ".bin": raw.read,
    ".h5": hdf5.read,
    ".hdf5": hdf5.read,
    ".npy": npy.read,
    ".npz": npy.read_archive,
}
READERS: dict[str, Reader] = {
    **_TABLE_READERS,
    ".e57": e57.read,
    ".glb": gltf.read,
    ".gltf": gltf.read,
    ".las": las.read,
    ".laz": las.read,
    ".obj": obj.read,
    ".off": off.read,
    ".pcd": pcd.read,
    ".ply": ply.read,
    ".ptx": ptx.read,
    ".stl": stl.read,
}
SUFFIXES = frozenset(READERS)


def read_points(
    path: str | os.PathLike[str], *, columns: str | Sequence[str | int] | None = None
) -> np.ndarray:
    """Read a file as float64 (N, 3) in its own frame. A mesh is sampled on its surface.

    `columns` is as for `read_cloud`. Non-finite points are dropped with a warning. Any other
    problem is a `UserError`.
    """
    return read_cloud(path, columns=columns, attributes=False).points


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
    request = Request(None if columns is None else parse_columns(columns), label_column, attributes)
    with blaming(path):
        return checked_cloud(read_geometry(Path(path), request), path, attributes)


@contextmanager
def blaming(path: object) -> Iterator[None]:
    """Begin each reader's message with the file's path."""
    try:
        with np.errstate(all="ignore"):  # damaged bytes can be any number, and checks follow
            yield
    except UserError as error:
        raise type(error)(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error


def checked_cloud(geometry: Geometry, path: object, attributes: bool) -> Cloud:
    check_count(len(geometry.vertices))
    finite = _finite_rows(geometry.vertices)
    if geometry.triangles is not None and len(geometry.triangles):
        cloud = sample_surface(geometry, attributes)
    else:
        cloud = _point_cloud(geometry, finite)
    for pitfall in find_pitfalls(geometry, finite, cloud):
        warn(f"{path}: {pitfall}")
    across, up = geometry.units
    return replace(cloud, name=str(path), metres=(across.metres, up.metres))


def read_geometry(path: Path, request: Request) -> Geometry:
    require(path.exists(), "does not exist")
    require(path.is_file(), "is not a file")
    suffix = path.suffix.lower()
    require(suffix in READERS, f"has an unknown format. Readable are {' '.join(sorted(READERS))}")
    require(path.stat().st_size, "is empty")
    require(
        request.label_column is None or suffix in TEXT_SUFFIXES,
        "has no label column: labels are read from text files only",
    )
    warn_of_unused_columns(suffix, request)
    return READERS[suffix](path, request)


def warn_of_unused_columns(suffix: str, request: Request) -> None:
    """Without the path, so that a folder of such files warns once."""
    if request.columns and suffix not in _TABLE_READERS:
        warn(f"--columns does not apply to {suffix} files, which say where their coordinates are.")


def _finite_rows(vertices: np.ndarray) -> np.ndarray | None:
    """Which rows are finite, or None if all are."""
    require_points(len(vertices))
    is_finite = np.isfinite(vertices)
    if is_finite.all():
        return None
    finite = is_finite.all(axis=1)
    require(finite.any(), f"holds no finite points: all {len(finite)} are NaN or infinite")
    return finite


def _point_cloud(geometry: Geometry, finite: np.ndarray | None) -> Cloud:
    kept = slice(None) if finite is None else finite
    points = np.ascontiguousarray(geometry.vertices[kept])
    require(
        (points[-1] != points[0]).any() or (points != points[0]).any(),
        "is degenerate: it has only one distinct point",
    )
    labels = None if geometry.labels is None else _whole_numbers(geometry.labels[kept])
    attributes = standardize({name: values[kept] for name, values in geometry.fields.items()})
    return Cloud(points, parts=labels, attributes=attributes, finite=finite)


def _whole_numbers(values: np.ndarray) -> np.ndarray:
    labels = values.astype(np.int64)
    if (wrong := values[labels != values]).size:
        raise UserError(f"has the label {wrong[0]}, not a whole number. Is the label column right?")
    return labels
