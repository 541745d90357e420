"""Finds the ground that a tile shares with the tiles that a model was trained on.

Coordinates cannot tell, since unrelated scans may all begin at the origin, and a model that is
handed on must not show where a client's sites lie. So a footprint counts its cells from its own
corner, and has landmarks beside its outline: hashes of the highest points of some cells. If one
shift lays enough landmarks on those of a tile, it is the same scan, however it was cut, merged,
thinned or rounded.

A footprint's rows are spans of cells: (tile's hash, row, first column, last column, landmark). A
landmark is a span of one cell. Models store footprints, so their grid and hash never change.
"""

from typing import NamedTuple

import numpy as np

from point2vec.data.fingerprints import Fingerprints
from point2vec.data.sketches import sketch
from point2vec.scenes.extent import position_hash
from point2vec.scenes.tile import VOXELS_A_CELL, Tile, cell_keys, cells_of_keys, key_of, ranges

_CELL = 2.0  # metres
_LANDMARK_STEP = 0.0625  # metres
_NO_LANDMARK = -1
_FEWEST_LANDMARKS = 1024  # of a tile that has as many cells
_CELLS_A_LANDMARK = 64  # in a larger tile
_MOST_VOTES = 50_000  # of one footprint, since flat ground has the same few landmarks everywhere
_CLEAR_LEAD = 3  # how many times the votes of any other shift the true one has
_FEWEST_MATCHES = 5
_LEAST_MATCHED = 0.03  # of the landmarks in the overlap
_CELLS_FILE = "footprint_cells.npy"
_FINGERPRINTS_FILE = "fingerprints.npz"


class Cells(NamedTuple):
    """Those of a tile that have points, sorted by their keys."""

    keys: np.ndarray
    point_counts: np.ndarray
    landmarks: np.ndarray


class _TilePoints:
    """Maps the points anew for each piece, so that their pages do not pile up in memory."""

    def __init__(self, tile: Tile) -> None:
        self._tile = tile

    def __len__(self) -> int:
        return self._tile.point_count

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._tile.array("points")[rows]


def write_fingerprints(tile: Tile) -> None:
    """Into the tile's folder. Only a tile that is trained on or scored needs them."""
    cells = _measure_cells(tile)
    np.save(tile.folder / _CELLS_FILE, np.stack(cells))
    sketches = sketch(_TilePoints(tile))[None]
    footprints = _footprint(cells, tile.fingerprint)
    np.savez(tile.folder / _FINGERPRINTS_FILE, sketches=sketches, footprints=footprints)


def read_fingerprints(tile: Tile) -> Fingerprints:
    hashes = np.array([tile.fingerprint], np.int64)
    if _is_simulated(tile):
        return Fingerprints(hashes)
    with np.load(tile.folder / _FINGERPRINTS_FILE) as file:
        return Fingerprints(hashes, file["sketches"], file["footprints"])


def _is_simulated(tile: Tile) -> bool:
    return tile.files is not None


def keys_of(points: np.ndarray) -> np.ndarray:
    """The key of each point's cell, in the grid of footprints."""
    return cell_keys(points, _CELL / VOXELS_A_CELL)


def _measure_cells(tile: Tile) -> Cells:
    pieces = []
    for rows in tile.pieces():
        points = tile.array("points")[rows]
        ones = np.ones(len(points), np.int64)
        pieces.append(_merge_runs(keys_of(points), ones, points))
    keys, counts, tops = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    order = keys.argsort(kind="stable")
    keys, counts, tops = _merge_runs(keys[order], counts[order], tops[order])
    tops[:, :2] %= _CELL
    steps = np.floor(tops / _LANDMARK_STEP)
    return Cells(keys, counts, position_hash(steps).astype(np.int64))


