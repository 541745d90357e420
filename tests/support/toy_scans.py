"""Scans so plain that a tiny model learns them in seconds. Stored outputs depend on them."""

import numpy as np

from point2vec import Cloud

OTHER, GROUND, TREE, BUILDING = 1, 2, 5, 6
_REFLECTANCE = {OTHER: 500, GROUND: 1100, TREE: 400, BUILDING: 900}


def generate(seed, side=60.0, density=12.0):
    """A square of `side` metres, with `density` pulses a square metre."""
    random = np.random.default_rng(seed)
    xy = random.uniform(0, side, (round(density * side**2), 2))
    waves, phases = random.normal(0, 0.04, (2, 4)), random.uniform(0, 2 * np.pi, 4)

    def ground(at):
        return np.sin(at @ waves + phases).sum(-1)

    heights, codes = ground(xy), np.full(len(xy), GROUND)
    for code, square_metres_each in ((OTHER, 200), (BUILDING, 700), (TREE, 250)):
        for centre in random.uniform(0, side, (round(side**2 / square_metres_each), 2)):
            tops = ground(centre) + _outline(code, xy - centre, random)
            is_hit = (tops > heights) & ((codes == GROUND) | (code == TREE))
            heights[is_hit], codes[is_hit] = tops[is_hit], code

    # Half of the pulses that hit a tree go on to the ground.
    goes_on = (codes == TREE) & (random.random(len(xy)) < 0.5)
    points = np.r_[np.c_[xy, heights], np.c_[xy, ground(xy)][goes_on]]
    codes = np.r_[codes, np.full(goes_on.sum(), GROUND)]
    returns = np.r_[np.c_[np.ones(len(xy)), 1 + goes_on], np.full((goes_on.sum(), 2), 2)]
    intensity = np.vectorize(_REFLECTANCE.get)(codes) * random.lognormal(0, 0.3, len(codes))
    attributes = {"intensity": intensity.astype(np.uint16), "returns": returns.astype(np.uint8)}
    return Cloud(points + random.normal(0, 0.02, points.shape), parts=codes, attributes=attributes)


def _outline(code, offsets, random):
    """How high a thing of this class rises at `offsets` (N, 2) from its middle, or NaN."""
    angle = random.uniform(0, np.pi)
    along, across = np.abs(
        offsets @ [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    ).T
    if code == TREE:
        radius = random.uniform(1.5, 4)
        inside = 1 - (along**2 + across**2) / radius**2
        crown = radius * (1.5 + np.sqrt(inside.clip(0)) * random.uniform(0, 1.5, len(offsets)))
        return np.where(inside > 0, crown, np.nan)
    if code == OTHER:
        return np.where((along < 2.2) & (across < 0.9), 1.5 - 0.15 * along**2, np.nan)
    length, width = random.uniform(4, 10), random.uniform(3, 6)
    roof = random.uniform(3, 9) + random.choice([0, 0.6]) * (width - across)
    return np.where((along < length) & (across < width), roof, np.nan)
