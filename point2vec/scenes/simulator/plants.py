"""Vegetation, from grass and crops to closed canopies. Foliage is many small ellipsoids."""

from typing import NamedTuple

import numpy as np

from point2vec.scenes.simulator.land import OPEN, Land


class Layer(NamedTuple):
    """Plants that blanket the terrain, and are sampled as it is: grass, crops or a thicket."""

    heights: np.ndarray
    cover: np.ndarray  # the share of pulses that they catch
    depth: float  # how far those get between two hits, as a share of the height


class Plants(NamedTuple):
    clumps: np.ndarray  # (M, 6): x, y, z, radius, half height, and hits a metre
    layers: list[Layer]


def grow(land: Land) -> Plants:
    random = land.random
    share = random.uniform(*land.kind.woods)
    woods = land.noise(land.between(15, 70))
    is_wooded = woods <= np.quantile(woods, min(share, 1))
    lush, canopy = land.between(0.35, 7), land.between(3, 32)  # from bare twigs to rainforest
    clumps = []

    def plant(area: float, height: float, in_woods: bool, shapes: np.ndarray) -> None:
        """Crowns with `area` times that of the land."""
        slender = land.between(0.13, 0.4) * (1 + 3 / height)
        places = land.places(min(area * land.side**2 / (np.pi * (slender * height) ** 2), 5000))
        is_free = land.at(land.use, *places.T) == OPEN
        places = places[is_free & (land.at(is_wooded, *places.T) | (not in_woods))]
        heights = (
            height
            * land.at(1 + 0.2 * woods, *places.T).clip(0.5)
            * random.uniform(0.65, 1.2, len(places))
        )
        clumps.append(
            _crowns(land, places, heights, slender, shapes, lush * land.between(0.6, 1.6))
        )

    mix = random.dirichlet([0.9, 0.35, 0.2])
    plant(land.between(0.3, 5), canopy, True, mix)
    if land.chance(0.6):  # an understorey
        plant(land.between(0.2, 3), max(1.5, canopy * random.uniform(0.15, 0.5)), True, _ROUND)
    if land.chance(0.7):
        plant(land.between(0.03, 1.5), land.between(0.5, 2), True, _ROUND)
    for height in (land.between(8, 25), land.between(3, 9), land.between(0.7, 3)):  # in the open
        plant(land.between(0.003, 0.15), height, False, random.dirichlet([1.5, 0.4, 0.3]))
    lush = land.between(2, 15)  # and garden shrubs
    plant(land.between(0.002, 0.02) * land.kind.roads, land.between(1, 4), False, _ROUND)
    hedges = random.uniform(0, 8) * land.kind.roads * land.hectares
    clumps += [_hedge(land, x, y) for x, y in land.places(hedges)]
    layers = [_herbs(land)]
    if land.chance(0.15 + 0.45 * min(share, 1)):
        layers.append(_thicket(land, (np.quantile(woods, min(share + 0.05, 1)) - woods) * 4))
    return Plants(np.concatenate(clumps), layers)


_ROUND = np.array([1.0, 0, 0])  # the shares of round crowns, cones, and tufts on long stems


def _crowns(
    land: Land,
    places: np.ndarray,
    heights: np.ndarray,
    slender: float,
    shapes: np.ndarray,
    lush: float,
) -> np.ndarray:
    random, count = land.random, len(places)
    if not count:
        return np.empty((0, 6))
    shape = random.choice(3, (count, 1), p=shapes)
    heights, is_cone = heights[:, None], shape == 1
    radii = heights * slender * random.uniform(0.75, 1.25, (count, 1)) * np.where(shape, 0.75, 1)
    depths = heights * np.choose(shape, [0.7, 0.8, 0.3]) * random.uniform(0.6, 1.3, (count, 1))
    depths = np.where(heights < 3, 1.2 * heights, depths)  # a shrub has no stem

    # Larger crowns have more clumps. They lie towards the surface, and most of them on top.
    each = int(np.clip(radii.mean() * land.between(4, 14), 3, 60))
    size = count, each
    down, turn = random.random(size) ** 1.4, random.uniform(0, 2 * np.pi, size)
    outline = np.where(is_cone, down, 2 * np.sqrt(down * (1 - down)))
    out = radii * outline * random.random(size) ** 0.3
    clump = radii * land.between(1.2, 2.4) / each**0.5 * random.uniform(0.6, 1.3, size)
    clump *= np.where(is_cone, 0.35 + 0.65 * down, 1)
    thickness = clump * land.between(0.35, 1.1)
    ground = land.at(land.heights, *places.T)[:, None]
    x, y = places[:, :1], places[:, 1:]
    leaves = lush * random.lognormal(0, 0.4, (count, 1))
    z = ground + heights - down * depths - thickness
    crowns = x + out * np.cos(turn), y + out * np.sin(turn), z, clump, thickness, leaves
    stems = x, y, ground + heights / 3, heights / 60, heights / 2, 8.0
    rows = [np.stack(np.broadcast_arrays(*of), -1).reshape(-1, 6) for of in (crowns, stems)]
    return np.concatenate(rows)


def _hedge(land: Land, x: float, y: float) -> np.ndarray:
    angle, length = land.angle + land.random.integers(2) * np.pi / 2, land.between(3, 25)
    height, radius = land.between(0.8, 4), land.between(0.4, 1.6)
    along = np.arange(-length, length, radius / 2.5)
    xs, ys = x + along * np.cos(angle), y + along * np.sin(angle)
    heights = height * land.random.normal(1, land.between(0.01, 0.2), len(along))
    z = land.at(land.heights, xs, ys) + heights / 2
    rows = np.column_stack(
        np.broadcast_arrays(xs, ys, z, radius, heights / 2, land.between(1.5, 20))
    )
    return rows[land.at(land.use, xs, ys) == OPEN]


def _herbs(land: Land) -> Layer:
    patches = (land.noise(land.between(4, 25)) + land.random.normal(-0.3, 0.8)).clip(0, 1)
    heights = land.between(0.05, 0.9) * patches * (1 + 0.4 * land.noise(1.2)).clip(0.1)
    cover = patches * land.between(0.1, 1)
    for x, y in land.places(0.7 * land.hectares * (land.kind.roads == 2)):  # fields
        where, along, across = land.patch(x, y, land.angle)
        inside = (abs(along) < land.between(12, 70)) & (abs(across) < land.between(8, 40))
        rows = np.cos(across * 2 * np.pi / land.between(0.8, 3.5)) > land.random.uniform(-2, 0.5)
        crop = land.between(0.3, 2.6) * (1 + 0.07 * land.noise(3))
        heights[where] = np.where(inside, crop, heights)
        cover[where] = np.where(inside, rows * land.random.uniform(0.4, 0.97), cover)
    return Layer(heights, cover * (land.use == OPEN), land.between(0.15, 0.7))


def _thicket(land: Land, inside: np.ndarray) -> Layer:
    """Scrub or young forest, so closed that its top could pass for the ground or a roof."""
    crowns = abs(land.noise(land.between(1.5, 6))) * land.between(0.03, 0.25)
    swell = land.noise(land.between(8, 30)) * land.random.uniform(0.1, 0.4)
    heights = land.between(1, 9) * (1 + swell + crowns).clip(0.1) * inside.clip(0, 1) ** 0.5
    cover = (1 - land.between(0.003, 0.2)) * (land.use == OPEN)
    return Layer(heights, cover, land.between(0.03, 0.3))
