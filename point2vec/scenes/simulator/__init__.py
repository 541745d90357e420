"""Simulated airborne LiDAR: a random landscape, and the echoes of a random scanner from it.

Each scan follows from its seed. The ranges are wider than any one country's, so that real scans lie
within them.
"""

from collections.abc import Sequence

import numpy as np

from point2vec.cloud import Cloud
from point2vec.scenes.simulator.land import KINDS, Land
from point2vec.scenes.simulator.plants import grow
from point2vec.scenes.simulator.scanner import scan
from point2vec.scenes.simulator.structures import build

CODES = 1, 2, 5, 6, 7, 9, 14, 17  # all that a scan may have
_PULSES = 110_000  # a scan's side is chosen to give about this many
_LONGEST_SIDE = 220  # metres
# The distribution of the pulses a square metre, by its quantiles
_QUANTILES = 0, 0.27, 0.42, 0.68, 0.9, 1
_DENSITIES = 0.15, 1.5, 4, 12, 30, 60


def simulate(
    seed: int | Sequence[int],
    side: float | None = None,
    density: float | None = None,
    kind: str | None = None,
) -> Cloud:
    """A square of `side` metres with `density` pulses a square metre. `parts` has its codes."""
    random = np.random.default_rng(seed)
    if not density:
        density = _draw_density(random)
    if not kind:
        kind = _draw_kind(random)
    landscape = KINDS[kind]
    if not side:
        side = (_PULSES / density) ** 0.5
        side = float(np.clip(side, landscape.least_side, _LONGEST_SIDE))
    land = Land(random, side, landscape)
    solids = build(land)
    plants = grow(land)
    return scan(land, solids, plants, density)


def _draw_density(random: np.random.Generator) -> float:
    quantile = random.random()
    log_density = np.interp(quantile, _QUANTILES, np.log(_DENSITIES))
    return float(np.exp(log_density))


def _draw_kind(random: np.random.Generator) -> str:
    probabilities = [kind.probability for kind in KINDS.values()]
    return str(random.choice(list(KINDS), p=probabilities))
