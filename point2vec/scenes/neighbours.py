"""The tiles of a survey lend each other their margins, so that a roof does not end at a cut."""

import hashlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from point2vec.cloud import Cloud, as_columns
from point2vec.data.preprocessing import Preprocessing
from point2vec.formats import ReadOptions
from point2vec.formats.base import Geometry
from point2vec.formats.checks import to_metres
from point2vec.formats.las import Blocks
from point2vec.formats.scan_writing import is_las
from point2vec.scenes.covering import SQUARE_CELLS
from point2vec.scenes.reading import pieces_of
from point2vec.scenes.sorting import voxel_order
from point2vec.scenes.tile import MOST_CELLS, VOXELS_A_CELL, run_starts, voxel_of, voxel_samples
from point2vec.utils.display import progress
from point2vec.utils.errors import Point2VecWarning, UserError, warn

_MARGIN = (SQUARE_CELLS + 4) * VOXELS_A_CELL  # voxels: a whole square of crops, and their rims
_MOST_OVERLAP = 0.5  # of the smaller box. With more, two files are no tiles of one survey.
_CACHED_POINTS = 6_000_000


class _Header(NamedTuple):
    box: np.ndarray  # (2, 3): the least and the greatest x, y and z, in metres
    unit: str | None
    name: str  # which stays the same when the file is moved


class Survey:
    """Finds each tile's neighbours by the bounds in the headers of LAS and LAZ files.

    A tile's context depends on the survey's files alone, and not on which have been classified.
    """

    def __init__(
        self,
        tiles: Sequence[Path],
        preprocessing: Preprocessing,
        options: ReadOptions,
        hidden: Sequence[int],
    ) -> None:
        assert preprocessing.voxel_size is not None
        self._voxel_size = preprocessing.voxel_size
        self._margin = _MARGIN * preprocessing.voxel_size
        self._preprocessing = preprocessing
        self._options = options
        self._hidden = hidden
        self._headers: dict[Path, _Header] = {}
        if len(tiles) > 1 and preprocessing.up_axis == "z":
            for tile in progress(list(filter(is_las, tiles)), "Finding neighbours"):
                with suppress(UserError, OSError), _quietly():  # classifying it reports the cause
                    self._headers[tile] = _header_of(tile, options)
        self._paths = list(self._headers)
        self._boxes = np.array([header.box for header in self._headers.values()])
        self._rims: OrderedDict[Path, list[Cloud]] = OrderedDict()  # the latest comes last
        self._unreadable: set[Path] = set()

    def context_names(self, tile: Path) -> list[str]:
        """Of the neighbours, less any that have proved unreadable."""
        paths = set(self._neighbours(tile)) - self._unreadable
        return sorted(self._headers[path].name for path in paths)

    def around(self, tile: Path, box: np.ndarray) -> Iterator[Cloud]:
        """The neighbours' points that lie outside the tile's box (2, 2), and within the margin."""
        neighbours = self._neighbours(tile)
        neighbours.sort(key=lambda path: path not in self._rims)  # before others push them out
        for path in neighbours:
            for cloud in self._rim_of(path):
                distances = _outside(box, cloud.points)
                is_context = (distances > 0) & (distances <= self._margin)
                if is_context.any():
                    yield cloud.take(is_context)

    def _neighbours(self, tile: Path) -> list[Path]:
        if tile not in self._headers:
            return []
        header = self._headers[tile]
        overlaps = _overlaps(header.box, self._boxes)
        is_near = (overlaps > -self._margin).all(1)
        shared_areas = _area(overlaps.clip(0))
        areas = _area(np.ptp(self._boxes, axis=1))
        own_area = _area(np.ptp(header.box, axis=0))
        smaller_areas = areas.clip(max=own_area)
        is_beside = shared_areas <= _MOST_OVERLAP * smaller_areas
        neighbours = []
        for index in np.flatnonzero(is_near & is_beside):
            path = self._paths[index]
            # Where two headers of one survey disagree, one is false, and its heights would mislead.
            has_same_unit = self._headers[path].unit == header.unit
            if has_same_unit and path != tile:
                neighbours.append(path)
        return neighbours

    def _rim_of(self, path: Path) -> list[Cloud]:
        if path in self._unreadable:
            return []
        if path not in self._rims:
            try:
                with _quietly():
                    self._rims[path] = list(self._read_rim(path))
            except (UserError, OSError):
                warn(f"{path}: cannot be read, so the tiles beside it have less context.")
                self._unreadable.add(path)
                return []
        self._rims.move_to_end(path)
        rim = self._rims[path]
        while self._cached_points() > _CACHED_POINTS:
            self._rims.popitem(last=False)
        return rim

    def _cached_points(self) -> int:
        return sum(len(cloud.points) for rim in self._rims.values() for cloud in rim)

    def _read_rim(self, path: Path) -> Iterator[Cloud]:
        """All that another tile may need of this one."""
        box = self._headers[path].box[:, :2]
        # A neighbour that overlaps this file needs points from deeper inside it.
        overlaps = [0.0]
        for other in self._neighbours(path):
            other_box = self._headers[other].box[:, :2]
            overlaps.append(_overlaps(box, other_box).min())
        depth = self._margin + max(overlaps)
        channel_names = self._preprocessing.channel_names
        for piece in pieces_of(path, self._preprocessing, self._options, self._hidden):
            points = piece.cloud.points
            is_on_grid = abs(points[:, 2]) < MOST_CELLS * self._voxel_size
            is_in_rim = abs(_outside(box, points)) <= depth
            rows = np.flatnonzero(is_in_rim & is_on_grid & ~piece.is_hidden)
            if len(rows):
                cloud = piece.cloud.take(rows[_thinned(points[rows], self._voxel_size)])
                yield Cloud(
                    cloud.points, attributes=as_columns(cloud.attributes, channel_names, path)
                )


