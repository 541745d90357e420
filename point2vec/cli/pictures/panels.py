"""Objects and scenes as the coloured panels of a picture: by features, parts, classes or errors."""

import colorsys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.model.model import Model, SceneModel, interpolate_all
from point2vec.scenes.dataset import to_classes
from point2vec.scenes.predict import Runs, temporary_tile
from point2vec.utils.errors import require

Colour = tuple[int, int, int]
# Scenes

_MOST_OF_A_TILE = 200_000  # of a tile; the model still sees them all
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
# Colours

_FITTED_ROWS = 30_000
_GOLDEN_TURN = (5**0.5 - 1) / 2  # each step lands in one of the widest gaps left between hues
_SATURATIONS_AND_VALUES = [(0.62, 0.85), (0.85, 1.0), (0.8, 0.62), (0.45, 0.95), (0.5, 0.72)]
_GREY = (160, 160, 160)


@dataclass
class Panel:
    title: str
    points: NDArray[np.float64]  # (N, 3), in the file's own frame
    colours: NDArray[np.uint8]  # (N, 3)
    up_axis: str  # "x", "y", "z" or "any"
    legend: dict[str, Colour] | None = None
    labels: NDArray[np.int64] | None = None  # (N,)
    is_scene: bool = False  # and so is seen from above

    def normalised(self, up_axis: str, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The points in `rows`, centred, fitted to the unit sphere and with `up_axis` up."""
        points = self.points[rows]
        points = points - (points.min(axis=0) + points.max(axis=0)) / 2
        radius = np.linalg.norm(points, axis=1).max() or 1.0
        wanted, own = ("xyz".index(axis.replace("any", "z")) for axis in (up_axis, self.up_axis))
        # Cycling the axes is a rotation, whereas swapping two would mirror the object.
        return np.roll(points / radius, wanted - own, axis=1)


def thinned_rows(count: int, limit: int) -> np.ndarray:
    """At most `limit` of `count` rows, repeatably. A fixed stride would stripe a gridded scan."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, limit), replace=False))


# Objects


def part_panel(model: Model, cloud: Cloud, title: str, category: str | None) -> Panel:
    labels = model.segment(cloud, category)
    present = np.unique(labels)
    colours = label_colours(present).tolist()
    legend = {f"part {part}": tuple(rgb) for part, rgb in zip(present, colours, strict=True)}
    up_axis = model.manifest.preprocessing.up_axis
    return Panel(title, cloud.points, label_colours(labels), up_axis, legend, labels)


def feature_panels(model: Model, clouds: Sequence[Cloud], titles: Sequence[str]) -> list[Panel]:
    """Colour the patches and spread that: a feature for each point could fill the memory."""
    patches = [model.embed_patches(cloud) for cloud in clouds]
    # What all patches of a shape share says which shape it is, and would give it a tint of its own.
    colours = feature_colours([features - features.mean(0) for features, _ in patches])
    up_axis, panels = model.manifest.preprocessing.up_axis, []
    for cloud, title, (_, rows), of_patches in zip(clouds, titles, patches, colours, strict=True):
        queries = torch.from_numpy(Preprocessing().prepare(cloud, title).points)
        spread = interpolate_all(queries[rows], torch.from_numpy(of_patches).float(), queries)
        panels.append(Panel(title, cloud.points, spread.round().astype(np.uint8), up_axis))
    return panels


class TileSample(NamedTuple):
    path: Path
    points: np.ndarray  # (n, 3), z up
    codes: np.ndarray  # (n,), the file's own
    values: np.ndarray  # (n, C): probabilities or features


def sample_tile(model: SceneModel, show: str, options: ReadOptions, path: Path) -> TileSample:
    runner = model.runner()
    with temporary_tile(path, runner.how, options) as tile:
        require(tile.point_count, f"{path}: holds no points")
        require(
            show != "errors" or tile.code_counts,
            f"{path}: has no classification to compare with. "
            "Name another field with --label_column.",
        )
        rows = thinned_rows(tile.point_count, _MOST_OF_A_TILE)
        rows = rows[_is_in_view(tile.array("points")[rows, 2])]
        runs = runner.features(tile) if show == "features" else runner.probabilities(tile)
        values = np.concatenate([*_at_rows(runs, rows)])
        return TileSample(path, tile.array("points")[rows], tile.array("codes")[rows], values)


def scene_panels(model: SceneModel, show: str, samples: list[TileSample]) -> list[Panel]:
    if show == "features":
        colours = feature_colours([sample.values for sample in samples])
        return [_panel(sample, own) for sample, own in zip(samples, colours, strict=True)]
    return [(_by_error if show == "errors" else _by_class)(model, sample) for sample in samples]


def _by_class(model: SceneModel, sample: TileSample) -> Panel:
    codes = [*model.codes.values()]
    palette = [_USUAL_COLOURS[code] for code in codes if code in _USUAL_COLOURS]
    if len(set(palette)) < len(codes):
        palette = [*map(tuple, label_colours(range(len(codes))).tolist())]
    classes, legend = sample.values.argmax(1), dict(zip(model.class_names, palette, strict=True))
    return _panel(sample, np.array(palette)[classes], legend, np.array(codes)[classes])


def _by_error(model: SceneModel, sample: TileSample) -> Panel:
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


def feature_colours(features: Sequence[np.ndarray]) -> list[NDArray[np.uint8]]:
    """Each cloud's features (N, C) as RGB (N, 3): their first three principal components.

    All clouds share one fit, so a colour means the same in each of them.
    """
    share = max(1, _FITTED_ROWS // len(features))
    sample = np.concatenate([cloud[thinned_rows(len(cloud), share)] for cloud in features])
    require(np.isfinite(sample).all(), "The features are not finite. Try an earlier checkpoint.")
    axes = _principal_axes(sample)
    low, high = np.percentile(sample @ axes, [2, 98], axis=0)
    # The floor leaves a component that holds only rounding error in the middle of its range.
    span = np.maximum(high - low, 1e-3 * np.abs(sample).max() or 1.0)
    levels = (0.5 + (cloud @ axes - (low + high) / 2) / span for cloud in features)
    # Stopping short of white keeps every point visible on a white page.
    return [(20 + 215 * level.clip(0, 1)).round().astype(np.uint8) for level in levels]


def label_colours(labels: ArrayLike) -> NDArray[np.uint8]:
    """RGB (N, 3) for integer labels (N,). A label always has the same colour, and -1 is grey."""
    present, positions = np.unique(labels, return_inverse=True)
    palette = np.array([_label_colour(int(label)) for label in present], np.uint8)
    return palette.reshape(-1, 3)[positions]


def _principal_axes(sample: np.ndarray) -> NDArray[np.float32]:
    """The directions of most variance (C, 3), with columns of zeros if C < 3."""
    centred = sample - sample.mean(axis=0, dtype=np.float64)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors[:, :-4:-1]
    axes *= np.sign([axis[np.abs(axis).argmax()] for axis in axes.T])  # eigh's signs are arbitrary
    return np.pad(axes, [(0, 0), (0, 3 - axes.shape[1])]).astype(np.float32)


def _label_colour(label: int) -> Colour:
    if label < 0:
        return _GREY
    saturation, value = _SATURATIONS_AND_VALUES[label % len(_SATURATIONS_AND_VALUES)]
    red, green, blue = colorsys.hsv_to_rgb((0.68 - label * _GOLDEN_TURN) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
