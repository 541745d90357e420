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
from point2vec.scenes.tile import Tile, cells_of_keys

_PLACES = 200  # at which a tile is sampled
_AROUND = 3  # cells around such a place, among which the lowest is looked up
_LEAST_LABELLED = 0.15  # a floor with a smaller fraction of labelled points counts as unlabelled
_MOSTLY = 0.7  # a tile is labelled in places if more than this fraction of floors is unlabelled
_LOW_GROUND = 0.4  # even among cliffs, this fraction of the ground lies at the bottom of its cell


class Survey(NamedTuple):
    """What a sample of a tile's points tells about its labels."""

    background: int | None  # 0 or 1, if in most places the lowest points have no other code
    ground_count: int  # sampled points that have the code of the ground
    low_ground_count: int  # how many of those lie at the bottom of their cell


def survey(tile: Tile) -> Survey:
    if not tile.point_count:
        return Survey(None, 0, 0)
    is_low = _is_ground_low(tile)
    return Survey(_background_code(tile), len(is_low), sum(is_low))


def _background_code(tile: Tile) -> int | None:
    """The code of unlabelled points, if the floor has it in most places."""
    keys = tile.array("cell_keys")
    step = 1 + len(keys) // _PLACES
    places = cells_of_keys(keys[::step])
    votes: Counter[int] = Counter()
    for cell in places:
        codes = _floor_codes(tile, cell)
        if np.mean(codes > 1) < _LEAST_LABELLED:
            code = np.median(codes).clip(0, 1)
            votes[int(code)] += 1
    if votes.total() <= _MOSTLY * len(places):
        return None
    return 1 if votes[1] > votes[0] else 0


def _floor_codes(tile: Tile, cell: np.ndarray) -> np.ndarray:
    """The codes of the lowest points in the lowest cell around this one."""
    centre = (cell + 0.5) * tile.cell_size
    radius = _AROUND * tile.cell_size
    nearby = surroundings(tile, centre, radius).numbers
    lows = tile.array("cell_lows")[nearby]
    lowest_cell = nearby[lows.argmin()]
    voxel_range = tile.array("cell_starts")[lowest_cell : lowest_cell + 2]
    start, end = tile.array("voxel_starts")[voxel_range]
    heights = tile.array("points")[start:end, 2]
    codes = tile.array("codes")[start:end]
    floor_top = lows.min() + tile.cell_size / 2
    return codes[heights < floor_top]


def _is_ground_low(tile: Tile) -> list[bool]:
    """For a sample of the points that are coded as ground, whether each is low in its cell."""
    is_low: list[bool] = []
    for piece in tile.pieces():
        is_ground = tile.array("codes")[piece] == GROUND
        rows = piece.start + np.flatnonzero(is_ground)
        step = 1 + len(rows) // _PLACES
        rows = rows[::step]
        voxels = tile.voxels_of(rows)
        cells = tile.cells_of(voxels)
        heights = tile.array("points")[rows, 2]
        limits = tile.array("cell_lows")[cells] + tile.cell_size
        is_low += (heights < limits).tolist()
    return is_low


@dataclass(frozen=True)
class Labelling:
    is_standard: bool = False  # whether code 2 is the ground, as the LAS specification has it
    backgrounds: Mapping[str, int] = field(default_factory=dict)  # by tile: its code for no label

    @classmethod
    def from_surveys(cls, surveys: Mapping[str, Survey], is_fully_labelled: bool) -> Self:
        ground_count = 0
        low_ground_count = 0
        backgrounds = {}
        for name, tile_survey in surveys.items():
            ground_count += tile_survey.ground_count
            low_ground_count += tile_survey.low_ground_count
            if tile_survey.background is not None:
                backgrounds[name] = tile_survey.background
        is_standard = low_ground_count > _LOW_GROUND * ground_count
        if is_fully_labelled or not is_standard:
            return cls(is_standard)
        return cls(is_standard, backgrounds)

    def codes_in(self, tile: Tile, classes: Classes, takes_rest: bool) -> Parts:
        """Each class's codes in this tile. The class of code 1 may take the codes of no class."""
        rest = []
        if takes_rest:
            rest = rest_codes(tile.code_counts, classes, self.is_standard)
        background = self.backgrounds.get(tile.name)
        if REST in classes and not self.is_standard:
            background = 1  # nothing shows that this code is a label

        parts = []
        for class_codes in classes.values():
            codes = list(class_codes)
            if 1 in codes:
                codes += rest
            label_codes = [code for code in codes if code != background]
            parts.append(tuple(label_codes))
        return tuple(parts)
