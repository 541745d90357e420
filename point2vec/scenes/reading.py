"""Reads a scan of any size in pieces, which are in metres and z up."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.cloud import NOT_PROJECTED, UNLABELLED, Cloud
from point2vec.data.preprocessing import Preprocessing, require_valid
from point2vec.formats import ReadOptions, read_scan, with_labels
from point2vec.formats.base import UNITS
from point2vec.scenes.tile import POINTS_AT_ONCE
from point2vec.utils.errors import require


class Piece(NamedTuple):
    cloud: Cloud
    codes: np.ndarray  # the scan's own
    is_hidden: np.ndarray  # from the model
    finite: np.ndarray | None  # of the whole file, in its first piece


def name_of(scan: Path | Cloud) -> str:
    return "cloud" if isinstance(scan, Cloud) else str(scan)


def pieces_of(
    scan: Path | Cloud, preprocessing: Preprocessing, options: ReadOptions, hidden: Sequence[int]
) -> Iterator[Piece]:
    """Withheld points and those with a `hidden` code are marked as hidden."""
    for block in _blocks_of(scan, options):
        block = _upright(block, preprocessing, name_of(scan))
        finite = block.finite  # only a file that is read in one block has such rows
        for start in range(0, len(block.points), POINTS_AT_ONCE):
            cloud = block.take(slice(start, start + POINTS_AT_ONCE))
            codes = _classification(cloud, options)
            is_withheld = cloud.attributes.get("withheld", 0) == 1
            yield Piece(cloud, codes, np.isin(codes, hidden) | is_withheld, finite)
            finite = None


def _blocks_of(scan: Path | Cloud, options: ReadOptions) -> Iterable[Cloud]:
    if isinstance(scan, Cloud):
        return [_with_unit(scan, options)]
    return read_scan(scan, options)


def _with_unit(cloud: Cloud, options: ReadOptions) -> Cloud:
    if options.unit is None:
        return cloud
    require(cloud.unit is None, f"cloud: is in {cloud.unit}, as it says itself. Leave `unit` out.")
    name, metres = UNITS[options.unit]
    return replace(cloud, unit=name, metres=(metres, metres))


def _upright(cloud: Cloud, preprocessing: Preprocessing, name: str) -> Cloud:
    """The cloud in metres, and z up."""
    require_valid(cloud, preprocessing.channel_names, name)
    horizontal, vertical = cloud.metres
    require(horizontal and vertical, f"{name}: {NOT_PROJECTED}. Project it to metres first.")
    points = cloud.points
    if horizontal != 1 or vertical != 1:
        scales = np.array([horizontal, horizontal, vertical])
        points = points * scales

    attributes = dict(cloud.attributes)
    shift = 2 - "xyz".index(preprocessing.up_axis)  # cycling the axes is a rotation
    if shift:
        points = np.roll(points, shift, axis=1)
        if "normal" in attributes:
            attributes["normal"] = np.roll(attributes["normal"], shift, axis=1)
    return replace(cloud, points=points, attributes=attributes)


def _classification(cloud: Cloud, options: ReadOptions) -> np.ndarray:
    """The scan's own class codes, even if another column holds the labels for training."""
    label_column = str(options.label_column).lower()
    if label_column != "classification":
        unlabelled = replace(cloud, parts=None)
        cloud = with_labels(unlabelled, None)
    if cloud.parts is None:
        return np.full(len(cloud.points), UNLABELLED, np.int32)
    return cloud.parts.astype(np.int32)
