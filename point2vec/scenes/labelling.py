"""How a set of tiles was labelled: with the standard codes or not, and throughout or in places.

Code 1 is on cars and wires in a finished tile. In a tile that somebody has labelled in a few
places it is on nearly everything, the ground included, and says nothing.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from point2vec.cloud import Parts
from point2vec.data.config import REST, Classes
from point2vec.scenes.codes import GROUND, rest_codes
from point2vec.scenes.crops import surroundings
from point2vec.scenes.tile import POINTS_AT_ONCE, VOXELS_A_CELL, Tile, cells_of_keys

_PLACES, _AROUND = 200, 3  # at which the lowest cell is looked up, and within how many cells
_SOME, _MOSTLY = 0.15, 0.7
_LOW_GROUND = 0.4  # even among cliffs, this share of the ground lies at the bottom of its cell


class Survey(NamedTuple):
    background: int | None  # 0 or 1, if in most places the lowest points have no other code
    coded_as_ground: int  # points of a sample
    of_them_low: int


def survey(tile: Tile) -> Survey:
    if not tile.point_count:
        return Survey(None, 0, 0)
    lows, cell_size = tile.array("cell_lows"), VOXELS_A_CELL * tile.voxel_size
    starts, votes = tile.array("cell_starts"), Counter[int]()
    for cell in cells_of_keys(tile.array("cell_keys")[:: 1 + len(lows) // _PLACES]):
        around = surroundings(tile, (cell + 0.5) * cell_size, _AROUND * cell_size).numbers
        deepest = around[lows[around].argmin()]
        own = slice(*tile.array("voxel_starts")[starts[deepest : deepest + 2]])
        is_floor = tile.array("points")[own, 2] < lows[deepest] + cell_size / 2
        codes = tile.array("codes")[own][is_floor]
        is_blank = np.mean(codes > 1) < _SOME
        votes[int(np.median(codes).clip(0, 1)) if is_blank else GROUND] += 1
    background = max((0, 1), key=votes.__getitem__)
    is_in_places = votes[0] + votes[1] > _MOSTLY * votes.total()

    is_low: list[bool] = []
    for first in range(0, tile.point_count, POINTS_AT_ONCE):
        rows = first + np.flatnonzero(tile.array("codes")[first : first + POINTS_AT_ONCE] == GROUND)
        rows = rows[:: 1 + len(rows) // _PLACES]
        cells = starts.searchsorted(tile.voxels_of(rows), side="right") - 1
        is_low += (tile.array("points")[rows, 2] < lows[cells] + cell_size).tolist()
    return Survey(background if is_in_places else None, len(is_low), sum(is_low))


@dataclass(frozen=True)
class Labelling:
    is_standard: bool = False  # whether code 2 is the ground, as the LAS specification has it
    backgrounds: Mapping[str, int] = field(default_factory=dict)  # by tile: its code for no label

    @classmethod
    def of(cls, surveys: Mapping[str, Survey], is_full: bool) -> Self:
        ground = sum(one.coded_as_ground for one in surveys.values())
        is_standard = sum(one.of_them_low for one in surveys.values()) > _LOW_GROUND * ground
        backgrounds = {
            name: one.background for name, one in surveys.items() if one.background is not None
        }
        return cls(is_standard, backgrounds if is_standard and not is_full else {})

    def codes_in(self, tile: Tile, classes: Classes, takes_rest: bool) -> Parts:
        rest = rest_codes(tile.code_counts, classes, self.is_standard) if takes_rest else []
        background = self.backgrounds.get(tile.name)
        if REST in classes and not self.is_standard:
            background = 1  # nothing shows that it is a label
        return tuple(
            tuple(code for code in (*own, *rest * (1 in own)) if code != background)
            for own in classes.values()
        )
