"""Finds the ground that a tile shares with the tiles that a model was trained on.

Coordinates alone cannot tell, since unrelated scans may all begin at the origin. So a footprint has
landmarks beside its outline: hashes of the highest points of some cells. Where a tile has enough
of the same landmarks, it is the same scan, however it was cut, merged, thinned or rounded.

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
_FEWEST_MATCHES = 3
_LEAST_MATCHED = 0.03  # of the landmarks in the overlap, beyond those that match by chance
_MOST_DEMANDED = 0.9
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
    return np.insert(spans, 0, tile_hash, axis=1)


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
    is_landmark = footprints[:, -1] != _NO_LANDMARK
    same_scans = _tiles_of_same_scan(cells, footprints[is_landmark])
    is_same_scan = np.isin(footprints[:, 0], same_scans)
    outlines = footprints[is_same_scan & ~is_landmark]
    shared = _cells_within(cells, outlines)
    point_count = cells.point_counts[shared].sum()
    return cells.keys[shared], int(point_count)


def _cells_within(cells: Cells, spans: np.ndarray) -> np.ndarray:
    """The indices of the cells that lie in any of the spans."""
    _, rows, first_columns, last_columns, _ = spans.T
    first_keys = key_of(first_columns, rows)
    last_keys = key_of(last_columns, rows)
    starts = cells.keys.searchsorted(first_keys)
    ends = cells.keys.searchsorted(last_keys, side="right")
    return np.unique(ranges(starts, ends))


def _tiles_of_same_scan(cells: Cells, landmark_spans: np.ndarray) -> np.ndarray:
    """The hashes of the tiles whose landmarks these cells have too."""
    tile_hashes, rows, columns, _, landmarks = landmark_spans.T
    keys = key_of(columns, rows)
    last = len(cells.keys) - 1
    indices = cells.keys.searchsorted(keys).clip(max=last)
    overlaps = cells.keys[indices] == keys
    is_match = cells.landmarks[indices] == landmarks
    candidates, numbers = np.unique(tile_hashes[overlaps], return_inverse=True)
    compared = np.bincount(numbers)
    matches = np.bincount(numbers, is_match[overlaps])
    fraction = _fraction_to_match(cells)
    demanded = np.maximum(fraction * compared, _FEWEST_MATCHES)
    return candidates[matches >= demanded]


def _fraction_to_match(cells: Cells) -> float:
    """On a regular grid of flat ground, any two cells may have the same landmark."""
    landmarks = cells.landmarks
    repeats = np.count_nonzero(landmarks[1:] == landmarks[:-1])
    chance = repeats / len(landmarks)
    return min(_LEAST_MATCHED + 2 * chance, _MOST_DEMANDED)
