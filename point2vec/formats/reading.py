"""Picks the reader for a file, and checks what it returns."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from point2vec.cloud import Cloud
from point2vec.errors import UserError, require, warn
from point2vec.formats import glb, hdf5, las, npy, obj, off, pcd, ply, stl, text
from point2vec.formats.geometry import Geometry
from point2vec.formats.limits import check_count
from point2vec.formats.surface import sample_surface

# A reader's UserError continues a sentence that starts with the file's path.
READERS: dict[str, Callable[[Path], Geometry]] = {
    ".csv": text.read,
    ".glb": glb.read,
    ".h5": hdf5.read,
    ".hdf5": hdf5.read,
    ".las": las.read,
    ".laz": las.read,
    ".npy": npy.read,
    ".npz": npy.read_archive,
    ".obj": obj.read,
    ".off": off.read,
    ".pcd": pcd.read,
    ".ply": ply.read,
    ".pts": text.read,
    ".stl": stl.read,
    ".tsv": text.read,
    ".txt": text.read,
    ".xyz": text.read,
}
SUFFIXES = frozenset(READERS)


def read_points(
    path: str | os.PathLike[str], *, columns: str | Sequence[str | int] | None = None
) -> np.ndarray:
    """Read a file as float64 (N, 3) in its own frame. A mesh is sampled on its surface.

    Non-finite points are dropped with a warning. Any other problem is a `UserError`.
    """
    return read_cloud(path, columns=columns, attributes=False).points


def read_cloud(
    path: str | os.PathLike[str],
    label_column: int | str | None = None,
    *,
    columns: str | Sequence[str | int] | None = None,
    attributes: bool = True,
) -> Cloud:
    """Like `read_points`, but also tell the file's kind, its dropped rows and its labels.

    `label_column` is a text file's column: an index from 0, or from -1 at the end, or a name.
    """
    require(columns is None, f"{path}: no reader takes --columns yet")
    try:
        # Damaged bytes can be any number, and the checks below deal with that.
        with np.errstate(all="ignore"):
            geometry = _read_geometry(Path(path), label_column)
            check_count(len(geometry.vertices))
            finite = _finite_rows(geometry.vertices)
            if geometry.triangles is not None and len(geometry.triangles):
                cloud = Cloud(sample_surface(geometry.vertices, geometry.triangles), kind="mesh")
                dropped = "vertices and their faces"
            else:
                cloud = _point_cloud(geometry, finite)
                dropped = "points"
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror or error})") from error
    if finite is not None:
        count = len(finite) - np.count_nonzero(finite)
        warn(f"{path}: dropped {count} of {len(finite)} {dropped} as non-finite (NaN or infinite)")
    return cloud


def _read_geometry(path: Path, label_column: int | str | None) -> Geometry:
    require(path.exists(), "does not exist")
    require(path.is_file(), "is not a file")
    suffix = path.suffix.lower()
    require(suffix in READERS, f"has an unknown format. Readable are {' '.join(sorted(READERS))}")
    require(path.stat().st_size, "is empty")
    reader = READERS[suffix]
    if label_column is None:
        return reader(path)
    require(reader is text.read, "has no label column: labels are read from text files only")
    return text.read(path, label_column)


def _finite_rows(vertices: np.ndarray) -> np.ndarray | None:
    """Which rows are finite, or None if all are."""
    require(len(vertices), "holds no points")
    is_finite = np.isfinite(vertices)
    if is_finite.all():
        return None
    finite = is_finite.all(axis=1)
    require(finite.any(), f"holds no finite points: all {len(finite)} are NaN or infinite")
    return finite


def _point_cloud(geometry: Geometry, finite: np.ndarray | None) -> Cloud:
    kept = slice(None) if finite is None else finite
    points = np.ascontiguousarray(geometry.vertices[kept])
    require((points != points[0]).any(), "is degenerate: it has only one distinct point")
    labels = None if geometry.labels is None else _whole_numbers(geometry.labels[kept])
    return Cloud(points, parts=labels, finite=finite)


def _whole_numbers(values: np.ndarray) -> np.ndarray:
    labels = values.astype(np.int64)
    if (wrong := values[labels != values]).size:
        raise UserError(f"has the label {wrong[0]}, not a whole number. Is the label column right?")
    return labels
