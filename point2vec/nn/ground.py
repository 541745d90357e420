"""What the scene head is told about the ground. `scenes/ground.py` computes it from a tile."""

from typing import NamedTuple

from torch import Tensor

# In cells. A morphological opening takes away whatever is narrower, and leaves slopes as they are.
OPENINGS, WIDE_OPENINGS = (3, 9, 21), (3, 7, 15, 35)
MAP = 48  # cells along a side of the map
STEPS = 1.5, 4.0  # voxels by which the ground may rise from cell to cell, in two estimates
COLUMNS = 3, 7  # voxels across which the lowest point nearby is sought
HEIGHTS = len(OPENINGS)
WIDE_HEIGHTS = len(WIDE_OPENINGS) + len(STEPS) + len(COLUMNS) + 2
MAP_LAYERS = len(WIDE_OPENINGS) + len(STEPS) + 7


class Ground(NamedTuple):
    """What the head is told of a crop's surroundings. Without a wide view, only the heights."""

    heights: Tensor  # (N, H), in the encoder's unit
    map: Tensor  # (MAP_LAYERS, MAP, MAP), in voxels
    places: Tensor  # (N, 3): each point's cell on the map, its cube of that size, and its copy


def floor_columns(ground: Ground) -> tuple[int, int]:
    """Those of its heights that are over the lowest point nearby, and over the likeliest ground."""
    nearby = len(WIDE_OPENINGS) + len(STEPS) + 1
    return (nearby, nearby - 1) if ground.heights.shape[-1] == WIDE_HEIGHTS else (0, 1)
