"""Objects and scenes as the coloured panels of a picture: by features, parts, classes or errors."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from point2vec.cloud import UNLABELLED, Cloud
from point2vec.formats import ReadOptions
from point2vec.model.inference import interpolate_all
from point2vec.model.model import Model
from point2vec.scenes.codes import noise_codes, to_classes
from point2vec.scenes.model import SceneModel
from point2vec.scenes.sorting import temporary_tile
from point2vec.utils.errors import require

Colour = tuple[int, int, int]
_MOST_OF_A_TILE = 200_000  # points; the model still sees them all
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
    legend = {f"part {part}": label_colour(part) for part in np.unique(labels).tolist()}
    up_axis = model.manifest.preprocessing.up_axis_of(cloud)
    return Panel(title, cloud.points, label_colours(labels), up_axis, legend, labels)


def feature_panels(model: Model, clouds: Sequence[Cloud], titles: Sequence[str]) -> list[Panel]:
    """Colour the patches and spread that: a feature for each point could fill the memory."""
    patches = [model.embed_patches(cloud) for cloud in clouds]
    # What all patches of a shape share says which shape it is, and would give it a tint of its own.
    of_each = feature_colours([features - features.mean(0) for features, _ in patches])
    how, panels = replace(model.manifest.preprocessing, channels=()), []
    for cloud, title, (_, rows), of_patches in zip(clouds, titles, patches, of_each, strict=True):
        queries = torch.from_numpy(how.prepare(cloud, title).points)
        spread = interpolate_all(queries[rows], torch.from_numpy(of_patches).float(), queries)
        colours = spread.round().astype(np.uint8)
        panels.append(Panel(title, cloud.points, colours, how.up_axis_of(cloud)))
    return panels


# Scenes


class TileSample(NamedTuple):
    path: Path
    points: np.ndarray  # (n, 3), z up
    codes: np.ndarray  # (n,), the file's own
    values: np.ndarray  # (n, C): probabilities or features

    def panel(self, colours: np.ndarray, **more: Any) -> Panel:
        return Panel(self.path.name, self.points, colours, "z", is_scene=True, **more)


def sample_tile(model: SceneModel, show: str, options: ReadOptions, path: Path) -> TileSample:
    runner, hidden = model.runner(), noise_codes(model.manifest.scene_classes)
    with temporary_tile(path, runner.preprocessing, options, hidden) as tile:
        require(tile.point_count, f"{path}: holds no points")
        require(
            show != "errors" or tile.code_counts,
            f"{path}: has no classification to compare with. "
            "Name another field with --label_column.",
        )
        rows = thinned_rows(tile.point_count, _MOST_OF_A_TILE)
        rows = rows[_is_in_view(tile.array("points")[rows, 2])]
        of_voxels = show == "features"
        with runner.features(tile) if of_voxels else runner.probabilities(tile) as averages:
            pieces = np.array_split(tile.voxels_of(rows) if of_voxels else rows, 100)
            values = np.concatenate([averages[piece] for piece in pieces])
        return TileSample(path, tile.array("points")[rows], tile.array("codes")[rows], values)


def scene_panels(model: SceneModel, show: str, samples: list[TileSample]) -> list[Panel]:
    if show == "features":
        colours = feature_colours([sample.values for sample in samples])
        return [sample.panel(own) for sample, own in zip(samples, colours, strict=True)]
    return [(_by_error if show == "errors" else _by_class)(model, sample) for sample in samples]


def _by_class(model: SceneModel, sample: TileSample) -> Panel:
    codes = [*model.codes.values()]
    palette = [_USUAL_COLOURS[code] for code in codes if code in _USUAL_COLOURS]
    if len(set(palette)) < len(codes):
        palette = [*map(label_colour, range(len(codes)))]
    classes, legend = sample.values.argmax(1), dict(zip(model.class_names, palette, strict=True))
    colours = np.array(palette, np.uint8)[classes]
    return sample.panel(colours, legend=legend, labels=np.array(codes)[classes])


def _by_error(model: SceneModel, sample: TileSample) -> Panel:
    truth = to_classes(sample.codes, model.manifest.parts or ())
    verdicts = np.where(truth == UNLABELLED, 2, truth != sample.values.argmax(1))
    return sample.panel(np.array([*_ERRORS.values()], np.uint8)[verdicts], legend=_ERRORS)


def _is_in_view(heights: np.ndarray) -> np.ndarray:
    """Noise far above or below would shrink all the rest to a dot."""
    low, high = np.percentile(heights, [2, 98])
    margin = 2 * (high - low) + 10
    return (heights >= low - margin) & (heights <= high + margin)


# Colours


def feature_colours(features: Sequence[np.ndarray]) -> list[NDArray[np.uint8]]:
    """Each cloud's features (N, C) as RGB (N, 3): their first three principal components.

    All clouds share one fit, so a colour means the same in each of them.
    """
    share = max(1, _FITTED_ROWS // len(features))
    sample = np.concatenate([cloud[thinned_rows(len(cloud), share)] for cloud in features])
    require(np.isfinite(sample).all(), "The features are not finite. Try an earlier checkpoint.")
    axes = principal_axes(sample, 3)
    low, high = np.percentile(sample @ axes, [2, 98], axis=0)
    # The floor leaves a component that holds only rounding error in the middle of its range.
    span = np.maximum(high - low, 1e-3 * np.abs(sample).max() or 1.0)
    levels = (0.5 + (cloud @ axes - (low + high) / 2) / span for cloud in features)
    # Stopping short of white keeps every point visible on a white page.
    return [(20 + 215 * level.clip(0, 1)).round().astype(np.uint8) for level in levels]


def label_colours(labels: np.ndarray) -> NDArray[np.uint8]:
    """RGB (N, 3) for integer labels (N,)."""
    present, positions = np.unique(labels, return_inverse=True)
    return np.array([*map(label_colour, present.tolist())], np.uint8)[positions]


def principal_axes(sample: np.ndarray, count: int) -> NDArray[np.float32]:
    """The directions of most variance (C, count). Those that the sample lacks are zero."""
    from sklearn.decomposition import PCA  # slow to import

    with np.errstate(invalid="ignore"):  # it divides by the variance, and there may be none
        pca = PCA(min(count, *sample.shape), random_state=0).fit(sample.astype(np.float64))
    return np.pad(pca.components_.T, [(0, 0), (0, count - pca.n_components_)]).astype(np.float32)


def label_colour(label: int) -> Colour:
    """Always the same for a label, and grey for -1."""
    if label < 0:
        return _GREY
    saturation, value = _SATURATIONS_AND_VALUES[label % len(_SATURATIONS_AND_VALUES)]
    red, green, blue = colorsys.hsv_to_rgb((0.68 - label * _GOLDEN_TURN) % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
