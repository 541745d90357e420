"""Sheds, houses, terraces, halls and greenhouses, with their roofs."""

import numpy as np

from point2vec.scenes.simulator.kinds import KINDS
from point2vec.scenes.simulator.land import BUILT, OPEN, ROAD, Land
from point2vec.scenes.simulator.solid import BUILDING, UPRIGHT, Solid

_LOWEST_WALL = 2.2  # metres
_STOREY = 3  # metres
_NO_FLAT_TOP = 99  # a rise that no roof reaches


def buildings(land: Land) -> list[Solid]:
    """The buildings of one landscape share a typical height and a liking for flat roofs."""
    block_height = land.log_uniform(5, 24)
    flat_roof_chance = land.random.random() ** 1.5
    mean_count = land.uniform(*land.kind.buildings) * land.hectares
    solids = []
    for x, y in land.places(mean_count):
        solids += _building(land, x, y, block_height, flat_roof_chance)
    return solids


def _is_city(land: Land) -> bool:
    return land.kind.roads == KINDS["city"].roads


def _building(
    land: Land, x: float, y: float, block_height: float, flat_roof_chance: float
) -> list[Solid]:
    """One building, if there is room for it."""
    is_closed_block = land.chance(land.kind.closed_blocks)
    if is_closed_block:
        length = land.uniform(15, 40)
        width = land.uniform(12, 24)
        height = min(block_height, 16)
    elif land.chance(land.kind.halls):
        length, width, height = _hall_size(land)
        flat_roof_chance = 0.6
    else:
        length, width, height = _house_size(land, block_height)
    spread = 0.03 if _is_city(land) else 0.3
    angle = land.street_angle() + land.random.normal(0, spread)
    plan = Solid(x, y, angle, length, width, 0, height, BUILDING)
    floor = _prepare_plot(land, plan, height)
    if floor is None:
        return []

    plan = plan._replace(bottom=floor - 10, top=floor + height)
    if is_closed_block:
        return _closed_block(land, plan, floor, height)
    if length > 5 and land.chance(0.03):
        return _greenhouses(land, plan, floor)
    is_flat = land.chance(flat_roof_chance)
    solids = _terrace(land, plan, floor, height, is_flat)
    if length > 3.5:
        solids += _wings(land, plan, floor, height, is_flat)
    if land.chance(0.4):
        solids += _balconies(plan, floor)
    if land.chance(0.5):
        solids += _facade_fittings(land, plan, floor)
    return solids


def _hall_size(land: Land) -> tuple[float, float, float]:
    """The half length, the half width and the height of the walls."""
    longest = land.kind.longest_hall / 2
    length = land.log_uniform(longest / 5, longest)
    width = land.log_uniform(longest / 7, longest / 1.3)
    height = land.log_uniform(3 + length / 50, 16)
    return length, min(length, width), height


def _house_size(land: Land, block_height: float) -> tuple[float, float, float]:
    if land.chance(0.25):  # a shed
        length = land.log_uniform(1.3, 5)
        width = land.log_uniform(1.2, 3)
        height = land.uniform(1.9, 3)
    elif _is_city(land) or land.chance(0.1):  # a block of flats
        length = land.log_uniform(5, 35)
        width = land.uniform(4, 9)
        height = block_height * land.uniform(0.4, 1.3)
    else:
        length = land.uniform(3.5, 11)
        width = land.uniform(2.8, 6.5)
        height = land.log_uniform(2.2, 7)
    return length, width, height


def _prepare_plot(land: Land, plan: Solid, height: float) -> float | None:
    """Claim the ground, and return the floor's height, or None if nothing is built here."""
    radius = np.hypot(plan.length, plan.width) + 15
    patch = land.patch(plan.x, plan.y, plan.angle, radius)
    outside = patch.outside(plan.length, plan.width)
    is_inside = outside < 0
    if not is_inside.any():
        return None
    use = land.use[patch.where]  # a view, which is written to below
    taken_fraction = np.mean(use[is_inside] != OPEN)
    may_overlap = _is_city(land) or plan.length > 20
    most_taken = 0.25 if may_overlap else 0.03
    ground = land.heights[patch.where][is_inside]
    unevenness = np.ptp(ground)
    if taken_fraction > most_taken or unevenness > 9:
        return None

    percentile = land.uniform(30, 80)
    floor = float(np.percentile(ground, percentile))
    if unevenness > height or land.chance(0.5):
        margin = land.uniform(0, 5)
        land.level(patch, outside - margin, floor)
    _, most_woods = land.kind.woods
    if land.chance(0.15 * most_woods):  # a plot that is cleared, and not yet built on
        land.level(patch, outside - 2, floor)
        use[outside < 2] = ROAD
        return None
    use[is_inside] = BUILT
    return floor


