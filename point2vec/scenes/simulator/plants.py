"""Vegetation, from grass and crops to closed canopies. Foliage is many small ellipsoids."""

from typing import NamedTuple

import numpy as np

from point2vec.scenes.simulator.land import OPEN, Land, Values, step_along

_ROUND, _CONE, _TUFT = range(3)  # the shapes of crowns; a tuft sits on a long stem
_ALL_ROUND = np.array([1.0, 0, 0])  # the probability of each
_MOST_TREES = 5000  # in one stand


class Layer(NamedTuple):
    """Plants that blanket the terrain, and are sampled as it is: grass, crops or a thicket."""

    heights: np.ndarray
    cover: np.ndarray  # the fraction of pulses that they catch
    depth: float  # how far a pulse gets between two hits, as a fraction of the height


class Plants(NamedTuple):
    clumps: np.ndarray  # (M, 6): x, y, z, radius, half height, and hits a metre
    layers: list[Layer]


class _Woods(NamedTuple):
    field: np.ndarray  # smooth noise, which also makes the trees taller or shorter
    is_wooded: np.ndarray  # where that noise is low


class _Stand(NamedTuple):
    """Trees or shrubs of one kind."""

    area: float  # of all their crowns, as a multiple of the land's
    height: float
    shapes: np.ndarray  # the probability of each shape of crown
    lushness: float  # hits a metre within the foliage
    in_woods: bool


class _Trees(NamedTuple):
    """Each field is a column (T, 1), which broadcasts over the clumps of a tree."""

    x: np.ndarray
    y: np.ndarray
    ground: np.ndarray
    heights: np.ndarray
    radii: np.ndarray  # of the crowns
    depths: np.ndarray  # from the top of a crown to its bottom
    is_cone: np.ndarray


def grow(land: Land) -> Plants:
    wooded_fraction = land.uniform(*land.kind.woods)
    wooded_fraction = float(np.clip(wooded_fraction, 0, 1))
    field = land.noise(land.log_uniform(15, 70))
    is_wooded = field <= np.quantile(field, wooded_fraction)
    woods = _Woods(field, is_wooded)

    lushness = land.log_uniform(0.35, 12)  # from bare twigs to rainforest
    if land.kind.is_closed_forest:
        clumps = _closed_forest(land, woods)
    else:
        clumps = _forest(land, woods, lushness)
    if wooded_fraction or land.chance(0.3):  # or else the land is barren
        clumps += _scattered_trees(land, woods, lushness)
    clumps += _gardens(land, woods)

    layers = [_herbs(land)]
    if wooded_fraction and land.chance(0.15 + 0.45 * wooded_fraction):
        thicket_fraction = min(wooded_fraction + 0.05, 1)
        border = np.quantile(field, thicket_fraction)
        inside = (border - field) * 4
        layers.append(_thicket(land, inside))
    return Plants(np.concatenate(clumps), layers)


def _forest(land: Land, woods: _Woods, lushness: float) -> list[np.ndarray]:
    canopy_height = land.log_uniform(3, 32)
    shapes = land.random.dirichlet([0.9, 0.35, 0.2])
    area = land.log_uniform(0.3, 5)
    canopy = _Stand(area, canopy_height, shapes, lushness, in_woods=True)
    clumps = [_plant(land, woods, canopy)]
    if land.chance(0.6):
        area = land.log_uniform(0.2, 3)
        height = canopy_height * land.uniform(0.15, 0.5)
        height = max(1.5, height)
        understorey = _Stand(area, height, _ALL_ROUND, lushness, in_woods=True)
        clumps.append(_plant(land, woods, understorey))
    if land.chance(0.7):
        area = land.log_uniform(0.03, 1.5)
        height = land.log_uniform(0.5, 2)
        shrubs = _Stand(area, height, _ALL_ROUND, lushness, in_woods=True)
        clumps.append(_plant(land, woods, shrubs))
    return clumps


def _closed_forest(land: Land, woods: _Woods) -> list[np.ndarray]:
    """Storeys of evergreen crowns, through which hardly a pulse reaches the ground."""
    lushness = land.log_uniform(1, 6)
    canopy_height = land.log_uniform(9, 35)
    shapes = land.random.dirichlet([2, 0.1, 0.7])
    canopy = _Stand(land.uniform(1.5, 4), canopy_height, shapes, lushness, in_woods=True)
    clumps = [_plant(land, woods, canopy)]
    for height in (canopy_height * land.uniform(0.3, 0.6), land.log_uniform(1.2, 5)):
        storey = _Stand(land.log_uniform(0.5, 2.5), height, _ALL_ROUND, lushness, in_woods=True)
        clumps.append(_plant(land, woods, storey))
    return clumps


