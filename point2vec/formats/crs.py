"""The units in a LAS file's coordinate system, through pyproj."""

import math
from functools import lru_cache

from point2vec.errors import warn

# GeoTIFF's keys, and its codes for units.
_MODEL, _PROJECTED, _PROJECTED_UNIT, _VERTICAL, _VERTICAL_UNIT = 1024, 3072, 3076, 4096, 4099
_GEOGRAPHIC_MODEL = 2
_UNIT_CODES = {9001: "metres", 9002: "feet", 9003: "feet"}
_LAST_EPSG_CODE = 32766


def differing_units(wkt: str | None, geo_keys: dict[int, int]) -> tuple[str, str] | None:
    """The units of x and y, and of z, if they differ. A z without a unit is taken to match."""
    across, up = _units(wkt) if wkt else (None, None)
    if across is None and geo_keys.get(_MODEL) == _GEOGRAPHIC_MODEL:
        across = "degrees"
    up = up or _UNIT_CODES.get(geo_keys.get(_VERTICAL_UNIT, 0)) or _of_code(geo_keys, _VERTICAL)
    if up and not across:
        across = _UNIT_CODES.get(geo_keys.get(_PROJECTED_UNIT, 0)) or _of_code(geo_keys, _PROJECTED)
    if across == "degrees":
        return across, up or "metres"
    return (across, up) if across and up and across != up else None


def _of_code(geo_keys: dict[int, int], key: int) -> str | None:
    code = geo_keys.get(key, 0)
    return _units(f"EPSG:{code}")[0] if 0 < code <= _LAST_EPSG_CODE else None


@lru_cache(maxsize=64)  # the tiles of a survey share one system
def _units(system: str) -> tuple[str | None, str | None]:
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
    names: list[str | None] = [
        "metres" if math.isclose(axis.unit_conversion_factor, 1, rel_tol=0.01)
        else "feet" if math.isclose(axis.unit_conversion_factor, 0.3048, rel_tol=0.01)
        else axis.unit_name
        for axis in crs.axis_info
    ]  # fmt: skip
    names += [None] * 3
    return "degrees" if crs.is_geographic else names[0], names[2]