def _merge_runs(
    keys: np.ndarray, counts: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each run of equal keys: the key, the sum of its counts, and its highest point."""
    starts, ends = _runs(keys)
    heights = points[:, 2]
    highs = np.maximum.reduceat(heights, starts)
    top_rows = np.flatnonzero(heights == highs.repeat(ends - starts))
    first_top_rows = top_rows[top_rows.searchsorted(starts)]
    return keys[starts], np.add.reduceat(counts, starts), points[first_top_rows]


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal values starts, and one past its end."""
    borders = 1 + np.flatnonzero(values[1:] != values[:-1])
    return np.r_[0, borders], np.r_[borders, len(values)]


def _footprint(cells: Cells, tile_hash: int) -> np.ndarray:
    outline = _outline(cells)
    landmarks = _landmark_spans(cells)
    spans = np.concatenate([outline, landmarks])
    footprint = np.insert(spans, 0, tile_hash, axis=1)
    corner = cells_of_keys(cells.keys).min(0)
    return _shifted(footprint, -corner)


def _shifted(footprint: np.ndarray, shift: np.ndarray) -> np.ndarray:
    columns, rows = shift
    return footprint + np.array([0, rows, columns, columns, 0])


def _outline(cells: Cells) -> np.ndarray:
    """One span for each row, from its first cell to its last."""
    columns, rows = cells_of_keys(cells.keys).T
    starts, ends = _runs(rows)
    spans = np.full((len(starts), 4), _NO_LANDMARK)
    spans[:, 0] = rows[starts]
    spans[:, 1] = columns[starts]
    spans[:, 2] = columns[ends - 1]
    return spans


def _landmark_spans(cells: Cells) -> np.ndarray:
    total = len(cells.keys)
    count = max(_FEWEST_LANDMARKS, total // _CELLS_A_LANDMARK)
    shuffled = np.random.default_rng(0).permutation(total)
    chosen = shuffled[:count]
    columns, rows = cells_of_keys(cells.keys[chosen]).T
    landmarks = cells.landmarks[chosen]
    return np.column_stack([rows, columns, columns, landmarks])


def shared_ground(tile: Tile, footprints: np.ndarray) -> tuple[np.ndarray, int]:
    """The keys of the tile's cells that these footprints' scans cover, and its points in them."""
    if not len(footprints) or _is_simulated(tile):
        return np.empty(0, np.int64), 0
    cells = Cells(*np.load(tile.folder / _CELLS_FILE))
    finder = _Finder(cells)
    outlines = footprints[:0]
    for footprint in _each_footprint(footprints):
        is_landmark = footprint[:, -1] != _NO_LANDMARK
        shift = finder.shift_of(footprint[is_landmark])
        if shift is not None:
            outline = _shifted(footprint[~is_landmark], shift)
            outlines = np.concatenate([outlines, outline])
    shared = _cells_within(cells, outlines)
    point_count = cells.point_counts[shared].sum()
    return cells.keys[shared], int(point_count)


def _each_footprint(footprints: np.ndarray) -> list[np.ndarray]:
    by_tile = footprints[footprints[:, 0].argsort(kind="stable")]
    starts, _ = _runs(by_tile[:, 0])
    return np.split(by_tile, starts[1:])


def _cells_within(cells: Cells, spans: np.ndarray) -> np.ndarray:
    """The indices of the cells that lie in any of the spans."""
    _, rows, first_columns, last_columns, _ = spans.T
    first_keys = key_of(first_columns, rows)
    last_keys = key_of(last_columns, rows)
    starts = cells.keys.searchsorted(first_keys)
    ends = cells.keys.searchsorted(last_keys, side="right")
    return np.unique(ranges(starts, ends))


class _Finder:
    """Looks for the landmarks of footprints among a tile's cells."""

    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        order = cells.landmarks.argsort()
        self._sorted_landmarks = cells.landmarks[order]
        self._positions = cells_of_keys(cells.keys[order])

    def shift_of(self, landmark_spans: np.ndarray) -> np.ndarray | None:
        """The columns and rows by which they must move to lie on this tile, if it is their scan."""
        shift = self._vote(landmark_spans)
        if shift is None or not self._agrees(_shifted(landmark_spans, shift)):
            return None
        return shift

    def _vote(self, landmark_spans: np.ndarray) -> np.ndarray | None:
        """Each landmark shares one vote among the shifts that lay it on a cell like it."""
        _, rows, columns, _, _ = landmark_spans.T
        landmarks = landmark_spans[:, -1]
        starts = self._sorted_landmarks.searchsorted(landmarks)
        ends = self._sorted_landmarks.searchsorted(landmarks, side="right")
        counts = ends - starts
        rarest_first = counts.argsort(kind="stable")
        is_affordable = counts[rarest_first].cumsum() <= _MOST_VOTES
        voters = rarest_first[is_affordable]
        alike = ranges(starts[voters], ends[voters])
        if not len(alike):
            return None

        voter_of_vote = voters.repeat(counts[voters])
        origins = np.column_stack([columns, rows])
        shifts = self._positions[alike] - origins[voter_of_vote]
        shift_keys = key_of(*shifts.T)
        _, firsts, candidates = np.unique(shift_keys, return_index=True, return_inverse=True)
        votes = np.bincount(candidates, weights=1 / counts[voter_of_vote])
        winner = votes.argmax()
        runner_up = np.delete(votes, winner).max(initial=0)
        if votes[winner] < _CLEAR_LEAD * runner_up:
            return None
        return shifts[firsts[winner]]

    def _agrees(self, landmark_spans: np.ndarray) -> bool:
        """Whether enough of the landmarks that lie on this tile are those of its cells."""
        cells = self._cells
        _, rows, columns, _, landmarks = landmark_spans.T
        keys = key_of(columns, rows)
        last = len(cells.keys) - 1
        indices = cells.keys.searchsorted(keys).clip(max=last)
        overlaps = cells.keys[indices] == keys
        is_match = overlaps & (cells.landmarks[indices] == landmarks)
        demanded = max(_LEAST_MATCHED * overlaps.sum(), _FEWEST_MATCHES)
        return bool(is_match.sum() >= demanded)