def _quietly() -> warnings.catch_warnings:
    """A file gives its warnings when it is classified itself."""
    return warnings.catch_warnings(action="ignore", category=Point2VecWarning)


def _header_of(path: Path, options: ReadOptions) -> _Header:
    with path.open("rb") as file:
        blocks = Blocks(file, path)
    corners = np.array([blocks.header.mins, blocks.header.maxs])
    in_metres, unit = to_metres(Geometry(corners, units=blocks.units), options.unit)
    facts = path.stat().st_size, blocks.count, corners.tolist()
    return _Header(in_metres.vertices, unit, hashlib.sha256(str(facts).encode()).hexdigest()[:16])


def _overlaps(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The sides (..., D) that a box (2, D) shares with others (..., 2, D). A gap is negative."""
    low, high = box
    shared_low = np.maximum(low, others[..., 0, :])
    shared_high = np.minimum(high, others[..., 1, :])
    return shared_high - shared_low


def _area(sides: np.ndarray) -> np.ndarray:
    return sides[..., 0] * sides[..., 1]


def _outside(box: np.ndarray, points: np.ndarray) -> np.ndarray:
    """How far each point lies outside a box (2, 2), along x or y. Inside, that is negative."""
    (left, bottom), (right, top) = box
    x, y, _ = points.T
    along_x = np.maximum(left - x, x - right)
    along_y = np.maximum(bottom - y, y - top)
    return np.maximum(along_x, along_y)


def _thinned(points: np.ndarray, voxel_size: float) -> np.ndarray:
    """The rows of those points of each voxel that the network looks at."""
    order = voxel_order(points, voxel_size)
    starts = run_starts(voxel_of(points.take(order, 0), voxel_size))
    ends = np.append(starts[1:], len(points))
    is_seen = np.zeros(len(points), bool)
    is_seen[voxel_samples(starts, ends, ends - starts)] = True
    return order[is_seen]
