"""Colours for features and for labels."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from point2vec.errors import require
from point2vec.inference.pictures.panel import Colour
from point2vec.inference.pictures.thinning import thinned_rows

_FITTED_ROWS = 30_000
_GOLDEN_TURN = (5**0.5 - 1) / 2  # each step lands in one of the widest gaps left between hues
_SATURATIONS_AND_VALUES = [(0.62, 0.85), (0.85, 1.0), (0.8, 0.62), (0.45, 0.95), (0.5, 0.72)]
_GREY = (160, 160, 160)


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