def _slots(count: int) -> np.ndarray:
    """The middles of `count` slots side by side, in units of half a slot."""
    return 2 * np.arange(count) + 1 - count


def _terrace(land: Land, plan: Solid, floor: float, height: float, is_flat: bool) -> list[Solid]:
    """The main body, which in a city may be a row of houses with different heights."""
    count = 1
    has_gables_in_front = False
    if plan.width < 12 and land.chance(0.65 if _is_city(land) else 0.15):
        has_gables_in_front = land.chance(0.55)
        house_length = land.uniform(2, 4.5 if has_gables_in_front else 8)
        count += int(plan.length / house_length)
    solids = []
    for along in _slots(count) * plan.length / count:
        wall_height = height * land.uniform(0.7 if count > 1 else 0.8, 1.1)
        top = floor + max(_LOWEST_WALL, wall_height)
        house = plan.moved(along, 0, length=plan.length / count, top=top)
        if has_gables_in_front:
            solids += _gabled_house(land, house, floor)
        else:
            solids += _roofed(land, house, is_flat)
    return solids


def _closed_block(land: Land, plan: Solid, floor: float, height: float) -> list[Solid]:
    """Two rows of houses, and between them annexes whose low roofs could pass for a yard."""
    depth = land.uniform(3, 5)
    inner_width = plan.width / 2 - depth
    count = int(plan.length / land.log_uniform(2.5, 10)) + 1
    length = plan.length / count
    yard_chance = land.uniform(0, 0.4)
    solids = []
    for side in (-1, 1):
        row = plan.moved(0, side * (plan.width - depth), width=depth)
        row_height = height if land.chance(0.8) else _STOREY
        solids += _terrace(land, row, floor, row_height, is_flat=land.chance(0.3))
        for along in _slots(count) * length:
            if land.chance(yard_chance):
                continue
            top = floor + land.log_uniform(2.6, 7)
            annex = plan.moved(along, side * inner_width, length=length, width=inner_width, top=top)
            solids += _roofed(land, annex, is_flat=land.chance(0.75))
    return solids


def _gabled_house(land: Land, plot: Solid, floor: float) -> list[Solid]:
    """A narrow house of an old town: a steep roof at the street, and lower parts behind it."""
    depths = land.random.dirichlet([4, 2, 1]) * plot.width * land.uniform(1, 1.6)
    front = -plot.width
    top = plot.top
    solids = []
    for depth in depths:
        part = plot.moved(0, front + depth, angle=plot.angle + np.pi / 2, top=top)
        part = part._replace(length=depth, width=plot.length)
        if land.chance(0.3):
            solids += _roofed(land, part, is_flat=True)
        else:
            roof = _pitched(land, part, land.uniform(0.7, 1.8), part.width)
            solids += [roof, *_roof_fittings(land, part, roof)]
        front += 2 * depth
        top = floor + max(_LOWEST_WALL, (top - floor) * land.uniform(0.4, 1))
    return solids


def _wings(land: Land, plan: Solid, floor: float, height: float, is_flat: bool) -> list[Solid]:
    mean_count = min(plan.length / 6, 3)
    count = land.random.poisson(mean_count)
    solids = []
    for _ in range(count):
        along = land.uniform(-plan.length, plan.length)
        across = plan.width * land.sign()
        angle = plan.angle
        if land.chance(0.6):
            angle += np.pi / 2
        length = land.uniform(1.5, 3 + plan.width)
        width = land.uniform(1.2, 1.5 + plan.width / 1.5)
        wall_height = height * land.uniform(0.2, 1.1)
        top = floor + max(_LOWEST_WALL, wall_height)
        wing = plan.moved(along, across, angle=angle, length=length, width=width, top=top)
        has_flat_roof = is_flat or land.chance(0.3)
        solids += _roofed(land, wing, has_flat_roof)
    return solids


def _balconies(plan: Solid, floor: float) -> list[Solid]:
    slab = plan._replace(length=plan.length * 0.8, width=plan.width + 1.2)
    levels = np.arange(floor + _STOREY, plan.top - 2, _STOREY)
    return [slab._replace(bottom=level - 0.2, top=level) for level in levels]


def _facade_fittings(land: Land, plan: Solid, floor: float) -> list[Solid]:
    """Bays, awnings, ledges and railings, which make a wall as rough as a hedge."""
    wall_area = 4 * plan.length * (plan.top - floor)
    count = land.random.poisson(min(wall_area * land.log_uniform(0.01, 0.12), 40))
    solids = []
    for _ in range(count):
        top = land.uniform(floor + 1.8, max(plan.top, floor + 2))
        bottom = top - land.log_uniform(0.1, 2.5)
        along = land.uniform(-plan.length, plan.length)
        fitting = plan.moved(along, land.sign() * plan.width, bottom=bottom, top=top)
        length = land.log_uniform(0.3, 2.5)
        width = land.log_uniform(0.15, 1.6)
        opacity = land.log_uniform(0.3, 3)
        solids.append(fitting._replace(length=length, width=width, opacity=opacity))
    return solids


