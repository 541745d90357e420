"""Low, medium and high vegetation, by the height above the ground that was found."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from point2vec.model.manifest import Manifest
from point2vec.nn.scene_head import SceneHeadConfig
from point2vec.scenes.codes import GROUND
from point2vec.scenes.terrain import ground_around
from point2vec.scenes.threads import in_threads
from point2vec.scenes.tile import Tile, run_starts, voxel_of
from point2vec.utils.errors import require, warn

_CODES = np.array([3, 4, 5], np.int32)  # from the lowest up
_NEAREST = 5  # points of the ground that a plane is fitted to


def heights_for(manifest: Manifest, chosen: Sequence[float] | None = None) -> Sequence[float]:
    """The user's heights, or else the model's if it has the classes for them. () splits nothing."""
    head = manifest.head
    if not isinstance(head, SceneHeadConfig):
        return ()
    classes = manifest.parts or ()
    has_ground = any(codes[0] == GROUND for codes in classes)
    has_vegetation = any(set(_CODES) <= set(codes) and codes[0] in _CODES for codes in classes)
    can_split = has_ground and has_vegetation
    if chosen is None:
        return (head.vegetation_heights or ()) if can_split else ()
    if not len(chosen):
        return ()
    require(len(chosen) == 2, "The vegetation's heights must be two numbers of metres.")
    require(
        can_split,
        "This model cannot split vegetation by height. That takes a class of code 2, and one that "
        "has the codes 3, 4 and 5.",
    )
    low, high = chosen
    return replace(head, vegetation_heights=(low, high)).vegetation_heights or ()


def split_vegetation(
    tile: Tile,
    codes: np.ndarray,
    is_changed: np.ndarray,
    borders: Sequence[float],
    closed: Collection[int],
) -> None:
    """Change the vegetation's `codes`, which are in the tile's order.

    The nearest other code takes the place of a `closed` one.
    """
    open_codes = [code for code in _CODES[::-1] if code not in closed]
    if not open_codes:
        return
    code_by_storey = np.array([min(open_codes, key=lambda x: abs(x - code)) for code in _CODES])
    is_ground = codes == GROUND

    def split(piece: slice) -> None:
        is_plant = (codes[piece] >= _CODES[0]) & (codes[piece] <= _CODES[-1])
        plants = piece.start + np.flatnonzero(is_plant & is_changed[piece])
        if not len(plants):
            return
        ground = ground_around(tile, is_ground, piece)
        if not len(ground):
            warn(f"{tile.name}: has vegetation far from any ground, which is not split by height.")
            return
        heights = _heights_above(ground, tile.points_at(plants), tile.voxel_size)
        storeys = np.searchsorted(borders, heights, side="right")
        codes[plants] = code_by_storey[storeys]

    list(in_threads(split, tile.pieces(), max_threads=2))


def _heights_above(ground: np.ndarray, points: np.ndarray, voxel_size: float) -> np.ndarray:
    """Of points (N, 3) in a tile's order. Those in one column of voxels share a plane."""
    xy = points[:, :2]
    columns = voxel_of(xy, voxel_size)
    column_starts = run_starts(columns)
    places = xy[column_starts]
    tree = KDTree(ground[:, :2], balanced_tree=False, compact_nodes=False)
    count = min(_NEAREST, len(ground))
    ranks = range(1, count + 1)
    _, nearest = tree.query(places, ranks)
    levels, slopes = _planes(ground[nearest], places, voxel_size)

    counts = np.diff(column_starts, append=len(points))
    places = places.repeat(counts, axis=0)
    slopes = slopes.repeat(counts, axis=0)
    levels = levels.repeat(counts)
    levels += np.einsum("ni,ni->n", xy - places, slopes)
    return points[:, 2] - levels


def _planes(
    ground: np.ndarray, places: np.ndarray, voxel_size: float
) -> tuple[np.ndarray, np.ndarray]:
    """The height (P,) and the slopes (P, 2) at each place of a plane through its ground (P, K, 3).

    Nearer points count more. The farther away they all are, the less their slope is trusted.
    """
    x, y, z = ground.transpose(2, 1, 0)  # each (K, P)
    x = x - places[:, 0]
    y = y - places[:, 1]
    squared_distances = x**2 + y**2 + voxel_size**2 / 4
    weights = 1 / squared_distances
    weights /= weights.sum(0)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.einsum("kp,kp->p", weights, values)

    mean_x = mean(x)
    mean_y = mean(y)
    mean_z = mean(z)
    x = x - mean_x
    y = y - mean_y
    z = z - mean_z
    ridge = 0.03 * mean(squared_distances)
    xx = mean(x * x) + ridge
    yy = mean(y * y) + ridge
    xy = mean(x * y)
    xz = mean(x * z)
    yz = mean(y * z)
    determinant = xx * yy - xy**2
    slope_x = (xz * yy - yz * xy) / determinant
    slope_y = (yz * xx - xz * xy) / determinant
    levels = mean_z - slope_x * mean_x - slope_y * mean_y
    return levels, np.column_stack([slope_x, slope_y])
