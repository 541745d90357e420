"""Simulated airborne scans: a random landscape, as a random scanner or camera sees it.

Each scan follows from its seed. The ranges are wider than any one country's, so that real scans lie
within them.
"""

from collections.abc import Sequence

import numpy as np

from point2vec.cloud import Cloud
from point2vec.scenes.simulator import flaws
from point2vec.scenes.simulator.camera import photograph
from point2vec.scenes.simulator.kinds import KINDS
from point2vec.scenes.simulator.land import Land
from point2vec.scenes.simulator.plants import grow
from point2vec.scenes.simulator.roads import add_roads
from point2vec.scenes.simulator.scanner import scan
from point2vec.scenes.simulator.structures import build
from point2vec.scenes.simulator.waters import add_waters

CODES = 1, 2, 5, 6, 7, 9, 14, 15, 17, 18  # all that a scan may have
# By code, the factor on a class's probability in real scans. The simulator's many lakes, and crops
# that are drawn by class, would teach a model to see water on any flat field, and poles in trees.
REAL_ODDS = {1: 0.4, 9: 0.06}
_PULSES = 130_000  # a scan's side is chosen to give about this many
_MOST_PULSES = 260_000  # where the landscape needs a longer side
_LONGEST_SIDE = 360  # metres
_PHOTOGRAPHED = 0.04  # the fraction of the scans
_PHOTOGRAPHED_IF_SETTLED = 0.14
_SETTLED = 20  # buildings on a hectare
# The distribution of the pulses a square metre, by its quantiles
_QUANTILES = 0, 0.14, 0.31, 0.47, 0.7, 0.93, 1
_DENSITIES = 0.15, 0.35, 1.5, 4, 12, 30, 60


def simulate(
    seed: int | Sequence[int],
    side: float | None = None,
    density: float | None = None,
    kind: str | None = None,
    is_photographed: bool | None = None,
) -> Cloud:
    """A square of `side` metres with `density` pulses a square metre. `parts` has its codes."""
    random = np.random.default_rng(seed)
    landscape = KINDS[kind or _draw_kind(random)]
    if is_photographed is None:
        _, most_buildings = landscape.buildings
        chance = _PHOTOGRAPHED if most_buildings < _SETTLED else _PHOTOGRAPHED_IF_SETTLED
        is_photographed = not density and random.random() < chance
    if is_photographed:  # or few crowns would be seen side by side
        landscape = landscape._replace(woods=(0.15, max(landscape.woods[1], 0.7)))
    if not density:
        densest = _MOST_PULSES / landscape.least_side**2
        density = max(_draw_density(random, densest), is_photographed)
    if not side:
        side = (_PULSES / density) ** 0.5
        side = float(np.clip(side, landscape.least_side, _LONGEST_SIDE))

    land = Land(random, side, landscape)
    add_waters(land)
    solids = add_roads(land)
    land.roughen()
    solids += build(land)
    plants = grow(land)
    if is_photographed:
        echoes = flaws.as_matched(land, photograph(land, solids, plants, density))
    else:
        echoes = flaws.as_delivered(land, scan(land, solids, plants, density))

    codes = echoes[:, 3].astype(np.int64)
    returns = echoes[:, 4:].astype(np.uint8)
    return Cloud(echoes[:, :3], parts=codes, attributes={"returns": returns}, unit="metres")


def _draw_density(random: np.random.Generator, densest: float) -> float:
    logarithms = np.log(_DENSITIES)
    last_quantile = np.interp(np.log(densest), logarithms, _QUANTILES)
    quantile = random.uniform(0, last_quantile)
    log_density = np.interp(quantile, _QUANTILES, logarithms)
    return float(np.exp(log_density))


def _draw_kind(random: np.random.Generator) -> str:
    probabilities = [kind.probability for kind in KINDS.values()]
    return str(random.choice(list(KINDS), p=probabilities))