def _greenhouses(land: Land, plan: Solid, floor: float) -> list[Solid]:
    """Pulses pass the glass, to the benches and the floor."""
    top = floor + land.uniform(2, 4.5)
    count = int(plan.width / land.uniform(1.6, 4)) + 1
    width = plan.width / count
    opacity = land.log_uniform(0.1, 0.9)
    glass = plan._replace(width=width, top=top, pitch=0.45, rise=_NO_FLAT_TOP, opacity=opacity)
    solids = []
    for across in _slots(count) * width:
        bench_width = width * land.uniform(0, 0.7)
        bench = plan.moved(0, across, width=bench_width, top=floor + 0.9)
        solids.append(glass.moved(0, across))
        solids.append(bench)
    return solids


def _roofed(land: Land, walls: Solid, is_flat: bool) -> list[Solid]:
    has_no_eaves = is_flat and land.chance(0.6)
    eaves = 0 if has_no_eaves else land.uniform(0.1, 1.1)
    length = walls.length + eaves
    width = walls.width + eaves
    ceiling = walls.top - 0.2
    roof = walls._replace(length=length, width=width, bottom=ceiling)
    pitch = land.log_uniform(0.15, 1.3)
    pitch = min(pitch, 7 / walls.width)

    solids = []
    if is_flat:
        steepest = min(0.02, 0.5 / walls.width)
        roof = roof._replace(lean=land.random.normal(0, steepest) * land.chance(0.7))
        solids += _parapets(land, roof)
    else:
        roof = _pitched(land, roof, pitch, walls.width)
    if land.chance(0.02):  # of glass
        roof = roof._replace(opacity=land.uniform(0.2, 0.8))
    solids.append(roof)
    if land.chance(0.9):  # or else the roof stands on posts
        dip = abs(roof.lean) * walls.width
        solids += _walls(land, walls._replace(top=ceiling - dip))
    return solids + _roof_fittings(land, walls, roof)


def _walls(land: Land, walls: Solid) -> list[Solid]:
    """Pulses may pass through the windows, and end in the rooms."""
    room = land.uniform(0.4, 2.5)
    if min(walls.length, walls.width) < room + 0.5 or land.chance(0.6):
        return [walls]
    core = walls._replace(length=walls.length - room, width=walls.width - room)
    return [walls._replace(opacity=land.uniform(0.2, 0.7)), core]


def _parapets(land: Land, roof: Solid) -> list[Solid]:
    top = roof.top + land.uniform(0.1, 1)
    if not land.chance(0.4):
        return []
    solids = []
    for side in (-1, 1):
        across = side * roof.width
        along = side * roof.length
        solids.append(roof.moved(0, across, width=0.15, top=top))
        solids.append(roof.moved(along, 0, length=0.15, top=top, lean=0))
    return solids


def _pitched(land: Land, roof: Solid, pitch: float, wall_width: float) -> Solid:
    if land.chance(0.15):  # with a single slope
        lean = min(pitch / 2, 1 / wall_width)
        return roof._replace(lean=lean)
    if land.chance(0.1):  # a mansard, or a vault
        pitch = land.uniform(1, 3)
        rise = land.uniform(1.5, 3.5)
        return roof._replace(pitch=pitch, rise=rise)
    hip = pitch if land.chance(0.4) else UPRIGHT
    return roof._replace(pitch=pitch, hip=hip, rise=_NO_FLAT_TOP)


def _roof_fittings(land: Land, walls: Solid, roof: Solid) -> list[Solid]:
    """Chimneys, dormers, skylights and machinery."""
    density = land.log_uniform(0.008, 0.4)
    count = land.random.poisson(walls.length * walls.width * density) * land.chance(0.8)
    largest = min(1 + walls.width / 4, 8)
    solids = []
    for _ in range(min(count, 60)):
        along = land.uniform(-0.8, 0.8) * walls.length
        across = land.uniform(-0.8, 0.8) * walls.width
        length = land.log_uniform(0.2, largest)
        width = land.log_uniform(0.2, largest)
        height = land.log_uniform(0.1, 2.2)
        top = roof.roof_at(along, across) + height
        fitting = walls.moved(along, across, length=length, width=width, bottom=walls.top, top=top)
        solids.append(fitting._replace(opacity=land.log_uniform(0.3, 6)))
    return solids
