"""Fewer points, for work that does not need them all."""

import numpy as np


def thinned_rows(count: int, limit: int) -> np.ndarray:
    """At most `limit` of `count` rows, repeatably. A fixed stride would stripe a gridded scan."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, limit), replace=False))
