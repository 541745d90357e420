"""The kinds of landscape. Each scan draws its own value from each range."""

from typing import NamedTuple


class Kind(NamedTuple):
    probability: float
    least_side: float  # metres
    relief: tuple[float, float]  # metres
    roads: int  # at most
    buildings: tuple[float, float]  # tried on each hectare
    woods: tuple[float, float]  # the fraction of the land
    cliffs: float = 0.12  # in a scan, on average
    lakes: float = 0.1  # the chance of each of these in a scan
    valleys: float = 0.2
    ditches: float = 0.02
    pylons: float = 0.08
    pits: float = 0.0
    raised_roads: float = 0.15  # the chance for each road
    halls: float = 0.025  # the fraction of the buildings
    closed_blocks: float = 0.0
    longest_hall: float = 110  # metres
    is_closed_forest: bool = False


KINDS = {
    "city": Kind(
        0.14, 80, (0.05, 3), 4, (15, 60), (0, 0.15), valleys=0.35, pylons=0.02, closed_blocks=0.1
    ),
    "suburb": Kind(0.12, 70, (0.05, 5), 3, (10, 60), (0, 0.45)),
    "hill town": Kind(0.09, 80, (3, 13), 3, (6, 45), (0, 0.6), cliffs=0.4, lakes=0.06),
    "industry": Kind(0.04, 140, (0.03, 1), 2, (3, 14), (0, 0.2), pylons=0.2, halls=0.55),
    "warehouses": Kind(
        0.02, 280, (0.03, 1), 1, (0.5, 2), (0, 0.15), 0.02, halls=0.8, longest_hall=260
    ),
    "farmland": Kind(0.07, 100, (0.03, 9), 2, (0.5, 8), (0, 0.4), valleys=0.3, pylons=0.35),
    "polder": Kind(
        0.07, 130, (0.02, 0.3), 2, (0, 5), (0, 0.2), 0, 0.3, 0.5, ditches=0.5, pylons=0.4
    ),
    "junction": Kind(
        0.06, 110, (0.05, 5), 3, (0, 6), (0, 0.4), valleys=0.7, pylons=0.2, raised_roads=0.5
    ),
    "village in woods": Kind(0.1, 70, (0.5, 14), 2, (4, 25), (0.5, 1)),
    "lakeland": Kind(0.04, 120, (0.5, 10), 1, (0, 3), (0.2, 1.2), lakes=1),
    "forest": Kind(0.04, 70, (0.2, 18), 1, (0, 0), (0.7, 1.2), pylons=0.15),
    "rain forest": Kind(
        0.08, 70, (4, 26), 0, (0, 0), (0.9, 1.3), lakes=0.03, valleys=0.05, is_closed_forest=True
    ),
    "mountains": Kind(0.05, 80, (6, 25), 1, (0, 1), (-0.8, 1.1), cliffs=0.7, valleys=0.1),
    "quarry": Kind(0.03, 100, (0.5, 10), 1, (0, 2), (0, 0.3), cliffs=2, lakes=0.2, pits=0.3),
    "open-cast mine": Kind(
        0.05, 300, (0.2, 8), 1, (0, 1), (-0.2, 0.3), cliffs=0.8, valleys=0.4, pits=0.8
    ),
}