def _scattered_trees(land: Land, woods: _Woods, lushness: float) -> list[np.ndarray]:
    tall = land.log_uniform(8, 25)
    medium = land.log_uniform(3, 9)
    low = land.log_uniform(0.7, 3)
    clumps = []
    for height in (tall, medium, low):
        area = land.log_uniform(0.003, 0.15)
        shapes = land.random.dirichlet([1.5, 0.4, 0.3])
        stand = _Stand(area, height, shapes, lushness, in_woods=False)
        clumps.append(_plant(land, woods, stand))
    return clumps


def _gardens(land: Land, woods: _Woods) -> list[np.ndarray]:
    """Dense shrubs and hedges, of which there are more where there are more roads."""
    roads = land.kind.roads
    lushness = land.log_uniform(2, 15)
    area = land.log_uniform(0.002, 0.02) * roads
    height = land.log_uniform(1, 4)
    shrubs = _Stand(area, height, _ALL_ROUND, lushness, in_woods=False)
    clumps = [_plant(land, woods, shrubs)]
    mean_hedges = land.uniform(0, 8) * roads * land.hectares
    for x, y in land.places(mean_hedges):
        clumps.append(_hedge(land, x, y))
    return clumps


def _plant(land: Land, woods: _Woods, stand: _Stand) -> np.ndarray:
    """The clumps (M, 6) of a stand's crowns and stems."""
    spread = land.log_uniform(0.13, 0.4)  # a crown's radius, as a fraction of the tree's height
    spread *= 1 + 3 / stand.height
    crown_area = np.pi * (spread * stand.height) ** 2
    mean_count = stand.area * land.side**2 / crown_area
    places = land.places(min(mean_count, _MOST_TREES))
    x, y = places.T
    can_grow = land.use_at(x, y) == OPEN
    if stand.in_woods:
        can_grow &= land.at(woods.is_wooded, x, y)
    x, y = places[can_grow].T

    vigour = 1 + 0.2 * land.at(woods.field, x, y)
    heights = stand.height * vigour.clip(0.5)
    heights = heights * land.random.uniform(0.65, 1.2, len(x))
    lushness = stand.lushness * land.log_uniform(0.6, 1.6)
    if not len(x):
        return np.empty((0, 6))
    trees = _shape_trees(land, x, y, heights, spread, stand.shapes)
    crowns = _crowns(land, trees, lushness)
    return np.concatenate([crowns, _stems(trees)])


def _shape_trees(
    land: Land, x: np.ndarray, y: np.ndarray, heights: np.ndarray, spread: float, mix: np.ndarray
) -> _Trees:
    random = land.random
    column = len(heights), 1
    heights = heights.reshape(column)
    shapes = random.choice(3, column, p=mix)
    radii = heights * spread
    radii *= random.uniform(0.75, 1.25, column)
    radii[shapes != _ROUND] *= 0.75
    depths = heights * np.choose(shapes, [0.7, 0.8, 0.3])
    depths *= random.uniform(0.6, 1.3, column)
    is_shrub = heights < 3  # whose crown reaches the ground
    depths[is_shrub] = 1.2 * heights[is_shrub]
    x = x.reshape(column)
    y = y.reshape(column)
    ground = land.height_at(x, y)
    return _Trees(x, y, ground, heights, radii, depths, is_cone=shapes == _CONE)


def _crowns(land: Land, trees: _Trees, lushness: float) -> np.ndarray:
    """Larger crowns have more clumps. These lie towards the surface, and most of them on top."""
    random = land.random
    tree_count = len(trees.heights)
    clump_count = trees.radii.mean() * land.log_uniform(4, 14)
    clump_count = int(np.clip(clump_count, 3, 60))
    size = tree_count, clump_count

    down = random.random(size) ** 1.4  # from 0 at the crown's top to 1 at its bottom
    bearing = random.uniform(0, 2 * np.pi, size)
    round_outline = 2 * np.sqrt(down * (1 - down))
    outline = np.where(trees.is_cone, down, round_outline)
    from_stem = trees.radii * outline
    from_stem *= random.random(size) ** 0.3

    radii = trees.radii * land.log_uniform(1.2, 2.4)
    radii /= clump_count**0.5
    radii = radii * random.uniform(0.6, 1.3, size)
    taper = 0.35 + 0.65 * down
    radii *= np.where(trees.is_cone, taper, 1)
    half_heights = radii * land.log_uniform(0.35, 1.1)
    leaves = lushness * random.lognormal(0, 0.4, (tree_count, 1))

    x, y = step_along(trees.x, trees.y, bearing, from_stem)
    tops = trees.ground + trees.heights
    z = tops - down * trees.depths - half_heights
    return _as_clumps(x, y, z, radii, half_heights, leaves)


