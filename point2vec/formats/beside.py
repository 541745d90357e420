"""Files beside a cloud that have a row for each of its points: labels, and further arrays.

Semantic3D has NAME.labels, SemanticKITTI labels/NAME.label, ShapeNetPart points_label/NAME.seg,
and Pointcept a folder for each cloud, with coord.npy, color.npy and segment.npy.
"""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from point2vec.cloud import UNLABELLED
from point2vec.formats import arrays, base
from point2vec.formats.base import Geometry, ReadOptions
from point2vec.formats.decoding import open_text
from point2vec.utils.errors import UserError, require

LABEL_SUFFIXES = (".labels", ".label", ".seg")
LABEL_ARRAYS = ("labels.npy", "segment.npy", "label.npy")
POINT_ARRAYS = frozenset(f"{name}.npy" for name in arrays.ARRAY_NAMES)
_MESH_SUFFIXES = (".glb", ".gltf", ".obj", ".off", ".stl")  # a .seg beside these labels faces
_LABEL_FOLDERS = ("labels", "label", "seg", "{}_label", "{}_labels")  # {} is the points' folder
_FIELD_ARRAY = re.compile(
    r"(colou?rs?|rgb|normals?|intensity|strength|labels?|instance|segment\d*|semantic\w*)\.npy"
)
_CODE_BITS = 0xFFFF  # SemanticKITTI keeps an instance's number in the upper half
_TOP_BYTES = 1024


def is_chosen(label_file: Path, label_column: int | str | None) -> bool:
    """`label_column` may name a label file as "labels", or by its kind, as in seg or segment."""
    if label_column in (None, "labels"):
        return True
    if label_file.suffix == ".npy":
        return label_column == label_file.stem
    return f".{label_column}" == label_file.suffix


def find_label_file(path: Path, exists: Callable[[str], bool] = os.path.isfile) -> Path | None:
    """The file with this cloud's labels. A listing's own `exists` spares the system calls."""
    if path.suffix.lower() in _MESH_SUFFIXES:
        return None
    for candidate in _label_candidates(path):
        if exists(candidate):
            return Path(candidate)
    return None


def _label_candidates(path: Path) -> Iterator[str]:
    """Absolute paths, as text, since making a `Path` of each would slow a large listing."""
    folder, name = os.path.split(os.path.abspath(path))  # noqa: PTH100
    if name in POINT_ARRAYS:
        for array_name in LABEL_ARRAYS:
            yield f"{folder}{os.sep}{array_name}"
    stem = path.stem
    for suffix in LABEL_SUFFIXES:
        yield f"{folder}{os.sep}{stem}{suffix}"
    parent, folder_name = os.path.split(folder)
    for pattern in _LABEL_FOLDERS:
        label_folder = os.path.join(parent, pattern.format(folder_name))  # noqa: PTH118
        for suffix in LABEL_SUFFIXES:
            yield f"{label_folder}{os.sep}{stem}{suffix}"


def read_labels(file: Path, point_count: int) -> np.ndarray:
    """A label for each of the `point_count` rows of the cloud's file, as float64."""
    with base.blaming(f"its label file {file}"):
        labels = _read_values(file)
        is_one_column = labels.ndim == 1 or labels.shape[1:] == (1,)
        require(is_one_column, f"must have one value a point, but has the shape {labels.shape}.")
        require(
            len(labels) == point_count,
            f"has {len(labels):,} labels for {point_count:,} points. Is one of the two files "
            "truncated, or of another cloud?",
        )
    labels = labels.ravel().astype(np.float64)
    return np.nan_to_num(labels, copy=False, nan=UNLABELLED)


def _read_values(file: Path) -> np.ndarray:
    if file.suffix == ".npy":
        array = arrays.describe_npy(file)
        require(array.dtype.kind in "biuf", f"holds values of type {array.dtype}, not numbers")
        base.check_unpacked_size(array.nbytes, file)
        return array.load()
    with file.open("rb") as stream:
        top = stream.read(_TOP_BYTES)
    if file.suffix == ".label" and b"\0" in top:
        require(file.stat().st_size % 4 == 0, "is truncated: it must have 4 bytes a point.")
        return np.fromfile(file, "<u4") & _CODE_BITS
    base.check_line_count(file)
    try:
        with open_text(file) as text, warnings.catch_warnings(action="ignore"):  # of an empty file
            return np.loadtxt(text, ndmin=2)
    except ValueError as error:
        raise UserError(f"must have one whole number a line ({error!s:.100})") from error


def field_files(path: Path) -> list[Path]:
    """For a file such as coord.npy, the arrays beside it that describe the same points.

    One of them must be named like a field, or else they may all be clouds of their own.
    """
    if path.name not in POINT_ARRAYS:
        return []
    others = sorted(path.parent.glob("[!.]*.npy"))
    others = [file for file in others if file.name not in POINT_ARRAYS]
    if not any(_FIELD_ARRAY.fullmatch(file.name) for file in others):
        return []
    point_count = _row_count(path)
    files = []
    for file in others:
        if _FIELD_ARRAY.fullmatch(file.name) or _row_count(file) == point_count:
            files.append(file)
    return files


def _row_count(file: Path) -> int | None:
    try:
        shape = arrays.describe_npy(file).shape
    except (UserError, OSError):
        return None  # reading it reports the cause
    return shape[0] if shape else None


def read_npy(path: Path, options: ReadOptions) -> Geometry:
    """An NPY file, with any `field_files` as the further arrays of an NPZ file."""
    cloud_array = arrays.describe_npy(path)
    members = {path.stem: cloud_array}
    files = field_files(path) if options.attributes else []
    for file in files:
        with base.blaming(f"{file.name} beside it"):
            array = arrays.describe_npy(file)
            require(
                array.shape[:1] == cloud_array.shape[:1],
                f"has the shape {array.shape}, and the points have {cloud_array.shape}. "
                "It must have a row for each point.",
            )
        members[file.stem] = array
    return arrays.read_arrays(members, path, options)
