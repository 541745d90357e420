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
from point2vec.utils.errors import require

Colour = tuple[int, int, int]
_MOST_OF_A_TILE = 200_000  # points; the model still sees them all
# The codes that the LAS specification gives to ground, vegetation, buildings, water and the rest.
_LAS_COLOURS: dict[int, Colour] = {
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
_UP_COLUMNS = {"x": 0, "y": 1, "z": 2, "any": 2}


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
        centre = (points.min(axis=0) + points.max(axis=0)) / 2
        points = points - centre
        radius = np.linalg.norm(points, axis=1).max() or 1.0
        # Cycling the axes is a rotation, whereas swapping two would mirror the object.
        shift = _UP_COLUMNS[up_axis] - _UP_COLUMNS[self.up_axis]
        return np.roll(points / radius, shift, axis=1)


def thinned_rows(count: int, limit: int) -> np.ndarray:
    """At most `limit` of `count` rows, repeatably. A fixed stride would stripe a gridded scan."""
    random = np.random.default_rng(0)
    rows = random.choice(count, min(count, limit), replace=False)
    return np.sort(rows)


# Objects


def part_panel(model: Model, cloud: Cloud, title: str, category: str | None) -> Panel:
    labels = model.segment(cloud, category)
    legend = {}
    for part in np.unique(labels).tolist():
        legend[f"part {part}"] = label_colour(part)
    up_axis = model.manifest.preprocessing.up_axis_of(cloud)
    return Panel(title, cloud.points, label_colours(labels), up_axis, legend, labels)


def feature_panels(model: Model, clouds: Sequence[Cloud], titles: Sequence[str]) -> list[Panel]:
    """Colour the patches and spread that: a feature for each point could fill the memory."""
    features = []
    centre_rows = []
    for cloud in clouds:
        patch_features, rows = model.embed_patches(cloud)
        # What all patches of a shape share says which shape it is, and would tint all of them.
        features.append(patch_features - patch_features.mean(0))
        centre_rows.append(rows)
    patch_colours = feature_colours(features)

    preprocessing = replace(model.manifest.preprocessing, channels=())
    panels = []
    for cloud, title, rows, colours in zip(clouds, titles, centre_rows, patch_colours, strict=True):
        points = torch.from_numpy(preprocessing.prepare(cloud, title).points)
        levels = torch.from_numpy(colours).float()
        point_levels = interpolate_all(points[rows], levels, points)
        point_colours = point_levels.round().astype(np.uint8)
        up_axis = preprocessing.up_axis_of(cloud)
        panels.append(Panel(title, cloud.points, point_colours, up_axis))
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
    runner = model.runner()
    hidden_codes = noise_codes(model.manifest.scene_classes)
    with runner.sorted_scan(path, options, hidden_codes) as tile:
        require(tile.point_count, f"{path}: holds no points")
        require(
            show != "errors" or tile.code_counts,
            f"{path}: has no classification to compare with. "
            "Name another field with --label_column.",
        )
        rows = thinned_rows(tile.point_count, _MOST_OF_A_TILE)
        heights = tile.array("points")[rows, 2]
        rows = rows[_is_in_view(heights)]
        is_per_voxel = show == "features"
        compute = runner.features if is_per_voxel else runner.probabilities
        with compute(tile) as averages:
            indices = tile.voxels_of(rows) if is_per_voxel else rows
            pieces = [averages[piece] for piece in np.array_split(indices, 100)]
        points = tile.array("points")[rows]
        codes = tile.array("codes")[rows]
        return TileSample(path, points, codes, np.concatenate(pieces))


def scene_panels(model: SceneModel, show: str, samples: list[TileSample]) -> list[Panel]:
    if show == "errors":
        return [_by_error(model, sample) for sample in samples]
    if show == "classes":
        return [_by_class(model, sample) for sample in samples]
    all_colours = feature_colours([sample.values for sample in samples])
    panels = []
    for sample, colours in zip(samples, all_colours, strict=True):
        panels.append(sample.panel(colours))
    return panels


def _by_class(model: SceneModel, sample: TileSample) -> Panel:
    codes = list(model.codes.values())
    palette = []
    for code in codes:
        if code in _LAS_COLOURS:
            palette.append(_LAS_COLOURS[code])
    distinct_colours = len(set(palette))
    if distinct_colours < len(codes):
        palette = [label_colour(label) for label in range(len(codes))]
    legend = dict(zip(model.class_names, palette, strict=True))
    classes = sample.values.argmax(1)
    colours = np.array(palette, np.uint8)[classes]
    point_codes = np.array(codes)[classes]
    return sample.panel(colours, legend=legend, labels=point_codes)


def _by_error(model: SceneModel, sample: TileSample) -> Panel:
    truth = to_classes(sample.codes, model.manifest.parts or ())
    predicted = sample.values.argmax(1)
    colours = np.empty((len(truth), 3), np.uint8)
    colours[truth == predicted] = _ERRORS["right"]
    colours[truth != predicted] = _ERRORS["wrong"]
    colours[truth == UNLABELLED] = _ERRORS["no label"]
    return sample.panel(colours, legend=_ERRORS)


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
    sample = _sample_of_rows(features)
    is_finite = np.isfinite(sample).all()
    require(is_finite, "The features are not finite. Try an earlier checkpoint.")
    axes = principal_axes(sample, 3)
    low, high = np.percentile(sample @ axes, [2, 98], axis=0)
    middle = (low + high) / 2
    # The floor leaves a component that holds only rounding error in the middle of its range.
    floor = 1e-3 * np.abs(sample).max() or 1.0
    span = np.maximum(high - low, floor)
    colours = []
    for cloud in features:
        components = cloud @ axes
        levels = 0.5 + (components - middle) / span
        # Stopping short of white keeps every point visible on a white page.
        levels = 20 + 215 * levels.clip(0, 1)
        colours.append(levels.round().astype(np.uint8))
    return colours


def _sample_of_rows(features: Sequence[np.ndarray]) -> np.ndarray:
    limit = max(1, _FITTED_ROWS // len(features))
    samples = []
    for cloud in features:
        rows = thinned_rows(len(cloud), limit)
        samples.append(cloud[rows])
    return np.concatenate(samples)


def label_colours(labels: np.ndarray) -> NDArray[np.uint8]:
    """RGB (N, 3) for integer labels (N,)."""
    present, positions = np.unique(labels, return_inverse=True)
    palette = [label_colour(label) for label in present.tolist()]
    return np.array(palette, np.uint8)[positions]


def principal_axes(sample: np.ndarray, count: int) -> NDArray[np.float32]:
    """The directions of most variance (C, count). Those that the sample lacks are zero."""
    from sklearn.decomposition import PCA  # slow to import

    rank = min(count, *sample.shape)
    pca = PCA(rank, random_state=0)
    with np.errstate(invalid="ignore"):  # it divides by the variance, and there may be none
        pca.fit(sample.astype(np.float64))
    axes = np.zeros((sample.shape[1], count), np.float32)
    axes[:, :rank] = pca.components_.T
    return axes


def label_colour(label: int) -> Colour:
    """Always the same for a label, and grey for -1."""
    if label < 0:
        return _GREY
    hue = (0.68 - label * _GOLDEN_TURN) % 1
    shade = label % len(_SATURATIONS_AND_VALUES)
    saturation, value = _SATURATIONS_AND_VALUES[shade]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)