def _stems(trees: _Trees) -> np.ndarray:
    z = trees.ground + trees.heights / 3
    radii = trees.heights / 60
    half_heights = trees.heights / 2
    return _as_clumps(trees.x, trees.y, z, radii, half_heights, 8.0)


def _as_clumps(*columns: Values) -> np.ndarray:
    """Broadcast the six columns of `Plants.clumps` against each other, into rows (M, 6)."""
    broadcast = np.broadcast_arrays(*columns)
    return np.stack(broadcast, -1).reshape(-1, 6)


def _hedge(land: Land, middle_x: float, middle_y: float) -> np.ndarray:
    angle = land.street_angle()
    half_length = land.log_uniform(3, 25)
    height = land.log_uniform(0.8, 4)
    radius = land.log_uniform(0.4, 1.6)
    along = np.arange(-half_length, half_length, radius / 2.5)
    x, y = step_along(middle_x, middle_y, angle, along)
    unevenness = land.log_uniform(0.01, 0.2)
    heights = height * land.random.normal(1, unevenness, len(along))
    half_heights = heights / 2
    z = land.height_at(x, y) + half_heights
    leaves = land.log_uniform(1.5, 20)
    clumps = _as_clumps(x, y, z, radius, half_heights, leaves)
    return clumps[land.use_at(x, y) == OPEN]


def _herbs(land: Land) -> Layer:
    """Patches of grass and weeds, and fields of crops in the countryside."""
    patch_size = land.log_uniform(4, 25)
    patches = land.noise(patch_size)
    patches += land.random.normal(-0.3, 0.8)
    patches = patches.clip(0, 1)
    heights = land.log_uniform(0.05, 0.9) * patches
    tufts = 1 + 0.4 * land.noise(1.2)
    heights *= tufts.clip(0.1)
    cover = patches * land.log_uniform(0.1, 1)
    is_rural = land.kind.roads == 2
    if is_rural:
        for x, y in land.places(0.7 * land.hectares):
            _sow_field(land, x, y, heights, cover)
    cover[land.use != OPEN] = 0
    depth = land.log_uniform(0.15, 0.7)
    return Layer(heights, cover, depth)


def _sow_field(land: Land, x: float, y: float, heights: np.ndarray, cover: np.ndarray) -> None:
    """Put a rectangle of crops, which may stand in rows, in place of the herbs."""
    patch = land.patch(x, y, land.angle)
    half_length = land.log_uniform(12, 70)
    half_width = land.log_uniform(8, 40)
    is_inside = patch.outside(half_length, half_width) < 0
    row_spacing = land.log_uniform(0.8, 3.5)
    phase = patch.across * 2 * np.pi / row_spacing
    is_on_row = np.cos(phase) > land.uniform(-2, 0.5)
    crop_height = land.log_uniform(0.3, 2.6)
    unevenness = 1 + 0.07 * land.noise(3)
    crop_cover = land.uniform(0.4, 0.97)
    heights[is_inside] = crop_height * unevenness[is_inside]
    cover[is_inside] = crop_cover * is_on_row[is_inside]


def _thicket(land: Land, inside: np.ndarray) -> Layer:
    """Scrub or young forest, so closed that its top could pass for the ground or a roof."""
    crown_size = land.log_uniform(1.5, 6)
    crowns = abs(land.noise(crown_size))
    crowns *= land.log_uniform(0.03, 0.25)
    swell_length = land.log_uniform(8, 30)
    swell = land.noise(swell_length) * land.uniform(0.1, 0.4)
    canopy = (1 + swell + crowns).clip(0.1)
    edge = inside.clip(0, 1) ** 0.5
    heights = land.log_uniform(1, 9) * canopy * edge
    gap_fraction = land.log_uniform(0.003, 0.2)
    cover = np.where(land.use == OPEN, 1 - gap_fraction, 0)
    depth = land.log_uniform(0.03, 0.3)
    return Layer(heights, cover, depth)
