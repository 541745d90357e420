"""Roads, with their embankments, cuttings and bridges."""

from itertools import pairwise

import numpy as np
from scipy import ndimage

from point2vec.scenes.simulator.land import ROAD, WATER, Land, Road, step_along
from point2vec.scenes.simulator.solid import BRIDGE, Solid
from point2vec.scenes.simulator.vehicles import car_at

_STATION = 2.0  # metres between the places at which a road's height is set
_KNOT = 12  # stations between two changes of its gradient
_SEGMENT = 4  # stations along one straight piece of a deck
_SHORTEST_SPAN = 3  # stations; anything narrower passes through a culvert
_HEADROOM = 3  # metres over another road


def add_roads(land: Land) -> list[Solid]:
    """Grade the roads into the land, and return their bridges."""
    most_roads = land.kind.roads
    bridges = []
    for _ in range(land.random.integers(most_roads // 2, most_roads + 1)):
        bridges += _add_road(land, half_width=land.log_uniform(1.5, 10))
    if most_roads and land.is_sunk.any() and land.chance(0.3):  # a path
        bridges += _add_road(land, half_width=land.uniform(0.8, 2))
    return bridges


def _add_road(land: Land, half_width: float) -> list[Solid]:
    road, patch = land.line(half_width, 0.15)
    stations = np.arange(-1.5 * land.side, 1.5 * land.side, _STATION)
    x, y = step_along(road.x, road.y, road.angle, stations)
    is_sunk = land.at(land.is_sunk, x, y)
    ground = land.height_at(x, y)
    use = land.use_at(x, y)
    if np.mean(is_sunk) > 0.6:
        return []
    profile = _profile(land, stations, ground, is_sunk)
    profile = np.where(use == WATER, np.maximum(profile, ground + 0.6), profile)
    is_spanned = _spans(land, profile - ground, is_sunk, use)

    in_span = ndimage.distance_transform_edt(is_spanned) if is_spanned.any() else 0 * stations
    past_abutment = np.interp(patch.along, stations, _STATION * in_span)
    outside = abs(patch.across) - half_width
    outside = np.where(past_abutment > 0, np.hypot(outside.clip(0), past_abutment), outside)
    heights = np.interp(patch.along, stations, profile)
    is_carriageway = outside < -land.uniform(0, 3)
    heights[is_carriageway] -= 0.12  # the height of the kerb
    land.level(patch, outside, heights)
    is_below_deck = (abs(patch.across) < half_width) & (land.use != WATER)
    land.use[(outside < 0) | is_below_deck] = ROAD
    land.roads.append(road)

    solids = []
    for (span,) in ndimage.find_objects(ndimage.label(is_spanned)[0]):
        with_ends = slice(max(span.start - 1, 0), span.stop + 1)
        solids += _bridge(land, road, stations[with_ends], profile[with_ends])
    return solids


def _profile(
    land: Land, stations: np.ndarray, ground: np.ndarray, is_sunk: np.ndarray
) -> np.ndarray:
    """The road's height at each station. It follows the land, but not into its hollows."""
    firm = np.interp(stations, stations[~is_sunk], ground[~is_sunk])
    profile = np.interp(stations, stations[::_KNOT], firm[::_KNOT])
    if land.chance(land.kind.raised_roads):
        height = land.uniform(2, 9)
        half_length = land.log_uniform(10, 300)
        ramp = height / land.uniform(0.03, 0.08)
        from_middle = abs(stations - land.random.normal(0, land.side / 5))
        profile += height * np.interp(from_middle, [half_length, half_length + ramp], [1, 0])
    elif land.chance(0.2):
        profile += land.uniform(-3, 2)
    hump = ndimage.gaussian_filter1d(is_sunk.astype(float), 5)
    return profile + hump * land.log_uniform(0.05, 2)


def _spans(land: Land, clearance: np.ndarray, is_sunk: np.ndarray, use: np.ndarray) -> np.ndarray:
    """Which stations lie on a bridge."""
    is_over_road = (use == ROAD) & (clearance > _HEADROOM)
    is_spanned = ndimage.binary_dilation(is_over_road, iterations=land.random.integers(1, 6))
    if land.chance(0.9):  # or else the road crosses on a dam
        is_spanned |= is_sunk & (clearance > 0.5)
    if land.chance(0.3):  # a viaduct
        is_spanned |= clearance > land.uniform(3, 6)
    return ndimage.binary_opening(is_spanned, np.ones(_SHORTEST_SPAN))


def _bridge(land: Land, road: Road, stations: np.ndarray, profile: np.ndarray) -> list[Solid]:
    """A deck with rails or parapets, and its traffic."""
    thickness = land.uniform(0.4, 1.8)
    rail_width = land.log_uniform(0.03, 0.25)
    rail_height = land.uniform(0.2, 1.3)
    rail_opacity = land.log_uniform(0.1, 1)
    traffic = land.log_uniform(0.01, 0.5) if road.half_width > 2.5 else 0
    end = len(stations) - 1
    joints = [*range(0, end, _SEGMENT), end]
    solids = []
    for first, last in pairwise(joints):
        segment = [first, last]
        deck = _deck(road, stations[segment], profile[segment], thickness)
        rail_top = deck.top + rail_height
        rail = deck._replace(width=rail_width, top=rail_top, opacity=rail_opacity)
        solids.append(deck)
        for side in (1, -1):
            solids.append(rail.moved(0, side * deck.width))
        if land.chance(traffic):
            offset = land.uniform(-0.6, 0.6) * deck.width
            solids += car_at(land, deck.moved(0, offset))
    return solids


def _deck(road: Road, stations: np.ndarray, heights: np.ndarray, thickness: float) -> Solid:
    """A straight piece between two stations."""
    start, end = stations
    start_height, end_height = heights
    length = end - start
    x, y = step_along(road.x, road.y, road.angle, start + length / 2)
    top = heights.mean()
    bottom = top - thickness
    grade = (end_height - start_height) / length
    return Solid(x, y, road.angle, length / 2, road.half_width, bottom, top, BRIDGE, grade=grade)
