"""A tile as a panel of a picture: by its classes, by its errors, or by its features."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.cloud import UNLABELLED
from point2vec.datasets.class_codes import to_classes
from point2vec.errors import require
from point2vec.inference.model import Model
from point2vec.inference.pictures import Panel, feature_colours, label_colours
from point2vec.inference.pictures.panel import Colour
from point2vec.inference.pictures.thinning import thinned_rows
from point2vec.inference.scenes import Runs, SceneRunner, temporary_tile
from point2vec.nn.scene_head import SceneHead

MOST_POINTS = 200_000  # of a tile; the model still sees them all
# The codes that the LAS specification gives to ground, vegetation, buildings, water and the rest.
_USUAL_COLOURS: dict[int, Colour] = {
    1: (230, 140, 40),
    2: (205, 190, 160),
    **dict.fromkeys([3, 4, 5], (60, 140, 70)),
    6: (200, 70, 70),
    9: (80, 140, 220),
}
_ERRORS: dict[str, Colour] = {
    "right": (190, 200, 210),
    "wrong": (220, 30, 30),
    "no label": (250, 225, 150),
}


class TileSample(NamedTuple):
    path: Path
    points: np.ndarray  # (n, 3), z up
    codes: np.ndarray  # (n,), the file's own
    values: np.ndarray  # (n, C): probabilities or features


def sample_tile(
    model: Model, show: str, columns: str | None, label_column: int | str | None, path: Path
) -> TileSample:
    with temporary_tile(path, model.manifest.preprocessing, columns, label_column) as tile:
        require(tile.point_count, f"{path}: holds no points")
        require(
            show != "errors" or tile.code_counts,
            f"{path}: has no classification to compare with. "
            "Name another field with --label_column.",
        )
        rows = thinned_rows(tile.point_count, MOST_POINTS)
        rows = rows[_is_in_view(tile.array("points")[rows, 2])]
        if show == "features":
            runs = SceneRunner(model.encoder, model.manifest.preprocessing).features(tile)
        else:
            assert isinstance(model.head, SceneHead)
            runs = SceneRunner(model.encoder, model.manifest.preprocessing).probabilities(
                tile, model.head
            )
        values = np.concatenate([*_at_rows(runs, rows)])
        return TileSample(path, tile.array("points")[rows], tile.array("codes")[rows], values)


def scene_panels(model: Model, show: str, samples: list[TileSample]) -> list[Panel]:
    if show == "features":
        colours = feature_colours([sample.values for sample in samples])
        return [_panel(sample, own) for sample, own in zip(samples, colours, strict=True)]
    return [(_by_error if show == "errors" else _by_class)(model, sample) for sample in samples]


def _by_class(model: Model, sample: TileSample) -> Panel:
    codes = model.manifest.first_codes
    palette = [_USUAL_COLOURS[code] for code in codes if code in _USUAL_COLOURS]
    if len(set(palette)) < len(codes):
        palette = [*map(tuple, label_colours(range(len(codes))).tolist())]
    classes, legend = sample.values.argmax(1), dict(zip(model.class_names, palette, strict=True))
    return _panel(sample, np.array(palette)[classes], legend, np.array(codes)[classes])


def _by_error(model: Model, sample: TileSample) -> Panel:
    truth = to_classes(sample.codes, model.manifest.parts or ())
    verdicts = np.where(truth == UNLABELLED, 2, truth != sample.values.argmax(1))
    return _panel(sample, np.array([*_ERRORS.values()])[verdicts], _ERRORS)


def _panel(
    sample: TileSample,
    colours: np.ndarray,
    legend: dict[str, Colour] | None = None,
    labels: np.ndarray | None = None,
) -> Panel:
    name, colours = sample.path.name, colours.astype(np.uint8)
    return Panel(name, sample.points, colours, "z", legend, labels, is_scene=True)


def _is_in_view(heights: np.ndarray) -> np.ndarray:
    """Noise far above or below would shrink all the rest to a dot."""
    low, high = np.percentile(heights, [2, 98])
    margin = 2 * (high - low) + 10
    return (heights >= low - margin) & (heights <= high + margin)


def _at_rows(runs: Runs, rows: np.ndarray) -> Iterator[np.ndarray]:
    for points, values in runs:
        yield values[rows[slice(*rows.searchsorted([points.start, points.stop]))] - points.start]
