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

_PULSES = 110_000  # a scan's side is chosen to give about this many
_DENSITIES = (
    np.log([0.15, 1.5, 4, 12, 30, 60]),
    [0, 0.27, 0.42, 0.68, 0.9, 1],
)  # at these quantiles


def simulate(
    seed: int | Sequence[int],
    side: float | None = None,
    density: float | None = None,
    kind: str | None = None,
) -> Cloud:
    """A square of `side` metres with `density` pulses a square metre. `parts` has its codes."""
    random = np.random.default_rng(seed)
    density = density or float(np.exp(np.interp(random.random(), *_DENSITIES[::-1])))
    kind = kind or str(random.choice([*KINDS], p=[one.share for one in KINDS.values()]))
    side = side or float(np.clip((_PULSES / density) ** 0.5, KINDS[kind].least_side, 220))
    land = Land(random, side, KINDS[kind])
    solids = build(land)
    return scan(land, solids, grow(land), density)
