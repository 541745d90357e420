"""The scene head's inputs about the ground. `scenes/ground.py` computes them from a tile."""

from typing import Literal, NamedTuple

from torch import Tensor

# The widths of morphological openings, in cells. An opening takes away whatever is narrower than
# itself, and leaves slopes as they are.
OPENINGS = 3, 9, 21
WIDE_OPENINGS = 3, 7, 15, 35  # for a head with a wide view
FAR_OPENING = 55  # for a head with a far view
MAP = 48  # cells along a side of the map
STEPS = 1.5, 4.0  # voxels by which the ground may rise from cell to cell, in two estimates
COLUMNS = 3, 7  # voxels across which the lowest point nearby is sought

# The wide view estimates the ground by each opening, by each step, and by a blend of two of those.
_ESTIMATES = len(WIDE_OPENINGS) + len(STEPS) + 1
_WIDE_HEIGHTS = _ESTIMATES + len(COLUMNS) + 1  # the last is over the highest point nearby
_WIDE_LAYERS = 2 + _ESTIMATES + 4  # filled or not, height range, estimates, rises to 4 neighbours

Sight = Literal["narrow", "wide", "far"]  # the far view adds to the inputs of the wide one
HEIGHTS: dict[Sight, int] = {
    "narrow": len(OPENINGS),
    "wide": _WIDE_HEIGHTS,
    "far": _WIDE_HEIGHTS + 5,  # over two more estimates, and three measures within the voxel
}
MAP_LAYERS: dict[Sight, int] = {"wide": _WIDE_LAYERS, "far": _WIDE_LAYERS + 6}


class Ground(NamedTuple):
    """The surroundings of a crop. A head without a wide view gets only the heights."""

    heights: Tensor  # (N, H), in the encoder's unit
    map: Tensor  # (MAP_LAYERS, MAP, MAP), in voxels
    places: Tensor  # (N, 3): each point's cell on the map, its cube, and which copy of it this is


def floor_columns(ground: Ground) -> tuple[int, int]:
    """The columns of `ground.heights` over the lowest point nearby, and over the best estimate."""
    if ground.heights.shape[-1] >= _WIDE_HEIGHTS:
        return _ESTIMATES, _ESTIMATES - 1
    return 0, 1
