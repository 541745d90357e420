"""The units in a LAS file's coordinate system, through pyproj."""

import math
from functools import lru_cache
from typing import Any

from point2vec.errors import warn
from point2vec.formats.units import DEGREES, FEET, METRES, Unit, Units

# GeoTIFF's keys, and its codes for units.
_MODEL, _PROJECTED, _PROJECTED_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_UNIT_CODES = {9001: METRES, 9002: FEET, 9003: FEET}
_LAST_EPSG_CODE = 32766


def stated_units(wkt: str | None, geo_keys: dict[int, int]) -> Units:
    across, up = _units(wkt) if wkt else (None, None)
    if across is None and geo_keys.get(_MODEL) == _GEOGRAPHIC_MODEL:
        across = DEGREES
    across = across or _of_keys(geo_keys, _PROJECTED_UNIT, _PROJECTED)
    return Units.stated(across, up or _of_keys(geo_keys, _VERTICAL_UNIT, _VERTICAL))


def _of_keys(geo_keys: dict[int, int], unit_key: int, system_key: int) -> Unit | None:
    if unit := _UNIT_CODES.get(geo_keys.get(unit_key, 0)):
        return unit
    code = geo_keys.get(system_key, 0)
    return _units(f"EPSG:{code}")[0] if 0 < code <= _LAST_EPSG_CODE else None


@lru_cache(maxsize=64)  # the tiles of a survey share one system
def _units(system: str) -> tuple[Unit | None, Unit | None]:
    """Those of the first axis and of any third."""
    try:
        import pyproj
    except ModuleNotFoundError:
        warn("The units of LAS files are not checked, since pyproj is not installed.")
        return None, None
    try:
        crs = pyproj.CRS.from_user_input(system)
    except pyproj.exceptions.CRSError:
        return None, None  # many programs write a broken one, which says as much as none
    units = [*map(_of_axis, crs.axis_info), None, None, None]
    return DEGREES if crs.is_geographic else units[0], units[2]


def _of_axis(axis: Any) -> Unit:
    metres = axis.unit_conversion_factor
    for unit, usual in ((METRES, 1), (FEET, 0.3048)):  # surveyors' feet differ by millionths
        if math.isclose(metres, usual, rel_tol=0.01):
            return unit
    return Unit(axis.unit_name, metres)
