"""From a scan's file to the same file with a class for every point."""

import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.atomic import replacing
from point2vec.errors import Point2VecWarning, UserError, require
from point2vec.formats import LAS_SUFFIXES, read_cloud
from point2vec.formats.las_writing import room_for_codes, write_as_las, write_classified
from point2vec.inference.model import Model
from point2vec.inference.prediction_files import mirrored
from point2vec.inference.scenes import SceneRunner, in_file_order, temporary_tile
from point2vec.nn.scene_head import SceneHead

OUTPUT_SUFFIXES = (*LAS_SUFFIXES, ".txt")
_ROWS_AT_ONCE = 1_000_000


class ClassifiedScan(NamedTuple):
    classes: np.ndarray  # (N,), in the file's order
    confidence: np.ndarray  # (N,)
    left_out: np.ndarray  # the file's rows without finite coordinates


def classify_scan(
    model: Model, path: Path, columns: str | None, crops_at_once: int | None
) -> ClassifiedScan:
    assert isinstance(model.head, SceneHead)
    with temporary_tile(path, model.manifest.preprocessing, columns) as tile:
        classes = np.empty(tile.point_count, np.min_scalar_type(len(model.class_names)))
        confidence = np.empty(tile.point_count, np.float32)
        for points, scores in SceneRunner(
            model.encoder, model.manifest.preprocessing, crops_at_once
        ).probabilities(tile, model.head):
            rows = tile.array("rows")[points].copy()  # a view would keep the file mapped
            classes[rows], confidence[rows] = scores.argmax(1), scores.max(1)
        return ClassifiedScan(classes, confidence, tile.left_out())


def scan_features(model: Model, columns: str | None, path: Path) -> np.ndarray:
    """A row for each of the file's, with NaN where it has no point."""
    with temporary_tile(path, model.manifest.preprocessing, columns) as tile:
        runs = SceneRunner(model.encoder, model.manifest.preprocessing).features(tile)
        features = in_file_order(tile, runs, (model.encoder.width,), np.float32)
        return _with_rows_at(features, tile.left_out(), np.nan)


def output_files(paths: list[Path], folder: Path) -> dict[Path, Path]:
    """They mirror the inputs' folders. A scan of another format keeps its suffix before .laz."""
    outputs = {}
    for path, place in mirrored(paths, folder).items():
        name = path.name if _is_las(path) else f"{path.name}.laz"
        if name.lower().endswith(".copc.laz"):  # which the output no longer is
            name = name[: -len(".copc.laz")] + path.suffix
        outputs[path] = place.with_name(name)
    return outputs


def require_room_for_codes(model: Model, source: Path, target: Path) -> None:
    if not _is_las(target):
        return
    point_format, largest_code = room_for_codes(source)
    for name, (code, *_) in zip(model.class_names, model.manifest.parts or (), strict=True):
        remedy = "convert it to LAS 1.4, or " if point_format < 6 else ""
        require(
            code <= largest_code,
            f"{source}: the class {name} is written as {code}, but LAS point format "
            f"{point_format} holds codes up to {largest_code}. To keep that code, "
            f"{remedy}write a .txt file.",
        )


def write_scan(
    model: Model,
    result: ClassifiedScan,
    source: Path,
    target: Path,
    columns: str | None,
    with_confidence: bool,
) -> None:
    first_codes = np.array(model.manifest.first_codes)
    codes = first_codes.astype(np.uint8 if _is_las(target) else np.int32)[result.classes]
    confidence = result.confidence if with_confidence else None
    if _is_las(target) and not _is_las(source):
        with warnings.catch_warnings(action="ignore", category=Point2VecWarning):  # said already
            cloud = read_cloud(source, columns=columns)
    with replacing(target) as draft:
        if not _is_las(target):
            _write_text(draft, codes, confidence, result.left_out)
            return
        try:
            if _is_las(source):
                write_classified(source, draft, codes, confidence)
            else:
                write_as_las(cloud, draft, codes, confidence)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error
        except struct.error as error:
            raise UserError(f"{source}: its records are damaged. Export it again.") from error


def _write_text(
    target: Path, codes: np.ndarray, confidence: np.ndarray | None, left_out: np.ndarray
) -> None:
    """A line for each row of the file, with -1 where it has no point."""
    columns = [_with_rows_at(codes, left_out, -1)]
    if confidence is not None:
        columns.append(_with_rows_at(confidence, left_out, 0))
    with target.open("w") as file:
        for first in range(0, len(columns[0]), _ROWS_AT_ONCE):
            rows = np.column_stack([column[first : first + _ROWS_AT_ONCE] for column in columns])
            np.savetxt(file, rows, fmt=["%d", "%.4f"][: len(columns)])


def _with_rows_at(values: np.ndarray, rows: np.ndarray, filler: float) -> np.ndarray:
    return np.insert(values, rows - np.arange(len(rows)), filler, axis=0) if len(rows) else values


def _is_las(path: Path) -> bool:
    return path.suffix.lower() in LAS_SUFFIXES
