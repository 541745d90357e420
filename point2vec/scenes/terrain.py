"""The ground that a model has found, and the bumps and pits in it that are something else."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from point2vec.scenes.threads import in_threads
from point2vec.scenes.tile import VOXELS_A_CELL, Tile

_SEARCHED_ROWS = 8  # of cells, to either side of a piece of the tile
_SURE = 0.95  # the least probability of ground that needs no check
_WITNESSES = 10  # voxels of sure ground that a doubtful point is compared with
_PIT_DEPTH = 5  # metres


def ground_around(tile: Tile, is_ground: np.ndarray, piece: slice) -> np.ndarray:
    """The lowest ground point (G, 3) of each voxel in and beside the piece's rows of cells."""
    keys = tile.array("cell_keys")
    ends = np.array([piece.start, piece.stop - 1])
    end_cells = tile.cells_of(tile.voxels_of(ends))
    first_row, last_row = keys[end_cells] >> 32
    rows = np.array([first_row - _SEARCHED_ROWS, last_row + _SEARCHED_ROWS + 1])
    cells = keys.searchsorted(rows << 32)
    first_voxel, end_voxel = tile.array("cell_starts")[cells]
    starts = tile.array("voxel_starts")[first_voxel : end_voxel + 1]

    start = starts[0]
    end = starts[-1]
    ground = start + np.flatnonzero(is_ground[start:end])
    borders = ground.searchsorted(starts)
    has_ground = np.diff(borders) > 0
    firsts = borders[:-1][has_ground]
    return tile.points_at(ground[firsts])


class Outliers(NamedTuple):
    """Points that were called ground, but do not fit into it."""

    points: np.ndarray
    runners_up: np.ndarray
    is_pit: np.ndarray  # the others are bumps


class DoubtfulGround:
    """Gathers the points that are called ground without certainty, to check them afterwards.

    A few points of a bush or a low roof cost an IoU nothing, but raise a hill in the terrain.
    One false echo from under a river digs a pit.
    """

    def __init__(self, tile: Tile) -> None:
        self._tile = tile
        self._is_sure = np.zeros(tile.point_count, bool)
        self._doubts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, points: np.ndarray, probabilities: np.ndarray, runners_up: np.ndarray) -> None:
        """Points (N,) of the ground, and what (N, C) each would be otherwise."""
        is_sure = probabilities >= _SURE
        self._is_sure[points] = is_sure
        self._doubts.append((points[~is_sure], runners_up[~is_sure]))

    def outliers(self, bump_height: float) -> Outliers:
        """The points that lie far above or below all sure ground nearby."""
        points, runners_up = map(np.concatenate, zip(*self._doubts, strict=True))
        is_bump = np.zeros(len(points), bool)
        is_pit = np.zeros(len(points), bool)

        def check(piece: slice) -> None:
            doubts = np.flatnonzero((points >= piece.start) & (points < piece.stop))
            if not len(doubts):
                return
            xyz = self._tile.points_at(points[doubts])
            heights, distances = self._witnesses(xyz[:, :2], piece)
            z = xyz[:, 2]
            # On a slope the highest witness lies uphill, so a slope has no bumps.
            is_bump[doubts] = z > heights.max(1) + bump_height
            # A gully may fall away from its witnesses at 45 degrees.
            depths = heights.min(1) - z
            is_pit[doubts] = depths > distances.max(1) + _PIT_DEPTH

        list(in_threads(check, self._tile.pieces(), max_threads=2))
        is_outlier = is_bump | is_pit
        return Outliers(points[is_outlier], runners_up[is_outlier], is_pit[is_outlier])

    def _witnesses(self, places: np.ndarray, piece: slice) -> tuple[np.ndarray, np.ndarray]:
        """The heights and distances (N, W) of the sure ground that is nearest to places (N, 2).

        Both are infinite for a witness out of reach, so that too few prove nothing.
        """
        ground = ground_around(self._tile, self._is_sure, piece)
        reach = _SEARCHED_ROWS * VOXELS_A_CELL * self._tile.voxel_size
        tree = KDTree(ground[:, :2], balanced_tree=False, compact_nodes=False)
        distances, nearest = tree.query(places, _WITNESSES, distance_upper_bound=reach)
        heights = np.append(ground[:, 2], np.inf)
        return heights[nearest], distances
